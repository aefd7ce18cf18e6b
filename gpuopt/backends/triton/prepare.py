"""The work done once per tensor, in float64, as in kernels/prepare.h. A thread takes a tensor."""

import triton
import triton.language as tl

from gpuopt.backends.triton import encodings, memory
from gpuopt.backends.triton.formula_parts import Step
from gpuopt.backends.triton.memory import GROUP, PREPARED, ROW, SETTINGS, read, read_scalar, write


@triton.jit
def _write_coefficients(
    out: tl.tensor, FIRST: tl.constexpr, values: tl.tuple, in_float64: tl.tensor, mask: tl.tensor
) -> None:
    for k in tl.static_range(len(values)):
        write(out + 4 * (FIRST + k), tl.float32, values[k], mask & (in_float64 == 0))
        write(out + 8 * (FIRST + k), tl.float64, values[k], mask & (in_float64 != 0))


@triton.jit
def _factor_and_skip(settings: tl.tensor) -> tl.tuple:
    """What unscales and clips the gradients, and the flag for a skipped step."""
    max_norm = read(settings + SETTINGS.max_norm, tl.float64)
    norm = read_scalar(settings + SETTINGS.norm)
    clips, clip = max_norm > 0, max_norm / (norm + 1e-6)
    factor = tl.where(clips & (clip < 1), clip, 1.0) / read_scalar(settings + SETTINGS.grad_scale)
    is_finite = norm - norm == 0
    skip = (read_scalar(settings + SETTINGS.found_inf) != 0) | (clips & ~is_finite)
    # As an integer, because the interpreter cannot broadcast a scalar comparison.
    return factor, tl.where(skip, memory.SKIP, 0)


@triton.jit(do_not_specialize=range(5))
def prepare(
    rows: tl.int64,
    settings: tl.int64,
    prepared: tl.int64,
    row_count: tl.int64,
    rate_bits: tl.int64,
    P: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64) * P.threads + tl.arange(0, P.threads)
    live = r < row_count
    settings = settings.to(tl.int64)
    factor, skip = _factor_and_skip(settings)
    skipped = read_scalar(settings + SETTINGS.skipped) + 1

    row = rows + tl.minimum(r, row_count - 1) * ROW.bytes
    count_at, count_dtype = read(row + ROW.count, tl.int64), read(row + ROW.count_dtype, tl.int32)
    count = memory.read_number(count_at, count_dtype, tl.zeros(r.shape, tl.float64))
    count += 1
    row_flags = read(row + ROW.flags, tl.int32)
    absorbs = (row_flags & memory.ABSORBS) != 0  # Its emit has unscaled, clipped and signed.
    if P.previews:
        writes = r < 0
    else:
        tl.debug_barrier()  # The compiler may have several threads read one count.
        writes = tl.where(live, skip, 1) == 0
        counts_skip = (skip != 0) & (tl.program_id(0) == 0)
        memory.write_scalar(settings + SETTINGS.skipped, skipped, counts_skip)

    group = settings + SETTINGS.bytes + read(row + ROW.group, tl.int32).to(tl.int64) * GROUP.bytes
    lr, decay = read_scalar(group + GROUP.lr), read_scalar(group + GROUP.weight_decay)
    passed = read(group + GROUP.lr + memory.SCALAR.constant, tl.float64) < 0
    lr = tl.where(passed, rate_bits.to(tl.int64).to(tl.float64, bitcast=True), lr)
    numbers: tl.tuple = ()
    for k in tl.static_range(memory.MAX_NUMBERS):
        numbers += (read_scalar(group + GROUP.numbers + k * memory.SCALAR.bytes),)
    options = read(group + GROUP.flags, tl.int32)
    decoupled = (options & memory.DECOUPLED_DECAY) != 0
    l2, shrink = tl.where(decoupled, 0.0, decay), tl.where(decoupled, 1 - lr * decay, 1.0)
    grad_factor = tl.where((options & memory.MAXIMIZE) != 0, factor * -1, factor)
    grad_factor = tl.where(absorbs, 1.0, grad_factor)
    if P.previews:
        totals = r * 0
    else:
        position = read(row + ROW.position, tl.int32).to(tl.int64)
        totals = read(settings + SETTINGS.sums, tl.int64) + position * memory.TOTALS_BYTES
    sparse, in_float64 = row_flags & memory.SPARSE, row_flags & memory.IN_FLOAT64
    step = Step(count, lr, sparse, in_float64, decay, shrink, decoupled, totals, row, writes)

    out = prepared + r * PREPARED.bytes
    _write_coefficients(out, 0, (grad_factor, l2), step.in_float64, live)
    key = encodings.mix(
        read(row + ROW.seed, tl.uint32) + encodings.mix(count.to(tl.int64).to(tl.uint32))
    )
    write(out + PREPARED.key, tl.uint32, key, live)
    formula = tl.where(absorbs, 0, read(group + GROUP.formula, tl.int32))
    flags = tl.where(l2 != 0, memory.L2, 0) | skip
    flags |= tl.where(((options & memory.CAUTIOUS_DECAY) != 0) & (decay != 0), memory.CAUTIOUS, 0)
    FORMULAS: tl.constexpr = P.formulas
    flags |= _prepare_formulas(FORMULAS, step, numbers, formula, out, live)
    write(out + PREPARED.flags, tl.int32, flags & (memory.UNCOUNTED - 1), live)
    if P.previews:
        scratch = prepared + row_count * PREPARED.bytes + read(row + ROW.scratch, tl.int64)
        write(out + PREPARED.scratch, tl.int64, scratch, live)
    else:
        counts = (flags & (memory.SKIP + memory.UNCOUNTED)) == 0
        memory.write_number(count_at, count_dtype, count, writes & counts)


@triton.jit
def _prepare_formulas(
    F: tl.constexpr,
    step: Step,
    numbers: tl.tuple,
    formula: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """Every thread computes each formula of the chain `F`, and keeps its own tensor's flags."""
    PREPARE: tl.constexpr = F.prepare
    is_own = formula == F.index
    own_step = Step(
        step.count,
        step.lr,
        step.sparse,
        step.in_float64,
        step.decay,
        step.shrink,
        step.is_decoupled,
        step.totals,
        step.row,
        step.writes & is_own,
    )
    if F.measures:
        shrink, rate, flags, own = PREPARE(own_step, numbers)
    else:
        shrink = step.shrink
        rate, flags, own = PREPARE(own_step, numbers)
    _write_coefficients(out, 2, (shrink, rate), step.in_float64, live & is_own)
    _write_coefficients(out, memory.SHARED_COEFFICIENTS, own, step.in_float64, live & is_own)
    flags = tl.where(is_own, flags, 0)
    if F.has_next:
        NEXT: tl.constexpr = F.next
        flags |= _prepare_formulas(NEXT, step, numbers, formula, out, live)
    return flags
