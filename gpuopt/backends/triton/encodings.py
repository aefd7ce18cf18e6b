"""How values are stored, as docs/encodings.md specifies. kernels/encodings.h explains the tricks.

bf16 is handled as integers, because the interpreter gets its conversions wrong.
"""

import triton
import triton.language as tl

from gpuopt.spec.rule import Coding

INDEX_STRIDE = tl.constexpr(0x9E3779B1)
_SIGNED, _FINE = tl.constexpr(int(Coding.SIGNED)), tl.constexpr(int(Coding.FINE))


@triton.jit
def bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def from_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def salt_of(weight: tl.tensor) -> tl.tensor:
    return bits(weight) * 0x85EBCA6B


@triton.jit
def draw(counter: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    x = counter + bits(gradient.to(tl.float32))
    return x * (x << 16 | x >> 16)


@triton.jit
def noise(drawn: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    if VALUE == 0:
        return drawn * 0xC2B2AE35
    elif VALUE == 1:
        return drawn
    elif VALUE == 2:
        return drawn * 0x846CA68B
    elif VALUE == 3:
        return drawn * 0x27D4EB2F
    else:
        return drawn * 0x165667B1


@triton.jit
def decode(stored: tl.tensor) -> tl.tensor:
    """From float64, float32, float16, or bf16 held as uint16."""
    if stored.dtype == tl.uint16:
        return from_bits(stored.to(tl.uint32) << 16)
    elif stored.dtype == tl.float16:
        return stored.to(tl.float32)
    else:
        return stored


@triton.jit
def _even_out_subnormals(y: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    return bits(y + tl.maximum(y, UNIT))


@triton.jit
def encode(x: tl.tensor, DTYPE: tl.constexpr, random: tl.tensor) -> tl.tensor:
    if DTYPE == tl.uint16:  # noqa: SIM300
        in_range = tl.abs(x) <= 3.3895313892515355e38
        return (bits(x) + (tl.where(in_range, random, 0) >> 16)) >> 16
    elif DTYPE == tl.float16:  # noqa: SIM300
        y = tl.abs(x)
        finite = (
            _even_out_subnormals(tl.minimum(y, 65504.0), 2.0**-14) - 0x38800000 + (random >> 19)
        ) >> 13
        special = tl.where(y == y, 0x7C00, 0x7E00).to(tl.uint32)
        half = tl.where(y < 65520.0, finite, special) | ((bits(x) >> 16) & 0x8000)
        return half.to(tl.uint16).to(tl.float16, bitcast=True)
    else:
        return x


@triton.jit
def join_master(weight: tl.tensor, master: tl.tensor) -> tl.tensor:
    rounded = decode(weight)
    if weight.dtype == tl.float16:
        current = master.to(tl.float16).to(tl.uint16, bitcast=True) == weight.to(
            tl.uint16, bitcast=True
        )
        return tl.where(current, master, rounded)
    else:
        low = master.to(tl.int16, bitcast=True).to(tl.int32).to(tl.uint32, bitcast=True)
        usable = (bits(rounded) & 0x7FFFFFFF) - 1 < 0x7F7FFFFF
        return tl.where(usable, from_bits(bits(rounded) + low), rounded)


@triton.jit
def split_master(x: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if DTYPE == tl.float16:  # noqa: SIM300
        return x.to(tl.float16), x
    else:
        return tl.where(x == x, bits(x) + 0x8000, bits(x)) >> 16, bits(x)


@triton.jit
def repeat(per_block: tl.tensor, N: tl.constexpr) -> tl.tensor:
    BLOCKS: tl.constexpr = per_block.shape[0]
    return tl.reshape(tl.broadcast_to(per_block[:, None], (BLOCKS, N)), (BLOCKS * N,))


@triton.jit
def decode_8bit(codes: tl.tensor, scales: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    if CODING == _FINE:
        halves = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 5) & 0x8FE0
        halves |= ((halves + 0x0020) & 0x1000) * 7
    elif CODING == _SIGNED:
        halves = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 7) & 0xBF80
        halves |= (halves + 0x0400) & 0x4000
    else:
        halves = codes.to(tl.int32) << 7
    y = halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    if CODING == _FINE:
        y *= 2.0**11
    return y * repeat(from_bits((scales.to(tl.uint32) + 15) << 23), 32)


@triton.jit
def scale_of_peak(peak_bits: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    TOP: tl.constexpr = 14 if SIGNED else 30
    return tl.maximum((peak_bits + 0xFFFFF) >> 23, TOP + 16) - TOP


@triton.jit
def mean_to_encode(mean: tl.tensor, square: tl.tensor) -> tl.tensor:
    return tl.where(bits(square) & 0x7F800000 != 0x7F800000, mean, 0.0)


@triton.jit
def encode_8bit(
    x: tl.tensor, random: tl.tensor, CODING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    SIGNED: tl.constexpr = CODING >= _SIGNED
    finite = tl.abs(x) <= 1.875 * 2.0**126
    y = tl.where(finite, tl.abs(x), 0.0)
    peaks = tl.max(tl.reshape(bits(y), (x.shape[0] // 32, 32)), axis=1)
    scales = scale_of_peak(peaks, SIGNED)
    inverse = repeat(from_bits((254 - scales) << 23), 32)
    if CODING == _FINE:
        code = (_even_out_subnormals(y * inverse, 2.0**12) - 0x45800000 + (random >> 14)) >> 18
    else:  # Only the low byte is stored, so this unit's exponent need not be taken off.
        code = (_even_out_subnormals(y * inverse, 2.0) + (random >> 12)) >> 20
    if SIGNED:
        code |= (bits(x) >> 24) & 0x80
    else:
        code = tl.where(y > 0, tl.maximum(code, 0x401), code)
    past_range = 0xFF if SIGNED else tl.where(x == x, 0xF8, 0xFF).to(tl.uint32)
    return tl.where(finite, code, past_range), scales
