// Holds the loops at AVX-512's 16 lanes against those at 4, on a processor of any kind.
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/isa.h"
#include "traits.h"

using namespace gpuopt;

constexpr int kBlocks = 5, kArrays = 8;

// The arrays after three steps from zero state, then the gradient's sums.
static std::vector<std::vector<char>> stepped(const cpu::Isa& isa, Variant v) {
  std::vector<std::vector<char>> a(kArrays + 1, std::vector<char>(kBlocks * kScaleBlock * 8));
  std::mt19937 engine(0);
  // Finite and of moderate size, whichever dtype reads them.
  for (int k : {0, 1})
    for (size_t i = 0; i < a[k].size(); ++i)
      a[k][i] = char(i % 2 ? (engine() & 0x83) | 0x38 : engine());
  if (v.weight == Dtype::kFloat64)
    for (int k : {0, 1})
      for (size_t i = 7; i < a[k].size(); i += 8) a[k][i] = 0x3F;
  const auto bytes = [&](int k) { return reinterpret_cast<u8*>(a[k].data()); };
  const cpu::Span span{
      a[0].data(),          a[1].data(), a[2].data(), {a[3].data(), a[4].data(), a[5].data()},
      {bytes(6), bytes(7)}, a[8].data(), kBlocks,     64,
      a[0].data()};
  Prepared prepared{};
  prepared.float32 = {1e4f, 0, 0.99f, 1e-4f, {0.9f, 0.1f, 0.8f, 0.2f, 1e-6f, 1e-6f, 0.3f, 0.4f}};
  if (v.weight == Dtype::kFloat64)
    prepared.float64 = {1, 0, 0.99, 0.1, {0.9, 0.1, 0.8, 0.2, 1e-6, 1e-6, 0.3, 0.4}};
  for (int step = 0; step < 3; ++step, ++prepared.key) isa.update_loop(v)(span, v, prepared);
  isa.accumulate(a[8].data(), span.grad, v.grad, kBlocks - 1);
  reinterpret_cast<double*>(a[8].data())[kBlocks * kScaleBlock - 1] =
      isa.sum_of_squares(span.grad, v.grad, kBlocks);
  return a;
}

int main() {
  int compared = 0;
  for (int code = 0; code < int(all_traits().size()) * 4 * 4 * 5 * 2; ++code) {
    const Traits& traits = all_traits()[code / 160];
    const Variant v{code / 160,
                    traits.slots,
                    Dtype(code / 40 % 4),
                    Dtype(code / 10 % 4),
                    Dtype(code / 2 % 5),
                    code % 2 == 1,
                    {}};
    const int wide =
        (v.weight == Dtype::kFloat64) + (v.grad == Dtype::kFloat64) + (v.state == Dtype::kFloat64);
    if (wide % 3 || !accepts_state(traits.narrowest_state, v.state) ||
        (v.master && bytes_of(v.weight) != 2))
      continue;
    if (stepped(cpu::kPortable, v) != stepped(cpu::kAvx512, v))
      return std::printf("variant %d differs\n", code), 1;
    ++compared;
  }
  std::printf("%d\n", compared);
}
