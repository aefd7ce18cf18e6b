"""kernels/prodigy.h in Triton."""

import triton
import triton.language as tl

from gpuopt.backends.triton import memory
from gpuopt.backends.triton.formula_parts import (
    Step,
    add_square,
    add_to_average,
    alternative_if,
    guarded_root,
    integer_power,
    over_root,
    read_totals,
    root_flag,
)


@triton.jit
def _rate(step: Step, numbers: tl.tuple, d: tl.tensor, steps_taken: tl.tensor) -> tl.tensor:
    b1, b2, t = numbers[1], numbers[2], steps_taken.to(tl.int64) + 1
    correction = tl.sqrt(1 - integer_power(b2, t)) / (1 - integer_power(b1, t))
    return d * step.lr * tl.where((numbers[7].to(tl.int32) & 1) != 0, correction, 1.0)


@triton.jit
def prepare_samples(step: Step, numbers: tl.tuple) -> tl.tuple:
    _, _, _, b3, d, d0, steps_taken, packed = numbers
    rate, growth = _rate(step, numbers, d, steps_taken), d / d0
    gain = growth * tl.where((packed.to(tl.int32) & 2) != 0, d, rate)
    flags = alternative_if(step.count == 1) | tl.where(step.lr == 0, memory.SKIP, 0)
    return step.shrink, rate, flags, (b3, gain, growth * rate)


@triton.jit
def samples(
    g: tl.tensor, w: tl.tensor, state: tl.tuple, own: tl.tuple, is_first: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    b3, gain, of_product = own[:3]
    s, start = add_to_average(state[0], g, b3, gain), tl.where(is_first, w, state[1])
    return s, (s, start), (of_product * g * (start - w), tl.abs(s))


@triton.jit
def prepare(step: Step, numbers: tl.tuple) -> tl.tuple:
    eps, b1, b2 = numbers[:3]
    d, steps_taken, new_d, denominator, _, _ = read_totals(step)
    rate = tl.where(denominator != 0, _rate(step, numbers, d, steps_taken), 0.0)
    inside, outside = guarded_root(step, new_d * eps, eps * 0)
    flags = tl.where(step.lr == 0, memory.SKIP, 0) | tl.where(denominator == 0, memory.UNCOUNTED, 0)
    shrink = tl.where(step.is_decoupled, 1 - rate * step.decay, 1.0)
    own = b1, tl.where(b1 > 0, d * (1 - b1), new_d), b2, d * d * (1 - b2), inside, outside
    return shrink, rate, flags | root_flag(inside, outside), own


@triton.jit
def update(
    g: tl.tensor, w: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    b1, gain1, b2, gain2, eps_inside, eps_outside = own[:6]
    if V.slots == 2:
        m, v = add_to_average(state[0], g, b1, gain1), add_square(state[1], g, b2, gain2)
        return over_root(m, v, eps_inside, eps_outside, V), (m, v), ()
    else:
        v = add_square(state[0], g, b2, gain2)
        return over_root(gain1 * g, v, eps_inside, eps_outside, V), (v,), ()
