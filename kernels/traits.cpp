#include "traits.h"

#include <stdexcept>
#include <string>

#include "cpu/lanes.h"

#include "formulas.h"

namespace gpuopt {

template <class... F>
static std::vector<Traits> traits_of(formulas::List<F...>) {
  static_assert(((F::kSlots <= (F::accepts(Dtype::kUint8) ? kMaxScaledSlots : kMaxSlots)) && ...));
  return {{F::kName,
           F::kSlots,
           {F::coding(0), F::coding(1), F::coding(2), F::coding(3)},
           F::kNarrowestState,
           F::kSparse,
           F::kHasMemo,
           F::kFirstSweep,
           F::kMeasured}...};
}

const std::vector<Traits>& all_traits() {
  static const std::vector<Traits> traits = traits_of(formulas::Formulas{});
  return traits;
}

i32 formula_named(std::string_view name) {
  for (size_t k = 0; k < all_traits().size(); ++k)
    if (all_traits()[k].name == name) return i32(k);
  throw std::invalid_argument("kernels/formulas.h lists no formula " + std::string(name));
}

}  // namespace gpuopt
