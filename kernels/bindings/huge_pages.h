// Fresh memory takes several times as long to fault in by small pages as to write.
#pragma once

#include <sys/mman.h>

#include "../table.h"

namespace gpuopt {

constexpr i64 kHugePage = 1 << 21;

inline void ask_for_huge_pages([[maybe_unused]] i64 address, [[maybe_unused]] i64 bytes) {
#ifdef MADV_HUGEPAGE
  const i64 first = (address + kHugePage - 1) & -kHugePage, last = (address + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace gpuopt
