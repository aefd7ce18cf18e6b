// N consecutive stored values of one array, moved in one access.
#pragma once

#include "lanes.cuh"

#include "../encodings.h"

// Marks bulk data as evict-first. `python -m perf sweep` measures both settings.
#ifndef GPUOPT_EVICT_FIRST
#define GPUOPT_EVICT_FIRST 0
#endif

namespace gpuopt::cuda {

template <class T>
GPUOPT_INLINE T* global(i64 address) {
  T* pointer = reinterpret_cast<T*>(address);
#ifdef __CUDA_ARCH__
  // Otherwise every access is a generic one. It holds for offsets from this pointer only.
  // (__cvta_global_to_generic would do too, but it hangs CUDA 13.0 on the sparse norm.)
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

template <class T>
GPUOPT_INLINE T read(const char* address) {
  return GPUOPT_EVICT_FIRST ? __ldcs(reinterpret_cast<const T*>(address))
                            : *reinterpret_cast<const T*>(address);
}

template <class T>
GPUOPT_INLINE void write(char* address, T value) {
  if (GPUOPT_EVICT_FIRST) {
    __stcs(reinterpret_cast<T*>(address), value);
  } else {
    *reinterpret_cast<T*>(address) = value;
  }
}

#ifdef __CUDACC__
// Spelled out, because for sm_100 the compiler splits plain vector accesses into words.
#if GPUOPT_EVICT_FIRST
#define GPUOPT_ACCESS ".global.cs"
#else
#define GPUOPT_ACCESS ".global"
#endif

template <>
GPUOPT_INLINE uint4 read<uint4>(const char* address) {
  uint4 v;
  asm volatile("ld" GPUOPT_ACCESS ".v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

template <>
GPUOPT_INLINE uint2 read<uint2>(const char* address) {
  uint2 v;
  asm volatile("ld" GPUOPT_ACCESS ".v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(address));
  return v;
}

GPUOPT_INLINE void write(char* address, uint4 v) {
  asm volatile("st" GPUOPT_ACCESS ".v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.x),
               "r"(v.y), "r"(v.z), "r"(v.w));
}

GPUOPT_INLINE void write(char* address, uint2 v) {
  asm volatile("st" GPUOPT_ACCESS ".v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(v.x), "r"(v.y));
}
#endif

template <int kElementBytes, int N>
struct Pack {
  static constexpr int kBytes = kElementBytes * N;
  u32 words[kBytes < 4 ? 1 : kBytes / 4] = {};

  GPUOPT_INLINE void load(const char* address) {
    if constexpr (kBytes == 16) {
      const uint4 v = read<uint4>(address);
      words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
    } else if constexpr (kBytes == 8) {
      const uint2 v = read<uint2>(address);
      words[0] = v.x, words[1] = v.y;
    } else if constexpr (kBytes > 0) {
      words[0] = kBytes == 4   ? read<u32>(address)
                 : kBytes == 2 ? read<u16>(address)
                               : read<u8>(address);
    }
  }

  // For an address that is only aligned to an element. L1 merges the neighbouring accesses.
  GPUOPT_INLINE void load_each(const char* address) {
    GPUOPT_UNROLL
    for (int j = 0; j < N; ++j) {
      if constexpr (kElementBytes == 8) {
        const uint2 v = reinterpret_cast<const uint2*>(address)[j];
        words[2 * j] = v.x, words[2 * j + 1] = v.y;
      } else {
        set(j, kElementBytes == 4 ? reinterpret_cast<const u32*>(address)[j]
                                  : reinterpret_cast<const u16*>(address)[j]);
      }
    }
  }

  GPUOPT_INLINE void store(char* address) const {
    if constexpr (kBytes == 16) {
      write(address, uint4{words[0], words[1], words[2], words[3]});
    } else if constexpr (kBytes == 8) {
      write(address, uint2{words[0], words[1]});
    } else if constexpr (kBytes == 4) {
      write(address, words[0]);
    } else if constexpr (kBytes == 2) {
      write(address, u16(words[0]));
    } else if constexpr (kBytes == 1) {
      write(address, u8(words[0]));
    }
  }

  GPUOPT_INLINE u32 get(int j) const {
    if (kElementBytes == 4 || N == 1) return words[j];
    return j % 2 ? words[j / 2] >> 16 : words[j / 2] & 0xFFFFu;
  }

  // Takes the value that begins at byte `from` of `source`. Call in order of j.
  GPUOPT_INLINE void set(int j, u32 source, int from = 0) {
    constexpr int kPerWord = kElementBytes ? 4 / kElementBytes : 1;
    u32& word = words[j / kPerWord];
    const int to = j % kPerWord * kElementBytes;
    if (to == 0) {
      word = source >> (8 * from);
      return;
    }
    // Hex digit k of a selector names the result's byte k: 0 to 3 are bytes of `word`, and 4 to 7
    // those of `source`. So 0x3210 keeps the word as it is.
    u32 selector = 0x3210;
    GPUOPT_UNROLL
    for (int b = 0; b < kElementBytes; ++b)
      selector = (selector & ~(0xFu << 4 * (to + b))) | u32(4 + from + b) << 4 * (to + b);
    word = __byte_perm(word, source, selector);
  }
};

template <Dtype kDtype, int N>
using PackOf = Pack<bytes_of(kDtype), N>;

template <Dtype kDtype, int N>
GPUOPT_INLINE auto decode(const PackOf<kDtype, N>& pack, int j) {
  if constexpr (kDtype == Dtype::kFloat64) {
    return __hiloint2double(pack.words[2 * j + 1], pack.words[2 * j]);
  } else if constexpr (kDtype == Dtype::kFloat32) {
    return lanes::from_bits(pack.get(j));
  } else if constexpr (kDtype == Dtype::kBfloat16) {
    return j % 2 ? lanes::from_bits(pack.words[j / 2] & 0xFFFF0000u)
                 : decode_bf16(pack.words[j / 2]);
  } else {
    return lanes::from_half(pack.words[j / 2], j % 2);
  }
}

template <Dtype kDtype, int N, class T>
GPUOPT_INLINE void encode(PackOf<kDtype, N>& pack, int j, T x, [[maybe_unused]] u32 noise) {
  if constexpr (kDtype == Dtype::kFloat64) {
    pack.words[2 * j] = __double2loint(x), pack.words[2 * j + 1] = __double2hiint(x);
  } else if constexpr (kDtype == Dtype::kFloat32) {
    pack.set(j, lanes::bits(x));
  } else if constexpr (kDtype == Dtype::kBfloat16) {
    // An even element waits whole for its neighbour, and one shuffle takes both high halves.
    const u32 rounded = round_bf16(x, noise);
    u32& word = pack.words[j / 2];
    word = N == 1 ? rounded >> 16 : j % 2 ? __byte_perm(word, rounded, 0x7632) : rounded;
  } else {
    pack.set(j, round_fp16(x, noise));
  }
}

}  // namespace gpuopt::cuda
