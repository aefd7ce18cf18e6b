"""The single pass: decode, apply the rule, encode. `V` is a `Static` from this package."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuopt.backends.triton import formats, memory, rules, sparse
from gpuopt.backends.triton.memory import pointers, read
from gpuopt.backends.triton.rules import Coefficients


class Addresses(NamedTuple):
    weight: tl.tensor
    master: tl.tensor
    slot0: tl.tensor
    slot1: tl.tensor
    slot2: tl.tensor
    scales0: tl.tensor
    scales1: tl.tensor


@triton.jit
def _read_addresses(row: tl.tensor) -> Addresses:
    return Addresses(
        read(row + memory.WEIGHT, tl.int64),
        read(row + memory.MASTER, tl.int64),
        read(row + memory.SLOTS, tl.int64),
        read(row + memory.SLOTS + 8, tl.int64),
        read(row + memory.SLOTS + 16, tl.int64),
        read(row + memory.SCALES, tl.int64),
        read(row + memory.SCALES + 8, tl.int64),
    )


@triton.jit
def _read_coefficients(prepared: tl.tensor, REAL: tl.constexpr) -> Coefficients:
    c = (prepared + (memory.WIDE if REAL == tl.float64 else 0)).to(tl.pointer_type(REAL))  # noqa: SIM300
    return Coefficients(
        tl.load(c),
        tl.load(c + 1),
        tl.load(c + 2),
        tl.load(c + 3),
        tl.load(c + 4),
        tl.load(c + 5),
        tl.load(c + 6),
        tl.load(c + 7),
        tl.load(c + 8),
        tl.load(c + 9),
        read(prepared + memory.KEY, tl.uint32),
        read(prepared + memory.FLAGS, tl.int32),
    )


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
def _store(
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
    tl.store(at, formats.repeat(scales.to(tl.uint8), HOLDERS), live)


@triton.jit
def _load_slot(
    K: tl.constexpr,
    slot: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    if V.slots <= K:
        return tl.full((T.size,), 0, V.real)
    elif V.state == tl.uint8:
        codes = _load(slot, first, count, tl.uint8, T)
        return formats.decode_8bit(
            codes, _load(scales, first >> 5, count, tl.uint8, T, 32), V.signed_slots >> K & 1
        )
    else:
        return formats.decode(_load(slot, first, count, V.state, T))


@triton.jit
def _store_slot(
    K: tl.constexpr,
    slot: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    drawn: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    if V.slots > K:
        random = formats.noise(drawn, 1 + K)
        if V.state == tl.uint8:
            codes, block_scales = formats.encode_8bit(x, random, V.signed_slots >> K & 1)
            _store(slot, first, count, codes, tl.uint8, T)
            _store_scales(scales, first, count, block_scales, T)
        else:
            _store(slot, first, count, formats.encode(x, V.state, random), V.state, T)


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
    weight = _load(at.weight, first, count, V.weight, T)
    if V.has_master:
        w = formats.join_master(weight, _load(at.master, first, count, V.master, T))
    else:
        w = formats.decode(weight)
    s0 = _load_slot(0, at.slot0, at.scales0, first, count, V, T)
    s1 = _load_slot(1, at.slot1, at.scales1, first, count, V, T)
    s2 = _load_slot(2, at.slot2, at.scales1, first, count, V, T)

    w, s0, s1, s2 = rules.apply_rule(w, g, s0, s1, s2, c, V)

    counters = tl.arange(0, T.size).to(tl.uint32) * formats.INDEX_STRIDE
    drawn = formats.draw(counters + (first.to(tl.uint32) * formats.INDEX_STRIDE + c.key), g)
    if V.has_master:
        rounded, master = formats.split_master(w, V.weight)
        _store(at.master, first, count, master, V.master, T)
    else:
        rounded = formats.encode(w, V.weight, formats.noise(drawn, 0))
    _store(at.weight, first, count, rounded, V.weight, T)
    _store_slot(0, at.slot0, at.scales0, first, count, s0, drawn, V, T)
    _store_slot(1, at.slot1, at.scales1, first, count, s1, drawn, V, T)
    _store_slot(2, at.slot2, at.scales1, first, count, s2, drawn, V, T)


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
        g = formats.decode(_load(grad, first, end - first, V.grad, GRAD_TILE))
        _update_tile(at, c, g, first, end - first, V, T)
        first += T.size
    return first


@triton.jit
def _locate(
    rows: tl.tensor, starts: tl.tensor, prepared: tl.tensor, row_count: tl.tensor
) -> tuple[tl.tensor, ...]:
    """This block's Row and Prepared, and its chunk within the row."""
    starts = starts.to(tl.int64)
    r = memory.row_of_chunk(starts, row_count, tl.program_id(0))
    chunk = (tl.program_id(0) - memory.start_of(starts, r)).to(tl.int64)
    return (
        rows + r.to(tl.int64) * memory.ROW_BYTES,
        prepared + r.to(tl.int64) * memory.PREPARED_BYTES,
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
    row, ready, chunk = _locate(rows, starts, prepared, row_count)
    at, c = _read_addresses(row), _read_coefficients(ready, V.real)
    grad, alignment = read(row + memory.GRAD, tl.int64), read(row + memory.ROW_FLAGS, tl.int32)
    first = chunk * chunk_size
    end = tl.minimum(first + chunk_size, read(row + memory.SIZE, tl.int64))
    # Triton 3.6 passes an object on only once it is named as a constexpr.
    WIDE: tl.constexpr = V.wide_tile
    MISALIGNED: tl.constexpr = V.misaligned_tile
    MASKED: tl.constexpr = V.masked_tile
    if (c.flags & memory.SKIP) == 0:
        if alignment == memory.WRITTEN_ALIGNED + memory.GRAD_ALIGNED:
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
    row, ready, chunk = _locate(rows, starts, prepared, row_count)
    at, c = _read_addresses(row), _read_coefficients(ready, V.real)
    target, begin, end, width = sparse.find_run(row, chunk, V.rule == rules.MOMENTUM)
    column = tl.where((c.flags & memory.SKIP) == 0, 0, width)
    ROW: tl.constexpr = V.row_tile
    while column < width:
        g = sparse.sum_of_run(row, begin, end, width, column, V)
        _update_tile(at, c, g, target * width + column, width - column, V, ROW)
        column += V.threads
