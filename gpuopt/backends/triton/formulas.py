"""kernels/formulas.h in Triton. Each formula is two functions, and `FORMULAS` lists them all.

`prepare(step, numbers)` returns the rate, flags and the formula's own coefficients.
`update(g, state, own, alternative, V)` returns what the rate multiplies, and the new state.

If the formula measures, `prepare` first returns what the weight shrinks by, and `update` takes the
weight after `g`, and returns its terms too.
"""

import triton
import triton.language as tl

from gpuopt import rules
from gpuopt.backends.triton import adafactor, prodigy
from gpuopt.backends.triton.formula_parts import (
    Step,
    add_square,
    add_to_average,
    alternative_if,
    bias_correction,
    divide,
    guarded_root,
    integer_power,
    maximum,
    over_root,
    read_memo,
    read_totals,
    root_flag,
    sqrt,
    write_memo,
)


@triton.jit
def prepare_sgd(step: Step, numbers: tl.tuple) -> tl.tuple:
    return step.lr, 0, ()


@triton.jit
def sgd(g: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr) -> tl.tuple:
    return g, state


@triton.jit
def prepare_momentum(step: Step, numbers: tl.tuple) -> tl.tuple:
    mu, dampening, nesterov, lr_inside = numbers[:4]
    push = tl.where(step.count == 1, 1.0, 1 - dampening) * tl.where(lr_inside != 0, step.lr, 1.0)
    return tl.where(lr_inside != 0, 1.0, step.lr), alternative_if(nesterov != 0), (mu, push)


@triton.jit
def momentum(
    g: tl.tensor, state: tl.tuple, own: tl.tuple, nesterov: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    mu, push = own[:2]
    v = add_to_average(state[0], g, mu, push)
    return tl.where(nesterov, add_to_average(v, g, mu, push), v), (v,)


@triton.jit
def prepare_adagrad(step: Step, numbers: tl.tuple) -> tl.tuple:
    eps, lr_decay, eps_inside = numbers[:3]
    inside, outside = guarded_root(step, eps, eps_inside)
    rate = step.lr / (1 + (step.count - 1) * lr_decay)
    return rate, root_flag(inside, outside), (inside, outside)


@triton.jit
def adagrad(
    g: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    eps_inside, eps_outside = own[:2]
    s = tl.fma(g, g, state[0])
    return over_root(g, s, eps_inside, eps_outside, V), (s,)


@triton.jit
def prepare_adadelta(step: Step, numbers: tl.tuple) -> tl.tuple:
    eps, rho = numbers[:2]
    return step.lr, 0, (rho, 1 - rho, eps)


@triton.jit
def adadelta(
    g: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    rho, gain, eps = own[:3]
    s, u = add_square(state[0], g, rho, gain), state[1]
    d = divide(sqrt(u + eps, V), sqrt(s + eps, V), V) * g
    return d, (s, add_square(u, d, rho, gain))


@triton.jit
def prepare_rmsprop(step: Step, numbers: tl.tuple) -> tl.tuple:
    eps, mu, alpha, eps_inside = numbers[:4]
    inside, outside = guarded_root(step, eps, eps_inside)
    return step.lr, root_flag(inside, outside), (alpha, 1 - alpha, inside, outside, mu)


@triton.jit
def rmsprop(
    g: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    alpha, gain, eps_inside, eps_outside = own[:4]
    s = add_square(state[0], g, alpha, gain)
    return over_root(g, s, eps_inside, eps_outside, V), (s,)


@triton.jit
def centered(
    g: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    alpha, gain, eps_inside, eps_outside = own[:4]
    s = add_square(state[0], g, alpha, gain)
    mean = tl.fma(gain, g - state[1], state[1])
    variance = tl.fma(-mean, mean, s)  # Rounding can leave it below zero.
    return over_root(g, tl.where(variance < 0, 0.0, variance), eps_inside, eps_outside, V), (
        s,
        mean,
    )


@triton.jit
def rmsprop_momentum(
    g: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    d, moments = rmsprop(g, state, own, _, V)
    mu = own[4]
    v = tl.fma(mu, state[1], d)
    return v, (moments[0], v)


@triton.jit
def centered_momentum(
    g: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    d, moments = centered(g, state, own, _, V)
    mu = own[4]
    v = tl.fma(mu, state[2], d)
    return v, (moments[0], moments[1], v)


@triton.jit
def prepare_adam(step: Step, numbers: tl.tuple) -> tl.tuple:
    eps, b1, b2, eps_inside, in_place = numbers[:5]
    correction = bias_correction(step, b2)
    root = tl.sqrt(correction)
    # SparseAdam adds epsilon to the uncorrected root.
    eps = tl.where(step.sparse != 0, eps, eps * tl.where(eps_inside != 0, correction, root))
    inside, outside = guarded_root(step, eps, eps_inside)
    rate = step.lr * root / bias_correction(step, b1)
    flags = alternative_if(in_place != 0) | root_flag(inside, outside)
    return rate, flags, (b1, 1 - b1, b2, 1 - b2, inside, outside)


@triton.jit
def adam(
    g: tl.tensor, state: tl.tuple, own: tl.tuple, in_place: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    b1, gain1, b2, gain2, eps_inside, eps_outside = own[:6]
    m, fresh = add_to_average(state[0], g, b1, gain1), add_square(state[1], g, b2, gain2)
    v = tl.where(in_place & (state[1] > fresh), state[1], fresh)
    return over_root(m, v, eps_inside, eps_outside, V), (m, v)


@triton.jit
def amsgrad(
    g: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    b1, gain1, b2, gain2, eps_inside, eps_outside = own[:6]
    m, v = add_to_average(state[0], g, b1, gain1), add_square(state[1], g, b2, gain2)
    peak = maximum(state[2], v)
    return over_root(m, peak, eps_inside, eps_outside, V), (m, v, peak)


@triton.jit
def prepare_lion(step: Step, numbers: tl.tuple) -> tl.tuple:
    b1, b2 = numbers[:2]
    return step.lr, 0, (b1, 1 - b1, b2, 1 - b2)


@triton.jit
def lion(g: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr) -> tl.tuple:
    b1, gain1, b2, gain2 = own[:4]
    blend = add_to_average(state[0], g, b1, gain1)
    sign = tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, blend))
    return sign, (add_to_average(state[0], g, b2, gain2),)


@triton.jit
def prepare_adamax(step: Step, numbers: tl.tuple) -> tl.tuple:
    eps, b1, b2 = numbers[:3]
    _, eps = guarded_root(step, eps, eps * 0)
    return step.lr / bias_correction(step, b1), 0, (b1, 1 - b1, b2, eps)


@triton.jit
def adamax(g: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr) -> tl.tuple:
    b1, gain1, b2, eps = own[:4]
    m, u = add_to_average(state[0], g, b1, gain1), maximum(b2 * state[1], tl.abs(g) + eps)
    return m / u, (m, u)


@triton.jit
def prepare_radam(step: Step, numbers: tl.tuple) -> tl.tuple:
    eps, b1, b2 = numbers[:3]
    power, limit = integer_power(b2, step.count.to(tl.int64)), 2 / (1 - b2) - 1
    rho = limit - 2 * step.count * power / (1 - power)
    rectified = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho) * (1 - power)
    rate = step.lr / bias_correction(step, b1) * tl.sqrt(tl.where(rho > 5, rectified, 1.0))
    inside, outside = guarded_root(step, eps, eps * 0)
    flags = alternative_if(rho <= 5) | root_flag(inside, outside)
    return rate, flags, (b1, 1 - b1, b2, 1 - b2, inside, outside)


@triton.jit
def radam(
    g: tl.tensor, state: tl.tuple, own: tl.tuple, too_early: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    b1, gain1, b2, gain2, eps_inside, eps_outside = own[:6]
    m, v = add_to_average(state[0], g, b1, gain1), add_square(state[1], g, b2, gain2)
    return tl.where(too_early, m, over_root(m, v, eps_inside, eps_outside, V)), (m, v)


@triton.jit
def _nadam_momentum(t: tl.tensor, b1: tl.tensor, momentum_decay: tl.tensor) -> tl.tensor:
    """As `Nadam::momentum_at`. A bare Python float would be rounded to float32."""
    exponent = tl.where(t * momentum_decay < 1e6, t * momentum_decay, 1e6)
    whole = exponent.to(tl.int64)
    x = (exponent - whole.to(tl.float64)) * tl.full(t.shape, -0.040821994520255166, tl.float64)
    series = tl.full(t.shape, 1, tl.float64)
    for k in tl.static_range(9, 0, -1):
        series = 1 + x / k * series
    return b1 * (1 - 0.5 * integer_power(tl.full(t.shape, 0.96, tl.float64), whole) * series)


@triton.jit
def prepare_nadam(step: Step, numbers: tl.tuple) -> tl.tuple:
    eps, b1, b2, momentum_decay = numbers[:4]
    mu = _nadam_momentum(step.count, b1, momentum_decay)
    next_mu = _nadam_momentum(step.count + 1, b1, momentum_decay)
    old, root = read_memo(step), tl.sqrt(bias_correction(step, b2))
    # In C, all state starts as zero bytes.
    product = tl.where((step.count == 1) & (old == 0), 1.0, old) * mu
    write_memo(step, product)
    inside, outside = guarded_root(step, eps * root, eps * 0)
    of_gradient, of_moment = (1 - mu) / (1 - product), next_mu / (1 - product * next_mu)
    own = b1, 1 - b1, b2, 1 - b2, inside, outside, of_gradient, of_moment
    return step.lr * root, root_flag(inside, outside), own


@triton.jit
def nadam(g: tl.tensor, state: tl.tuple, own: tl.tuple, _: tl.tensor, V: tl.constexpr) -> tl.tuple:
    b1, gain1, b2, gain2, eps_inside, eps_outside, of_gradient, of_moment = own
    m, v = add_to_average(state[0], g, b1, gain1), add_square(state[1], g, b2, gain2)
    return over_root(tl.fma(of_moment, m, of_gradient * g), v, eps_inside, eps_outside, V), (m, v)


@triton.jit
def prepare_lamb(step: Step, numbers: tl.tuple) -> tl.tuple:
    eps, b1, b2, steps_taken, max_lr, packed = numbers[:6]
    flags, t = packed.to(tl.int32), steps_taken.to(tl.int64) + 1
    corrects, averages, clips = (flags & 1) != 0, (flags & 2) != 0, (flags & 4) != 0
    always_adapts, cautious, decouples = (flags & 8) != 0, (flags & 16) != 0, (flags & 32) != 0
    first = tl.where(corrects, 1 - integer_power(b1, t), 1.0)
    root = tl.where(corrects, tl.sqrt(1 - integer_power(b2, t)), 1.0)
    lost = step.lr * tl.where(max_lr > 0, step.lr / max_lr, 1.0) * step.decay
    shrink = tl.where(decouples, 1 - lost, 1.0)

    ww, dd, du, uu, kept, size = read_totals(step)
    more = tl.where(kept * 1000 > size, size / kept, 1000.0) - 1
    more = tl.where(cautious & (size > 0), more, 0.0)
    of_weight = shrink * shrink * ww
    of_update = tl.where(cautious, dd + more * (2 * du + more * uu), dd)
    adapts = ((step.decay != 0) | always_adapts) & (of_weight > 0) & (of_update > 0)
    trust = tl.where(adapts, tl.sqrt(of_weight / of_update), 1.0)
    rate = step.lr * tl.where(clips & (trust > 1), 1.0, trust)

    inside, outside = guarded_root(step, eps * root, eps * 0)
    scale, decay = root / first * (1 + more), tl.where(decouples, 0.0, step.decay)
    own = b1, tl.where(averages, 1 - b1, 1.0), b2, 1 - b2, inside, outside, scale, decay
    return shrink, rate, alternative_if(cautious) | root_flag(inside, outside), own


@triton.jit
def lamb(
    g: tl.tensor, w: tl.tensor, state: tl.tuple, own: tl.tuple, cautious: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    b1, gain1, b2, gain2, eps_inside, eps_outside, scale, decay = own
    m, v = add_to_average(state[0], g, b1, gain1), add_square(state[1], g, b2, gain2)
    u = scale * over_root(m, v, eps_inside, eps_outside, V)
    kept = (u * g > 0).to(u.dtype)
    u = tl.where(cautious, u * kept, u)
    d = tl.where(decay != 0, tl.fma(decay, w, u), u)  # Zero times an infinite weight would be NaN.
    return d, (m, v), (w * w, d * d, d * u, u * u, kept)


@triton.jit
def prepare_muon(step: Step, numbers: tl.tuple) -> tl.tuple:
    mu, nesterov = numbers[:2]
    return step.lr, alternative_if(nesterov != 0), (mu, 1 - mu)


FORMULAS = {
    "Sgd": (prepare_sgd, sgd),
    "Momentum": (prepare_momentum, momentum),
    "Adagrad": (prepare_adagrad, adagrad),
    "Adadelta": (prepare_adadelta, adadelta),
    "Rmsprop": (prepare_rmsprop, rmsprop),
    "RmspropMomentum": (prepare_rmsprop, rmsprop_momentum),
    "RmspropCentered": (prepare_rmsprop, centered),
    "RmspropCenteredMomentum": (prepare_rmsprop, centered_momentum),
    "Adam": (prepare_adam, adam),
    "Amsgrad": (prepare_adam, amsgrad),
    "Lion": (prepare_lion, lion),
    "Adamax": (prepare_adamax, adamax),
    "Radam": (prepare_radam, radam),
    "Nadam": (prepare_nadam, nadam),
    "Lamb": (prepare_lamb, lamb),
    "Muon": (prepare_muon, momentum),
    "Prodigy": (prodigy.prepare, prodigy.update),
    "ProdigyMomentum": (prodigy.prepare, prodigy.update),
    "Adafactor": (adafactor.prepare_torch, adafactor.update),
    "TransformersAdafactor": (adafactor.prepare_transformers, adafactor.update),
    "TransformersAdafactorMomentum": (adafactor.prepare_transformers_momentum, adafactor.update),
}
SAMPLES = prodigy.prepare_samples, prodigy.samples  # What a measure of samples runs.
if missing := rules.FORMULAS.keys() - FORMULAS.keys():
    raise ImportError(f"gpuopt/backends/triton/formulas.py lacks {', '.join(sorted(missing))}")
