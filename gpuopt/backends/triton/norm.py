"""The gradients' norm: a partial sum per block, then their total, both in a fixed order."""

import triton
import triton.language as tl

from gpuopt.backends.triton import encodings, memory, sparse
from gpuopt.backends.triton.memory import ROW, SETTINGS, pointers, read, start_of


@triton.jit
def _add_squares(sums: tl.tensor, x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float64)
    return tl.fma(wide * weight, wide, sums)


@triton.jit
def _add_dense(
    sums: tl.tensor, row: tl.tensor, first: tl.tensor, end: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """An element adds to the same sum whatever its alignment, which therefore cannot show."""
    N: tl.constexpr = sums.shape[0]
    grad, weight = read(row + ROW.grad, tl.int64), read(row + ROW.norm_weight, tl.float64)
    while (first + N <= end) & (grad % 16 == 0):
        x = tl.load(pointers(grad, first, V.grad, N, 128 // V.grad.primitive_bitwidth))
        sums = _add_squares(sums, encodings.decode(x), weight)
        first += N
    while first < end:
        live = tl.arange(0, N) < tl.minimum(end - first, N).to(tl.int32)
        x = tl.load(pointers(grad, first, V.grad, N, 1), live, 0)
        sums = _add_squares(sums, encodings.decode(x), weight)
        first += N
    return sums


@triton.jit
def _add_sparse(
    sums: tl.tensor, row: tl.tensor, chunk: tl.tensor, last: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    weight = read(row + ROW.norm_weight, tl.float64)
    while chunk < last:
        _, begin, end, width = sparse.find_run(row, chunk, V.traversal == memory.EVERY_ROW)
        column = tl.where(begin < end, 0, width)
        while column < width:
            sums = _add_squares(sums, sparse.sum_of_run(row, begin, end, width, column, V), weight)
            column += V.threads
        chunk += 1
    return sums


@triton.jit(do_not_specialize=range(5))
def partial_norms(
    rows: tl.int64,
    starts: tl.int64,
    partials: tl.int64,
    row_count: tl.int64,
    chunk_size: tl.int64,
    V: tl.constexpr,
) -> None:
    """Each block takes an equal run of one tensor's chunks."""
    starts, block = starts.to(tl.int64), tl.program_id(0).to(tl.int64)
    r = memory.row_of_chunk(starts, row_count, block).to(tl.int64)
    row = rows + r * ROW.bytes
    part, parts = block - start_of(starts, r), start_of(starts, r + 1) - start_of(starts, r)
    size = read(row + ROW.size, tl.int64)
    if V.traversal == memory.DENSE:
        chunks = (size + chunk_size - 1) // chunk_size
    elif V.traversal == memory.EVERY_ROW:
        chunks = size // read(row + ROW.width, tl.int64)
    else:
        chunks = read(row + ROW.entries, tl.int32).to(tl.int64)
    begin, end = chunks * part // parts, chunks * (part + 1) // parts
    if V.traversal == memory.DENSE:
        sums = tl.full((16 * V.threads,), 0, tl.float64)
        sums = _add_dense(sums, row, begin * chunk_size, tl.minimum(end * chunk_size, size), V)
    else:
        sums = _add_sparse(tl.full((V.threads,), 0, tl.float64), row, begin, end, V)
    tl.store((partials + 8 * block).to(tl.pointer_type(tl.float64)), tl.sum(sums, axis=0))


@triton.jit(do_not_specialize=range(5))
def total_norm(
    partials: tl.int64,
    settings: tl.int64,
    count: tl.int64,
    unused: tl.int64,
    also_unused: tl.int64,
    V: tl.constexpr,
) -> None:
    N: tl.constexpr = 8 * V.threads
    settings, first = settings.to(tl.int64), count.to(tl.int64) * 0
    sums = tl.zeros((N,), tl.float64)
    while first < count:
        sums += tl.load(
            pointers(partials, first, tl.float64, N, 1), first + tl.arange(0, N) < count, 0
        )
        first += N
    norm = tl.sqrt(tl.sum(sums, axis=0)) / memory.read_scalar(settings + SETTINGS.grad_scale)
    memory.write_scalar(settings + SETTINGS.norm, norm, count >= 0)
