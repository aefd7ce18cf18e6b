"""kernels/adafactor.h in Triton. An element's factor comes last in its `state`."""

import triton
import triton.language as tl

from gpuopt.backends.triton.formula_parts import (
    Step,
    add_to_average,
    maximum,
    read_totals,
    write_memo,
)


@triton.jit
def _wide(like: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    """A bare Python float would be rounded to float32."""
    return tl.full(like.shape, VALUE, tl.float64)


@triton.jit
def _inverse_power(count: tl.tensor, power: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(6):
        count = tl.sqrt(count)
    z = (count - 1) / (count + 1)
    half_log, series = _wide(z, 0.0), _wide(z, 1.0)
    for k in tl.static_range(25, 0, -2):
        half_log = _wide(z, 1.0 / k) + z * z * half_log
    x = 2 * z * half_log * power
    for k in tl.static_range(16, 0, -1):
        series = 1 + x * _wide(z, 1.0 / k) * series
    for _ in tl.static_range(6):
        series *= series
    return 1 / series


@triton.jit
def _rms(step: Step) -> tl.tuple:
    """The weights' and the direction's."""
    ww, uu, _, _, _, size = read_totals(step)
    return tl.where(size > 0, tl.sqrt(ww / size), 0.0), tl.where(size > 0, tl.sqrt(uu / size), 0.0)


@triton.jit
def _largest(step: Step) -> tl.tensor:
    return tl.where(step.in_float64 != 0, _wide(step.lr, 2.0**1023), _wide(step.lr, 2.0**127))


@triton.jit
def prepare_torch(step: Step, numbers: tl.tuple) -> tl.tuple:
    decay_power, eps, least_scale, clip, _, packed = numbers[:6]
    default = tl.where(step.in_float64 != 0, _wide(eps, 2.0**-52), _wide(eps, 2.0**-23))
    eps = tl.where((packed.to(tl.int32) & 1) != 0, default, eps)
    of_weight, of_direction = _rms(step)
    most = 1 / tl.sqrt(step.count)
    rate = maximum(least_scale, of_weight) * tl.where(step.lr < most, step.lr, most)
    rate /= maximum(_wide(rate, 1.0), of_direction / clip)
    limit = tl.where(eps * _largest(step) > 1, 1 / eps, _largest(step))
    return step.shrink, rate, 0, (_inverse_power(step.count, decay_power), eps * 0, eps, limit)


@triton.jit
def _prepare_transformers(step: Step, numbers: tl.tuple, HAS_MEAN: tl.constexpr) -> tl.tuple:
    decay_power, eps, least_scale, clip, b1, packed = numbers[:6]
    flags, most = packed.to(tl.int32), 1 / tl.sqrt(step.count)
    relative = tl.where((flags & 8) != 0, _wide(eps, 1e-6) * step.count, _wide(eps, 1e-2))
    rate = tl.where((flags & 4) != 0, tl.where(relative < most, relative, most), step.lr)
    of_weight, of_direction = _rms(step)
    write_memo(step, of_weight)
    rate *= tl.where((flags & 2) != 0, maximum(least_scale, of_weight), 1.0)
    shrink = 1 - rate * step.decay
    rate /= maximum(_wide(rate, 1.0), of_direction / clip)
    gain = _inverse_power(step.count, decay_power)
    own = gain, eps, eps * 0, _largest(step), b1, (1 - b1) * rate
    if HAS_MEAN:  # It holds the rate.
        rate = _wide(rate, 1.0)
    return shrink, rate, 0, own


@triton.jit
def prepare_transformers(step: Step, numbers: tl.tuple) -> tl.tuple:
    return _prepare_transformers(step, numbers, False)


@triton.jit
def prepare_transformers_momentum(step: Step, numbers: tl.tuple) -> tl.tuple:
    return _prepare_transformers(step, numbers, True)


@triton.jit
def update(
    g: tl.tensor, w: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    if V.slots == 1:
        u = g * state[1]
        m = add_to_average(state[0], u, own[4], own[5])
        return m, (m,), (w * w, u * u)
    else:
        u = g * state[0]
        return u, (), (w * w, u * u)
