"""From a sparse gradient's keys to a table row, as in kernels/traversal.h."""

import triton
import triton.language as tl

from gpuopt.backends.triton import encodings, memory
from gpuopt.backends.triton.memory import ROW, read


@triton.jit
def _table_row(keys: tl.tensor, k: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """-1 outside the keys."""
    return tl.load(keys.to(tl.pointer_type(tl.int64)) + k, (k >= 0) & (k < entries), -1) >> 32


@triton.jit
def find_run(row: tl.tensor, chunk: tl.tensor, EVERY_ROW: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The keys [begin, end) of a table row, and its width: zero if the chunk has nothing to do."""
    keys, entries = read(row + ROW.keys, tl.int64), read(row + ROW.entries, tl.int32).to(tl.int64)
    width = read(row + ROW.width, tl.int64)
    if EVERY_ROW:
        target, begin, end = chunk, chunk * 0, entries
        while begin < end:
            middle = (begin + end) >> 1
            before = _table_row(keys, middle, entries) < chunk
            begin, end = tl.where(before, middle + 1, begin), tl.where(before, end, middle)
    else:
        target, begin, end = _table_row(keys, chunk, entries), chunk, chunk
        in_table = (target >= 0) & (target * width < read(row + ROW.size, tl.int64))
        width = tl.where(in_table & (_table_row(keys, chunk - 1, entries) != target), width, 0)
    while (width > 0) & (_table_row(keys, end, entries) == target):
        end += 1
    return target, begin, end, width


@triton.jit
def sum_of_run(
    row: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    width: tl.tensor,
    column: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """One tile of the sum of a run's gradient rows, in key order."""
    keys, values = read(row + ROW.keys, tl.int64), read(row + ROW.grad, tl.int64)
    live = tl.arange(0, V.threads) < width - column
    total = tl.full((V.threads,), 0, V.real)
    k = begin
    while k < end:
        first = (read(keys + 8 * k, tl.int64) & 0x7FFFFFFF) * width + column
        total += encodings.decode(
            tl.load(memory.pointers(values, first, V.grad, V.threads, 1), live, 0)
        )
        k += 1
    return total
