"""The stored encodings and their random bits in NumPy, as docs/encodings.md specifies them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuopt.spec.formats import LOW_BITS_KEY, MASTER_COPY_KEY, SCALE_BLOCK, numpy_dtype
from gpuopt.spec.rule import Coding

Floats = NDArray[np.float32]
Words = NDArray[np.uint32]
Bytes = NDArray[np.uint8]

# As noise, this rounds to nearest.
HALFWAY = np.array(1 << 31, np.uint32)

_WORD = 0xFFFFFFFF
_INDEX_STRIDE, _WEIGHT_STRIDE = 0x9E3779B1, 0x85EBCA6B
_NOISE_MULTIPLIERS = (0xC2B2AE35, 1, 0x846CA68B, 0x27D4EB2F, 0x165667B1)
_INFINITE_CODE, _NAN_CODE = 0xF8, 0xFF
_LARGEST_IN_8BIT = 1.875 * 2.0**126
_SMALLEST_SCALE = 16
# A code's bits of mantissa, and what is added to its exponent.
_LAYOUTS = {Coding.NON_NEGATIVE: (3, 0), Coding.SIGNED: (3, 0), Coding.FINE: (5, 11)}
_FIRST_NAN = {Coding.NON_NEGATIVE: 0xF8, Coding.SIGNED: 0x78, Coding.FINE: 0x7F}


def _mix(x: int) -> int:
    x &= _WORD
    x = (x ^ (x >> 16)) * 0x7FEB352D & _WORD
    x = (x ^ (x >> 15)) * 0x846CA68B & _WORD
    return x ^ (x >> 16)


def shard_seed(seed: int, shard: int = 0) -> int:
    return _mix(_mix(_mix(seed + _INDEX_STRIDE) + (seed >> 32)) + shard)


def draw(
    seed: int,
    step: int,
    indices: NDArray[np.int64],
    gradient: NDArray[Any],
    rounded_weight: NDArray[Any] | None = None,
) -> Words:
    """A random word per element. `seed` comes from `shard_seed`."""
    counter = indices.astype(np.uint32) * _INDEX_STRIDE + _mix(seed + _mix(step))
    x = counter + gradient.astype(np.float32).view(np.uint32)
    if rounded_weight is not None:
        x += rounded_weight.astype(np.float32).view(np.uint32) * np.uint32(_WEIGHT_STRIDE)
    # Swapping the halves brings the high bits down, so that the product depends on all of them.
    words: Words = x * (x << 16 | x >> 16)
    return words


def noise(drawn: Words, value: int) -> Words:
    """What rounds one of an element's values: 0 is the weight, and 1 + k is slot k."""
    return drawn * np.uint32(_NOISE_MULTIPLIERS[value])


def round_bf16(x: Floats, random: Words) -> NDArray[Any]:
    in_range = np.abs(x) <= (2 - 2**-7) * 2.0**127
    # bf16 is the high half. Noise in the low half carries into it as often as x should round up.
    stored = (x.view(np.uint32) + np.where(in_range, random >> 16, 0)) >> 16
    halves: NDArray[np.uint16] = np.where(np.isnan(x), 0x7FC0, stored).astype(np.uint16)
    return np.asarray(halves.view(numpy_dtype("bfloat16")))


def _round_small_float(y: NDArray[np.float64], mantissa_bits: int, random: Words) -> NDArray[Any]:
    """The exponent and mantissa fields for y >= 0, in units where the smallest normal is 1."""
    fraction, exponent = np.frexp(y)
    # A float's bits, read as a fixed-point number, are exponent.mantissa. A subnormal's are just y.
    binades = np.where(y < 1, y, exponent + (2 * fraction - 1))
    position = np.rint(binades * 2**23).astype(np.int64)
    dropped = 23 - mantissa_bits
    codes: NDArray[Any] = (position + (random >> (32 - dropped))) >> dropped
    return codes


def round_fp16(x: Floats, random: Words) -> NDArray[np.float16]:
    y = np.abs(x).astype(np.float64)
    finite = _round_small_float(np.fmin(y, 65504) * 2**14, 10, random)
    magnitude = np.where(y < 65520, finite, np.where(np.isnan(y), 0x7E00, 0x7C00))
    stored: NDArray[np.uint16] = (magnitude + 0x8000 * np.signbit(x)).astype(np.uint16)
    return stored.view(np.float16)


def split_master(x: Floats) -> tuple[NDArray[Any], NDArray[np.uint16]]:
    """The bf16 weight, rounded to nearest with ties away, and the 16 low bits."""
    bits = x.view(np.uint32)
    weight = np.where(np.isnan(x), 0x7FC0, (bits + np.int64(0x8000)) >> 16)
    return weight.astype(np.uint16).view(numpy_dtype("bfloat16")), bits.astype(np.uint16)


def join_master(weight: NDArray[Any], low: NDArray[np.uint16]) -> Floats:
    rounded = weight.astype(np.float32)
    # The low bits read as negative exactly when the weight was rounded up, which undoes the carry.
    exact = (rounded.view(np.uint32) + low.view(np.int16).astype(np.int64)).astype(np.uint32)
    return np.where(np.isfinite(rounded) & (rounded != 0), exact.view(np.float32), rounded)


def choose_master(weight: NDArray[np.float16], copy: Floats) -> Floats:
    """The fp32 copy wherever it still rounds to the fp16 weight."""
    with np.errstate(over="ignore"):
        current = copy.astype(np.float16).view(np.uint16) == weight.view(np.uint16)
    return np.where(current, copy, weight.astype(np.float32))


def master_values(weight: NDArray[Any], entry: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    """The exact weights in float32 or wider, given whichever master buffer `entry` holds."""
    if LOW_BITS_KEY in entry:
        return join_master(
            weight, np.ascontiguousarray(entry[LOW_BITS_KEY]).view(np.uint16)[..., 0]
        )
    if MASTER_COPY_KEY in entry:
        return choose_master(weight, entry[MASTER_COPY_KEY].astype(np.float32))
    return weight.astype(np.float32 if weight.itemsize == 2 else weight.dtype)


def mean_to_encode(mean: Floats, square: Floats) -> Floats:
    """A mean whose square is infinite moves nothing, but would coarsen its whole block's codes."""
    return np.where(np.isfinite(square), mean, 0)


def encode_8bit(x: Floats, coding: Coding, random: Words) -> tuple[Bytes, Bytes]:
    """The codes and block scales of a flat array."""
    signed = coding is not Coding.NON_NEGATIVE
    finite = np.abs(x) <= _LARGEST_IN_8BIT
    y = np.where(finite, np.abs(x), 0).astype(np.float64)
    peaks = np.pad(y, (0, -y.size % SCALE_BLOCK)).reshape(-1, SCALE_BLOCK).max(axis=1)
    fraction, exponent = np.frexp(peaks)
    exponent = exponent - 1 + (2 * fraction > 1.875)  # Of the peak, once rounded up.
    scales = np.where(peaks > 0, exponent + 127 - (14 if signed else 30), 0)
    scales = np.maximum(scales, _SMALLEST_SCALE)
    mantissa_bits, shift = _LAYOUTS[coding]
    y_scaled = np.ldexp(y, 126 - shift - scales.repeat(SCALE_BLOCK)[: y.size])
    codes = _round_small_float(y_scaled, mantissa_bits, random)
    codes = codes + 0x80 * np.signbit(x) if signed else np.maximum(codes, y > 0)
    past_range = np.where(signed | np.isnan(x), _NAN_CODE, _INFINITE_CODE)
    return np.where(finite, codes, past_range).astype(np.uint8), scales.astype(np.uint8)


def decode_8bit(codes: Bytes, scales: Bytes, coding: Coding) -> Floats:
    signed = coding is not Coding.NON_NEGATIVE
    mantissa_bits, shift = _LAYOUTS[coding]
    magnitude = (codes & 127 if signed else codes).astype(np.int32)
    exponent, mantissa = magnitude >> mantissa_bits, magnitude / 2**mantissa_bits % 1
    y = np.where(exponent == 0, 2 * mantissa, np.ldexp(1 + mantissa, exponent))
    non_finite = magnitude >= _FIRST_NAN[coding]
    scale = scales.repeat(SCALE_BLOCK)[: codes.size].astype(np.int32)
    y = np.where(non_finite, np.nan, np.ldexp(y, scale + shift - 127))
    y = y if signed else np.where(codes == _INFINITE_CODE, np.inf, y)
    return np.where(signed & (codes >= 0x80), -y, y).astype(np.float32)
