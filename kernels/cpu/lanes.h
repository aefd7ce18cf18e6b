// SIMD arithmetic and memory access for the instruction set that this file is compiled for.
#pragma once

#include "../table.h"

#if defined(__AVX512F__)
#define GPUOPT_X86(name) _mm512_##name
#define GPUOPT_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define GPUOPT_X86(name) _mm256_##name
#define GPUOPT_VECTOR_BYTES 32
#elif !defined(GPUOPT_VECTOR_BYTES)
#define GPUOPT_VECTOR_BYTES 16
#ifdef __aarch64__  // Every such processor has NEON.
#define GPUOPT_NEON
#include <arm_neon.h>
#endif
#endif

#ifdef GPUOPT_X86
// GCC 12 warns about its own AVX-512 header (GCC bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace gpuopt::lanes {

constexpr int kWidth = GPUOPT_VECTOR_BYTES / 4;
using Floats = float __attribute__((vector_size(GPUOPT_VECTOR_BYTES)));
using Doubles = double __attribute__((vector_size(GPUOPT_VECTOR_BYTES)));
using Words = u32 __attribute__((vector_size(GPUOPT_VECTOR_BYTES)));
using HalfFloats = float __attribute__((vector_size(GPUOPT_VECTOR_BYTES / 2)));
using Shorts = u16 __attribute__((vector_size(kWidth * 2)));

template <class V>
GPUOPT_INLINE V load(const void* address) {
  V v;
  __builtin_memcpy(&v, address, sizeof v);
  return v;
}

template <class V>
GPUOPT_INLINE void store(void* address, V v) {
  __builtin_memcpy(address, &v, sizeof v);
}

GPUOPT_INLINE Words bits(Floats x) { return Words(x); }
GPUOPT_INLINE Floats from_bits(Words x) { return Floats(x); }
GPUOPT_INLINE Floats abs(Floats x) { return from_bits(bits(x) & 0x7FFFFFFFu); }

template <class V>
GPUOPT_INLINE V div(V a, V b) {
  return a / b;
}

GPUOPT_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
GPUOPT_INLINE double sqrt(double x) { return __builtin_sqrt(x); }
GPUOPT_INLINE Doubles abs(Doubles x) { return x < 0 ? -x : x; }

template <class V>
GPUOPT_INLINE V div_by_any(V a, V b) {
  return a / b;
}

GPUOPT_INLINE Words indices() {
  Words v{};
  GPUOPT_UNROLL
  for (int j = 0; j < kWidth; ++j) v[j] = j;
  return v;
}

#ifdef GPUOPT_X86
using Integers = decltype(GPUOPT_X86(set1_epi32)(0));

GPUOPT_INLINE Floats fma(Floats a, Floats b, Floats c) { return GPUOPT_X86(fmadd_ps)(a, b, c); }
GPUOPT_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return GPUOPT_X86(fmadd_pd)(a, b, c); }
GPUOPT_INLINE Floats sqrt(Floats x) { return GPUOPT_X86(sqrt_ps)(x); }
GPUOPT_INLINE Doubles sqrt(Doubles x) { return GPUOPT_X86(sqrt_pd)(x); }
GPUOPT_INLINE Floats min(Floats a, Floats b) { return GPUOPT_X86(min_ps)(a, b); }
GPUOPT_INLINE Floats max(Floats a, Floats b) { return GPUOPT_X86(max_ps)(a, b); }
GPUOPT_INLINE Words min(Words a, Words b) {
  return Words(GPUOPT_X86(min_epu32)(Integers(a), Integers(b)));
}
GPUOPT_INLINE Words max(Words a, Words b) {
  return Words(GPUOPT_X86(max_epu32)(Integers(a), Integers(b)));
}
GPUOPT_INLINE Doubles widen(HalfFloats x) { return GPUOPT_X86(cvtps_pd)(x); }

using HalfIntegers = long long __attribute__((vector_size(GPUOPT_VECTOR_BYTES / 2)));
GPUOPT_INLINE Words widen(Shorts x) { return Words(GPUOPT_X86(cvtepu16_epi32)(HalfIntegers(x))); }
#elif defined(GPUOPT_NEON)
GPUOPT_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
GPUOPT_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
GPUOPT_INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
GPUOPT_INLINE Doubles sqrt(Doubles x) { return vsqrtq_f64(x); }
// As on x86, a NaN in `a` gives `b`. No caller has one in `b`.
GPUOPT_INLINE Floats min(Floats a, Floats b) { return vminnmq_f32(a, b); }
GPUOPT_INLINE Floats max(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
GPUOPT_INLINE Words min(Words a, Words b) { return vminq_u32(a, b); }
GPUOPT_INLINE Words max(Words a, Words b) { return vmaxq_u32(a, b); }
GPUOPT_INLINE Doubles widen(HalfFloats x) { return vcvt_f64_f32(x); }
GPUOPT_INLINE Words widen(Shorts x) { return vmovl_u16(x); }
#else
#define GPUOPT_EACH_LANE(result, expression)                                              \
  for (unsigned j = 0; j < sizeof result / sizeof result[0]; ++j) result[j] = expression; \
  return result

GPUOPT_INLINE Floats fma(Floats a, Floats b, Floats c) {
  GPUOPT_EACH_LANE(c, __builtin_fmaf(a[j], b[j], c[j]));
}
GPUOPT_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) {
  GPUOPT_EACH_LANE(c, __builtin_fma(a[j], b[j], c[j]));
}
GPUOPT_INLINE Floats sqrt(Floats x) { GPUOPT_EACH_LANE(x, __builtin_sqrtf(x[j])); }
GPUOPT_INLINE Doubles sqrt(Doubles x) { GPUOPT_EACH_LANE(x, __builtin_sqrt(x[j])); }
GPUOPT_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
GPUOPT_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
GPUOPT_INLINE Words min(Words a, Words b) { return a < b ? a : b; }
GPUOPT_INLINE Words max(Words a, Words b) { return a > b ? a : b; }
GPUOPT_INLINE Doubles widen(HalfFloats x) { return __builtin_convertvector(x, Doubles); }
GPUOPT_INLINE Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
#endif

template <class V>
GPUOPT_INLINE V flushing_sqrt(V x) {
  return sqrt(x);
}

GPUOPT_INLINE Words swap_halves(Words x) {
#if defined(GPUOPT_X86) && GPUOPT_VECTOR_BYTES == 32  // It has no rotation.
  const Integers from = _mm256_setr_epi8(2, 3, 0, 1, 6, 7, 4, 5, 10, 11, 8, 9, 14, 15, 12, 13, 2, 3,
                                         0, 1, 6, 7, 4, 5, 10, 11, 8, 9, 14, 15, 12, 13);
  return Words(_mm256_shuffle_epi8(Integers(x), from));
#elif defined(GPUOPT_NEON)
  return Words(vrev32q_u16(uint16x8_t(x)));
#else
  return x << 16 | x >> 16;
#endif
}

// The bits of x, plus the high half of `word` if |x| <= limit.
GPUOPT_INLINE Words add_high_half_below(Floats x, float limit, Words word) {
#if GPUOPT_VECTOR_BYTES == 64  // A masked sum is one instruction.
  return abs(x) <= limit ? bits(x) + (word >> 16) : bits(x);
#elif defined(GPUOPT_NEON)
  return vsraq_n_u32(bits(x), word & vcaleq_f32(x, Floats{} + limit), 16);
#else
  return bits(x) + (Words(abs(x) <= limit) & word >> 16);
#endif
}

// Lanes of `a` and then `b`, by constant index.
GPUOPT_INLINE Floats pick(Floats a, Floats b, Words from) {
#ifdef __clang__
  Floats picked{};
  GPUOPT_UNROLL
  for (int j = 0; j < kWidth; ++j) picked[j] = from[j] < kWidth ? a[from[j]] : b[from[j] - kWidth];
  return picked;
#else
  return __builtin_shuffle(a, b, from);
#endif
}

GPUOPT_INLINE Words join_halves(Words low, Words high);

// The high halves of both, in one word.
GPUOPT_INLINE Words high_halves(Words low, Words high) {
#ifdef GPUOPT_NEON
  return vsriq_n_u32(high, low, 16);
#else
  return join_halves(low >> 16, high);
#endif
}

// `store_shorts` takes 16 words that already fit 16 bits. `unzip_bytes` puts the even bytes and
// then the odd ones into the high byte of successive 16-bit halves.
#if defined(GPUOPT_X86) && GPUOPT_VECTOR_BYTES == 32
GPUOPT_INLINE Shorts to_shorts(Words x) {
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(Integers(x)),
                                 _mm256_extracti128_si256(Integers(x), 1)));
}

GPUOPT_INLINE void store_shorts(char* address, const Words (&x)[2]) {
  store(address,
        _mm256_permute4x64_epi64(_mm256_packus_epi32(Integers(x[0]), Integers(x[1])), 0xD8));
}

GPUOPT_INLINE Words join_halves(Words low, Words high) {
  return Words(_mm256_blend_epi16(Integers(low), Integers(high), 0xAA));
}

GPUOPT_INLINE Words unzip_bytes(const char* address) {
  const Integers from = _mm256_setr_epi8(-1, 0, -1, 2, -1, 4, -1, 6, -1, 8, -1, 10, -1, 12, -1, 14,
                                         -1, 1, -1, 3, -1, 5, -1, 7, -1, 9, -1, 11, -1, 13, -1, 15);
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(address)), from));
}

// `x` and `limit` are below 2^31.
GPUOPT_INLINE bool any_above(Words x, u32 limit) {
  return _mm256_movemask_ps(from_bits(limit - x));
}
#elif defined(GPUOPT_NEON)
GPUOPT_INLINE Shorts to_shorts(Words x) { return vmovn_u32(x); }

GPUOPT_INLINE void store_shorts(char* address, const Words (&x)[4]) {
  store(address, vuzp1q_u16(uint16x8_t(x[0]), uint16x8_t(x[1])));
  store(address + sizeof(Words), vuzp1q_u16(uint16x8_t(x[2]), uint16x8_t(x[3])));
}

GPUOPT_INLINE Words join_halves(Words low, Words high) {
  return vbslq_u32(Words{} + 0xFFFFu, low, high);
}

GPUOPT_INLINE Words unzip_bytes(const char* address) {
  const uint8x16_t from = {255, 0, 255, 2, 255, 4, 255, 6, 255, 1, 255, 3, 255, 5, 255, 7};
  return Words(vqtbl1q_u8(vcombine_u8(load<uint8x8_t>(address), uint8x8_t{}), from));
}

GPUOPT_INLINE bool any_above(Words x, u32 limit) { return vmaxvq_u32(x) > limit; }
#else
GPUOPT_INLINE Shorts to_shorts(Words x) { return __builtin_convertvector(x, Shorts); }

GPUOPT_INLINE void store_shorts(char* address, const Words (&x)[16 / kWidth]) {
  for (int j = 0; j < 16 / kWidth; ++j) store(address + j * sizeof(Shorts), to_shorts(x[j]));
}

GPUOPT_INLINE Words join_halves(Words low, Words high) {
#ifdef GPUOPT_X86
  return Words(_mm512_mask_blend_epi16(0xAAAAAAAA, Integers(low), Integers(high)));
#else
  return (low & 0xFFFFu) | (high & 0xFFFF0000u);
#endif
}

GPUOPT_INLINE Words unzip_bytes(const char* address) {
#ifdef GPUOPT_X86
  // A shuffle stays within 16 bytes. Of two copies, one yields the even bytes and one the odd.
  const Words even = 0x02800080u + (indices() & 3) * 0x04000400u;
  const Words from = even + (indices() >> 3) * 0x01000100u;
  const Integers twice = _mm512_broadcast_i64x4(load<__m256i>(address));
  return Words(_mm512_shuffle_epi8(twice, Integers(from)));
#else
  const Shorts halves[2] = {load<Shorts>(address) << 8, load<Shorts>(address) & 0xFF00};
  return load<Words>(halves);
#endif
}

GPUOPT_INLINE bool any_above(Words x, u32 limit) {
#ifdef GPUOPT_X86
  return _mm512_cmpgt_epu32_mask(Integers(x), Integers(Words{} + limit));
#else
  bool found = false;
  for (int j = 0; j < kWidth; ++j) found |= x[j] > limit;
  return found;
#endif
}
#endif

#ifdef GPUOPT_X86
GPUOPT_INLINE Floats from_half(Shorts x) { return GPUOPT_X86(cvtph_ps)(HalfIntegers(x)); }
GPUOPT_INLINE Floats from_half(Words x) { return from_half(to_shorts(x)); }
GPUOPT_INLINE Words to_half(Floats x) {
  return widen(Shorts(GPUOPT_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT)));
}
#elif defined(GPUOPT_NEON)
GPUOPT_INLINE Floats from_half(Shorts x) { return vcvt_f32_f16(float16x4_t(x)); }
GPUOPT_INLINE Floats from_half(Words x) { return from_half(to_shorts(x)); }
GPUOPT_INLINE Words to_half(Floats x) { return widen(Shorts(vcvt_f16_f32(x))); }
#else
#include "../soft_half.h"
GPUOPT_INLINE Floats from_half(Shorts x) { return from_half(widen(x)); }
#endif

}  // namespace gpuopt::lanes
