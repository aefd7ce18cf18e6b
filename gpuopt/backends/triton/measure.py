"""A formula's sums over each tensor: per block, then their totals, both in a fixed order."""

import triton
import triton.language as tl

from gpuopt.backends.triton import memory, update
from gpuopt.backends.triton.formula_parts import Coefficients
from gpuopt.backends.triton.memory import ROW, SETTINGS, read, start_of
from gpuopt.backends.triton.update import Addresses


@triton.jit
def _add_tiles(
    sums: tl.tuple,
    at: Addresses,
    c: Coefficients,
    grad: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Also returns where it stopped: an unmasked tile leaves the tail."""
    FORMULA: tl.constexpr = V.update
    s0, s1, s2, s3, s4 = sums
    while first + (1 if T.masked else T.size) <= end:
        count = end - first
        g = update.load_values(grad, first, count, V.grad, V, T) * c.grad_factor
        w = update.load_weight(at, first, count, V, T)
        state = update.load_state(at, first, count, V, T)
        _, _, terms = FORMULA(g, w, state, c.own, (c.flags & memory.ALTERNATIVE) != 0, V)
        live = tl.arange(0, T.size) < (tl.minimum(count, T.size) if T.masked else T.size)
        s0 += tl.where(live, terms[0], 0.0)
        s1 += tl.where(live, terms[1], 0.0)
        s2 += tl.where(live, terms[2], 0.0)
        s3 += tl.where(live, terms[3], 0.0)
        s4 += tl.where(live, terms[4], 0.0)
        first += T.size
    return (s0, s1, s2, s3, s4), first


@triton.jit(do_not_specialize=range(5))
def measure(
    rows: tl.int64,
    starts: tl.int64,
    prepared: tl.int64,
    row_count: tl.int64,
    partials: tl.int64,
    V: tl.constexpr,
) -> None:
    """An element adds to the same sum whatever its alignment, which therefore cannot show."""
    row, ready, block = update.locate(rows, starts, prepared, row_count)
    at, c = update.read_addresses(row), update.read_coefficients(ready, V.real)
    grad = read(row + ROW.grad, tl.int64)
    alignment = read(row + ROW.flags, tl.int32) & (memory.WRITTEN_ALIGNED + memory.GRAD_ALIGNED)
    first = block * memory.MEASURED_ELEMENTS
    end = tl.minimum(first + memory.MEASURED_ELEMENTS, read(row + ROW.size, tl.int64))
    end = tl.where((c.flags & memory.SKIP) == 0, end, first)
    aligned_end = tl.where(alignment == memory.WRITTEN_ALIGNED + memory.GRAD_ALIGNED, end, first)
    WIDE: tl.constexpr = V.wide_tile
    MASKED: tl.constexpr = V.masked_wide_tile
    zeros = tl.full((WIDE.size,), 0, V.real)
    sums = zeros, zeros, zeros, zeros, zeros
    sums, first = _add_tiles(sums, at, c, grad, first, aligned_end, V, WIDE)
    sums, first = _add_tiles(sums, at, c, grad, first, end, V, MASKED)
    out = partials + tl.program_id(0).to(tl.int64) * (8 * memory.MAX_SUMS)
    for k in tl.static_range(memory.MAX_SUMS):
        total = tl.sum(sums[k].to(tl.float64), axis=0)
        tl.store((out + 8 * k).to(tl.pointer_type(tl.float64)), total)


@triton.jit(do_not_specialize=range(5))
def total_sums(
    rows: tl.int64,
    starts: tl.int64,
    partials: tl.int64,
    settings: tl.int64,
    unused: tl.int64,
    V: tl.constexpr,
) -> None:
    """A block takes a tensor."""
    N: tl.constexpr = V.threads
    r, starts = tl.program_id(0).to(tl.int64), starts.to(tl.int64)
    row, end = rows + r * ROW.bytes, start_of(starts, r + 1).to(tl.int64)
    position = read(row + ROW.position, tl.int32).to(tl.int64)
    out = read(settings.to(tl.int64) + SETTINGS.sums, tl.int64) + position * memory.TOTALS_BYTES
    for k in tl.static_range(memory.MAX_SUMS):
        sums, first = tl.zeros((N,), tl.float64), start_of(starts, r).to(tl.int64)
        while first < end:
            blocks = first + tl.arange(0, N)
            at = (partials + 8 * (blocks * memory.MAX_SUMS + k)).to(tl.pointer_type(tl.float64))
            sums += tl.load(at, blocks < end, 0)
            first += N
        tl.store((out + 8 * k).to(tl.pointer_type(tl.float64)), tl.sum(sums, axis=0))
    size = read(row + ROW.size, tl.int64).to(tl.float64)
    tl.store((out + 8 * memory.MAX_SUMS).to(tl.pointer_type(tl.float64)), size)
