"""Turns a request into each device's work, through the native planner or without it."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuopt import arrays, extension
from gpuopt.arrays import Array, Device, Library
from gpuopt.arrays.numpy import dtype_name
from gpuopt.backends import formulas
from gpuopt.backends.protocol import Plan, Unplanned
from gpuopt.dispatch.admission import Admitted, stage_all
from gpuopt.spec import formats, table
from gpuopt.spec.encodings import shard_seed
from gpuopt.spec.rule import Number
from gpuopt.state.entry import Entry
from gpuopt.state.parameter import Group, Parameter


class SharedNorm(NamedTuple):
    """How ranks that each hold part of the gradients reach the global norm."""

    weights: Sequence[float]  # Each parameter's share of the squared norm: below 1 for a replica.
    # Turns this rank's norm into the global one, in place. It also takes `found_inf`.
    combine: Callable[[Array, Number], None]
    device: Device  # Where a rank without gradients keeps it: the host would wait for a GPU's sum.


@dataclass(slots=True)
class Request:
    """One step. `grads` and `states` hold None where a parameter has none."""

    groups: Sequence[Group]
    params: list[Array]
    grads: list[Array | None]
    states: list[Any]
    name_of: Callable[[int], str]
    entry_of: Callable[[int], Entry]  # The dict to keep a parameter's state in, made if need be.
    grad_scale: Number = 1.0
    found_inf: Number = 0.0
    shared_norm: SharedNorm | None = None

    @property
    def is_scaled(self) -> bool:
        """Whether a loss scaler has handed over its overflow flag."""
        return hasattr(self.found_inf, "shape")

    def parameters(self, positions: Iterable[int]) -> Iterator[tuple[int, int, Parameter]]:
        """Each position with the index of its group, and a close look at its parameter."""
        ends = list(itertools.accumulate(group.size for group in self.groups))
        for i in positions:
            group = bisect.bisect_right(ends, i)
            yield i, group, Parameter(self.name_of(i), self.params[i], self.groups[group])


class Planned(NamedTuple):
    work: dict[Device, Plan | Sequence[Unplanned]]
    admitted: dict[int, Admitted]  # By position: the tensors that took the careful path.
    active: int  # How many parameters have a gradient.
    referenced: object = None  # Temporaries that the table points to.


def _numpy_dtype_code(dtype: Any) -> int:
    return table.dtype_code(dtype if isinstance(dtype, str) else dtype_name(dtype))


def _note_and_access(seen: set[Library], array_type: Any) -> object:
    """Native code asks once about each type that it meets, of weights, gradients or state."""
    library = arrays.library_for(array_type)
    if library is None:
        return None
    seen.add(library)
    return library.native_access(array_type)


class Planner:
    def __init__(self) -> None:
        self.libraries: dict[Device, Library] = {}
        self.seen_libraries: set[Library] = set()
        self.weight_libraries: set[Library] = set()
        self._sparse: set[int] = set()  # Positions last bound to a sparse gradient.
        self._layout: object = None
        if not extension.missing:
            self.chunk_size = extension.native.CHUNK_SIZE
            access = functools.partial(_note_and_access, self.seen_libraries)
            self._native = extension.native.Planner(access, _numpy_dtype_code)

    def release(self) -> None:
        """Lets go of the arrays that the last plan points to."""
        if not extension.missing:
            self._native.release()

    def without_table(self, request: Request, seed: int) -> Planned:
        _check_groups(request.groups)
        present = [i for i, grad in enumerate(request.grads) if grad is not None]
        work: dict[Device, Any] = {}
        admitted = self._admit(request, present, seed)
        for item in admitted.values():
            work.setdefault(item.tensor.param.view.device, []).append(item)
        return Planned(work, {i: item.tensor for i, item in admitted.items()}, len(present))

    def with_table(self, request: Request, seed: int) -> Planned:
        native = self._native
        layout = seed, request.shared_norm, [(g.rule.layout, *g[2:]) for g in request.groups]
        if layout != self._layout:
            _check_groups(request.groups)
            native.forget()
            self._sparse.clear()
            self._layout = layout
        admitted: dict[int, Admitted] = {}
        known_grads = self._with_sparse_rows(request) if self._sparse else request.grads
        flagged = native.read(request.params, known_grads, request.states)
        while flagged:
            if admitted.keys() >= set(flagged):
                raise ValueError(
                    f"{request.name_of(flagged[0])} cannot be updated: {native.problem}"
                )
            positions = sorted({*admitted, *flagged})
            admitted.clear()
            params, grads, states = list(request.params), list(known_grads), list(request.states)
            for i, item in self._admit(request, positions, seed).items():
                self._bind(i, item)
                tensor = admitted[i] = item.tensor
                params[i], states[i] = tensor.weight, tensor.written
                grads[i] = tensor.grad if tensor.keys is None else (tensor.grad, tensor.keys)
            flagged = native.read(params, grads, states)
        work: dict[Device, Plan | Sequence[Unplanned]] = {
            Device(kind, number): Plan(native, index, revision, self.chunk_size)
            for index, (kind, number, revision) in enumerate(native.finish(self.chunk_size))
        }
        if not work.keys() <= self.libraries.keys():  # Parameters moved together with their state.
            self._layout = None
            return self.with_table(request, seed)
        return Planned(work, admitted, native.active, known_grads)

    def _with_sparse_rows(self, request: Request) -> list[Any]:
        """Spares a steady sparse gradient the careful path, which takes as long as its update."""
        grads = list(request.grads)
        for i in self._sparse:
            grad = grads[i]
            if grad is not None and getattr(grad, "shape", None) == request.params[i].shape:
                with contextlib.suppress(ValueError):  # The careful path will name it.
                    grads[i] = arrays.library_of(grad).sparse_rows(grad) or grad
        return grads

    def _admit(self, request: Request, positions: Iterable[int], seed: int) -> dict[int, Unplanned]:
        admitted = {}
        for i, group, param in request.parameters(positions):
            param.library.check_steps_are_real()
            self.libraries.setdefault(param.view.device, param.library)
            self.weight_libraries.add(param.library)
            tensor = Admitted(param, request.grads[i], request.states[i])
            weight = request.shared_norm.weights[i] if request.shared_norm else 1.0
            admitted[i] = Unplanned(tensor, group, shard_seed(seed, param.shard), weight)
        stage_all([item.tensor for item in admitted.values()])
        return admitted

    def _bind(self, position: int, item: Unplanned) -> None:
        rule, format = item.tensor.param.rule, item.tensor.param.format
        (self._sparse.discard if item.tensor.keys is None else self._sparse.add)(position)
        self._native.bind(
            position,
            formula=formulas.INDEX[rule.formula],
            weight=table.dtype_code(format.weight),
            state=table.dtype_code(format.state_storage),
            sparse=item.tensor.keys is not None,
            group=item.group,
            seed=item.seed,
            norm_weight=item.norm_weight,
            master_key=format.master_key,
            slot_keys=format.slot_keys(rule),
            scale_keys=format.scale_keys(rule),
            plain_keys=tuple(slot.key for slot in rule.slots),
        )


def _check_groups(groups: Sequence[Group]) -> None:
    for group in groups:
        formats.check_state_dtype(group.rule, group.state_dtype)
