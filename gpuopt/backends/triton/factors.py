"""An element's factor, from the statistics of its row and column. See kernels/factors.h."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuopt.backends.triton import encodings
from gpuopt.backends.triton.formula_parts import divide, sqrt
from gpuopt.backends.triton.memory import PREPARED, ROW, read
from gpuopt.spec import table

SHORT_HEIGHT = tl.constexpr(table.SHORT_HEIGHT)


class Factors(NamedTuple):
    """A tensor's, from element `origin` on. All three arrays begin at that element's matrix."""

    rows: tl.tensor
    columns: tl.tensor
    means: tl.tensor
    has_columns: tl.tensor
    has_means: tl.tensor
    height: tl.tensor
    width: tl.tensor
    depth: tl.tensor
    line: tl.tensor
    origin: tl.tensor  # The first of its line.


@triton.jit
def only_if(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """Through an integer, because the interpreter cannot broadcast a scalar comparison."""
    return tl.where(mask, tl.where(condition, 1, 0), 0) != 0


@triton.jit
def means_of(row: tl.tensor, prepared: tl.tensor) -> tl.tensor:
    """Zero if they are not stored."""
    shared, is_tall = (
        read(row + ROW.means, tl.int64),
        read(row + ROW.height, tl.int32) > SHORT_HEIGHT,
    )
    own = tl.where(is_tall, read(prepared + PREPARED.scratch, tl.int64), 0)
    return tl.where(shared != 0, shared, own)


@triton.jit
def find(row: tl.tensor, prepared: tl.tensor, first: tl.tensor, REAL: tl.constexpr) -> Factors:
    BYTES: tl.constexpr = REAL.primitive_bitwidth // 8
    height, width = read(row + ROW.height, tl.int32).to(tl.int64), read(row + ROW.width, tl.int64)
    rows, columns = read(row + ROW.fresh, tl.int64), read(row + ROW.fresh + 8, tl.int64)
    means, line = means_of(row, prepared), first // width
    matrix, depth = line // height, read(row + ROW.depth, tl.int32)
    return Factors(
        rows + matrix * height * depth * BYTES,
        columns + matrix * width * BYTES,
        means + matrix * BYTES,
        columns != 0,
        means != 0,
        height.to(tl.uint32),
        width.to(tl.uint32),
        depth.to(tl.uint32),
        (line - matrix * height).to(tl.uint32),
        line * width,
    )


@triton.jit
def _of_rows(
    f: Factors,
    offsets: tl.tensor,
    depth: tl.tensor,
    live: tl.tensor,
    least_mean: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """The factors of these elements' rows, and the indices of their columns."""
    lines = offsets // f.width
    columns, lines = offsets - lines * f.width, lines + f.line
    matrices, rows = lines // f.height, f.rows.to(tl.pointer_type(V.real)) + columns % depth
    if f.has_means:
        means = tl.load(f.means.to(tl.pointer_type(V.real)) + matrices, live, 1)
    else:
        means, k = tl.zeros(offsets.shape, V.real), f.height * 0
        while k < f.height:
            means += tl.load(rows + (matrices * f.height + k) * depth, live, 1)
            k += 1
        means = divide(means, f.height.to(V.real), V)
    roots = tl.where(f.has_columns, sqrt(tl.where(means < least_mean, least_mean, means), V), 1.0)
    return divide(
        roots, sqrt(tl.load(rows + lines * depth, live, 1), V), V
    ), matrices * f.width + columns


@triton.jit
def load(
    f: Factors, own: tl.tuple, first: tl.tensor, count: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """For a tile. Where a thread's elements share a row, they share its work."""
    least_mean, limit = own[2], own[3]
    N: tl.constexpr = T.vector
    start = (first - f.origin).to(tl.uint32)
    columns = f.columns.to(tl.pointer_type(V.real))
    is_regular = (f.width % N == 0) & (f.columns % 16 == 0) & (f.depth == 1)
    if T.vector > 1 and is_regular:
        heads = start + tl.arange(0, T.size // T.vector).to(tl.uint32) * N
        of_heads, indices = _of_rows(f, heads, 1, heads >= 0, least_mean, V)
        indices = encodings.repeat(indices, N).to(tl.int64) + tl.arange(0, T.size) % N
        squares = tl.load(tl.max_contiguous(tl.multiple_of(columns + indices, 16), N))
        of_rows = encodings.repeat(of_heads, N)
    else:
        each = tl.arange(0, T.size)
        live = each < (tl.minimum(count, T.size) if T.masked else T.size)
        of_rows, places = _of_rows(f, start + each.to(tl.uint32), f.depth, live, least_mean, V)
        squares = tl.load(columns + places, only_if(live, f.has_columns), 1)
    factors = of_rows * divide(tl.full((T.size,), 1, V.real), sqrt(squares, V), V)
    return tl.where(factors > limit, limit, factors)
