// Factored second moments on a GPU: the sweeps that advance them, and their look-up for an element.
#pragma once

#include "block.cuh"

#include "../factors.h"
#include "../formula_parts.h"

namespace gpuopt::cuda {

template <class T>
GPUOPT_INLINE T& item(i64 address, i64 index) {
  return global<T>(address)[index];
}

// A tensor's factors from element `first` on. All three arrays begin at that element's matrix.
template <Dtype kReal>
class Factors {
  using T = typename Arithmetic<kReal>::Type;

 public:
  Factors() = default;
  GPUOPT_INLINE Factors(const Row& row, const Prepared& prepared, i64 first)
      : height_(row.height), width_(u32(row.width)), depth_(row.depth) {
    const i64 line = first / row.width, matrix = line / row.height;
    column_ = u32(first - line * row.width), line_ = u32(line - matrix * row.height);
    rows_ = row.fresh[0] + matrix * row.height * row.depth * sizeof(T);
    columns_ = row.fresh[1] + matrix * row.width * sizeof(T);
    means_ = means_of(row, prepared) + matrix * sizeof(T);
    has_columns_ = row.fresh[1], has_means_ = stores_means(row);
    is_regular_ = row.fresh[1] % 16 == 0 && row.depth == 1;
  }

  template <int N>
  GPUOPT_INLINE void load(int i, const Factoring<T>& c, T (&out)[N]) const {
    u32 line = line_ + (column_ + i) / width_, column = (column_ + i) % width_;
    if (N > 1 && width_ % N == 0 && is_regular_) {
      constexpr int kPacked = 16 / sizeof(T);
      const T of_row = row_factor(line, 0, c),
              *columns = &item<T>(columns_, line / height_ * width_ + column);
      GPUOPT_UNROLL
      for (int j = 0; j + kPacked <= N; j += kPacked) {
        PackOf<kReal, kPacked> pack;
        pack.load(reinterpret_cast<const char*>(columns + j));
        GPUOPT_UNROLL
        for (int k = 0; k < kPacked; ++k)
          out[j + k] = c.factor(of_row, c.over_root(1, decode<kReal, kPacked>(pack, k)));
      }
      return;
    }
    T of_row = 0;
    GPUOPT_UNROLL
    for (int j = 0; j < N; ++j) {
      if (j == 0 || column == 0 || depth_ > 1) of_row = row_factor(line, column % depth_, c);
      const T square = has_columns_ ? read(columns_, line / height_ * width_ + column) : 1;
      out[j] = c.factor(of_row, c.over_root(1, square));
      if (++column == width_) column = 0, ++line;
    }
  }

 private:
  // No kernel that looks factors up writes them.
  static GPUOPT_INLINE T read(i64 address, u32 index) { return __ldg(&item<T>(address, index)); }

  GPUOPT_INLINE T row_factor(u32 line, u32 layer, const Factoring<T>& c) const {
    const u32 matrix = line / height_;
    T mean = 0;
    if (has_means_) {
      mean = read(means_, matrix);
    } else {
      GPUOPT_NO_UNROLL
      for (u32 k = 0; k < height_; ++k)
        mean += read(rows_, (matrix * height_ + k) * depth_ + layer);
      mean = lanes::div(mean, T(height_));
    }
    return c.over_root(has_columns_ ? c.root_of_mean(mean) : 1, read(rows_, line * depth_ + layer));
  }

  i64 rows_, columns_, means_;
  u32 height_, width_, depth_, line_, column_;
  bool has_columns_, has_means_, is_regular_;
};

// Writes a tensor's new statistics, given sums of its gradient's squares.
template <class T>
class Statistics {
 public:
  GPUOPT_INLINE Statistics(const Row& row, const Prepared& prepared)
      : row_(row),
        c_(by_position<Factoring<T>>(prepared.coefficients(T{}).own)),
        of_row_(c_.gain / T(row.whole_width)),
        of_column_(c_.gain / T(row.whole_height)),
        partials_(prepared.scratch + row.matrices * sizeof(T)) {}

  GPUOPT_INLINE void set_row(i64 index, T sum) const { set(0, index, of_row_ * sum); }
  GPUOPT_INLINE void set_column(i64 index, T sum) const { set(1, index, of_column_ * sum); }

  // A matrix of one run needs no totals. Later rows of a run add to what its first ones left.
  GPUOPT_INLINE void add_to_column(i64 run, i64 column, T sum, bool is_first) const {
    const i64 index = run * row_.width + column;
    if (row_.height > kRunRows) {
      item<T>(partials_, index) = is_first ? sum : item<T>(partials_, index) + sum;
    } else if (is_first) {
      set_column(index, sum);
    } else {
      item<T>(row_.fresh[1], index) += of_column_ * sum;
    }
  }

  GPUOPT_INLINE T partial(i64 run, i64 column) const {
    return item<T>(partials_, run * row_.width + column);
  }

 private:
  GPUOPT_INLINE void set(int k, i64 index, T fresh) const {
    const T old = item<T>(row_.slots[kStatistics + k], index);
    item<T>(row_.fresh[k], index) = c_.kept(old, row_.flags & Row::kLeadsRows << k) + fresh;
  }

  const Row& row_;
  const Factoring<T> c_;
  const T of_row_, of_column_;
  const i64 partials_;
};

template <Dtype kGrad, class T>
GPUOPT_INLINE T square_at(const char* grad, i64 index, T factor) {
  PackOf<kGrad, 1> value;
  value.load_each(grad + index * bytes_of(kGrad));
  const T g = decode<kGrad, 1>(value, 0) * factor;
  return g * g;
}

// A thread sums a row, and then a run's column. The second reading finds the first one's cache.
template <Dtype kGrad, class T>
GPUOPT_INLINE void factor_narrow(const Row& row, const Statistics<T>& out, T factor, i64 first_run,
                                 i64 last_run) {
  const Runs runs(row);
  const int width = int(row.width);
  const i64 first = runs.first_row(row, first_run);
  const int rows = int(runs.first_row(row, last_run) - first);
  const char* grad = global<const char>(row.grad) + first * width * bytes_of(kGrad);
  for (int r = threadIdx.x, depth = row.depth; r < rows * depth; r += kThreads) {
    const int start = r / depth * width + r % depth;
    T sum = 0;
    GPUOPT_UNROLL_BY_4
    for (int k = 0; k < width; k += depth) sum += square_at<kGrad>(grad, start + k, factor);
    out.set_row(first * depth + r, sum);
  }
  if (!row.fresh[1]) return;
  const int of_matrix = int(runs.of_matrix), lead = int(first_run % of_matrix);
  for (int item = threadIdx.x; item < int(last_run - first_run) * width; item += kThreads) {
    const int run = item / width, column = item % width;
    const int top = (lead + run) % of_matrix * kRunRows;
    const int start = (lead + run) / of_matrix * row.height + top - lead * kRunRows;
    const int count = row.height - top < kRunRows ? row.height - top : kRunRows;
    T sum = 0;
    GPUOPT_UNROLL_BY_4
    for (int r = start; r < start + count; ++r)
      sum += square_at<kGrad>(grad, r * width + column, factor);
    out.add_to_column(first_run + run, column, sum, true);
  }
}

struct Band {
  const char* grad;  // Its first row.
  i64 width, run;
  bool leads_run;
};

// A thread's columns of the first `live` rows, each added to its row's sum and its column's.
template <Dtype kGrad, class T, int kRows>
GPUOPT_INLINE void add_band(T (&sums)[kRows], const Statistics<T>& out, Band band, i64 left,
                            i64 right, int live, T factor) {
  GPUOPT_NO_UNROLL
  for (i64 column = left + threadIdx.x; column < right; column += kThreads) {
    const char* at = band.grad + column * bytes_of(kGrad);
    T squares[kRows], of_column = 0;
    GPUOPT_UNROLL
    for (int r = 0; r < kRows; ++r, at += band.width * bytes_of(kGrad))
      squares[r] = r < live ? square_at<kGrad>(at, 0, factor) : 0;
    GPUOPT_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r] += squares[r], of_column += squares[r];
    out.add_to_column(band.run, column, of_column, band.leads_run);
  }
}

// Neighbouring threads take neighbouring columns of kRows rows, and keep a sum for each row.
template <Dtype kGrad, class T>
GPUOPT_INLINE void factor_wide(const Row& row, const Statistics<T>& out, T factor, i64 run) {
  constexpr int kRows = 64 / sizeof(T);
  __shared__ T of_warp[kThreads / 32][kRows];
  const Runs runs(row);
  const i64 top = runs.first_row(row, run), end = runs.first_row(row, run + 1), width = row.width;
  for (i64 first = top; first < end; first += kRows) {
    const char* grad = global<const char>(row.grad) + first * width * bytes_of(kGrad);
    const Band band{grad, width, run, first == top};
    const int live = int(end - first);
    double total = 0;  // Of the row that has this thread's number.
    for (i64 left = 0; left < width; left += kSummedColumns) {
      const i64 right = left + kSummedColumns < width ? left + kSummedColumns : width;
      T sums[kRows] = {};
      if (live < kRows) {
        add_band<kGrad>(sums, out, band, left, right, live, factor);
      } else {  // The constant saves the tests.
        add_band<kGrad>(sums, out, band, left, right, kRows, factor);
      }
      GPUOPT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const T sum = warp_sum(sums[r]);
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32][r] = sum;
      }
      __syncthreads();
      if (threadIdx.x < kRows)
        for (int warp = 0; warp < kThreads / 32; ++warp) total += of_warp[warp][threadIdx.x];
      __syncthreads();  // The next sums write `of_warp` again.
    }
    if (int(threadIdx.x) < (live < kRows ? live : kRows))
      out.set_row(first + threadIdx.x, T(total));
  }
}

template <int kGradId>
GPUOPT_KERNEL(128)
factor(i64 rows, i64 starts, i64 prepared, i64 row_count, i64) {
  constexpr Dtype kGrad = Dtype(kGradId);
  using T = typename Arithmetic<kGrad>::Type;
  const auto [row, ready, block] = locate(rows, starts, prepared, row_count);
  if (ready.flags & Prepared::kSkip) return;
  const Statistics<T> out(row, ready);
  const Runs runs(row);
  const T grad_factor = ready.coefficients(T{}).grad_factor;
  const i64 first = block * runs.of_block;
  const i64 last = first + runs.of_block < runs.count ? first + runs.of_block : runs.count;
  if (row.width <= kNarrowWidth * i64(row.depth))
    return factor_narrow<kGrad>(row, out, grad_factor, first, last);
  for (i64 run = first; run < last; ++run) factor_wide<kGrad>(row, out, grad_factor, run);
}

// A matrix has blocks that add up its runs' columns, and then one for the mean of its rows.
template <int kGradId>
GPUOPT_KERNEL(64)
total_factors(i64 rows, i64 starts, i64 prepared, i64 row_count, i64) {
  using T = typename Arithmetic<Dtype(kGradId)>::Type;
  const auto [row, ready, block] = locate(rows, starts, prepared, row_count);
  if (ready.flags & Prepared::kSkip) return;
  const i64 parts = column_blocks(row), matrix = block / (parts + 1), part = block % (parts + 1);
  if (part == parts) {
    double sum = 0;
    GPUOPT_UNROLL_BY_4
    for (int r = threadIdx.x; r < row.height; r += kThreads)
      sum += item<T>(row.fresh[0], matrix * row.height + r);
    sum = block_sum(sum);
    if (threadIdx.x == 0) item<T>(means_of(row, ready), matrix) = T(sum / row.whole_height);
    return;
  }
  const Statistics<T> out(row, ready);
  const i64 runs = Runs(row).of_matrix;
  for (int k = threadIdx.x; k < kTotalColumns; k += kThreads) {
    const i64 column = part * kTotalColumns + k;
    if (column >= row.width) return;
    double sum = 0;
    GPUOPT_UNROLL_BY_4
    for (i64 run = matrix * runs; run < (matrix + 1) * runs; ++run) sum += out.partial(run, column);
    out.set_column(matrix * row.width + column, T(sum));
  }
}

// A block takes a tensor, and copies into its state what the ranks have summed.
template <int kGradId>
GPUOPT_KERNEL(64)
keep_factors(i64 rows, i64 starts, i64 prepared, i64 row_count, i64) {
  using T = typename Arithmetic<Dtype(kGradId)>::Type;
  const auto [row, ready, block] = locate(rows, starts, prepared, row_count);
  for (int k = 0; k < 2 && !(ready.flags & Prepared::kSkip); ++k) {
    const i64 state = row.slots[kStatistics + k];
    const i64 count = row.fresh[k] == state ? 0 : row.matrices * (k ? row.width : row.height);
    for (i64 i = threadIdx.x; i < count; i += kThreads)
      item<T>(state, i) = item<T>(row.fresh[k], i);
  }
}

}  // namespace gpuopt::cuda
