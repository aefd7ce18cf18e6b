"""encodings.py's results in PTX that handles a whole register of values at a time.

Triton would unpack and repack them one by one. These need four or more elements in each thread.
kernels/cuda/codes.cuh explains the way that codes are made, and pack.cuh `prmt`'s selectors.
"""

import triton
import triton.language as tl

from gpuopt.backends.triton.encodings import bits, from_bits, repeat, scale_of_peak

# In each, $0 and on are the results, and the arguments follow in order.
_DECODE_BF16 = tl.constexpr("""{
    .reg .b32 both; mov.b32 both, $2;
    shl.b32 $0, both, 16; and.b32 $1, both, 0xFFFF0000;
}""")

_ROUND_BF16 = tl.constexpr(
    "{ .reg .pred below; .reg .b32 size, half, x0, x1;"
    + "".join(
        f"""
        mov.b32 x{k}, ${1 + k}; abs.f32 size, x{k}; setp.le.f32 below, size, 0f7F7F0000;
        prmt.b32 half, ${3 + k}, 0, 0x4432; @below add.u32 x{k}, x{k}, half;"""
        for k in range(2)
    )
    + "prmt.b32 $0, x0, x1, 0x7632; }"
)


def _codes_as_halves(signed: bool) -> str:
    """As in kernels/encodings.h."""
    lines = ["{ .reg .b32 codes, pair, non_finite; mov.b32 codes, $2;"]
    if not signed:
        for k, selector in enumerate(("0x1404", "0x3424")):
            lines.append(f"prmt.b32 pair, codes, 0, {selector}; shr.u32 ${k}, pair, 1;")
    else:  # A selector's digit of 8 or more spreads that byte's sign, which extends each code.
        for k, selector in enumerate(("0x9180", "0xB3A2")):
            lines.append(f"""
                prmt.b32 pair, codes, 0, {selector}; shl.b32 pair, pair, 7;
                and.b32 pair, pair, 0xBF80BF80; add.u32 non_finite, pair, 0x04000400;
                and.b32 non_finite, non_finite, 0x40004000; or.b32 ${k}, pair, non_finite;""")
    return "\n".join([*lines, "}"])


_RANK_OF_ZERO = tl.constexpr((2**31 - 1 - 2 * 0x7EF00000) % 2**32)


def _four_codes(signed: bool, past_range: int = 0xFF) -> str:
    """From four words, then the ranks of their values, and then those values."""
    lines, zero = ["{ .reg .pred p; .reg .b32 a, b, c, d;"], _RANK_OF_ZERO.value - 2**32
    for k, word in enumerate("abcd"):
        lines.append(f"mov.b32 {word}, ${1 + k};")
        if not signed:  # A positive value keeps code 1.
            lines.append(f"setp.gt.s32 p, ${5 + k}, {zero}; @p max.u32 {word}, {word}, {1 << 20};")
        past = f"mov.b32 {word}, {past_range << 20}"
        if not signed:  # Times four it is infinity or NaN, whose own bits hold their codes.
            past = f"mul.rn.f32 {word}, ${9 + k}, 0f40800000"
        lines.append(f"setp.lt.s32 p, ${5 + k}, {zero}; @p {past};")
    lines.append("""
        prmt.b32 a, a, b, 0x7632; prmt.b32 b, c, d, 0x7632;
        shl.b32 c, a, 4; shl.b32 d, b, 4; prmt.b32 $0, c, d, 0x7531;""")
    if signed:
        lines.append("prmt.b32 a, a, b, 0x7531; and.b32 a, a, 0x80808080; or.b32 $0, $0, a;")
    return "\n".join([*lines, "}"])


_SIGNED_HALVES, _PLAIN_HALVES = (tl.constexpr(_codes_as_halves(s)) for s in (True, False))
_SIGNED_CODES, _PLAIN_CODES = (tl.constexpr(_four_codes(s)) for s in (True, False))
_MEAN_CODES = tl.constexpr(_four_codes(signed=True, past_range=0))


@triton.jit
def decode_bf16(stored: tl.tensor) -> tl.tensor:
    return from_bits(
        tl.inline_asm_elementwise(_DECODE_BF16, "=r,=r,r", [stored], tl.uint32, True, 2)
    )


@triton.jit
def round_bf16(x: tl.tensor, random: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        _ROUND_BF16, "=r,r,r,r,r", [bits(x), random], tl.uint16, True, 2
    )


@triton.jit
def decode_8bit(codes: tl.tensor, scales: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    PTX: tl.constexpr = _SIGNED_HALVES if SIGNED else _PLAIN_HALVES
    halves = tl.inline_asm_elementwise(PTX, "=r,=r,r", [codes], tl.float16, True, 4)
    return halves.to(tl.float32) * repeat(from_bits((scales.to(tl.uint32) + 15) << 23), 32)


@triton.jit
def encode_8bit(
    x: tl.tensor, random: tl.tensor, SIGNED: tl.constexpr, square: tl.tensor | None = None
) -> tuple[tl.tensor, tl.tensor]:
    """With `square`, it does the work of `mean_to_encode` too, in one instruction."""
    if square is not None:  # Times -0, only a square that is not finite changes x: to NaN.
        x = tl.fma(square, from_bits(tl.full((), 1 << 31, tl.uint32)), x)
    # Doubling drops the sign. The sum takes the format's largest value to the largest int32, so
    # that NaN and all else out of range wrap around, to below where zero lands.
    ranks = (bits(x) * 2 + _RANK_OF_ZERO).to(tl.int32, bitcast=True)
    highest = tl.max(tl.reshape(ranks, (x.shape[0] // 32, 32)), axis=1)
    highest = tl.maximum(highest, _RANK_OF_ZERO - 2**32).to(tl.uint32, bitcast=True)
    scales = scale_of_peak((highest - _RANK_OF_ZERO) >> 1, SIGNED)
    # In two steps, since a block cannot branch where 2^-scale would be too small for a float.
    scaled = (x if SIGNED else tl.abs(x)) * repeat(from_bits((254 - scales) << 23), 32)
    words = bits(scaled * tl.full((), 2.0**-127, tl.float32)) + (random >> 12)
    SIGNED_PTX: tl.constexpr = _SIGNED_CODES if square is None else _MEAN_CODES
    PTX: tl.constexpr = SIGNED_PTX if SIGNED else _PLAIN_CODES
    OPERANDS: tl.constexpr = "=r,r,r,r,r,r,r,r,r,r,r,r,r"
    codes = tl.inline_asm_elementwise(PTX, OPERANDS, [words, ranks, bits(x)], tl.uint8, True, 4)
    return codes, scales
