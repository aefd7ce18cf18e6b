#include "step.h"

#include <algorithm>
#include <cstring>

#include "lanes.h"

#include "../prepare.h"
#include "../traversal.h"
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
constexpr i64 kSummedInLanes = 4096;  // Elements whose terms add up before they go to float64.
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
// gradients.
template <bool kWrites, class Loop>
void visit_elements(const Variant& v, const Row& row, i64 first, i64 count, const char* grad,
                    Loop loop) {
  const int weight_bytes = bytes_of(v.weight), state_bytes = bytes_of(v.state);
  const auto span_from = [&](i64 index, i64 blocks) {
    Span span{element(row.weight, index, weight_bytes),
              grad + (index - first) * bytes_of(v.grad),
              element(row.master, index, master_bytes(v)),
              {},
              {},
              blocks,
              u32(index)};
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
  PaddedBlock weight, gradient, master, slots[kMaxSlots];
  padded.weight = weight.fill(real.weight, tail * weight_bytes);
  padded.grad = gradient.fill(real.grad, tail * bytes_of(v.grad));
  padded.master = master.fill(real.master, tail * master_bytes(v));
  for (int k = 0; k < v.slots; ++k)
    padded.slots[k] = slots[k].fill(real.slots[k], tail * state_bytes);
  loop(padded, int(tail));
  if (!kWrites) return;
  std::memcpy(real.weight, padded.weight, tail * weight_bytes);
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

int task_count(const Table& table, const Sweep& sweep, int threads) {
  i64 elements = 0;
  for (int r = sweep.first_row; r < sweep.first_row + sweep.row_count; ++r) {
    const Row& row = table.rows[r];
    const bool by_entry = sweep.variant.traversal == Traversal::kTouchedRows;
    elements += by_entry ? row.entries * row.width : row.size;
  }
  return int(std::min<i64>(
      {1 + elements / kElementsPerTask, i64(threads) * kTasksPerThread, sweep.block_count}));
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
  const int tasks = task_count(table, sweep, threads);
  parallel_for(tasks, threads, [&](int task) {
    DenormalMode denormals;
    const int first = first_chunk_of_part(sweep.block_count, task, tasks);
    const int last = first_chunk_of_part(sweep.block_count, task + 1, tasks);
    for (int r = row_of_chunk(starts, sweep.row_count, first); starts[r] < last; ++r) {
      const int start = starts[r], next = starts[r + 1];
      const Blocks blocks{sweep.first_row + r, start, std::max(first, start) - start,
                          std::min(last, next) - start, next - start};
      if (blocks.begin < blocks.end) visit(blocks, denormals);
    }
  });
}

// The plan alone fixes the partial sums and their order, so the thread count cannot show.
void measure_norm(const Table& table, const Settings& settings, const Isa& isa, int threads) {
  std::vector<double> partials(table.norm_partials);
  for (const Sweep& sweep : table.sweeps) {
    if (sweep.kind != SweepKind::kNorm) continue;
    visit_blocks(table, sweep, threads, [&](Blocks blocks, DenormalMode&) {
      const Row& row = table.rows[blocks.row];
      const i64 chunks = chunks_of(row, sweep.variant.traversal, table.chunk_size);
      for (int b = blocks.begin; b < blocks.end; ++b) {
        double sum = 0;
        visit_chunks(isa, row, sweep.variant, table.chunk_size,
                     first_chunk_of_part(chunks, b, blocks.of_row),
                     first_chunk_of_part(chunks, b + 1, blocks.of_row), false,
                     [&](i64, i64 count, const char* grad, Dtype dtype) {
                       sum += row.norm_weight * sum_of_squares(isa, grad, dtype, count);
                     });
        partials[sweep.first_partial + blocks.start + b] = sum;
      }
    });
  }
  double total = 0;
  for (double partial : partials) total += partial;
  store_norm(settings, total);
}

void measure(const Table& table, const Sweep& sweep, const Prepared* prepared, Totals* totals,
             const Isa& isa, int threads) {
  const Variant& v = sweep.variant;
  const MeasureLoop loop = isa.measure_loop(v);
  std::vector<Totals> partials(sweep.block_count);
  visit_blocks(table, sweep, threads, [&](Blocks blocks, DenormalMode& denormals) {
    const Row& row = table.rows[blocks.row];
    denormals.choose(prepared[blocks.row]);
    const i64 end = std::min(row.size, i64(blocks.end) * kMeasuredElements);
    for (i64 first = i64(blocks.begin) * kMeasuredElements; first < end; first += kSummedInLanes) {
      double* sums = partials[blocks.start + first / kMeasuredElements].sums;
      visit_elements<false>(
          v, row, first, std::min(kSummedInLanes, end - first),
          element(row.grad, first, bytes_of(v.grad)),
          [&](const Span& span, int live) { loop(span, v, prepared[blocks.row], live, sums); });
    }
  });
  const i32* starts = &table.starts[sweep.first_start];
  for (int r = 0; r < sweep.row_count; ++r) {
    const Row& row = table.rows[sweep.first_row + r];
    Totals& total = totals[row.position] = {{}, double(row.size)};
    for (int block = starts[r]; block < starts[r + 1]; ++block)
      for (int k = 0; k < kMaxSums; ++k) total.sums[k] += partials[block].sums[k];
  }
}

// Also emits and absorbs, whose rows point into a workspace.
void update(const Table& table, const Sweep& sweep, const Prepared* prepared, const Isa& isa,
            int threads) {
  const UpdateLoop usual_loop = isa.update_loop(sweep.variant);
  visit_blocks(table, sweep, threads, [&](Blocks blocks, DenormalMode& denormals) {
    const Row& row = table.rows[blocks.row];
    visit_chunks(
        isa, row, sweep.variant, table.chunk_size, blocks.begin, blocks.end, true,
        [&](i64 first, i64 count, const char* grad, Dtype dtype) {
          Variant v = sweep.variant;
          v.grad = dtype;  // Repeated sparse rows arrive summed, in a wider type.
          const UpdateLoop loop = dtype == sweep.variant.grad ? usual_loop : isa.update_loop(v);
          denormals.choose(prepared[blocks.row]);
          visit_elements<true>(v, row, first, count, grad,
                               [&](const Span& span, int) { loop(span, v, prepared[blocks.row]); });
        });
  });
}

}  // namespace

const std::vector<const Isa*>& supported_isas() {
  static const std::vector<const Isa*> isas = [] {
    std::vector<const Isa*> found;
#ifdef GPUOPT_X86_LOOPS
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
      found.push_back(&kAvx512);
    if (avx2) found.push_back(&kAvx2);
#endif
    found.push_back(&kPortable);
    return found;
  }();
  return isas;
}

void run(const Table& table, i32 stage, const Settings& settings, std::vector<Prepared>& prepared,
         const Isa& isa, int threads) {
  [[maybe_unused]] const DenormalMode gradual;  // XLA calls with flushing on.
  if (stage == kNormStage) return measure_norm(table, settings, isa, threads);
  if (stage == kUpdateStage) count_skip(settings);
  if (skips(settings)) return;
  prepared.resize(table.rows.size());
  if (stage <= kUpdateStage) {
    const bool previews = stage == kMeasureStage;
    for (size_t r = 0; r < (previews ? table.rows.size() : table.tensor_count); ++r)
      prepare_row(table.rows[r], settings, prepared[r], previews);
  }
  for (const Sweep& sweep : table.sweeps) {
    if (sweep.stage != stage) continue;
    if (sweep.kind == SweepKind::kMeasure) {
      measure(table, sweep, prepared.data(), reinterpret_cast<Totals*>(settings.sums), isa,
              threads);
    } else {
      update(table, sweep, prepared.data(), isa, threads);
    }
  }
}

}  // namespace gpuopt::cpu
