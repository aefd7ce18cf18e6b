"""What the formulas in formulas.py are built from, as in kernels/formula_parts.h."""

from typing import NamedTuple

import triton
import triton.language as tl

from gpuopt.backends.triton import memory
from gpuopt.backends.triton.memory import ROW


class Step(NamedTuple):
    """A vector of tensors' steps, as `prepare` sees them."""

    count: tl.tensor  # From 1.
    lr: tl.tensor
    sparse: tl.tensor
    in_float64: tl.tensor
    decay: tl.tensor
    shrink: tl.tensor  # As decoupled decay has it.
    is_decoupled: tl.tensor
    totals: tl.tensor  # Their address, or zero until the measure has run.
    row: tl.tensor  # Its address,
    writes: tl.tensor  # and whether this thread may change the tensor's state.


class Coefficients(NamedTuple):
    """`Prepared` in kernels/table.h."""

    grad_factor: tl.tensor
    l2: tl.tensor
    shrink: tl.tensor
    rate: tl.tensor
    own: tl.tuple
    key: tl.tensor
    flags: tl.tensor


@triton.jit
def penalised(w: tl.tensor, g: tl.tensor, c: Coefficients, V: tl.constexpr) -> tl.tensor:
    g = g * c.grad_factor
    if V.takes_l2 and not V.is_usual:
        g = tl.where((c.flags & memory.L2) != 0, tl.fma(c.l2, w, g), g)
    return g


@triton.jit
def apply(
    w: tl.tensor, g: tl.tensor, state: tl.tuple, c: Coefficients, V: tl.constexpr
) -> tl.tuple:
    """The new weight and state."""
    g = penalised(w, g, c, V)
    alternative = (c.flags & memory.ALTERNATIVE) != 0
    if V.is_usual:
        alternative = tl.full((), 0, tl.int1)
    UPDATE: tl.constexpr = V.update
    if V.measures:
        direction, state, _ = UPDATE(g, w, state, c.own, alternative, V)
    else:
        direction, state = UPDATE(g, state, c.own, alternative, V)
    if not V.emits:
        decayed = w * c.shrink
        if V.may_be_cautious and not V.is_usual:
            move = direction
            if V.slots > 1:  # A first moment has the direction's sign, even where that underflows.
                move = state[0]
            opposed = tl.where(move > 0, w, tl.where(move < 0, -w, 0.0)) < 0
            decayed = tl.where(opposed & ((c.flags & memory.CAUTIOUS) != 0), w, decayed)
        direction = tl.fma(-c.rate, direction, decayed)
    return direction, state


@triton.jit
def integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    result = tl.full(base.shape, 1, tl.float64)
    largest = tl.max(exponent, axis=0)
    while largest > 0:
        result = tl.where((exponent & 1) != 0, result * base, result)
        base *= base
        exponent >>= 1
        largest >>= 1
    return result


@triton.jit
def bias_correction(step: Step, beta: tl.tensor) -> tl.tensor:
    return 1 - integer_power(beta, step.count.to(tl.int64))


@triton.jit
def read_memo(step: Step) -> tl.tensor:
    address = memory.read(step.row + ROW.memo, tl.int64)
    return memory.read_number(address, memory.read(step.row + ROW.memo_dtype, tl.int32), step.count)


@triton.jit
def write_memo(step: Step, memo: tl.tensor) -> None:
    address = memory.read(step.row + ROW.memo, tl.int64)
    dtype = memory.read(step.row + ROW.memo_dtype, tl.int32)
    tl.debug_barrier()  # The compiler may have several threads read one memo.
    memory.write_number(address, dtype, memo, step.writes)


@triton.jit
def read_totals(step: Step) -> tl.tuple:
    """The tensors' sums and then their sizes: zeros until the measure has run."""
    totals: tl.tuple = ()
    for k in tl.static_range(memory.MAX_SUMS + 1):
        at = (step.totals + 8 * k).to(tl.pointer_type(tl.float64))
        totals += (tl.load(at, step.totals != 0, 0),)
    return totals


@triton.jit
def alternative_if(condition: tl.tensor) -> tl.tensor:
    """The flag that becomes the last condition of `update`."""
    return tl.where(condition, memory.ALTERNATIVE, 0)


@triton.jit
def guarded_root(step: Step, eps: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """The epsilons inside and outside a square root."""
    # A GPU's reciprocal takes a denormal divisor for zero.
    outside = tl.where((step.in_float64 == 0) & (eps > 0) & (eps < 2.0**-126), 2.0**-126, eps)
    return tl.where(inside != 0, eps, 0.0), tl.where(inside != 0, 0.0, outside)


@triton.jit
def root_flag(eps_inside: tl.tensor, eps_outside: tl.tensor) -> tl.tensor:
    """Set unless epsilon is outside the root, and large enough to hide the root of a denormal."""
    return tl.where((eps_inside == 0) & (eps_outside >= 2.0**-38), 0, memory.UNUSUAL_ROOT)


@triton.jit
def add_to_average(mean: tl.tensor, x: tl.tensor, keep: tl.tensor, gain: tl.tensor) -> tl.tensor:
    return tl.fma(keep, mean, gain * x)


@triton.jit
def add_square(mean: tl.tensor, x: tl.tensor, keep: tl.tensor, gain: tl.tensor) -> tl.tensor:
    return tl.fma(gain * x, x, keep * mean)


@triton.jit
def maximum(old: tl.tensor, fresh: tl.tensor) -> tl.tensor:
    """Keeps a NaN in `fresh`, which tl.maximum would drop."""
    return tl.where(old > fresh, old, fresh)


@triton.jit
def sqrt(x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.float64:
        return tl.sqrt(x)
    elif V.ptx:  # tl.sqrt would flush denormals.
        return tl.inline_asm_elementwise(
            "sqrt.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    else:  # For AMD GPUs, Triton 3.6 compiles a root that makes NaN of a denormal.
        tiny = x < 2.0**-96
        return tl.sqrt_rn(x * tl.where(tiny, 2.0**32, 1.0)) * tl.where(tiny, 2.0**-16, 1.0)


@triton.jit
def divide(x: tl.tensor, root: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.ptx and x.dtype == tl.float32:  # Neither a root nor its inverse is denormal.
        return x * tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [root], tl.float32, True, 1
        )
    else:
        return x / root


@triton.jit
def over_root(
    x: tl.tensor, square: tl.tensor, eps_inside: tl.tensor, eps_outside: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    root = tl.sqrt(square) if V.is_usual else sqrt(square + eps_inside, V)
    return divide(x, root + eps_outside, V)
