"""Reads kernels/table.h from Triton, where every address is an int64."""

import ctypes
import types
from typing import Any

import triton
import triton.language as tl

from gpuopt.spec import table
from gpuopt.spec.rule import Traversal
from gpuopt.spec.table import GroupFlag, PreparedFlag, RowFlag


def _offsets(layout: Any) -> Any:
    """The byte offset of each field by name, and the size as `bytes`."""
    offsets = types.ModuleType(layout.__name__)  # The one kind of namespace that kernels may read.
    for name, _ in layout._fields_:
        setattr(offsets, name, tl.constexpr(getattr(layout, name).offset))
    vars(offsets)["bytes"] = tl.constexpr(ctypes.sizeof(layout))
    return offsets


def _flags(*flags: int) -> list[Any]:
    return [tl.constexpr(int(flag)) for flag in flags]


ROW, SCALAR, GROUP = _offsets(table.Row), _offsets(table.Scalar), _offsets(table.Group)
SETTINGS, PREPARED = _offsets(table.Settings), _offsets(table.Prepared)
MAX_NUMBERS, SHARED_COEFFICIENTS, OWN_COEFFICIENTS = map(
    tl.constexpr, (table.MAX_NUMBERS, table.SHARED_COEFFICIENTS, table.OWN_COEFFICIENTS)
)
MAX_SLOTS, MAX_SCALED_SLOTS = map(tl.constexpr, (table.MAX_SLOTS, table.MAX_SCALED_SLOTS))
MAX_SUMS, MEASURED_ELEMENTS = map(tl.constexpr, (table.MAX_SUMS, table.MEASURED_ELEMENTS))
STATISTICS = tl.constexpr(table.STATISTICS)
TOTALS_BYTES = tl.constexpr(ctypes.sizeof(table.Totals))

WRITTEN_ALIGNED, GRAD_ALIGNED = _flags(RowFlag.WRITTEN_ALIGNED, RowFlag.GRAD_ALIGNED)
SPARSE, IN_FLOAT64, ABSORBS = _flags(RowFlag.SPARSE, RowFlag.FLOAT64, RowFlag.ABSORBS)
MAXIMIZE, DECOUPLED_DECAY, CAUTIOUS_DECAY = _flags(*GroupFlag)
SKIP, L2, ALTERNATIVE = _flags(PreparedFlag.SKIP, PreparedFlag.L2, PreparedFlag.ALTERNATIVE)
UNUSUAL_ROOT, CAUTIOUS = _flags(PreparedFlag.UNUSUAL_ROOT, PreparedFlag.CAUTIOUS)
# A formula's own flag, which stays in `prepare`: this step does not advance the count.
UNCOUNTED = tl.constexpr(1 << 30)
DENSE, EVERY_ROW = _flags(Traversal.DENSE, Traversal.EVERY_ROW)
FLOAT64, INT32, INT64 = (tl.constexpr(table.dtype_code(d)) for d in ("float64", "int32", "int64"))


@triton.jit
def read(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(DTYPE)))


@triton.jit
def write(address: tl.tensor, DTYPE: tl.constexpr, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(address.to(tl.pointer_type(DTYPE)), value.to(DTYPE), mask)


# One access per width, not per dtype: compile time grows with the square of their number.
@triton.jit
def read_number(address: tl.tensor, dtype: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The number at `address` as float64, or `x` where the address is zero."""
    present, wide = address != 0, (dtype == FLOAT64) | (dtype == INT64)
    long = tl.load(address.to(tl.pointer_type(tl.int64)), present & wide, 0)
    word = tl.load(address.to(tl.pointer_type(tl.int32)), present & ~wide, 0)
    real = tl.where(
        wide, long.to(tl.float64, bitcast=True), word.to(tl.float32, bitcast=True).to(tl.float64)
    )
    return tl.where(present, tl.where(dtype >= INT32, (long + word).to(tl.float64), real), x)


@triton.jit
def write_number(address: tl.tensor, dtype: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    wide, whole = (dtype == FLOAT64) | (dtype == INT64), x.to(tl.int64)
    word = tl.where(dtype == INT32, whole.to(tl.int32), x.to(tl.float32).to(tl.int32, bitcast=True))
    write(
        address,
        tl.int64,
        tl.where(dtype == INT64, whole, x.to(tl.int64, bitcast=True)),
        mask & wide,
    )
    write(address, tl.int32, word, mask & ~wide)


@triton.jit
def read_scalar(scalar: tl.tensor) -> tl.tensor:
    return read_number(
        read(scalar + SCALAR.address, tl.int64),
        read(scalar + SCALAR.dtype, tl.int64),
        read(scalar + SCALAR.constant, tl.float64),
    )


@triton.jit
def write_scalar(scalar: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    address = read(scalar + SCALAR.address, tl.int64)
    write_number(address, read(scalar + SCALAR.dtype, tl.int64), x, mask & (address != 0))


@triton.jit
def pointers(
    address: tl.tensor, first: tl.tensor, DTYPE: tl.constexpr, N: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    """To N elements from `first`, which are aligned to VECTOR of them."""
    BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    start = address + first * BYTES
    pointer = start.to(tl.pointer_type(DTYPE))
    if VECTOR > 1:
        # The hint is lost unless it follows the cast, in the same function.
        pointer = tl.multiple_of(pointer, VECTOR * BYTES)
    return pointer + tl.arange(0, N)


@triton.jit
def start_of(starts: tl.tensor, r: tl.tensor) -> tl.tensor:
    return read(starts + 4 * r, tl.int32)


@triton.jit
def row_of_chunk(starts: tl.tensor, row_count: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """The last row that starts at or before `chunk`, which passes over empty rows."""
    remaining = row_count.to(tl.int32)
    r = remaining * 0
    while remaining > 1:
        half = remaining >> 1
        r = tl.where(start_of(starts, r + half) <= chunk, r + half, r)
        remaining -= half
    return r
