// A C call as a sequence of CUDA launches. `Stream` makes them, so tests can stand in for it.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "../cuda/kernels.cuh"
#include "call.h"

namespace gpuopt::capi {

using Kernel = void (*)(i64, i64, i64, i64, i64);

// Tables travel as kernel arguments: no pinned buffer, no waiting, and safe under graph capture.
struct Parcel {
  static constexpr size_t kWords = 2000;
  i64 words[kWords];
};

template <class F, Dtype kWeight, Dtype kState, bool kMaster>
Kernel if_variant_is(const Variant& v) {
  if constexpr (F::accepts(kState) && F::kFirstSweep == SweepKind::kUpdate)
    if (v.weight == kWeight && v.grad == kWeight && v.state == kState && v.master == kMaster)
      return cuda::update_dense<
          cuda::Static<F, int(kWeight), int(kWeight), int(kState), kMaster, true>>;
  return nullptr;
}

// nvcc builds these ahead of time, so only the formats in docs/c-api.md are here.
template <class F>
Kernel built_in_kernel(const Variant& v) {
  constexpr Dtype kFp32 = Dtype::kFloat32, kBf16 = Dtype::kBfloat16;
  constexpr Dtype kDefault = F::accepts(kBf16) ? kBf16 : kFp32;
  for (Kernel kernel :
       {if_variant_is<F, kFp32, kFp32, false>(v), if_variant_is<F, kFp32, kBf16, false>(v),
        if_variant_is<F, kBf16, kDefault, false>(v), if_variant_is<F, kBf16, kBf16, true>(v),
        if_variant_is<F, kBf16, kFp32, true>(v), if_variant_is<F, kBf16, Dtype::kUint8, false>(v)})
    if (kernel) return kernel;
  return nullptr;
}

template <class... F>
Kernel update_kernel(const Variant& v, formulas::List<F...>) {
  return std::array{built_in_kernel<F>...}[v.formula](v);
}

inline Kernel update_kernel(const Variant& v) { return update_kernel(v, formulas::Formulas{}); }

inline Kernel norm_kernel(const Variant& v) {
  if (v.grad == Dtype::kFloat32) return cuda::partial_norms<int(Dtype::kFloat32), 0>;
  return v.grad == Dtype::kBfloat16 ? cuda::partial_norms<int(Dtype::kBfloat16), 0> : nullptr;
}

template <class Stream>
void upload(Call& call, const Workspace& at, i64 base, Stream& stream) {
  const Table& table = call.table;
  std::vector<i64> words = call.words;
  words.resize(at.prepared / 8);
  if (!table.rows.empty()) {
    std::memcpy(&words[at.rows / 8], table.rows.data(), table.rows.size() * sizeof(Row));
    std::memcpy(&words[at.starts / 8], table.starts.data(), table.starts.size() * sizeof(i32));
  }
  for (size_t first = 0; first < words.size(); first += Parcel::kWords) {
    Parcel parcel{};
    const size_t count = std::min(Parcel::kWords, words.size() - first);
    std::copy_n(&words[first], count, parcel.words);
    stream.deliver(base + 8 * first, parcel, count);
  }
}

template <class Stream>
void enqueue(Call call, Stream stream) {
  const Table& table = call.table;
  const i64 rows = table.rows.size(), base = reinterpret_cast<i64>(call.options.workspace);
  const Workspace at(call.group_count(), rows);
  if (!base || base % 16 || call.options.workspace_size < at.size)
    throw Failure{GPUOPT_INVALID_ARGUMENT,
                  "workspace needs " + std::to_string(at.size) + " bytes, aligned to 16"};
  for (const Sweep& sweep : table.sweeps)
    if (!(call.updates ? update_kernel(sweep.variant) : norm_kernel(sweep.variant)))
      throw Failure{GPUOPT_UNSUPPORTED,
                    "the CUDA library takes fp32 weights with fp32 or bf16 state, and bf16 weights "
                    "with bf16 or 8-bit "
                    "state or with master weights, each with gradients of the weights' dtype"};

  call.default_norm_to(base + at.norm);
  upload(call, at, base, stream);
  const auto run = [&](i32 stage) {
    for (const Sweep& s : table.sweeps) {
      if (s.stage != stage || s.block_count == 0) continue;
      const bool is_norm = s.kind == SweepKind::kNorm;
      const i64 scratch = is_norm ? at.partials + s.first_partial * sizeof(double)
                                  : at.prepared + s.first_row * sizeof(Prepared);
      stream.launch(is_norm ? norm_kernel(s.variant) : update_kernel(s.variant), s.block_count,
                    base + at.rows + s.first_row * sizeof(Row),
                    base + at.starts + s.first_start * sizeof(i32), base + scratch, s.row_count,
                    table.chunk_size);
    }
  };
  if (call.measures_norm) {
    run(kNormStage);
    stream.launch(cuda::total_norm<>, 1, base + at.partials, base, table.norm_partials, 0, 0);
  }
  if (!call.updates) return;
  stream.launch(cuda::prepare<>, int(rows / cuda::kThreads + 1), base + at.rows, base,
                base + at.prepared, rows, 0);
  run(kUpdateStage);
}

}  // namespace gpuopt::capi
