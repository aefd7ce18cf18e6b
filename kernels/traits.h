// What host code needs to know of a formula that it only has the index of.
#pragma once

#include <string_view>
#include <vector>

#include "table.h"

namespace gpuopt {

struct Traits {
  const char* name;
  int slots;
  Coding codings[kMaxSlots];
  Dtype narrowest_state;
  Traversal sparse;
  bool has_memo;
  SweepKind first_sweep;
  Measured measured;
};

// In the order of `Formulas` in formulas.h.
const std::vector<Traits>& all_traits();

// Throws std::invalid_argument if there is no such formula.
i32 formula_named(std::string_view name);

}  // namespace gpuopt
