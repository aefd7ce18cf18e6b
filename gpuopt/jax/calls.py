"""The FFI calls into the C API. kernels/bindings/xla.cpp reads their operands."""

import itertools
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gpuopt.backends.settings import pack_after_rate
from gpuopt.jax.packing import Place
from gpuopt.spec import table
from gpuopt.spec.rule import FLOAT32_SLACK, Number, Rule, is_schedule
from gpuopt.spec.state import StateArray

try:
    from gpuopt import _xla
except ImportError as error:
    raise ImportError(
        "gpuopt was built without jaxlib's headers: install JAX, then reinstall gpuopt"
    ) from error

for _platform in ("cpu", "CUDA"):
    for _name, _handler in zip(("norm", "step"), _xla.handlers(_platform == "CUDA"), strict=True):
        jax.ffi.register_ffi_target(f"gpuopt_{_name}", _handler, platform=_platform)

# XLA's compile time grows faster than the operands of one call.
_LEAVES_PER_CALL = 50
_EMITTED_BYTES = 1 << 22
# As a Scalar's address: the handler points it at the group's row of its first operand.
_IN_THE_OPERAND = 1

Item = TypeVar("Item")


class Leaf(NamedTuple):
    """All of a leaf that is known while tracing."""

    position: int
    group: int
    declared: tuple[StateArray, ...]
    places: tuple[Place, ...]  # Of those arrays if they are packed, and otherwise none.


class Plan(NamedTuple):
    leaves: tuple[Leaf, ...]
    groups: tuple[bytes, ...]  # Each a packed Group.
    max_grad_norm: float
    seed: int
    emits: bool  # Then the weights are only read, and their changes are returned in their place.


class Arrays(NamedTuple):
    """What a step reads and returns. Each list has an item for each of the plan's leaves."""

    norm: Any
    counts: Any
    flat: dict[str, Any]
    weights: list[Any]
    states: list[list[Any]]


def _calls(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[k : k + _LEAVES_PER_CALL] for k in range(0, len(items), _LEAVES_PER_CALL))


def _workspace(groups: int, tensors: int) -> Any:
    return jax.ShapeDtypeStruct((_xla.workspace_size(groups, tensors),), np.uint8)


def partial_norms(grads: Sequence[jax.Array], like: jax.Array) -> list[jax.Array]:
    """Norms that together cover `grads`. Each has the type of `like`."""
    return [
        jax.ffi.ffi_call("gpuopt_norm", (_workspace(0, len(part)), like), vmap_method="sequential")(
            *part
        )[1]
        for part in _calls(grads)
    ]


def _traced(name: str, number: Number, count: jax.Array) -> jax.Array:
    value = jnp.asarray(number(count) if is_schedule(number) else number, float)
    if value.size != 1:
        raise ValueError(f"the schedule for {name} gave shape {value.shape}, not one number")
    return jnp.where((value < 0) & (value > -FLOAT32_SLACK), 0, value).reshape(())


def _pack_number(name: str, number: Number) -> bytes:
    if isinstance(number, Real):
        return table.SCALAR.pack(number, 0, 0)
    if name != "weight_decay":
        raise TypeError(
            f"{name} must be a Python number: in gpuopt.jax only lr may be an array, or "
            "weight_decay"
        )
    return table.SCALAR.pack(0, _IN_THE_OPERAND, 0)


def packed_group(rule: Rule) -> bytes:
    # Even a constant rate is an operand, or an eager step would compile anew for each rate.
    return table.SCALAR.pack(0, _IN_THE_OPERAND, 0) + pack_after_rate(rule, _pack_number)


def rate_and_decay(rule: Rule, count: jax.Array) -> jax.Array:
    numbers = {"lr": rule.lr, "weight_decay": rule.weight_decay}
    return jnp.stack([_traced(name, number, count) for name, number in numbers.items()])


def _operands(
    counts: jax.Array, flat: dict[str, jax.Array], written: Sequence[jax.Array | Place]
) -> tuple[list[jax.Array], dict[str, int], list[tuple[int, int]]]:
    """One call's aliased operands, and the index among them of each flat array that it uses.

    Then, for each of `written`, its operand's index and its offset in bytes.
    """
    operands, index_of, places = [counts], dict[str, int](), []
    for array in written:
        if isinstance(array, Place):
            if array.flat_name not in index_of:
                index_of[array.flat_name] = len(operands)
                operands.append(flat[array.flat_name])
            places.append((index_of[array.flat_name], array.start * array.dtype.itemsize))
        else:
            places.append((len(operands), 0))
            operands.append(array)
    return operands, index_of, places


def _parts(plan: Plan, weights: Sequence[jax.Array]) -> Iterator[Sequence[int]]:
    """The leaves of each call. An emit's are few, so that XLA can reuse their updates' memory."""
    part: list[int] = []
    size = 0
    for k, weight in enumerate(weights):
        size += weight.size * weight.dtype.itemsize
        if len(part) == _LEAVES_PER_CALL or (part and plan.emits and size > _EMITTED_BYTES):
            yield part
            part, size = [], weight.size * weight.dtype.itemsize
        part.append(k)
    yield from [part] * bool(part)


def update(plan: Plan, numbers: list[jax.Array], grads: list[jax.Array], old: Arrays) -> Arrays:
    """`numbers` has each group's rate and decay, and `old.norm` is this step's."""
    counts, flat, weights, states = old.counts, old.flat, [], []
    for part in _parts(plan, old.weights):
        leaves = [plan.leaves[k] for k in part]
        used = list(dict.fromkeys(leaf.group for leaf in leaves))
        read = [jnp.stack([numbers[group] for group in used]), old.norm, *(grads[k] for k in part)]
        read += [old.weights[k] for k in part if plan.emits]
        written: list[Any] = [
            a for k in part for a in (old.weights[k], *plan.leaves[k].places, *old.states[k])
        ]
        results, index_of, places = _operands(counts, flat, written)
        starts = itertools.accumulate((1 + len(leaf.declared) for leaf in leaves[:-1]), initial=0)
        changes = {places[k][0] for k in starts if plan.emits}
        aliased = [k for k in range(len(results)) if k not in changes]
        call = jax.ffi.ffi_call(
            "gpuopt_step",
            (_workspace(len(used), len(part)), *results),
            input_output_aliases={len(read) + j: 1 + k for j, k in enumerate(aliased)},
            vmap_method="sequential",
        )
        layout = []
        for leaf in leaves:
            fields = [array.field for array in leaf.declared]
            layout += [leaf.position, used.index(leaf.group), len(fields), *fields]
        _, *results = call(
            *read,
            *(results[k] for k in aliased),
            groups=np.frombuffer(b"".join(plan.groups[group] for group in used), np.int64),
            max_grad_norm=np.float64(plan.max_grad_norm),
            seed=np.uint64(plan.seed),
            emits=np.int64(len(changes)),
            leaves=np.array(layout, np.int32),
            places=np.array(places, np.int64).reshape(-1),
        )
        counts, flat = results[0], flat | {name: results[k] for name, k in index_of.items()}
        pairs = zip(written, places, strict=True)
        fresh = (results[k] for array, (k, _) in pairs if not isinstance(array, Place))
        for k in part:
            weights.append(next(fresh))
            states.append([next(fresh) for _ in old.states[k]])
    return Arrays(old.norm, counts, flat, weights, states)
