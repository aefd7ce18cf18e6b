"""Turns a request into each device's table, through the native planner or without it."""

import contextlib
import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpuopt import arrays, extension
from gpuopt.arrays import Device, Library
from gpuopt.arrays.numpy import dtype_name
from gpuopt.backends.protocol import Cut, Staged, Table
from gpuopt.dispatch.admission import Admitted, stage_all
from gpuopt.dispatch.request import Request, Wave
from gpuopt.dispatch.templates import Template, binding_of
from gpuopt.spec import formats, table
from gpuopt.spec.encodings import shard_seed
from gpuopt.spec.rule import SweepKind
from gpuopt.state.entry import Entry
from gpuopt.state.fetching import to_admit, with_host_copies
from gpuopt.state.parameter import Parameter, reserve_pinned


class Plan(NamedTuple):
    tables: dict[Device, Table | Sequence[Staged]]
    admitted: dict[int, Admitted]  # By position: the tensors that took the careful path.
    new_entries: dict[int, Entry]  # By position: the state to put in place when the step writes.
    active: int  # How many parameters have a gradient.
    waves: Sequence[Wave] = ()


def _dtype_code(dtype: Any) -> int:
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
        self.libraries: dict[Device, Library] = {}  # The one that launches on each device.
        self.seen_libraries: set[Library] = set()
        self.weight_libraries: set[Library] = set()
        self.needs_preview = False  # Whether some rule's first sweep is not its update.
        self.measures = False
        self._sparse: set[int] = set()  # Positions last bound to a sparse gradient.
        self._bound_for: object = None
        if not extension.missing:
            self.chunk_size = extension.native.CHUNK_SIZE
            access = functools.partial(_note_and_access, self.seen_libraries)
            self.binder = extension.native.Binder(access, _dtype_code)

    def release(self) -> None:
        """Lets go of the arrays that the last table points to."""
        if not extension.missing:
            self.binder.release()

    def without_table(self, request: Request, seed: int) -> Plan:
        """For the NumPy backend: every tensor takes the careful path."""
        self._read_groups(request)
        self._bound_for = None
        present = [i for i, grad in enumerate(request.grads) if grad is not None]
        admitted = self._admit(request, present)
        by_device: dict[Device, Any] = {}
        for i, tensor in admitted.items():
            staged = tensor.staged(i, *_standing(request, i, tensor.param, seed), request.cut_of(i))
            by_device.setdefault(tensor.param.view.device, []).append(staged)
        return Plan(by_device, admitted, _changed_entries(admitted), len(present))

    def with_table(self, request: Request, seed: int) -> Plan:
        is_new = self._forget_if_stale(request, seed)
        grads = self._with_sparse_rows(request) if self._sparse else request.grads
        states, admitted = request.states, {}
        fresh: dict[int, Entry] = {}
        flagged = self.binder.read(request.params, grads, states)
        if new := flagged if is_new else [k for k in flagged if not states[k]]:
            fresh = self._bind_by_templates(request, dict.fromkeys(new), seed)
            states = [fresh.get(k, entry) for k, entry in enumerate(states)]
            flagged = self.binder.read(request.params, grads, states)
        if flagged:
            admitted = self._admit_flagged(replace(request, states=states), grads, flagged, seed)
            fresh |= _changed_entries(admitted)
        if waves := request.waves_of(request) if request.waves_of else ():
            self._add_pieces(waves)
        tables: dict[Device, Table | Sequence[Staged]] = {
            Device(kind, number): Table(self.binder, index, revision, self.chunk_size)
            for index, (kind, number, revision) in enumerate(self.binder.finish(self.chunk_size))
        }
        if tables.keys() <= self.libraries.keys():
            return Plan(tables, admitted, fresh, self.binder.active, waves)
        self._bound_for = None  # Parameters have moved to a new device, together with their state.
        return self.with_table(request, seed)

    def _forget_if_stale(self, request: Request, seed: int) -> bool:
        """Bindings hold while nothing changes that decides a tensor's state or its row."""
        groups = [(g.rule.layout, *g[2:]) for g in request.groups]
        cuts = request.shared_sums and request.shared_sums.combine  # Equal only to itself.
        current = seed, request.shared_norm, cuts, groups, request.group_of
        if current == self._bound_for:
            return False
        self._read_groups(request)
        self.binder.forget()
        self._sparse.clear()
        self._bound_for = current
        return True

    def _read_groups(self, request: Request) -> None:
        for group in request.groups:
            formats.check_state_dtype(group.rule, group.state_dtype)
        first_sweeps = {group.rule.formula.first_sweep for group in request.groups}
        self.needs_preview = bool(first_sweeps - {SweepKind.UPDATE})
        self.measures = SweepKind.MEASURE in first_sweeps

    def _add_pieces(self, waves: Sequence[Wave]) -> None:
        for index, wave in enumerate(waves):
            kinds = (SweepKind.EMIT, wave.emitted), (SweepKind.ABSORB, wave.absorbed)
            for (kind, workspace), stage in zip(kinds, table.stages_of_wave(index), strict=True):
                if workspace is not None:
                    view = arrays.library_of(workspace).view(workspace)
                    dtype = table.dtype_code(view.dtype)
                    self.binder.add_pieces(wave.pieces, kind, stage, view.address, dtype)

    def _bind_by_templates(
        self, request: Request, positions: Iterable[int], seed: int
    ) -> dict[int, Entry]:
        """Returns fresh state for those that had none."""
        templates: dict[Hashable, Template] = {}
        fresh, seed = {}, shard_seed(seed)
        for k in positions:
            array, grad, entry = request.params[k], request.grads[k], request.states[k]
            group = request.group_of[k]
            library = arrays.library_for(array.__class__)
            likeness = library.likeness(array) if library else None
            if likeness is None or getattr(grad, "is_sparse", False):
                continue
            if (template := templates.get((group, likeness))) is None:
                ((_, _, param),) = request.parameters([k])
                self._note(param)
                template = templates[group, likeness] = Template(param)
            if template.needs_care:
                continue
            if not entry:
                fresh[k] = template.fresh_entry()
            elif not (isinstance(entry, dict) and entry.keys() == template.makers.keys()):
                continue
            self.binder.bind(k, False, group, seed, request.norm_share(k), *template.binding)
        return fresh

    def _admit_flagged(
        self, request: Request, grads: list[Any], flagged: list[int], seed: int
    ) -> dict[int, Admitted]:
        """Takes the flagged tensors through the careful path, until native code flags none."""
        admitted: dict[int, Admitted] = {}
        while flagged:
            if admitted.keys() >= set(flagged):
                name = request.name_of(flagged[0])
                raise ValueError(f"{name} cannot be updated: {self.binder.problem}")
            # All of them again, since they are checked for overlap together.
            admitted = self._admit(request, sorted({*admitted, *flagged}))
            params, fitted_grads, states = list(request.params), list(grads), list(request.states)
            for i, tensor in admitted.items():
                self._bind(i, tensor, _standing(request, i, tensor.param, seed))
                if cut := request.cut_of(i):
                    self.binder.cut(i, _numbers_of(cut, tensor.param.library))
                params[i], states[i] = tensor.weight, tensor.written
                fitted_grads[i] = tensor.grad if tensor.keys is None else (tensor.grad, tensor.keys)
            flagged = self.binder.read(params, fitted_grads, states)
        return admitted

    def _with_sparse_rows(self, request: Request) -> list[Any]:
        """Spares a steady sparse gradient the careful path, which takes as long as its update."""
        grads = list(request.grads)
        for i in self._sparse:
            grad = grads[i]
            if grad is not None and getattr(grad, "shape", None) == request.params[i].shape:
                with contextlib.suppress(ValueError):  # The careful path will name it.
                    grads[i] = arrays.library_of(grad).sparse_rows(grad) or grad
        return grads

    def _admit(self, request: Request, positions: Iterable[int]) -> dict[int, Admitted]:
        admitted, found = {}, list(request.parameters(positions))
        pairs = [(param, request.states[i]) for i, _, param in found]
        _pinned, entries = reserve_pinned(pairs), with_host_copies(pairs, to_admit)
        for (i, _, param), entry in zip(found, entries, strict=True):
            self._note(param)
            admitted[i] = Admitted(param, request.grads[i], entry)
        stage_all(list(admitted.values()))
        return admitted

    def _note(self, param: Parameter) -> None:
        param.library.check_steps_are_real()
        self.libraries.setdefault(param.view.device, param.library)
        self.weight_libraries.add(param.library)

    def _bind(self, position: int, tensor: Admitted, standing: tuple[int, int, float]) -> None:
        is_sparse = tensor.keys is not None
        if is_sparse:
            self._sparse.add(position)
        else:
            self._sparse.discard(position)
        self.binder.bind(
            position, is_sparse, *standing, *binding_of(tensor.param, tensor.pinned_keys)
        )


def _standing(request: Request, i: int, param: Parameter, seed: int) -> tuple[int, int, float]:
    """A tensor's group, its seed and its share of the squared norm."""
    return request.group_of[i], shard_seed(seed, param.shard), request.norm_share(i)


def _numbers_of(cut: Cut, library: Library) -> list[int]:
    addresses = [0 if x is None else library.address(x) for x in (*cut.fresh, cut.means)]
    return [cut.whole_height, cut.whole_width, *addresses, *map(int, cut.leads)]


def _changed_entries(admitted: dict[int, Admitted]) -> dict[int, Entry]:
    return {k: tensor.entry for k, tensor in admitted.items() if tensor.changes_state}
