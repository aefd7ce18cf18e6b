"""The numbers and layouts of kernels/table.h, for Python and Triton."""

import enum
import struct
from typing import Any, NamedTuple

from gpuopt.rules import Kernel, Rule

DTYPES = (
    *("float64", "float32", "bfloat16", "float16", "uint8"),
    *("int32", "int64", "complex64", "complex128", "other"),
)
NUMBER_DTYPES = ("float64", "float32", "int32", "int64")
ROW_BYTES = 128
PREPARED_BYTES = 128
CHUNK_SIZE = 4096

SCALAR = struct.Struct("=dqq")
FLOAT = struct.Struct("=d")
_GROUP_END = struct.Struct("=qq")


def dtype_code(name: str) -> int:
    return DTYPES.index(name if name in DTYPES else "other")


class GroupFlag(enum.IntEnum):
    MAXIMIZE = 1
    DECOUPLED_WEIGHT_DECAY = 2
    EPS_INSIDE_SQRT = 4
    NESTEROV = 8
    LR_IN_MOMENTUM = 16
    IN_PLACE_MAXIMUM = 32


def group_flags(rule: Rule) -> int:
    named = sum(flag for flag in GroupFlag if getattr(rule, flag.name.lower(), False))
    return named + GroupFlag.IN_PLACE_MAXIMUM * (getattr(rule, "amsgrad", False) == "inplace")


def pack_group_end(rule: Rule) -> bytes:
    return _GROUP_END.pack(rule.kernel, group_flags(rule))


class Variant(NamedTuple):
    """All that a launch is compiled for. 8-bit state is "uint8"."""

    kernel: Kernel
    weight: str
    grad: str
    state: str
    master: bool
    sparse: bool

    @classmethod
    def from_codes(cls, codes: tuple[Any, ...]) -> "Variant":
        kernel, weight, grad, state, master, sparse = codes
        return cls(Kernel(kernel), DTYPES[weight], DTYPES[grad], DTYPES[state], master, sparse)

    def __str__(self) -> str:
        state = "8-bit" if self.state == "uint8" else self.state
        return (
            f"{self.kernel.name.lower()}: {self.weight}{' with master' * self.master} weights, "
            f"{'sparse ' * self.sparse}{self.grad} gradients, {state} state"
        )


class Batch(NamedTuple):
    """The tensors of one launch: `Batch` in kernels/planner.h."""

    variant: Variant
    first_row: int
    row_count: int
    first_start: int
    chunk_count: int
    first_partial: int
    partial_count: int
