"""The numbers and layouts of kernels/table.h, for Python and Triton. A test holds the two equal."""

import ctypes
import enum
import struct
from ctypes import c_double, c_float, c_int32, c_int64, c_uint32
from typing import NamedTuple

from gpuopt.spec.rule import Formula, SweepKind, Traversal

DTYPES = (
    *("float64", "float32", "bfloat16", "float16", "uint8"),
    *("int32", "int64", "complex64", "complex128", "other"),
)
NUMBER_DTYPES = ("float64", "float32", "int32", "int64")
MAX_SLOTS, MAX_SCALED_SLOTS = 4, 2
MAX_SUMS, MEASURED_ELEMENTS = 5, 16384
STATISTICS = 2  # The first of the two slots that no update writes.
RUN_ROWS, NARROW_WIDTH, SHORT_HEIGHT, TOTAL_COLUMNS = 64, 32, 8, 128  # In kernels/factors.h.
SUMMED_COLUMNS = 16384
MAX_NUMBERS = 8  # A formula's own hyperparameters.
SHARED_COEFFICIENTS, OWN_COEFFICIENTS = 4, 8


def dtype_code(name: str) -> int:
    return DTYPES.index(name if name in DTYPES else "other")


class Field(enum.IntEnum):
    """A tensor's arrays of state by number. Slot k is SLOTS + k, and its scales SCALES + k."""

    COUNT = 0
    MEMO = 1
    MASTER = 2
    SLOTS = 3
    SCALES = SLOTS + MAX_SLOTS


class Row(ctypes.Structure):
    _fields_ = (
        ("weight", c_int64),
        ("grad", c_int64),
        ("master", c_int64),
        ("slots", c_int64 * MAX_SLOTS),
        ("scales", c_int64 * MAX_SCALED_SLOTS),
        ("count", c_int64),
        ("memo", c_int64),
        ("size", c_int64),
        ("keys", c_int64),
        ("width", c_int64),
        ("entries", c_int32),
        ("memo_dtype", c_int32),
        ("norm_weight", c_double),
        ("seed", c_uint32),
        ("group", c_int32),
        ("flags", c_uint32),
        ("count_dtype", c_int32),
        ("position", c_int32),
        ("depth", c_int32),
        ("fresh", c_int64 * 2),
        ("means", c_int64),
        ("scratch", c_int64),
        ("matrices", c_int32),
        ("height", c_int32),
        ("whole_height", c_int32),
        ("whole_width", c_int32),
    )


class RowFlag(enum.IntEnum):
    WRITTEN_ALIGNED = 1
    GRAD_ALIGNED = 2
    SPARSE = 4
    FLOAT64 = 8
    ABSORBS = 16
    LEADS_ROWS = 32
    LEADS_COLUMNS = 64


class Scalar(ctypes.Structure):
    _fields_ = (("constant", c_double), ("address", c_int64), ("dtype", c_int64))


class Group(ctypes.Structure):
    _fields_ = (
        ("lr", Scalar),
        ("weight_decay", Scalar),
        ("numbers", Scalar * MAX_NUMBERS),
        ("formula", c_int32),
        ("flags", c_uint32),
    )


class GroupFlag(enum.IntEnum):
    MAXIMIZE = 1
    DECOUPLED_DECAY = 2
    CAUTIOUS_DECAY = 4


class Totals(ctypes.Structure):
    _fields_ = (("sums", c_double * MAX_SUMS), ("size", c_double))


class Settings(ctypes.Structure):
    _fields_ = (
        ("max_norm", c_double),
        ("grad_scale", Scalar),
        ("found_inf", Scalar),
        ("norm", Scalar),
        ("skipped", Scalar),
        ("sums", c_int64),
    )


class _Coefficients(ctypes.Union):
    _fields_ = (
        ("float32", c_float * (SHARED_COEFFICIENTS + OWN_COEFFICIENTS)),
        ("float64", c_double * (SHARED_COEFFICIENTS + OWN_COEFFICIENTS)),
    )


class Prepared(ctypes.Structure):
    _fields_ = (
        ("coefficients", _Coefficients),
        ("key", c_uint32),
        ("flags", c_uint32),
        ("scratch", c_int64),
    )


class PreparedFlag(enum.IntEnum):
    SKIP = 1
    L2 = 2
    ALTERNATIVE = 4
    NEEDS_DENORMALS = 8
    UNUSUAL_ROOT = 16
    CAUTIOUS = 32


ROW_BYTES, PREPARED_BYTES = ctypes.sizeof(Row), ctypes.sizeof(Prepared)
# For the steady step, where ctypes is too slow: Scalar, and the end of Group.
SCALAR, GROUP_END = struct.Struct("=dqq"), struct.Struct("=iI")
FLOAT, ADDRESS = struct.Struct("=d"), struct.Struct("=q")
PIECE = struct.Struct("=4q")  # In kernels/planner.h.


class Variant(NamedTuple):
    """All that an update kernel is compiled for. 8-bit state is "uint8"."""

    formula: Formula
    weight: str
    grad: str
    state: str
    master: bool
    sparse: bool

    @property
    def traversal(self) -> Traversal:
        return self.formula.sparse if self.sparse else Traversal.DENSE

    def __str__(self) -> str:
        state = "8-bit" if self.state == "uint8" else self.state
        return (
            f"{self.formula.name}: {self.weight}{' with master' * self.master} weights, "
            f"{'sparse ' * self.sparse}{self.grad} gradients, {state} state"
        )


# As in kernels/planner.h: an engine runs a step's sweeps by rising stage.
NORM_STAGE, PREVIEW_STAGE, MEASURE_STAGE, UPDATE_STAGE = range(4)


def stages_of_wave(index: int) -> tuple[int, int]:
    """Those of its emit and its absorb."""
    emit = UPDATE_STAGE + 1 + 2 * index
    return emit, emit + 1


class Sweep(NamedTuple):
    """One launch over a batch of rows: `Sweep` in kernels/planner.h."""

    kind: SweepKind
    stage: int
    variant: Variant
    first_row: int
    row_count: int
    first_start: int
    block_count: int
    first_partial: int
