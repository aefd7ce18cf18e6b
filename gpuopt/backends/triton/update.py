"""The single pass: decode, apply the rule, encode. `V` is an `UpdateConstants` from launch.py."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuopt.backends.triton import encodings, factors, memory, packed, sparse
from gpuopt.backends.triton.formula_parts import Coefficients, apply
from gpuopt.backends.triton.memory import PREPARED, ROW, pointers, read


class Addresses(NamedTuple):
    weight: tl.tensor
    master: tl.tensor
    slots: tl.tuple
    scales: tl.tuple
    factors: tl.tuple  # Empty, unless the formula is factored.


@triton.jit
def _read_each(address: tl.tensor, DTYPE: tl.constexpr, N: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for k in tl.static_range(N):
        values += (read(address + k * (DTYPE.primitive_bitwidth // 8), DTYPE),)
    return values


@triton.jit
def read_addresses(
    row: tl.tensor, prepared: tl.tensor, first: tl.tensor, V: tl.constexpr
) -> Addresses:
    found = (factors.find(row, prepared, first, V.real),) if V.is_factored else ()
    return Addresses(
        read(row + ROW.weight, tl.int64),
        read(row + ROW.master, tl.int64),
        _read_each(row + ROW.slots + 8 * V.first_slot, tl.int64, memory.MAX_SLOTS - V.first_slot),
        _read_each(row + ROW.scales, tl.int64, memory.MAX_SCALED_SLOTS),
        found,
    )


@triton.jit
def read_coefficients(prepared: tl.tensor, REAL: tl.constexpr) -> Coefficients:
    c = _read_each(prepared, REAL, memory.SHARED_COEFFICIENTS + memory.OWN_COEFFICIENTS)
    grad_factor, l2, shrink, rate = c[:4]
    key, flags = read(prepared + PREPARED.key, tl.uint32), read(prepared + PREPARED.flags, tl.int32)
    return Coefficients(grad_factor, l2, shrink, rate, c[4:], key, flags)


@triton.jit
def _mask(count: tl.tensor, N: tl.constexpr, PER: tl.constexpr) -> tl.tensor:
    """Which of N items, each PER elements long, begin within `count` elements."""
    return tl.arange(0, N) * PER < tl.minimum(count, N * PER).to(tl.int32)


@triton.jit
def _load(
    address: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    T: tl.constexpr,
    PER: tl.constexpr = 1,
) -> tl.tensor:
    at = pointers(address, first, DTYPE, T.size // PER, T.vector if PER == 1 else 1)
    POLICY: tl.constexpr = T.eviction if PER == 1 else ""
    if T.masked:
        return tl.load(at, _mask(count, T.size // PER, PER), 0, eviction_policy=POLICY)
    else:
        return tl.load(at, eviction_policy=POLICY)


@triton.jit
def store(
    address: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    DTYPE: tl.constexpr,
    T: tl.constexpr,
) -> None:
    at = pointers(address, first, DTYPE, T.size, T.vector)
    if T.masked:
        tl.store(at, x.to(DTYPE), _mask(count, T.size, 1), eviction_policy=T.eviction)
    else:
        tl.store(at, x.to(DTYPE), eviction_policy=T.eviction)


@triton.jit
def _store_scales(
    address: tl.tensor, first: tl.tensor, count: tl.tensor, scales: tl.tensor, T: tl.constexpr
) -> None:
    """One copy per holder of the block matches their layout, which avoids shared memory."""
    HOLDERS: tl.constexpr = 32 // T.vector
    holder = tl.arange(0, T.size // T.vector)
    live = holder % HOLDERS == 0
    if T.masked:
        live &= _mask(count, T.size // T.vector, T.vector)
    at = (address + (first >> 5)).to(tl.pointer_type(tl.uint8)) + holder // HOLDERS
    tl.store(at, encodings.repeat(scales.to(tl.uint8), HOLDERS), live)


@triton.jit
def _decode(stored: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.is_usual and stored.dtype == tl.uint16:
        return packed.decode_bf16(stored)
    else:
        return encodings.decode(stored)


@triton.jit
def _encode(x: tl.tensor, DTYPE: tl.constexpr, noise: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.is_usual and DTYPE == tl.uint16:  # noqa: SIM300
        return packed.round_bf16(x, noise)
    else:
        return encodings.encode(x, DTYPE, noise)


@triton.jit
def load_values(
    address: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    V: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    return _decode(_load(address, first, count, DTYPE, T), V)


@triton.jit
def load_weight(
    at: Addresses, first: tl.tensor, count: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    if V.has_master:
        weight = _load(at.weight, first, count, V.weight, T)
        return encodings.join_master(weight, _load(at.master, first, count, V.master, T))
    else:
        return load_values(at.weight, first, count, V.weight, V, T)


@triton.jit
def load_state(
    at: Addresses,
    c: Coefficients,
    first: tl.tensor,
    count: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    state: tl.tuple = ()
    SLOTS: tl.constexpr = V.slots
    for k in tl.static_range(SLOTS):
        stored = _load(at.slots[k], first, count, V.state, T)
        if V.state == tl.uint8:
            scales = _load(at.scales[k], first >> 5, count, tl.uint8, T, 32)
            if V.is_usual:
                state += (packed.decode_8bit(stored, scales, V.codings >> 2 * k & 3),)
            else:
                state += (encodings.decode_8bit(stored, scales, V.codings >> 2 * k & 3),)
        else:
            state += (_decode(stored, V),)
    if V.is_factored:
        state += (factors.load(at.factors[0], c.own, first, count, V, T),)
    return state


@triton.jit
def _store_state(
    at: Addresses,
    first: tl.tensor,
    count: tl.tensor,
    state: tl.tuple,
    drawn: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    SLOTS: tl.constexpr = V.slots
    if V.state == tl.uint8 and V.has_moments and not V.is_usual:
        state = encodings.mean_to_encode(state[0], state[1]), state[1]
    for k in tl.static_range(SLOTS):
        noise = encodings.noise(drawn, 1 + k)
        if V.state == tl.uint8:
            if V.is_usual and V.has_moments and k == 0:
                codes, scales = packed.encode_8bit(state[0], noise, True, state[1])
            elif V.is_usual:
                codes, scales = packed.encode_8bit(state[k], noise, V.codings >> 2 * k & 3)
            else:
                codes, scales = encodings.encode_8bit(state[k], noise, V.codings >> 2 * k & 3)
            store(at.slots[k], first, count, codes, tl.uint8, T)
            _store_scales(at.scales[k], first, count, scales, T)
        else:
            store(at.slots[k], first, count, _encode(state[k], V.state, noise, V), V.state, T)


@triton.jit
def counters_from(first: tl.tensor, c: Coefficients, T: tl.constexpr) -> tl.tensor:
    counters = tl.arange(0, T.size).to(tl.uint32) * encodings.INDEX_STRIDE
    return counters + (first.to(tl.uint32) * encodings.INDEX_STRIDE + c.key)


@triton.jit
def _update_tile(
    at: Addresses,
    c: Coefficients,
    g: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Updates T.size elements from `first`, or `count` of them in a masked tile."""
    w = load_weight(at, first, count, V, T)
    counters = counters_from(first, c, T)
    if V.weight.primitive_bitwidth == 16 and not V.has_master:
        counters += encodings.salt_of(w)
    w, state = apply(w, g, load_state(at, c, first, count, V, T), c, V)

    drawn = encodings.draw(counters, g)
    if V.has_master:
        rounded, master = encodings.split_master(w, V.weight)
        store(at.master, first, count, master, V.master, T)
    else:
        rounded = _encode(w, V.weight, encodings.noise(drawn, 0), V)
    store(at.weight, first, count, rounded, V.weight, T)
    _store_state(at, first, count, state, drawn, V, T)


@triton.jit
def _update_tiles(
    at: Addresses,
    c: Coefficients,
    grad: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
    GRAD_TILE: tl.constexpr,
) -> tl.tensor:
    """Returns where it stopped: an unmasked tile leaves the tail."""
    while first + (1 if T.masked else T.size) <= end:
        g = load_values(grad, first, end - first, V.grad, V, GRAD_TILE)
        _update_tile(at, c, g, first, end - first, V, T)
        first += T.size
    return first


@triton.jit
def locate(
    rows: tl.tensor, starts: tl.tensor, prepared: tl.tensor, row_count: tl.tensor
) -> tuple[tl.tensor, ...]:
    """This block's Row and Prepared, and its chunk within the row."""
    starts = starts.to(tl.int64)
    r = memory.row_of_chunk(starts, row_count, tl.program_id(0))
    chunk = (tl.program_id(0) - memory.start_of(starts, r)).to(tl.int64)
    return (
        rows + r.to(tl.int64) * ROW.bytes,
        prepared + r.to(tl.int64) * PREPARED.bytes,
        chunk,
    )


@triton.jit(do_not_specialize=range(5))
def update_dense(
    rows: tl.int64,
    starts: tl.int64,
    prepared: tl.int64,
    row_count: tl.int64,
    chunk_size: tl.int64,
    V: tl.constexpr,
) -> None:
    row, ready, chunk = locate(rows, starts, prepared, row_count)
    first = chunk * chunk_size
    at, c = read_addresses(row, ready, first, V), read_coefficients(ready, V.real)
    grad = read(row + ROW.grad, tl.int64)
    alignment = read(row + ROW.flags, tl.int32) & (memory.WRITTEN_ALIGNED + memory.GRAD_ALIGNED)
    end = tl.minimum(first + chunk_size, read(row + ROW.size, tl.int64))
    # Triton 3.6 passes an object on only once it is named as a constexpr.
    WIDE: tl.constexpr = V.wide_tile
    MISALIGNED: tl.constexpr = V.misaligned_tile
    MASKED: tl.constexpr = V.masked_tile
    if (c.flags & memory.SKIP) == 0:
        if alignment == memory.WRITTEN_ALIGNED + memory.GRAD_ALIGNED:
            if V.has_usual:
                USUAL: tl.constexpr = V.usual
                TILE: tl.constexpr = USUAL.wide_tile
                unusual = c.flags & (
                    memory.L2 + memory.ALTERNATIVE + memory.UNUSUAL_ROOT + memory.CAUTIOUS
                )
                usual_end = tl.where(unusual == 0, end, first)
                first = _update_tiles(at, c, grad, first, usual_end, USUAL, TILE, TILE)
            first = _update_tiles(at, c, grad, first, end, V, WIDE, WIDE)
        elif alignment == memory.WRITTEN_ALIGNED:
            first = _update_tiles(at, c, grad, first, end, V, WIDE, MISALIGNED)
        _update_tiles(at, c, grad, first, end, V, MASKED, MASKED)


@triton.jit(do_not_specialize=range(5))
def update_sparse(
    rows: tl.int64,
    starts: tl.int64,
    prepared: tl.int64,
    row_count: tl.int64,
    unused: tl.int64,
    V: tl.constexpr,
) -> None:
    row, ready, chunk = locate(rows, starts, prepared, row_count)
    at, c = read_addresses(row, ready, chunk, V), read_coefficients(ready, V.real)
    target, begin, end, width = sparse.find_run(row, chunk, V.traversal == memory.EVERY_ROW)
    column = tl.where((c.flags & memory.SKIP) == 0, 0, width)
    TILE: tl.constexpr = V.row_tile
    while column < width:
        g = sparse.sum_of_run(row, begin, end, width, column, V)
        _update_tile(at, c, g, target * width + column, width - column, V, TILE)
        column += V.threads
