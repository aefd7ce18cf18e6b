"""The FFI calls into the C API. kernels/bindings/xla.cpp reads their operands."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from gpuopt.backends.settings import pack_after_rate
from gpuopt.options import Options
from gpuopt.spec import table
from gpuopt.spec.rule import Rule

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

Item = TypeVar("Item")


class Leaf(NamedTuple):
    position: int
    grad: jax.Array
    written: list[jax.Array]  # The weights, slots, scales, master and product.
    layout: tuple[int, int, bool, bool]  # How many slots and scales; any master and product.


def _calls(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[k : k + _LEAVES_PER_CALL] for k in range(0, len(items), _LEAVES_PER_CALL))


def _workspace(tensors: int) -> Any:
    return jax.ShapeDtypeStruct((_xla.workspace_size(tensors),), np.uint8)


def partial_norms(grads: Sequence[jax.Array], like: jax.Array) -> list[jax.Array]:
    """Norms that together cover `grads`. Each has the type of `like`."""
    return [
        jax.ffi.ffi_call("gpuopt_norm", (_workspace(len(part)), like), vmap_method="sequential")(
            *part
        )[1]
        for part in _calls(grads)
    ]


def _pack_number(name: str, value: Any) -> bytes:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a Python number: in gpuopt.jax only lr may be an array")
    return table.SCALAR.pack(value, 0, 0)


def _attributes(rule: Rule, options: Options) -> dict[str, Any]:
    group = _pack_number("lr", 0) + pack_after_rate(rule, _pack_number)
    return {
        "group": np.frombuffer(group, np.int64),
        "max_grad_norm": np.float64(options.max_grad_norm or 0),
        "seed": np.uint64(options.seed),
    }


def update(
    rule: Rule,
    options: Options,
    lr: jax.Array,
    norm: jax.Array,
    counts: jax.Array,
    leaves: Sequence[Leaf],
) -> tuple[jax.Array, list[list[jax.Array]]]:
    """The new counts, and each leaf's new `written`."""
    attributes, updated = _attributes(rule, options), []
    for part in _calls(leaves):
        read = [lr, norm, *(leaf.grad for leaf in part)]
        written = [counts, *(array for leaf in part for array in leaf.written)]
        call = jax.ffi.ffi_call(
            "gpuopt_step",
            (_workspace(len(part)), *written),
            input_output_aliases={len(read) + k: 1 + k for k in range(len(written))},
            vmap_method="sequential",
        )
        layout = np.array([(leaf.position, *leaf.layout) for leaf in part], np.int32).reshape(-1)
        _, counts, *results = call(*read, *written, leaves=layout, **attributes)
        remaining = iter(results)
        updated += [[next(remaining) for _ in leaf.written] for leaf in part]
    return counts, updated
