// The host memory that a GPU can address, as gpuopt/arrays/pinned.py has allocated it.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "../planner.h"

namespace gpuopt::python {

// The start and the end of each slab, in order. The GIL guards them.
inline std::vector<std::pair<i64, i64>> pinned_slabs;

inline void set_pinned(std::vector<std::pair<i64, i64>> slabs) {
  std::sort(slabs.begin(), slabs.end());
  pinned_slabs = std::move(slabs);
}

// Makes a pinned array count as one of `gpu`. False for any other, such as a pageable one.
inline bool reach_from(Device gpu, View& view) {
  const auto ends_before = [&](const auto& slab) { return slab.second <= view.address; };
  const auto slab = std::partition_point(pinned_slabs.begin(), pinned_slabs.end(), ends_before);
  const bool is_pinned = slab != pinned_slabs.end() && slab->first <= view.address;
  const bool is_empty = std::count(view.shape, view.shape + view.ndim, 0);
  if (view.device.type != Device::kHost || gpu.type == Device::kHost || !(is_pinned || is_empty))
    return false;
  view.device = gpu;
  return true;
}

}  // namespace gpuopt::python
