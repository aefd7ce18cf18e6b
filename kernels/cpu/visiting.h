// Deals a sweep among threads, and walks its elements in spans. Only step.cpp includes this.
#pragma once

#include <algorithm>
#include <cstring>

#include "../planner.h"
#include "../traversal.h"
#include "isa.h"
#include "threads.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace gpuopt::cpu {
namespace {

// Below this many elements a task is not worth waking a thread for.
constexpr i64 kElementsPerTask = 1 << 15;
constexpr int kTasksPerThread = 64;
constexpr i64 kSparseTile = 512;
constexpr i64 kPrefetchedBytes = 1024, kRowsAhead = 4;

// Moments that decay into denormals would slow x86 down many times. Flushing them only shows
// beside a tiny epsilon or gradient factor, and those tensors keep gradual underflow.
class DenormalMode {
#ifdef __x86_64__
 public:
  DenormalMode() { set(caller_ & ~kFlushBits); }
  ~DenormalMode() { set(caller_); }

  void choose(const Prepared& prepared) {
    set(prepared.flags & Prepared::kNeedsDenormals ? caller_ & ~kFlushBits : caller_ | kFlushBits);
  }

 private:
  void set(unsigned mode) {
    if (mode != current_) _mm_setcsr(current_ = mode);
  }

  static constexpr unsigned kFlushBits = 0x8040;
  unsigned caller_ = _mm_getcsr(), current_ = caller_;
#else
 public:
  void choose(const Prepared&) {}
#endif
};

char* element(i64 base, i64 index, int bytes) {
  return reinterpret_cast<char*>(base + index * bytes);
}

// Fewer than kScaleBlock elements, padded with zeros to a block.
struct PaddedBlock {
  alignas(64) char bytes[kScaleBlock * 8] = {};

  char* fill(const char* source, i64 size) {
    if (size) std::memcpy(bytes, source, size);
    return bytes;
  }
};

// Calls loop(span, live elements of a block) over `count` elements from `first`, given their
// gradients and any factors.
template <class Loop>
void visit_elements(const Variant& v, const Row& row, i64 first, i64 count, const char* grad,
                    const char* factors, bool writes, Loop loop) {
  const int factor_bytes = !factors ? 0 : v.weight == Dtype::kFloat64 ? 8 : 4;
  const int weight_bytes = bytes_of(v.weight), state_bytes = bytes_of(v.state);
  const auto span_from = [&](i64 index, i64 blocks) {
    Span span{
        element(row.weight, index, weight_bytes),
        grad + (index - first) * bytes_of(v.grad),
        element(row.master, index, master_bytes(v)),
        {},
        {},
        factors + (index - first) * factor_bytes,
        blocks,
        u32(index),
        element(row.flags & Row::kEmitsChange ? row.fresh[0] : row.weight, index, weight_bytes)};
    for (int k = 0; k < kMaxSlots; ++k) span.slots[k] = element(row.slots[k], index, state_bytes);
    for (int k = 0; k < kMaxScaledSlots; ++k)
      span.scales[k] = reinterpret_cast<u8*>(row.scales[k] + index / kScaleBlock);
    return span;
  };
  if (count >= kScaleBlock) loop(span_from(first, count / kScaleBlock), kScaleBlock);

  // The tail goes through the same loop, so it cannot differ from the body.
  const i64 tail = count % kScaleBlock;
  if (tail == 0) return;
  const Span real = span_from(first + count - tail, 1);
  Span padded = real;
  PaddedBlock weight, gradient, master, factor, slots[kMaxSlots];
  padded.factors = factor.fill(real.factors, tail * factor_bytes);
  padded.weight = weight.fill(real.weight, tail * weight_bytes);
  padded.output = real.output == real.weight ? padded.weight : factor.bytes;  // It has no factors.
  padded.grad = gradient.fill(real.grad, tail * bytes_of(v.grad));
  padded.master = master.fill(real.master, tail * master_bytes(v));
  for (int k = 0; k < v.slots; ++k)
    padded.slots[k] = slots[k].fill(real.slots[k], tail * state_bytes);
  loop(padded, int(tail));
  if (!writes) return;
  std::memcpy(real.output, padded.output, tail * weight_bytes);
  if (v.master) std::memcpy(real.master, padded.master, tail * master_bytes(v));
  for (int k = 0; k < v.slots; ++k) std::memcpy(real.slots[k], padded.slots[k], tail * state_bytes);
}

double sum_of_squares(const Isa& isa, const char* values, Dtype dtype, i64 count) {
  const i64 tail = count % kScaleBlock, bytes = bytes_of(dtype);
  const double body = isa.sum_of_squares(values, dtype, count / kScaleBlock);
  if (tail == 0) return body;
  PaddedBlock padded;
  return body +
         isa.sum_of_squares(padded.fill(values + (count - tail) * bytes, tail * bytes), dtype, 1);
}

// Touched rows lie far apart, so without this each would wait for memory in turn.
GPUOPT_INLINE void prefetch_touched_row(const Row& row, const Variant& v, i64 key, bool updating) {
  const auto prefetch = [&](i64 base, i64 index, int bytes) __attribute__((always_inline)) {
    const char* first = element(base, index * row.width, bytes);
    const i64 size = std::min(row.width * bytes, kPrefetchedBytes);
    for (i64 at = 0; at < size; at += kCacheLine) __builtin_prefetch(first + at);
  };
  prefetch(row.grad, entry_of(key), bytes_of(v.grad));
  if (!updating) return;
  prefetch(row.weight, key >> 32, bytes_of(v.weight));
  for (int k = 0; k < v.slots; ++k) prefetch(row.slots[k], key >> 32, bytes_of(v.state));
}

// Calls visit(first, count, gradient, dtype) over the elements of chunks [begin, end) of a row.
template <class Visit>
void visit_sparse(const Isa& isa, const Row& row, const Variant& v, i64 begin, i64 end,
                  bool updating, Visit visit) {
  const auto* keys = reinterpret_cast<const i64*>(row.keys);
  const Dtype sum_dtype = v.grad == Dtype::kFloat64 ? v.grad : Dtype::kFloat32;
  const int bytes = bytes_of(v.grad);
  // A sum turns -0 into 0, and the rounding noise depends on the gradient's bits.
  const bool rounds = bytes_of(v.weight) < 4 || bytes_of(v.state) < 4;
  alignas(64) char sums[kSparseTile * 8];
  for (i64 chunk = begin; chunk < end; ++chunk) {
    if (v.traversal == Traversal::kTouchedRows && chunk + kRowsAhead < end)
      prefetch_touched_row(row, v, keys[chunk + kRowsAhead], updating);
    const SparseRun run = sparse_run(row, keys, chunk, v.traversal);
    if (run.row < 0) continue;
    if (run.end - run.begin == 1 && !rounds) {
      const char* grad = element(row.grad, entry_of(keys[run.begin]) * row.width, bytes);
      visit(run.row * row.width, row.width, grad, v.grad);
      continue;
    }
    for (i64 column = 0; column < row.width; column += kSparseTile) {
      const i64 count = std::min(kSparseTile, row.width - column), tail = count % kScaleBlock;
      std::memset(sums, 0, (count + (tail ? kScaleBlock - tail : 0)) * bytes_of(sum_dtype));
      for (i64 k = run.begin; k < run.end; ++k) {
        const char* values = element(row.grad, entry_of(keys[k]) * row.width + column, bytes);
        isa.accumulate(sums, values, v.grad, count / kScaleBlock);
        if (tail == 0) continue;
        PaddedBlock padded;
        isa.accumulate(sums + (count - tail) * bytes_of(sum_dtype),
                       padded.fill(values + (count - tail) * bytes, tail * bytes), v.grad, 1);
      }
      visit(run.row * row.width + column, count, sums, sum_dtype);
    }
  }
}

// Calls visit(first, count, gradient, dtype) over chunks [begin, end) of a row.
template <class Visit>
void visit_chunks(const Isa& isa, const Row& row, const Variant& v, i64 chunk_size, i64 begin,
                  i64 end, bool updating, Visit visit) {
  if (v.traversal != Traversal::kDense)
    return visit_sparse(isa, row, v, begin, end, updating, visit);
  const i64 from = begin * chunk_size, to = std::min(row.size, end * chunk_size);
  visit(from, to - from, element(row.grad, from, bytes_of(v.grad)), v.grad);
}

i64 elements_of(const Table& table, const Sweep& sweep) {
  i64 elements = 0;
  for (int r = sweep.first_row; r < sweep.first_row + sweep.row_count; ++r) {
    const Row& row = table.rows[r];
    const bool by_entry = sweep.variant.traversal == Traversal::kTouchedRows;
    elements += by_entry ? row.entries * row.width : row.size;
  }
  return elements;
}

int task_count(i64 elements, i64 parts, int threads) {
  const i64 most = threads > 1 ? i64(threads) * kTasksPerThread : 1;
  return int(std::min({1 + elements / kElementsPerTask, most, parts}));
}

// Some of one row's blocks in a sweep.
struct Blocks {
  int row;         // In the table.
  int start;       // The sweep's number for the row's first block.
  int begin, end;  // Counted from there.
  int of_row;
};

// Deals a sweep's blocks among the threads, and calls visit(Blocks, DenormalMode&) with each share.
template <class Visit>
void visit_blocks(const Table& table, const Sweep& sweep, int threads, Visit visit) {
  const i32* starts = &table.starts[sweep.first_start];
  const int count = starts[sweep.row_count] - starts[0];
  if (count == 0) return;
  const int tasks = task_count(elements_of(table, sweep), count, threads);
  const auto run = [&](int task) {
    DenormalMode denormals;
    const int first = starts[0] + first_chunk_of_part(count, task, tasks);
    const int last = starts[0] + first_chunk_of_part(count, task + 1, tasks);
    for (int r = row_of_chunk(starts, sweep.row_count, first); starts[r] < last; ++r) {
      const int start = starts[r], next = starts[r + 1];
      const Blocks blocks{sweep.first_row + r, start, std::max(first, start) - start,
                          std::min(last, next) - start, next - start};
      if (blocks.begin < blocks.end) visit(blocks, denormals);
    }
  };
  tasks == 1 ? run(0) : parallel_for(tasks, threads, run);
}

}  // namespace
}  // namespace gpuopt::cpu
