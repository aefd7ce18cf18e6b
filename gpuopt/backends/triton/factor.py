"""The sweeps that advance factored statistics, as in kernels/cuda/factors.cuh."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuopt.backends.triton import encodings, factors, memory, update
from gpuopt.backends.triton.memory import PREPARED, ROW, read
from gpuopt.spec import table

RUN_ROWS, NARROW_WIDTH = tl.constexpr(table.RUN_ROWS), tl.constexpr(table.NARROW_WIDTH)
TOTAL_COLUMNS, SUMMED_COLUMNS = map(tl.constexpr, (table.TOTAL_COLUMNS, table.SUMMED_COLUMNS))
LEADS_ROWS = tl.constexpr(int(table.RowFlag.LEADS_ROWS))


class Stack(NamedTuple):
    """One tensor's matrices, and this step's coefficients for them."""

    row: tl.tensor
    height: tl.tensor
    width: tl.tensor
    runs: tl.tensor  # Of one matrix.
    partials: tl.tensor
    grad_factor: tl.tensor
    gain: tl.tensor
    eps: tl.tensor


@triton.jit
def _stack(row: tl.tensor, prepared: tl.tensor, REAL: tl.constexpr) -> Stack:
    c, height = update.read_coefficients(prepared, REAL), read(row + ROW.height, tl.int32)
    scratch = read(prepared + PREPARED.scratch, tl.int64).to(tl.pointer_type(REAL))
    return Stack(
        row,
        height.to(tl.int64),
        read(row + ROW.width, tl.int64),
        tl.cdiv(height, RUN_ROWS).to(tl.int64),
        scratch + read(row + ROW.matrices, tl.int32),
        c.grad_factor,
        c.own[0],
        c.own[1],
    )


@triton.jit
def _is_live(prepared: tl.tensor) -> tl.tensor:
    return (read(prepared + PREPARED.flags, tl.int32) & memory.SKIP) == 0


@triton.jit
def _first_row(s: Stack, run: tl.tensor) -> tl.tensor:
    return run // s.runs * s.height + run % s.runs * RUN_ROWS


@triton.jit
def _state(row: tl.tensor, K: tl.constexpr, REAL: tl.constexpr) -> tl.tuple:
    """Of the rows if K is 0, and else of the columns: the old values, and where the new ones go."""
    old = read(row + ROW.slots + 8 * (memory.STATISTICS + K), tl.int64)
    fresh = read(row + ROW.fresh + 8 * K, tl.int64)
    return old.to(tl.pointer_type(REAL)), fresh.to(tl.pointer_type(REAL))


@triton.jit
def _set(
    s: Stack, K: tl.constexpr, at: tl.tensor, sums: tl.tensor, live: tl.tensor, is_first: tl.tensor
) -> None:
    """Later parts of a sum add to what its first one left."""
    old, fresh = _state(s.row, K, sums.dtype)
    length = read(s.row + ROW.whole_width - 4 * K, tl.int32).to(sums.dtype)
    leads = (read(s.row + ROW.flags, tl.int32) & (LEADS_ROWS << K)) != 0
    x = tl.load(tl.where(is_first, old, fresh) + at, live, 0)
    x = tl.where(is_first, tl.where(leads, (x - s.gain * x) + s.gain * s.eps, 0.0), x)
    tl.debug_barrier()  # The compiler may have several threads read one value.
    tl.store(fresh + at, x + s.gain / length * sums, live)


@triton.jit
def _add_to_columns(
    s: Stack, at: tl.tensor, sums: tl.tensor, live: tl.tensor, is_first: tl.tensor
) -> None:
    """A matrix of one run needs no totals."""
    if s.runs > 1:
        earlier = tl.load(s.partials + at, factors.only_if(live, ~is_first), 0)
        tl.debug_barrier()
        tl.store(s.partials + at, earlier + sums, live)
    else:
        _set(s, 1, at, sums, live, is_first)


@triton.jit
def _squares(s: Stack, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    g = encodings.decode(tl.load(at, live, 0)) * s.grad_factor
    return g * g


@triton.jit
def _factor_narrow(
    s: Stack, grad: tl.tensor, first_run: tl.tensor, last_run: tl.tensor, V: tl.constexpr
) -> None:
    """A thread sums a row, and then a run's column. The second reading finds the first's cache."""
    N: tl.constexpr = V.threads
    first, always = _first_row(s, first_run), first_run >= 0
    rows, width = (_first_row(s, last_run) - first).to(tl.int32), s.width.to(tl.int32)
    grad += first * s.width
    depth = read(s.row + ROW.depth, tl.int32)
    for top in range(0, rows * depth, N):
        r, sums = top + tl.arange(0, N), tl.zeros((N,), V.real)
        head, live = r // depth * width + r % depth, r < rows * depth
        for k in tl.range(0, width // depth, loop_unroll_factor=4):
            sums += _squares(s, grad + (head + k * depth), live)
        _set(s, 0, first * depth + r, sums, live, always)
    has_columns = read(s.row + ROW.fresh + 8, tl.int64) != 0
    items = tl.where(has_columns, (last_run - first_run).to(tl.int32) * width, 0)
    runs, height, lead = (
        s.runs.to(tl.int32),
        s.height.to(tl.int32),
        (first_run % s.runs).to(tl.int32),
    )
    for done in range(0, items, N):
        item, sums = done + tl.arange(0, N), tl.zeros((N,), V.real)
        run = lead + item // width
        tops = run % runs * RUN_ROWS
        start = (run // runs * height + tops - lead * RUN_ROWS) * width + item % width
        for k in tl.range(0, tl.minimum(height, RUN_ROWS), loop_unroll_factor=4):
            sums += _squares(s, grad + (start + k * width), (item < items) & (tops + k < height))
        _add_to_columns(s, first_run * s.width + item, sums, item < items, always)


@triton.jit
def _factor_wide(s: Stack, grad: tl.tensor, run: tl.tensor, V: tl.constexpr) -> None:
    """Neighbouring threads take neighbouring columns of some rows, and keep a sum for each row."""
    N: tl.constexpr = V.threads
    ROWS: tl.constexpr = 512 // V.real.primitive_bitwidth
    top, end, width = _first_row(s, run), _first_row(s, run + 1), s.width.to(tl.int32)
    for first in range(top, end, ROWS):
        rows, totals = first + tl.arange(0, ROWS), tl.zeros((ROWS,), tl.float64)
        for part in range(0, width, SUMMED_COLUMNS):
            sums = tl.zeros((ROWS, N), V.real)
            for left in range(part, tl.minimum(part + SUMMED_COLUMNS, width), N):
                columns = left + tl.arange(0, N)
                live = (rows < end)[:, None] & (columns < width)[None, :]
                squares = _squares(s, grad + (rows * s.width)[:, None] + columns[None, :], live)
                sums += squares
                at = run * s.width + columns
                _add_to_columns(s, at, tl.sum(squares, axis=0), columns < width, first == top)
            totals += tl.sum(sums, axis=1).to(tl.float64)
        _set(s, 0, rows, totals.to(V.real), rows < end, run >= 0)


@triton.jit(do_not_specialize=range(5))
def factor(
    rows: tl.int64,
    starts: tl.int64,
    prepared: tl.int64,
    row_count: tl.int64,
    unused: tl.int64,
    V: tl.constexpr,
) -> None:
    row, ready, block = update.locate(rows, starts, prepared, row_count)
    s, grad = _stack(row, ready, V.real), read(row + ROW.grad, tl.int64).to(tl.pointer_type(V.grad))
    of_block = tl.maximum(memory.MEASURED_ELEMENTS // (tl.minimum(s.height, RUN_ROWS) * s.width), 1)
    first = block * of_block
    last = tl.minimum(first + of_block, s.runs * read(row + ROW.matrices, tl.int32))
    if _is_live(ready):
        if s.width <= NARROW_WIDTH * read(row + ROW.depth, tl.int32).to(tl.int64):
            _factor_narrow(s, grad, first, last, V)
        else:
            for run in range(first, last):
                _factor_wide(s, grad, run, V)


@triton.jit(do_not_specialize=range(5))
def total_factors(
    rows: tl.int64,
    starts: tl.int64,
    prepared: tl.int64,
    row_count: tl.int64,
    unused: tl.int64,
    V: tl.constexpr,
) -> None:
    """A matrix has blocks that add up its runs' columns, and then one for the mean of its rows."""
    row, ready, block = update.locate(rows, starts, prepared, row_count)
    s = _stack(row, ready, V.real)
    parts = tl.where(s.runs > 1, tl.cdiv(s.width, TOTAL_COLUMNS), 0)
    matrix, part = block // (parts + 1), block % (parts + 1)
    each, sums = tl.arange(0, TOTAL_COLUMNS), tl.zeros((TOTAL_COLUMNS,), tl.float64)
    if _is_live(ready):
        if part == parts:
            _, fresh = _state(row, 0, V.real)
            for top in tl.range(0, s.height, TOTAL_COLUMNS, loop_unroll_factor=4):
                at = fresh + matrix * s.height + top + each
                sums += tl.load(at, top + each < s.height, 0).to(tl.float64)
            mean = tl.sum(sums, axis=0) / read(row + ROW.whole_height, tl.int32).to(tl.float64)
            means = factors.means_of(row, ready).to(tl.pointer_type(V.real))
            tl.store(means + matrix, mean.to(V.real))
        else:
            columns = part * TOTAL_COLUMNS + each
            live = columns < s.width
            for run in tl.range(matrix * s.runs, (matrix + 1) * s.runs, loop_unroll_factor=4):
                sums += tl.load(s.partials + run * s.width + columns, live, 0).to(tl.float64)
            _set(s, 1, matrix * s.width + columns, sums.to(V.real), live, block >= 0)


@triton.jit(do_not_specialize=range(5))
def keep_factors(
    rows: tl.int64,
    starts: tl.int64,
    prepared: tl.int64,
    row_count: tl.int64,
    unused: tl.int64,
    V: tl.constexpr,
) -> None:
    """A block takes a tensor, and copies into its state what the ranks have summed."""
    N: tl.constexpr = V.threads
    row, ready, _ = update.locate(rows, starts, prepared, row_count)
    s = _stack(row, ready, V.real)
    for k in tl.static_range(2):
        state, fresh = _state(row, k, V.real)
        count = read(row + ROW.matrices, tl.int32) * (s.width if k else s.height)
        is_apart = state.to(tl.int64) != fresh.to(tl.int64)
        for first in range(0, tl.where(is_apart & _is_live(ready), count, 0), N):
            at = first + tl.arange(0, N)
            tl.store(state + at, tl.load(fresh + at, at < count), at < count)
