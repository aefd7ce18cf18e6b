// The CUDA kernels, for NVRTC and nvcc. Each takes five 64-bit integers, because CuPy passes
// Python ints as those and checks nothing.
#pragma once

#include "elements.cuh"

#include "../prepare.h"

namespace gpuopt::cuda {

// All loads come before the first store, which the compiler cannot arrange past possible aliases.
template <class V, int N, int kPacks, bool kMasked>
GPUOPT_INLINE void update_tile(const Cursor<V>& at, const char* grad, bool grad_aligned, Mode mode,
                               int first, int count) {
  Elements<V, N> elements[kPacks];
  PackOf<V::kGrad, N> grads[kPacks];
  GPUOPT_UNROLL
  for (int p = 0; p < kPacks; ++p) {
    const int i = first + int(threadIdx.x) * N + p * kThreads * N;
    if (kMasked && i >= count) continue;
    elements[p].load(at, i);
    if (grad_aligned) {
      grads[p].load(grad + i * bytes_of(V::kGrad));
    } else {
      grads[p].load_each(grad + i * bytes_of(V::kGrad));
    }
  }
  GPUOPT_UNROLL
  for (int p = 0; p < kPacks; ++p) {
    const int i = first + int(threadIdx.x) * N + p * kThreads * N;
    typename V::Real g[N];
    GPUOPT_UNROLL
    for (int j = 0; j < N; ++j) g[j] = decode<V::kGrad, N>(grads[p], j);
    elements[p].update(at, i, g, mode, !kMasked || i < count);
  }
}

template <class V>
GPUOPT_KERNEL(V::kRegisters)
update_dense(i64 rows, i64 starts, i64 prepared, i64 row_count, i64 chunk_size) {
  const auto [row, ready, chunk] = locate(rows, starts, prepared, row_count);
  const i64 first = chunk * chunk_size;
  const Cursor<V> at(row, ready, first);
  if (at.flags & Prepared::kSkip) return;
  const int count = int(row.size - first < chunk_size ? row.size - first : chunk_size);
  const char* grad = global<const char>(row.grad) + first * bytes_of(V::kGrad);
  const u32 alignment = row.flags;

  constexpr int kPacks = V::kVector == 8 ? 1 : 2;
  constexpr int kTile = kThreads * V::kVector * kPacks;
  int done = 0;
  if (alignment & Row::kWrittenAligned) {
    if (V::kRounds && (alignment & Row::kGradAligned) && !(at.flags & Prepared::kUnusual)) {
      GPUOPT_NO_UNROLL
      for (; done + kTile <= count; done += kTile)
        update_tile<V, V::kVector, kPacks, false>(at, grad, true, Mode{}, done, count);
    } else if (alignment & Row::kGradAligned) {
      GPUOPT_NO_UNROLL
      for (; done + kTile <= count; done += kTile)
        update_tile<V, V::kVector, kPacks, false>(at, grad, true, V::mode_of(at.flags), done,
                                                  count);
    } else {
      GPUOPT_NO_UNROLL
      for (; done + kTile <= count; done += kTile)
        update_tile<V, V::kVector, kPacks, false>(at, grad, false, V::mode_of(at.flags), done,
                                                  count);
    }
  }
  // Tails and misaligned weights: neighbouring threads take neighbouring elements.
  GPUOPT_NO_UNROLL
  for (; done < count; done += 4 * kThreads)
    update_tile<V, 1, 4, true>(at, grad, true, V::mode_of(at.flags), done, count);
}

// Adds up one column of a run's gradient rows, in key order.
template <Dtype kGrad>
GPUOPT_INLINE auto sum_of_run(const Row& row, const SparseRun& run, i64 column) {
  typename Arithmetic<kGrad>::Type sum = 0;
  GPUOPT_NO_UNROLL
  for (i64 k = run.begin; k < run.end; ++k) {
    PackOf<kGrad, 1> value;
    value.load(global<const char>(row.grad) +
               (entry_of(global<const i64>(row.keys)[k]) * row.width + column) * bytes_of(kGrad));
    sum += decode<kGrad, 1>(value, 0);
  }
  return sum;
}

template <class V>
GPUOPT_KERNEL(V::kRegisters)
update_sparse(i64 rows, i64 starts, i64 prepared, i64 row_count, i64) {
  const auto [row, ready, chunk] = locate(rows, starts, prepared, row_count);
  const SparseRun run = sparse_run(row, global<const i64>(row.keys), chunk, V::Formula::kSparse);
  if (run.row < 0 || (ready.flags & Prepared::kSkip)) return;
  for (i64 column = 0; column < row.width; column += kThreads) {
    const Cursor<V> at(row, ready, run.row * row.width + column);
    const bool live = column + threadIdx.x < row.width;
    Elements<V, 1> element;
    typename V::Real g[1] = {};
    if (live) {
      element.load(at, threadIdx.x);
      g[0] = sum_of_run<V::kGrad>(row, run, column + threadIdx.x);
    }
    element.update(at, threadIdx.x, g, Mode::of(at.flags), live);
  }
}

// Alignment changes how a thread loads its elements but not which, so it cannot change the sum.
template <Dtype kGrad>
GPUOPT_INLINE double dense_squares(const char* values, i64 count) {
  constexpr int N = 16 / bytes_of(kGrad), kPacks = 4;
  double sum = 0;
  i64 done = 0;
  for (; done + kThreads * N * kPacks <= count; done += kThreads * N * kPacks) {
    PackOf<kGrad, N> packs[kPacks];
    const char* address = values + done * bytes_of(kGrad) + threadIdx.x * 16;
    if (reinterpret_cast<u64>(values) % 16 == 0) {
      GPUOPT_UNROLL
      for (int p = 0; p < kPacks; ++p) packs[p].load(address + p * kThreads * 16);
    } else {
      GPUOPT_UNROLL
      for (int p = 0; p < kPacks; ++p) packs[p].load_each(address + p * kThreads * 16);
    }
    GPUOPT_UNROLL
    for (int j = 0; j < N * kPacks; ++j) {
      const double x = decode<kGrad, N>(packs[j / N], j % N);
      sum = lanes::fma(x, x, sum);
    }
  }
  for (i64 i = done + threadIdx.x; i < count; i += kThreads) {
    PackOf<kGrad, 1> value;
    value.load(values + i * bytes_of(kGrad));
    const double x = decode<kGrad, 1>(value, 0);
    sum = lanes::fma(x, x, sum);
  }
  return sum;
}

template <Dtype kGrad>
GPUOPT_INLINE double sparse_squares(const Row& row, i64 begin, i64 end, Traversal traversal) {
  double sum = 0;
  for (i64 chunk = begin; chunk < end; ++chunk) {
    const SparseRun run = sparse_run(row, global<const i64>(row.keys), chunk, traversal);
    if (run.begin == run.end) continue;
    for (i64 column = threadIdx.x; column < row.width; column += kThreads) {
      const double x = sum_of_run<kGrad>(row, run, column);
      sum = lanes::fma(x, x, sum);
    }
  }
  return sum;
}

// Each block sums the squares of an equal run of one tensor's chunks.
template <int kGradId, int kTraversalId>
GPUOPT_KERNEL(64)
partial_norms(i64 rows, i64 starts_address, i64 partials, i64 row_count, i64 chunk_size) {
  constexpr Dtype kGrad = Dtype(kGradId);
  constexpr Traversal kTraversal = Traversal(kTraversalId);
  const i32* starts = global<const i32>(starts_address);
  const int r = row_of_chunk(starts, int(row_count), blockIdx.x);
  const Row& row = global<const Row>(rows)[r];
  const i64 chunks = chunks_of(row, kTraversal, chunk_size);
  const i64 part = blockIdx.x - starts[r], parts = starts[r + 1] - starts[r];
  const i64 begin = first_chunk_of_part(chunks, part, parts),
            end = first_chunk_of_part(chunks, part + 1, parts);
  const i64 from = begin * chunk_size,
            to = end * chunk_size < row.size ? end * chunk_size : row.size;
  double sum = row.norm_weight *
               (kTraversal != Traversal::kDense
                    ? sparse_squares<kGrad>(row, begin, end, kTraversal)
                    : dense_squares<kGrad>(global<const char>(row.grad) + from * bytes_of(kGrad),
                                           to - from));
  sum = block_sum(sum);
  if (threadIdx.x == 0) global<double>(partials)[blockIdx.x] = sum;
}

// Templates, like the others, so that NVRTC compiles only the kernel it is asked for.
template <int = 0>
GPUOPT_KERNEL(64)
total_norm(i64 partials, i64 settings, i64 partial_count, i64, i64) {
  double sum = 0;
  for (i64 i = threadIdx.x; i < partial_count; i += kThreads)
    sum += global<const double>(partials)[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) store_norm(*global<const Settings>(settings), sum);
}

template <class V, int N>
GPUOPT_INLINE void measure_elements(const Cursor<V>& at, const char* grad, int i,
                                    typename V::Real (&sums)[kMaxSums]) {
  Elements<V, N> elements;
  PackOf<V::kGrad, N> grads;
  elements.load(at, i);
  grads.load(grad + i * (N == 1 ? at.stride : 1) * bytes_of(V::kGrad));
  elements.measure(at, i, grads, sums);
}

// As for the norm, alignment changes how a thread loads its elements but not which.
template <class Updated, class V = typename Updated::Measure>
GPUOPT_KERNEL(V::kRegisters)
measure(i64 rows, i64 starts, i64 prepared, i64 row_count, i64 partials) {
  const auto [row, ready, block] = locate(rows, starts, prepared, row_count);
  const i64 first = block * kMeasuredElements;
  const Cursor<V> at(row, ready, first);
  const i64 left =
      at.flags & Prepared::kSkip ? 0 : (V::kSamples ? samples_of(row) : row.size) - first;
  const int count = int(left < kMeasuredElements ? left : kMeasuredElements);
  const char* grad = global<const char>(row.grad) + first * at.stride * bytes_of(V::kGrad);
  constexpr int N = V::kVector;
  typename V::Real sums[kMaxSums] = {};
  int i = int(threadIdx.x) * N;
  if ((row.flags & Row::kWrittenAligned) && (row.flags & Row::kGradAligned) && at.stride == 1) {
    GPUOPT_NO_UNROLL
    for (; i + N <= count; i += kThreads * N) measure_elements<V, N>(at, grad, i, sums);
  }
  GPUOPT_NO_UNROLL
  for (; i < count; i += kThreads * N) {
    GPUOPT_NO_UNROLL
    for (int j = i; j < i + N && j < count; ++j) measure_elements<V, 1>(at, grad, j, sums);
  }
  GPUOPT_UNROLL
  for (int k = 0; k < kMaxSums; ++k) {
    const double sum = k < V::Formula::kSums ? block_sum(sums[k]) : 0;
    if (threadIdx.x == 0) global<double>(partials)[i64(blockIdx.x) * kMaxSums + k] = sum;
  }
}

// A block takes a tensor.
template <int = 0>
GPUOPT_KERNEL(64)
total_sums(i64 rows, i64 starts_address, i64 partials, i64 settings, i64) {
  const i32* starts = global<const i32>(starts_address) + blockIdx.x;
  const Row& row = global<const Row>(rows)[blockIdx.x];
  Totals& totals = global<Totals>(global<const Settings>(settings)->sums)[row.position];
  for (int k = 0; k < kMaxSums; ++k) {
    double sum = 0;
    for (i64 block = starts[0] + threadIdx.x; block < starts[1]; block += kThreads)
      sum += global<const double>(partials)[block * kMaxSums + k];
    sum = block_sum(sum);
    if (threadIdx.x == 0) totals.sums[k] = sum;
  }
  if (threadIdx.x == 0) totals.size = double(row.size);
}

template <bool kPreviews = false>
GPUOPT_KERNEL(128)
prepare(i64 rows, i64 settings_address, i64 prepared, i64 row_count, i64 rate_bits) {
  const Settings& settings = *global<const Settings>(settings_address);
  const i64 r = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (r == 0 && !kPreviews) count_skip(settings);
  if (r >= row_count) return;
  const Row& row = global<const Row>(rows)[r];
  Prepared& out = global<Prepared>(prepared)[r];
  if (kPreviews) out.scratch = prepared + row_count * sizeof(Prepared) + row.scratch;
  prepare_row(row, settings, out, kPreviews,
              __hiloint2double(int(rate_bits >> 32), int(rate_bits)));
}

}  // namespace gpuopt::cuda
