// A factored second moment: one number for each row of a matrix, and one for each column.
//
// A tensor is a stack of matrices, and a vector a stack of single elements without columns. The
// factor sweep advances both statistics. The measure and the update then find an element's
// `factor`, one over the root of its second moment, in the slot kFactorSlot.
//
// In a channels_last filter, `depth` short matrices are interleaved, and so are their statistics.
// They count as one matrix whose every row has `depth` sums.
#pragma once

#include "table.h"

namespace gpuopt {

constexpr int kFactorSlot = kStatistics;
constexpr int kRunRows = 64;           // The rows of a matrix whose columns are summed together.
constexpr int kNarrowWidth = 32;       // Up to this, one thread sums a row.
constexpr int kShortHeight = 8;        // Up to this, a matrix's mean is not stored but taken anew.
constexpr int kSummedColumns = 16384;  // After so many, a GPU's sum of a row goes to float64.
constexpr int kTotalColumns = 128;     // What one block of the totals adds up.

// How a row's work is dealt out, and what lies in its scratch: the matrices' means, and then, if a
// matrix has several runs, each run's column sums.
struct Runs {
  i64 of_matrix, count, of_block;

  GPUOPT_INLINE explicit Runs(const Row& row)
      : of_matrix((row.height + kRunRows - 1) / kRunRows), count(of_matrix * row.matrices) {
    const i64 elements = (row.height < kRunRows ? row.height : kRunRows) * row.width;
    of_block = elements && elements < kMeasuredElements ? kMeasuredElements / elements : 1;
  }

  // Counted through all matrices.
  GPUOPT_INLINE i64 first_row(const Row& row, i64 run) const {
    return run / of_matrix * row.height + run % of_matrix * kRunRows;
  }
};

GPUOPT_INLINE bool stores_means(const Row& row) { return row.means || row.height > kShortHeight; }

GPUOPT_INLINE i64 column_blocks(const Row& row) {
  return row.height > kRunRows ? (row.width + kTotalColumns - 1) / kTotalColumns : 0;
}

GPUOPT_INLINE i64 means_of(const Row& row, const Prepared& prepared) {
  return row.means ? row.means : stores_means(row) ? prepared.scratch : 0;
}

// The first coefficients of every factored formula.
template <class T>
struct Factoring {
  T gain, eps, least_mean, limit;

  // What a statistic holds before this step's sum is added. Of shards, only one brings that in.
  GPUOPT_INLINE T kept(T old, bool leads) const {
    return leads ? (old - gain * old) + gain * eps : T{};
  }

  // Each root is taken by itself, since the product of two statistics can underflow.
  GPUOPT_INLINE T root_of_mean(T mean) const {
    return lanes::sqrt(mean < least_mean ? least_mean : mean);
  }
  static GPUOPT_INLINE T over_root(T x, T square) { return lanes::div(x, lanes::sqrt(square)); }
  GPUOPT_INLINE T factor(T of_row, T of_column) const {
    const T product = of_row * of_column;
    return product > limit ? limit : product;
  }
};

}  // namespace gpuopt
