// From a chunk to its tensor, and from a sparse gradient's keys to a table row.
#pragma once

#include "table.h"

namespace gpuopt {

// The last row that starts at or before `chunk`, which passes over empty rows.
GPUOPT_INLINE int row_of_chunk(const i32* starts, int row_count, int chunk) {
  int row = 0;
  while (row_count > 1) {
    const int half = row_count / 2;
    if (starts[row + half] <= chunk) row += half;
    row_count -= half;
  }
  return row;
}

// Where part `part` of `parts` begins, when `chunks` are dealt out in equal runs.
GPUOPT_INLINE int first_chunk_of_part(i64 chunks, i64 part, i64 parts) {
  return int(chunks * part / parts);
}

GPUOPT_INLINE i64 chunks_of(const Row& row, Traversal traversal, i64 chunk_size) {
  if (traversal == Traversal::kDense || row.size == 0)
    return (row.size + chunk_size - 1) / chunk_size;
  return traversal == Traversal::kEveryRow ? row.size / row.width : row.entries;
}

GPUOPT_INLINE i64 samples_of(const Row& row) { return (row.size + row.width - 1) / row.width; }

// A table row and the keys [begin, end) whose gradients add up to its own.
struct SparseRun {
  i64 row, begin, end;
};

GPUOPT_INLINE i64 entry_of(i64 key) { return key & 0xFFFFFFFFll; }

// The run of sparse chunk `chunk`. Its row is negative where the chunk has nothing to do: a run
// belongs to its first entry, and an index outside the table is never followed.
GPUOPT_INLINE SparseRun sparse_run(const Row& row, const i64* keys, i64 chunk,
                                   Traversal traversal) {
  SparseRun run{chunk, 0, row.entries};
  if (traversal == Traversal::kEveryRow) {
    while (run.begin < run.end) {
      const i64 middle = (run.begin + run.end) / 2;
      if (keys[middle] >> 32 < chunk) {
        run.begin = middle + 1;
      } else {
        run.end = middle;
      }
    }
  } else {
    run.row = keys[chunk] >> 32, run.begin = run.end = chunk;
    const bool repeated = chunk > 0 && keys[chunk - 1] >> 32 == run.row;
    if (repeated || run.row < 0 || run.row * row.width >= row.size) return {-1, 0, 0};
  }
  while (run.end < row.entries && keys[run.end] >> 32 == run.row) ++run.end;
  return run;
}

}  // namespace gpuopt
