// Prints a digest of a few steps in each variant, to hold one build of the loops against another.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <deque>
#include <random>
#include <string_view>

#include "cpu/step.h"
#include "traits.h"

using namespace gpuopt;

struct Memory {
  std::deque<std::vector<char>> arrays;
  std::deque<std::vector<i64>> numbers;
  std::mt19937 engine;

  View zeros(Dtype dtype, std::vector<i64> shape) {
    std::vector<i64> strides(shape.size());
    i64 size = 1;
    for (size_t d = shape.size(); d-- > 0; size *= shape[d]) strides[d] = size;
    const i64 address = reinterpret_cast<i64>(arrays.emplace_back(size * bytes_of(dtype)).data());
    const i64* extents = numbers.emplace_back(shape).data();
    return {address,
            dtype,
            {Device::kHost, 0},
            true,
            int(shape.size()),
            extents,
            numbers.emplace_back(strides).data(),
            bytes_of(dtype)};
  }

  // Finite and of moderate size, whichever dtype reads them.
  View random(Dtype dtype, std::vector<i64> shape) {
    const View view = zeros(dtype, shape);
    const size_t width = bytes_of(dtype);
    for (size_t i = 0; char& byte : arrays.back()) {
      byte = char(engine());
      if (++i % width == 0) byte = char(width == 8 ? (byte & 0x80) | 0x3F : (byte & 0x81) | 0x3C);
      if (width == 8 && i % 8 == 7) byte |= char(0xC0);
    }
    return view;
  }

  u32 digest() const {
    u32 hash = 0;
    for (const std::vector<char>& array : arrays)
      for (char byte : array) hash = (hash ^ u8(byte)) * 0x01000193u;
    return hash;
  }
};

static Tensor tensor_in(Memory& memory, const Variant& v, std::vector<i64> shape) {
  const Traits& traits = all_traits()[v.formula];
  const auto with_last = [&](int back, i64 size) {
    std::vector<i64> changed = shape;
    changed.end()[-back] = size;
    return changed;
  };
  Tensor t{v.formula, v.state, v.master};
  t.weight = memory.random(v.weight, shape), t.grad = memory.random(v.grad, shape);
  t.arrays[kCount] = memory.zeros(Dtype::kInt32, {}),
  t.arrays[kMemo] = memory.zeros(Dtype::kFloat64, {});
  std::vector<i64> halves = shape;
  halves.push_back(2);
  const bool has_low_bits = v.weight == Dtype::kBfloat16;
  t.arrays[kMaster] =
      has_low_bits ? memory.zeros(Dtype::kUint8, halves) : memory.zeros(Dtype::kFloat32, shape);
  const i64 blocks = (shape[0] * shape[1] * shape[2] + kScaleBlock - 1) / kScaleBlock;
  for (int k = 0; k < v.slots; ++k) t.arrays[kSlots + k] = memory.zeros(v.state, shape);
  for (int k = 0; k < 2; ++k) {
    t.arrays[kScales + k] = memory.zeros(Dtype::kUint8, {blocks});
    if (traits.measured == Measured::kSlots) continue;
    const bool is_line = traits.measured == Measured::kFactors;
    t.arrays[kSlots + kStatistics + k] =
        memory.zeros(statistics_dtype(v, traits.measured), is_line ? with_last(1 + k, 1) : shape);
  }
  return t;
}

// As Prodigy's front end does between the sweeps. The sums that it replaces stay in the digest.
static void give_an_estimate(Memory& memory, const Settings& settings) {
  const char* measured = reinterpret_cast<char*>(settings.sums);
  memory.arrays.emplace_back(measured, measured + 2 * sizeof(Totals));
  std::fill_n(reinterpret_cast<Totals*>(settings.sums), 2, Totals{{0.5, 1, 0.75, 1}, 0});
}

enum class Way { kUsual, kWithL2, kEmitting };

static u32 digest_of(const Variant& v, Way way) {
  const Traits& traits = all_traits()[v.formula];
  Memory memory;
  Planner planner;
  planner.begin();
  i32 id = 0;
  for (std::vector<i64> shape : {std::vector<i64>{1, 70, 37}, {9, 3, 3}}) {
    Tensor t = tensor_in(memory, v, shape);
    const i64 workspace = memory.zeros(Dtype::kFloat64, shape).address;
    if (way == Way::kEmitting && traits.first_sweep == SweepKind::kUpdate) t.change = workspace;
    if (const char* problem = planner.add(t, id++)) std::puts(problem), std::exit(1);
    if (traits.first_sweep == SweepKind::kEmit && id == 2)
      planner.add_piece({1, 0, 81, workspace}, SweepKind::kEmit, kUpdateStage + 1,
                        v.weight == Dtype::kFloat64 ? v.weight : Dtype::kFloat32);
  }
  const auto number = [&](Dtype dtype, i64 count) { return memory.zeros(dtype, {count}).address; };
  struct {
    Settings settings;
    Group group;
  } both{{1, {1, 0, 0}, {}, {0, number(Dtype::kFloat64, 1), 0}, {}, number(Dtype::kFloat64, 12)},
         {{0.25, 0, 0},
          {0.125, 0, 0},
          {},
          v.formula,
          way == Way::kWithL2 ? 0u : Group::kDecoupledDecay}};
  const bool is_prodigy = traits.measured == Measured::kSamples;  // It divides by its sixth.
  // Every formula's flags come after its first numbers.
  for (int k = 0; k < (way == Way::kUsual && !is_prodigy ? 3 : kMaxNumbers); ++k)
    both.group.numbers[k].constant = 0.5;
  const Table& table = planner.finish(kDefaultChunkSize)[0];
  std::vector<Prepared> prepared;
  for (int step = 0; step < 3; ++step)
    for (i32 stage = kNormStage; stage <= kUpdateStage + 1; ++stage) {
      if (is_prodigy && stage == kUpdateStage) give_an_estimate(memory, both.settings);
      cpu::run(table, stage, stage, both.settings, prepared, cpu::kPortable, 1);
    }
  return memory.digest();
}

static u32 digest_of_recoding(Dtype dtype, Coding coding) {
  Memory memory;
  const auto at = [](View view) { return reinterpret_cast<char*>(view.address); };
  cpu::Recoding blocks{at(memory.random(dtype, {21, 32})),
                       at(memory.zeros(Dtype::kUint8, {21, 32})),
                       reinterpret_cast<u8*>(at(memory.zeros(Dtype::kUint8, {21}))),
                       21,
                       dtype,
                       coding};
  cpu::kPortable.encode_blocks(blocks);
  cpu::kPortable.decode_blocks(blocks);
  return memory.digest();
}

int main() {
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
    for (Way way : {Way::kUsual, Way::kWithL2, Way::kEmitting})
      std::printf("%s %d %d %08x\n", traits.name, code % 160, int(way), digest_of(v, way));
  }
  for (Dtype dtype : {Dtype::kFloat32, Dtype::kBfloat16})
    for (Coding coding : {kNonNegative, kSigned, kFine})
      std::printf("recoding %d %d %08x\n", int(dtype), coding, digest_of_recoding(dtype, coding));
}
