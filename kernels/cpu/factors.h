// Factored second moments on the CPU, compiled with the other loops for each instruction set.
//
// The compiler vectorises these plain loops. It may not reorder a sum, so the bits are the same for
// all of them. Small sizes are template arguments, where zero stands for any.
#pragma once

#include <algorithm>
#include <type_traits>

#include "pairs.h"

#include "../factors.h"
#include "../formula_parts.h"
#include "isa.h"

namespace gpuopt::cpu {
namespace {

constexpr i64 kCachedElements = 1 << 16;  // Such a weight and its gradient fit a core's own cache.

// Arrays mapped from a file may have any alignment.
template <class T>
struct Loose {
  typedef T Type __attribute__((aligned(1)));
};

// Calls visit(height, width) with integral constants: LoRA's ranks, and the common filters.
template <class T, class Visit>
GPUOPT_INLINE void with_shape(const Row& row, Visit visit) {
  using Any = std::integral_constant<int, 0>;
  const auto takes = [&](auto height, auto width) __attribute__((always_inline)) {
    const bool fits = (!height || row.height == height) && row.width == width;
    if (fits) visit(height, width);
    return fits;
  };
  if constexpr (sizeof(T) == 4) {
    if (takes(std::integral_constant<int, 1>{}, std::integral_constant<int, 1>{})) return;
    if (takes(std::integral_constant<int, 3>{}, std::integral_constant<int, 3>{})) return;
    if (takes(Any{}, std::integral_constant<int, 4>{})) return;
    if (takes(Any{}, std::integral_constant<int, 8>{})) return;
    if (takes(Any{}, std::integral_constant<int, 16>{})) return;
    if (takes(Any{}, std::integral_constant<int, 32>{})) return;
  }
  visit(Any{}, Any{});
}

// Leaves in `a` or `b` the sums of each `width` neighbours in `a`, a power of two.
template <class T>
GPUOPT_INLINE T* add_neighbours(T* __restrict a, T* __restrict b, i64 sums, int width) {
  for (; width > 1; width /= 2, std::swap(a, b))
    for (i64 i = 0; i < sums * width / 2; ++i) b[i] = a[2 * i] + a[2 * i + 1];
  return a;
}

// The factor sweep over some runs of one tensor.
template <class T>
class Factorer {
  using Value = typename Loose<T>::Type;
  using V = std::conditional_t<sizeof(T) == 4, Floats, lanes::Doubles>;
  static constexpr int kLanes = kCacheLine / sizeof(T), kParts = kCacheLine / sizeof(V);

 public:
  Factorer(const Row& row, Dtype grad, const Prepared& prepared)
      : row_(row),
        grad_(grad),
        c_(by_position<Factoring<T>>(prepared.coefficients(T{}).own)),
        grad_factor_(prepared.coefficients(T{}).grad_factor),
        partials_(reinterpret_cast<T*>(prepared.scratch) + row.matrices),
        grad_bytes_(bytes_of(grad)),
        ahead_{reinterpret_cast<const char*>(row.grad + kPrefetchBytes),
               reinterpret_cast<const char*>(row.size <= kCachedElements ? row.weight : row.grad)} {
  }

  void run(i64 first_run, i64 last_run) {
    if (row_.depth > 1) return interleaved(first_run, last_run);
    if (row_.width <= kNarrowWidth)
      return with_shape<T>(row_, [&](auto height, auto width) {
        narrow<decltype(height)::value, decltype(width)::value>(first_run, last_run);
      });
    for (i64 run = first_run; run < last_run; ++run) wide(run);
  }

 private:
  // A small tensor's weight comes along, since one core draws more from two runs of addresses.
  GPUOPT_INLINE void prefetch(i64 index) const {
    __builtin_prefetch(ahead_[0] + index * grad_bytes_);
    __builtin_prefetch(ahead_[1] + index * grad_bytes_);
  }

  // At most kSpanElements gradients, where they lie or decoded into `into`.
  GPUOPT_INLINE const Value* gradients(i64 first, i64 count, T* into) const {
    const char* at = reinterpret_cast<const char*>(row_.grad) + first * bytes_of(grad_);
    if (bytes_of(grad_) == sizeof(T)) return reinterpret_cast<const Value*>(at);
    const Dtype half = grad_ == Dtype::kBfloat16 ? grad_ : Dtype::kFloat16;
    const u64 rest = u64(count) % kPairElements;
    i64 done = 0;
    for (; done + kPairElements <= count; done += kPairElements)
      store_in_order(reinterpret_cast<char*>(into + done), zip(load_pair(at + 2 * done, half)));
    if (rest == 0) return into;
    char tail[2 * kPairElements] = {};
    __builtin_memcpy(tail, at + 2 * done, 2 * rest);
    store_in_order(reinterpret_cast<char*>(into + done), zip(load_pair(tail, half)));
    return into;
  }

  GPUOPT_INLINE void set(int k, i64 first, i64 count, const T* __restrict sums) const {
    const Factoring<T> c = c_;
    const T scale = c.gain / T(k ? row_.whole_height : row_.whole_width);
    const bool leads = row_.flags & Row::kLeadsRows << k;
    const Value* old = reinterpret_cast<const Value*>(row_.slots[kStatistics + k]) + first;
    Value* fresh = reinterpret_cast<Value*>(row_.fresh[k]) + first;
#pragma GCC ivdep
    for (i64 i = 0; i < count; ++i) fresh[i] = c.kept(old[i], leads) + scale * sums[i];
  }

  // A matrix of one run needs no totals.
  GPUOPT_INLINE void set_columns(i64 first, i64 count, const T* sums) const {
    if (row_.height <= kRunRows) return set(1, first, count, sums);
    std::copy_n(sums, count, partials_ + first);
  }

  template <int kHeight, int kWidth>
  void narrow(i64 run, i64 last_run) {
    const Runs runs(row_);
    const i64 height = kHeight ? kHeight : row_.height, width = kWidth ? kWidth : row_.width;
    const i64 together = kSpanElements / (std::min<i64>(height, kRunRows) * width);
    const T factor = grad_factor_;
    alignas(64) T squares[kSpanElements], spare[kSpanElements];
    for (; run < last_run; run += together) {
      const i64 count = std::min(together, last_run - run), first = runs.first_row(row_, run);
      const i64 rows = runs.first_row(row_, run + count) - first;
      const Value* g = gradients(first * width, rows * width, spare);
      i64 done = 0;
      for (; done + kLanes <= rows * width; done += kLanes) {
        prefetch(first * width + done);
        GPUOPT_UNROLL
        for (int at = 0; at < kLanes; at += kLanes / kParts) {
          const V x = lanes::load<V>(g + done + at) * factor;
          lanes::store(squares + done + at, x * x);
        }
      }
      for (i64 i = done; i < rows * width; ++i) squares[i] = (g[i] * factor) * (g[i] * factor);
      if (row_.fresh[1]) {
        const T* line = squares;
        for (i64 k = 0, top = run % runs.of_matrix * kRunRows; k < count; ++k) {
          const i64 lines = kHeight ? kHeight : std::min<i64>(height - top, kRunRows);
          T sums[kWidth ? kWidth : kNarrowWidth];
          for (i64 j = 0; j < width; ++j) sums[j] = 0;
          for (i64 r = 0; r < lines; ++r, line += width)
            for (i64 j = 0; j < width; ++j) sums[j] += line[j];
          for (i64 j = 0; j < width; ++j) spare[k * width + j] = sums[j];
          if (!kHeight) top = top + lines < height ? top + lines : 0;
        }
        set_columns(run * width, count * width, spare);
      }
      if (kWidth && !(kWidth & (kWidth - 1))) {
        set(0, first, rows, add_neighbours(squares, spare, rows, kWidth));
        continue;
      }
      for (i64 r = 0; r < rows; ++r) {
        T sum = 0;
        for (i64 j = 0; j < width; ++j) sum += squares[r * width + j];
        spare[r] = sum;
      }
      set(0, first, rows, spare);
    }
  }

  // Neighbouring elements belong to neighbouring matrices, so no sum crosses lanes.
  void interleaved(i64 run, i64 last_run) {
    const i64 depth = row_.depth, width = row_.whole_width, strip = kSpanElements / width;
    const T factor = grad_factor_;
    alignas(64) T rows[kSpanElements], columns[kSpanElements], spare[kSpanElements];
    for (; run < last_run; ++run)
      for (i64 left = 0; left < depth; left += strip) {
        const i64 count = std::min(strip, depth - left);
        std::fill_n(columns, width * count, 0);
        for (i64 line = run * row_.height; line < (run + 1) * row_.height; ++line) {
          std::fill_n(rows, count, 0);
          for (i64 k = 0; k < width; ++k) {
            const Value* g = gradients((line * width + k) * depth + left, count, spare);
            for (i64 j = 0; j < count; ++j) {
              const T square = (g[j] * factor) * (g[j] * factor);
              rows[j] += square, columns[k * count + j] += square;
            }
          }
          set(0, line * depth + left, count, rows);
        }
        for (i64 k = 0; k < width; ++k)
          set(1, (run * width + k) * depth + left, count, columns + k * count);
      }
  }

  // A row has a sum for each place in a cache line.
  void wide(i64 run) {
    const Runs runs(row_);
    const i64 first = runs.first_row(row_, run), rows = runs.first_row(row_, run + 1) - first;
    const i64 width = row_.width;
    const V factor = grad_factor_ - V{};
    alignas(64) T of_rows[kRunRows * kLanes], columns[kSpanElements], spare[kSpanElements];
    double totals[kRunRows] = {};
    for (i64 left = 0; left < width; left += kSpanElements) {
      const i64 count = std::min<i64>(kSpanElements, width - left), body = count / kLanes * kLanes;
      std::fill_n(columns, count, 0);
      for (i64 r = 0; r < rows; ++r) {
        const Value* g = gradients((first + r) * width + left, count, spare);
        T* of_row = of_rows + r * kLanes;
        V sums[kParts] = {};
        for (i64 j = 0; j < body; j += kLanes) {
          prefetch((first + r) * width + left + j);
          GPUOPT_UNROLL
          for (int p = 0; p < kParts; ++p) {
            const i64 at = j + p * kLanes / kParts;
            const V x = lanes::load<V>(g + at) * factor, square = x * x;
            sums[p] += square;
            lanes::store(columns + at, lanes::load<V>(columns + at) + square);
          }
        }
        __builtin_memcpy(of_row, sums, sizeof sums);
        for (i64 j = body; j < count; ++j) {
          const T square = (g[j] * grad_factor_) * (g[j] * grad_factor_);
          of_row[j - body] += square, columns[j] += square;
        }
      }
      set_columns(run * width + left, count, columns);
      const T* sums = add_neighbours(of_rows, spare, rows, kLanes);
      for (i64 r = 0; r < rows; ++r) totals[r] += sums[r];
    }
    std::copy_n(totals, rows, spare);
    set(0, first, rows, spare);
  }

  const Row& row_;
  const Dtype grad_;
  const Factoring<T> c_;
  const T grad_factor_;
  T* const partials_;
  const i64 grad_bytes_;
  const char* const ahead_[2];
};

void factor_runs(const Row& row, Dtype grad, const Prepared& prepared, i64 first, i64 last) {
  if (grad == Dtype::kFloat64) return Factorer<double>(row, grad, prepared).run(first, last);
  Factorer<float>(row, grad, prepared).run(first, last);
}

// Writes out the factors of consecutive elements, for the measure and the update to read.
template <class T>
class Expander {
  using Value = typename Loose<T>::Type;

 public:
  Expander(const Row& row, const Prepared& prepared, FactorBuffer& buffer)
      : row_(row),
        c_(by_position<Factoring<T>>(prepared.coefficients(T{}).own)),
        means_(reinterpret_cast<const T*>(means_of(row, prepared))),
        buffer_(buffer) {}

  template <int kHeight, int kWidth>
  const T* expand(i64 first, i64 count) {
    const Factoring<T> c = c_;
    const i64 height = kHeight ? kHeight : row_.height, width = kWidth ? kWidth : row_.width;
    const i64 top = first / width, end = (first + count - 1) / width + 1;
    alignas(64) T of_rows[kSpanElements + 8];
    const T* of_row = row_factors<kHeight>(top, end, of_rows);
    T* __restrict out = reinterpret_cast<T*>(buffer_.factors);
    if (!row_.fresh[1]) {
      for (i64 i = 0; i < count; ++i) out[i] = c.factor(of_row[i], 1);
      return out;
    }
    const i64 first_matrix = top / height, end_matrix = (end - 1) / height + 1;
    const bool are_few = (end_matrix - first_matrix) * width <= FactorBuffer::kColumns;
    const T* columns = are_few ? column_factors(first_matrix * width, end_matrix * width) : nullptr;
    if (kHeight) {  // Whole matrices, which is quicker than to look for their ends.
      of_row -= top - first_matrix * height;
      for (i64 m = 0; m < end_matrix - first_matrix; ++m)
        for (int j = 0; j < kHeight * kWidth; ++j)
          out[m * kHeight * kWidth + j] =
              c.factor(of_row[m * kHeight + j / kWidth], columns[m * kWidth + j % kWidth]);
      return out + (first - first_matrix * height * width);
    }
    T* next = out;
    for (i64 matrix = first_matrix; matrix < end_matrix; ++matrix) {
      const i64 bottom = std::min(end, (matrix + 1) * height);
      for (i64 line = std::max(top, matrix * height); line < bottom; ++line) {
        const i64 left = kWidth ? 0 : std::max<i64>(0, first - line * width);
        const i64 right = kWidth ? kWidth : std::min(width, first + count - line * width);
        const T* __restrict of_columns =
            kWidth || are_few ? columns + (matrix - first_matrix) * width + left
                              : column_factors(matrix * width + left, matrix * width + right);
        const T x = of_row[line - top];
        T* __restrict to = next;
        for (i64 j = 0; j < right - left; ++j) to[j] = c.factor(x, of_columns[j]);
        next += right - left;
      }
    }
    return kWidth ? out + (first - top * width) : out;
  }

  const T* expand_interleaved(i64 first, i64 count) {
    const Factoring<T> c = c_;
    const i64 depth = row_.depth, height = row_.height;
    T* const factors = reinterpret_cast<T*>(buffer_.factors);
    for (i64 done = 0, size; done < count; done += size) {
      const i64 line = (first + done) / row_.width, column = (first + done) % row_.width;
      const i64 matrix = line / height, layer = column % depth;
      const Value* rows = reinterpret_cast<const Value*>(row_.fresh[0]) + layer;
      const Value* columns =
          reinterpret_cast<const Value*>(row_.fresh[1]) + matrix * row_.width + column;
      T* __restrict out = factors + done;
      size = std::min(count - done, depth - layer);
      std::fill_n(out, size, 0);
      for (i64 k = matrix * height; k < (matrix + 1) * height; ++k)
        for (i64 j = 0; j < size; ++j) out[j] += rows[k * depth + j];
      for (i64 j = 0; j < size; ++j)
        out[j] = c.factor(c.over_root(c.root_of_mean(out[j] / T(height)), rows[line * depth + j]),
                          c.over_root(1, columns[j]));
    }
    return factors;
  }

 private:
  // Returns that of line `top`. Matrices of a fixed height are done whole.
  template <int kHeight>
  GPUOPT_INLINE const T* row_factors(i64 top, i64 end, T* __restrict out) const {
    const Factoring<T> c = c_;
    const i64 height = kHeight ? kHeight : row_.height;
    const i64 first_matrix = top / height, matrices = (end - 1) / height + 1 - first_matrix;
    const i64 first = kHeight ? first_matrix * height : top;
    const i64 count = kHeight ? matrices * height : end - top;
    const Value* rows = reinterpret_cast<const Value*>(row_.fresh[0]);
    alignas(64) T roots[kSpanElements + 8];
    if (means_) {
      std::copy_n(means_ + first_matrix, matrices, roots);
    } else {
      for (i64 m = 0; m < matrices; ++m) {
        T sum = 0;
        for (i64 k = 0; k < height; ++k) sum += rows[(first_matrix + m) * height + k];
        roots[m] = sum / T(height);
      }
    }
    if (row_.fresh[1]) {
      for (i64 m = 0; m < matrices; ++m) roots[m] = c.root_of_mean(roots[m]);
    } else {
      std::fill_n(roots, matrices, 1);
    }
    for (i64 m = 0; m < matrices; ++m) {
      const i64 from = kHeight ? m * height : (first_matrix + m) * height - first;
      const i64 to = kHeight ? from + height : std::min(count, from + height);
      for (i64 i = kHeight ? from : std::max<i64>(0, from); i < to; ++i) out[i] = roots[m];
    }
    for (i64 i = 0; i < count; ++i) out[i] = c.over_root(out[i], rows[first + i]);
    return out + (top - first);
  }

  // Successive spans of a matrix need the same ones.
  GPUOPT_INLINE const T* column_factors(i64 begin, i64 end) {
    T* __restrict out = reinterpret_cast<T*>(buffer_.columns);
    if (begin != buffer_.begin || end != buffer_.end) {
      const Value* columns = reinterpret_cast<const Value*>(row_.fresh[1]) + begin;
      for (i64 i = 0; i < end - begin; ++i) out[i] = c_.over_root(1, columns[i]);
      buffer_.begin = begin, buffer_.end = end;
    }
    return out;
  }

  const Row& row_;
  const Factoring<T> c_;
  const T* const means_;
  FactorBuffer& buffer_;
};

template <class T>
const char* expand_as(const Row& row, const Prepared& prepared, i64 first, i64 count,
                      FactorBuffer& buffer) {
  if (row.depth > 1)
    return reinterpret_cast<const char*>(
        Expander<T>(row, prepared, buffer).expand_interleaved(first, count));
  const T* factors = nullptr;
  with_shape<T>(row, [&](auto height, auto width) {
    factors = Expander<T>(row, prepared, buffer)
                  .template expand<decltype(height)::value, decltype(width)::value>(first, count);
  });
  return reinterpret_cast<const char*>(factors);
}

const char* expand_factors(const Row& row, const Prepared& prepared, i64 first, i64 count,
                           FactorBuffer& buffer) {
  const auto expand = row.flags & Row::kFloat64 ? expand_as<double> : expand_as<float>;
  return expand(row, prepared, first, count, buffer);
}

}  // namespace
}  // namespace gpuopt::cpu
