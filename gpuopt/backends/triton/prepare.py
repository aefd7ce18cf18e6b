"""The work done once per tensor, in float64, as in kernels/prepare.h."""

import triton
import triton.language as tl

from gpuopt.backends.triton import formats, memory, rules
from gpuopt.backends.triton.memory import read, read_scalar, write
from gpuopt.spec.table import GroupFlag

MAXIMIZE = tl.constexpr(int(GroupFlag.MAXIMIZE))
DECOUPLED = tl.constexpr(int(GroupFlag.DECOUPLED_WEIGHT_DECAY))
EPS_INSIDE = tl.constexpr(int(GroupFlag.EPS_INSIDE_SQRT))
NESTEROV = tl.constexpr(int(GroupFlag.NESTEROV))
LR_INSIDE = tl.constexpr(int(GroupFlag.LR_IN_MOMENTUM))
IN_PLACE = tl.constexpr(int(GroupFlag.IN_PLACE_MAXIMUM))


@triton.jit
def _integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    result = tl.full(base.shape, 1, tl.float64)
    largest = tl.max(exponent, axis=0)
    while largest > 0:
        result = tl.where((exponent & 1) != 0, result * base, result)
        base *= base
        exponent >>= 1
        largest >>= 1
    return result


@triton.jit
def _write_coefficient(out: tl.tensor, K: tl.constexpr, x: tl.tensor, live: tl.tensor) -> None:
    write(out + 4 * K, tl.float32, x, live)
    write(out + memory.WIDE + 8 * K, tl.float64, x, live)


@triton.jit(do_not_specialize=range(5))
def prepare(
    rows: tl.int64,
    settings: tl.int64,
    prepared: tl.int64,
    row_count: tl.int64,
    unused: tl.int64,
    V: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64) * V.threads + tl.arange(0, V.threads)
    live = r < row_count
    settings = settings.to(tl.int64)
    max_norm, norm = read(settings, tl.float64), read_scalar(settings + memory.NORM)
    clips, clip = max_norm > 0, max_norm / (norm + 1e-6)
    factor = tl.where(clips & (clip < 1), clip, 1.0) / read_scalar(settings + memory.GRAD_SCALE)
    skip = (read_scalar(settings + memory.FOUND_INF) != 0) | (clips & (norm - norm != 0))
    # As integers, because the interpreter cannot broadcast a scalar comparison.
    skip = tl.where(skip, memory.SKIP, 0)
    skipped = read_scalar(settings + memory.SKIPPED) + 1

    row = rows + tl.minimum(r, row_count - 1) * memory.ROW_BYTES
    count, count_dtype = (
        read(row + memory.COUNT, tl.int64),
        read(row + memory.COUNT_DTYPE, tl.int32),
    )
    step = memory.read_number(count, count_dtype, tl.zeros(r.shape, tl.float64)) + 1
    tl.debug_barrier()  # The compiler may have several threads read one count.
    memory.write_number(count, count_dtype, step, tl.where(live, skip, 1) == 0)
    memory.write_scalar(settings + memory.SKIPPED, skipped, (skip != 0) & (tl.program_id(0) == 0))

    group = (
        settings
        + memory.GROUPS
        + read(row + memory.GROUP, tl.int32).to(tl.int64) * memory.GROUP_BYTES
    )
    rule, options = read(group + memory.RULE, tl.int32), read(group + memory.GROUP_FLAGS, tl.int32)
    lr, decay = read_scalar(group + memory.LR), read_scalar(group + memory.WEIGHT_DECAY)
    first, second = read_scalar(group + memory.FIRST), read_scalar(group + memory.SECOND)
    eps = read_scalar(group + memory.EPS)
    decoupled, lr_inside = (options & DECOUPLED) != 0, (options & LR_INSIDE) != 0
    eps_inside = ((options & EPS_INSIDE) != 0) | (rule == rules.ADADELTA)
    is_momentum, is_adam = rule == rules.MOMENTUM, (rule == rules.ADAM) | (rule == rules.AMSGRAD)

    correction = 1 - _integer_power(second, step.to(tl.int64))
    root = tl.sqrt(correction)
    rate = tl.where(is_adam, lr * root / (1 - _integer_power(first, step.to(tl.int64))), lr)
    rate = tl.where(rule == rules.ADAGRAD, lr / (1 + (step - 1) * second), rate)
    rate = tl.where(is_momentum & lr_inside, 1.0, rate)
    push = tl.where(step == 1, 1.0, 1 - second) * tl.where(lr_inside, lr, 1.0)
    # SparseAdam adds epsilon to the uncorrected root.
    corrects_eps = is_adam & ((read(row + memory.ROW_FLAGS, tl.int32) & memory.SPARSE) == 0)
    eps = tl.where(corrects_eps, eps * tl.where(eps_inside, correction, root), eps)
    l2 = tl.where(decoupled, 0.0, decay)

    out = prepared + r * memory.PREPARED_BYTES
    _write_coefficient(out, 0, tl.where((options & MAXIMIZE) != 0, factor * -1, factor), live)
    _write_coefficient(out, 1, l2, live)
    _write_coefficient(out, 2, tl.where(decoupled, 1 - lr * decay, 1.0), live)
    _write_coefficient(out, 3, rate, live)
    _write_coefficient(out, 4, first, live)
    _write_coefficient(out, 5, tl.where(is_momentum, push, 1 - first), live)
    _write_coefficient(out, 6, second, live)
    _write_coefficient(out, 7, 1 - second, live)
    _write_coefficient(out, 8, tl.where(eps_inside, eps, 0.0), live)
    eps = tl.where(eps_inside, 0.0, eps)
    write(out + memory.WIDE + 8 * 9, tl.float64, eps, live)
    # A GPU's reciprocal takes a denormal divisor for zero.
    write(out + 4 * 9, tl.float32, tl.where((eps > 0) & (eps < 2.0**-126), 2.0**-126, eps), live)
    seed = read(row + memory.SEED, tl.uint32)
    write(
        out + memory.KEY,
        tl.uint32,
        formats.mix(seed + formats.mix(step.to(tl.int64).to(tl.uint32))),
        live,
    )
    flags = tl.where(l2 != 0, memory.L2, 0) | skip
    flags |= tl.where((options & NESTEROV) != 0, memory.NESTEROV, 0)
    flags |= tl.where((options & IN_PLACE) != 0, memory.IN_PLACE_MAXIMUM, 0)
    write(out + memory.FLAGS, tl.int32, flags, live)
