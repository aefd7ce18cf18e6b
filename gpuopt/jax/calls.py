"""The FFI calls into the C API. kernels/bindings/xla.cpp reads their operands."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from gpuopt import rules
from gpuopt.options import Options
from gpuopt.rules import Kernel, Rule
from gpuopt.spec import table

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
# gpuopt_rule_kind, the numbers of gpuopt_rule, and two of its flags in gpuopt.h.
_KINDS = (rules.SGD, rules.Adagrad, rules.Adadelta, rules.RMSprop, rules.Adam)
_NUMBERS = (
    "weight_decay",
    "eps",
    "momentum",
    "dampening",
    "lr_decay",
    "rho",
    "alpha",
    "betas[0]",
    "betas[1]",
)
_AMSGRAD, _CENTERED = 64, 128

Item = TypeVar("Item")


class Leaf(NamedTuple):
    position: int
    grad: jax.Array
    written: list[jax.Array]  # The weights, slots, scales and master.
    layout: tuple[int, int, bool]  # How many slots and scales, and whether a master.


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


def _attributes(rule: Rule, options: Options) -> dict[str, Any]:
    numbers = {"weight_decay": rule.weight_decay, **rule.numbers}
    for name, value in numbers.items():
        if not isinstance(value, Real):
            raise TypeError(
                f"{name} must be a Python number: in gpuopt.jax only lr may be an array"
            )
    flags = (
        table.group_flags(rule)
        + _AMSGRAD * (rule.kernel is Kernel.AMSGRAD)
        + _CENTERED * getattr(rule, "centered", 0)
    )
    return {
        "kind": np.int32(1 + [isinstance(rule, kind) for kind in _KINDS].index(True)),
        "flags": np.uint32(flags),
        "numbers": np.array(
            [options.max_grad_norm or 0, *(numbers.get(name, 0) for name in _NUMBERS)], np.float64
        ),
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
