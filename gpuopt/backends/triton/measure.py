"""A formula's sums over each tensor: per block, then their totals, both in a fixed order."""

import triton
import triton.language as tl

from gpuopt.backends.triton import encodings, memory, update
from gpuopt.backends.triton.formula_parts import Coefficients, penalised
from gpuopt.backends.triton.memory import ROW, SETTINGS, read, start_of
from gpuopt.backends.triton.update import Addresses


@triton.jit
def _gather(address: tl.tensor, at: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(DTYPE)) + at, live, 0)


@triton.jit
def _load_samples(
    at: Addresses, grad: tl.tensor, places: tl.tensor, live: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    weight = _gather(at.weight, places, live, V.weight)
    if V.has_master:
        w = encodings.join_master(weight, _gather(at.master, places, live, V.master))
    else:
        w = encodings.decode(weight)
    return encodings.decode(_gather(grad, places, live, V.grad)), w


@triton.jit
def _add_tiles(
    sums: tl.tuple,
    at: Addresses,
    c: Coefficients,
    grad: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    stride: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Also returns where it stopped: an unmasked tile leaves the tail."""
    FORMULA: tl.constexpr = V.update
    SUMS: tl.constexpr = V.sums
    alternative = (c.flags & memory.ALTERNATIVE) != 0
    while first + (1 if T.masked else T.size) <= end:
        count = end - first
        live = tl.arange(0, T.size) < (tl.minimum(count, T.size) if T.masked else T.size)
        if V.first_slot > 0 and T.masked:
            g, w = _load_samples(at, grad, (first + tl.arange(0, T.size)) * stride, live, V)
        else:
            g = update.load_values(grad, first, count, V.grad, V, T)
            w = update.load_weight(at, first, count, V, T)
        state = update.load_state(at, c, first, count, V, T)
        _, fresh, terms = FORMULA(penalised(w, g, c, V), w, state, c.own, alternative, V)
        added: tl.tuple = ()
        for k in tl.static_range(SUMS):
            added += (sums[k] + tl.where(live, terms[k], 0.0),)
        sums = added
        if V.first_slot > 0:
            drawn = encodings.draw(update.counters_from(first, c, T), g)
            noise = encodings.noise(drawn, 1 + memory.STATISTICS)
            update.store(
                at.slots[0], first, count, encodings.encode(fresh[0], V.state, noise), V.state, T
            )
            if alternative:  # The first step keeps the weight, which needs no rounding.
                update.store(
                    at.slots[1], first, count, encodings.encode(w, V.state, noise), V.state, T
                )
        first += T.size
    return sums, first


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
    first, size = block * memory.MEASURED_ELEMENTS, read(row + ROW.size, tl.int64)
    at, c = update.read_addresses(row, ready, first, V), update.read_coefficients(ready, V.real)
    grad = read(row + ROW.grad, tl.int64)
    stride = read(row + ROW.width, tl.int64) if V.first_slot > 0 else tl.full((), 1, tl.int64)
    end = tl.minimum(first + memory.MEASURED_ELEMENTS, (size + stride - 1) // stride)
    end = tl.where((c.flags & memory.SKIP) == 0, end, first)
    ALIGNED: tl.constexpr = memory.WRITTEN_ALIGNED + memory.GRAD_ALIGNED
    is_aligned = ((read(row + ROW.flags, tl.int32) & ALIGNED) == ALIGNED) & (stride == 1)
    WIDE: tl.constexpr = V.wide_tile
    MASKED: tl.constexpr = V.masked_wide_tile
    SUMS: tl.constexpr = V.sums
    sums: tl.tuple = ()
    for _ in tl.static_range(SUMS):
        sums += (tl.full((WIDE.size,), 0, V.real),)
    aligned_end = tl.where(is_aligned, end, first)
    sums, first = _add_tiles(sums, at, c, grad, first, aligned_end, stride, V, WIDE)
    sums, first = _add_tiles(sums, at, c, grad, first, end, stride, V, MASKED)
    out = partials + tl.program_id(0).to(tl.int64) * (8 * memory.MAX_SUMS)
    for k in tl.static_range(memory.MAX_SUMS):
        total = tl.sum(sums[k].to(tl.float64), axis=0) if k < SUMS else tl.full((), 0, tl.float64)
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
