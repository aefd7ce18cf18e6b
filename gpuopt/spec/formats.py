"""Which format a parameter's state takes, and under which keys. See docs/formats.md."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuopt.errors import ArrayTypeError, ArrayValueError
from gpuopt.spec.rule import Measured, Rule, Slot

EIGHT_BIT = "8bit"
SCALE_BLOCK = 32
FLAT_8BIT_MINIMUM = 1_000_000
HALF_WIDTH = ("bfloat16", "float16")
FLOAT32_MATH = ("float32", *HALF_WIDTH)
COMPLEX = ("complex64", "complex128")
PARAMETER_DTYPES = ("float64", *FLOAT32_MATH, *COMPLEX)
LOW_BITS_KEY = "master_low_bits"
MASTER_COPY_KEY = "master_copy"
MASTER_KEYS = (LOW_BITS_KEY, MASTER_COPY_KEY)
STATE_DTYPES = ("float32", "bfloat16", EIGHT_BIT)  # Widest first.


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        # Only now: beside NumPy 2.4, importing it takes most of a second.
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(name)


def dtype_name_of(array: Any) -> str:
    """For an array of any library, without touching its memory. Empty for anything else."""
    return str(getattr(array, "dtype", "")).removeprefix("torch.")


def storage_of(state_dtype: str) -> str:
    return "uint8" if state_dtype == EIGHT_BIT else state_dtype


def narrowest_state(slots: Sequence[Slot]) -> str:
    return min((slot.narrowest for slot in slots), key=STATE_DTYPES.index, default="float32")


def accepted_states(slots: Sequence[Slot]) -> tuple[str, ...]:
    return STATE_DTYPES[: STATE_DTYPES.index(narrowest_state(slots)) + 1]


class Format(NamedTuple):
    weight: str
    state: str
    master: bool
    block_dim: int | None = None  # 8-bit blocks run along it, or else through the C order.

    @property
    def state_storage(self) -> str:
        return storage_of(self.state)

    @property
    def master_key(self) -> str | None:
        if not self.master:
            return None
        return LOW_BITS_KEY if self.weight == "bfloat16" else MASTER_COPY_KEY


def statistics_dtype(measured: Measured, weight: str, state: str, master: bool) -> str:
    """Samples hold the weight exactly, and a sum that needs 16 bits."""
    is_narrow = weight == "bfloat16" and not master and state != "float32"
    follows_weight = weight == "float64" or (is_narrow and measured is Measured.SAMPLES)
    return weight if follows_weight else "float32"


def scales_shape(shape: tuple[int, ...], block_dim: int | None = None) -> tuple[int, ...]:
    """One scale per block, with as many of the parameter's dimensions kept as blocks allow."""
    if block_dim is not None:
        return (*shape[:block_dim], shape[block_dim] // SCALE_BLOCK, *shape[block_dim + 1 :])
    if len(shape) <= 1:
        return (-(-math.prod(shape) // SCALE_BLOCK),)
    if shape[-1] % SCALE_BLOCK == 0:
        return (*shape[:-1], shape[-1] // SCALE_BLOCK)
    return shape[0], math.prod(shape[1:]) // SCALE_BLOCK


def saved_block_dim(shape: tuple[int, ...], scales: tuple[int, ...]) -> int | None:
    """Files keep no memory order, so the scales' shape says along which dimension blocks run."""
    whole_blocks = (dim for dim, size in enumerate(shape[:-1]) if size and not size % SCALE_BLOCK)
    return next((dim for dim in whole_blocks if scales_shape(shape, dim) == scales), None)


def state_dtype_name(value: Any) -> str | None:
    """The canonical spelling of a `state_dtype` argument."""
    if value is None:
        return None
    name = value.__name__ if isinstance(value, type) else str(value).removeprefix("torch.")
    if name not in (*STATE_DTYPES, "uint8"):
        raise ValueError(
            f"state_dtype must be 'float32', 'bfloat16', '8bit' or None, not {value!r}"
        )
    return EIGHT_BIT if name == "uint8" else name


def check_state_dtype(rule: Rule, state_dtype: str | None) -> None:
    for slot in rule.slots if state_dtype else ():
        if state_dtype not in accepted_states([slot]):
            raise ValueError(f"state_dtype={state_dtype!r} cannot serve {slot.refusal}")


def kernel_grad_dtype(weight: str, grad: str) -> str:
    """The dtype in which kernels read such a gradient."""
    if grad not in PARAMETER_DTYPES or (grad in COMPLEX) != (weight in COMPLEX):
        raise ArrayTypeError(f"an array has dtype {grad}, which does not suit {weight} weights")
    if weight in FLOAT32_MATH:
        return grad if grad in FLOAT32_MATH else "float32"
    return weight


def holds_blocks(shape: tuple[int, ...], *, sharded: bool) -> bool:
    """Whether a contiguous parameter of this global shape can have 8-bit state."""
    if not shape:
        return False
    if len(shape) == 1:
        return shape[0] >= FLAT_8BIT_MINIMUM and not sharded
    return math.prod(shape[1:]) % SCALE_BLOCK == 0


def choose_format(
    rule: Rule, dtype: str, state_dtype: str | None, master_weights: bool, *, blocks: bool
) -> Format:
    """`blocks` comes from `holds_blocks`."""
    if dtype not in PARAMETER_DTYPES:
        raise ArrayTypeError(
            f"an array has dtype {dtype}, but a parameter is one of {', '.join(PARAMETER_DTYPES)}"
        )
    if dtype not in FLOAT32_MATH:
        if rule.slots and state_dtype and (dtype, state_dtype) != ("complex64", "float32"):
            raise ArrayValueError(
                f"an array is {dtype}, which cannot have state_dtype={state_dtype!r}"
            )
        return Format(dtype, dtype, master=False)
    state = state_dtype or ("float32" if dtype == "float16" else dtype)
    if state not in accepted_states(rule.slots):
        state = "float32"
    elif state == EIGHT_BIT and not blocks:
        state = "bfloat16"
    return Format(dtype, state, master=bool(master_weights) and dtype in HALF_WIDTH)
