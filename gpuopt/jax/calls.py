"""The FFI calls into the C API. kernels/bindings/xla.cpp reads their operands."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gpuopt.backends.settings import pack_after_rate
from gpuopt.jax.packing import Entry, Place
from gpuopt.options import Options
from gpuopt.spec import table
from gpuopt.spec.rule import FLOAT32_SLACK, Number, Rule, distinct_rules, is_schedule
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
# As a Scalar's address: the handler points it at the group's row of its first operand.
_IN_THE_OPERAND = 1

Item = TypeVar("Item")


class Leaf(NamedTuple):
    position: int
    rule: Rule
    grad: jax.Array
    written: list[jax.Array | Place]  # The weights, then the state,
    declared: list[StateArray]  # which is these arrays.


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


class _Group:
    """A rule as the handlers take it: a packed Group, and an array of its rate and its decay."""

    def __init__(self, rule: Rule, count: jax.Array) -> None:
        # Even a constant rate is an operand, or an eager step would compile anew for each rate.
        packed = table.SCALAR.pack(0, _IN_THE_OPERAND, 0) + pack_after_rate(rule, self._pack)
        self.words = np.frombuffer(packed, np.int64)
        numbers = {"lr": rule.lr, "weight_decay": rule.weight_decay}
        self.numbers = jnp.stack([_traced(name, x, count) for name, x in numbers.items()])

    def _pack(self, name: str, number: Number) -> bytes:
        if isinstance(number, Real):
            return table.SCALAR.pack(number, 0, 0)
        if name != "weight_decay":
            raise TypeError(
                f"{name} must be a Python number: in gpuopt.jax only lr may be an array, or "
                "weight_decay"
            )
        return table.SCALAR.pack(0, _IN_THE_OPERAND, 0)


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


def update(
    options: Options,
    norm: jax.Array,
    steps_taken: jax.Array,
    counts: jax.Array,
    flat: dict[str, jax.Array],
    leaves: Sequence[Leaf],
) -> tuple[jax.Array, dict[str, jax.Array], list[tuple[Any, Entry]]]:
    """The new counts and flat arrays of packed state, and each leaf's new weights and entry."""
    rules, group_of = distinct_rules([leaf.rule for leaf in leaves])
    groups, updated = [_Group(rule, steps_taken) for rule in rules], []
    for part in _calls(list(zip(leaves, group_of, strict=True))):
        used = list(dict.fromkeys(group for _, group in part))
        numbers = jnp.stack([groups[group].numbers for group in used])
        read = [numbers, norm, *(leaf.grad for leaf, _ in part)]
        written = [array for leaf, _ in part for array in leaf.written]
        aliased, index_of, places = _operands(counts, flat, written)
        call = jax.ffi.ffi_call(
            "gpuopt_step",
            (_workspace(len(used), len(part)), *aliased),
            input_output_aliases={len(read) + k: 1 + k for k in range(len(aliased))},
            vmap_method="sequential",
        )
        layout = []
        for leaf, group in part:
            fields = [array.field for array in leaf.declared]
            layout += [leaf.position, used.index(group), len(fields), *fields]
        _, *results = call(
            *read,
            *aliased,
            groups=np.concatenate([groups[group].words for group in used]),
            max_grad_norm=np.float64(options.max_grad_norm or 0),
            seed=np.uint64(options.seed),
            leaves=np.array(layout, np.int32),
            places=np.array(places, np.int64).reshape(-1),
        )
        counts, flat = results[0], flat | {name: results[k] for name, k in index_of.items()}
        remaining = (
            old if isinstance(old, Place) else results[k]
            for old, (k, _) in zip(written, places, strict=True)
        )
        for leaf, _ in part:
            updated.append((next(remaining), {a.key: next(remaining) for a in leaf.declared}))
    return counts, flat, updated
