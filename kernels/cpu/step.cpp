#include "step.h"

#include <algorithm>
#include <cstring>
#include <memory>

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

// Updates `count` elements from `first`, given their gradients.
void update_elements(UpdateLoop loop, const Variant& v, const Row& row, const Prepared& prepared,
                     i64 first, i64 count, const char* grad) {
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
  if (count >= kScaleBlock) loop(span_from(first, count / kScaleBlock), v, prepared);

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
  loop(padded, v, prepared);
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

// Calls visit(row index, first, count, gradient, dtype) over one of `parts` equal runs of chunks.
template <class Visit>
void visit_part(const Isa& isa, const Table& table, const Batch& batch, int part, int parts,
                bool updating, Visit visit) {
  const i32* starts = &table.starts[batch.first_start];
  const Variant& v = batch.variant;
  const int first = first_chunk_of_part(batch.chunk_count, part, parts);
  const int last = first_chunk_of_part(batch.chunk_count, part + 1, parts);
  for (int r = row_of_chunk(starts, batch.row_count, first); starts[r] < last; ++r) {
    const int index = batch.first_row + r;
    const Row& row = table.rows[index];
    const i64 begin = std::max(first, starts[r]) - starts[r];
    const i64 end = std::min(last, starts[r + 1]) - starts[r];
    if (begin == end) continue;
    if (v.traversal != Traversal::kDense) {
      visit_sparse(isa, row, v, begin, end, updating,
                   [&](auto... elements) { visit(index, elements...); });
    } else {
      const i64 from = begin * table.chunk_size, to = std::min(row.size, end * table.chunk_size);
      visit(index, from, to - from, element(row.grad, from, bytes_of(v.grad)), v.grad);
    }
  }
}

int task_count(const Table& table, const Batch& batch, int threads, int most) {
  i64 elements = 0;
  for (int r = batch.first_row; r < batch.first_row + batch.row_count; ++r) {
    const Row& row = table.rows[r];
    const bool by_entry = batch.variant.traversal == Traversal::kTouchedRows;
    elements += by_entry ? row.entries * row.width : row.size;
  }
  return int(
      std::min<i64>({1 + elements / kElementsPerTask, i64(threads) * kTasksPerThread, most}));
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

// The plan alone fixes the partial sums and their order, so the thread count cannot show.
void norm(const Table& table, const Settings& settings, const Isa& isa, int threads) {
  std::vector<double> partials(table.partial_count);
  for (const Batch& batch : table.batches) {
    const int parts = batch.partial_count, tasks = task_count(table, batch, threads, parts);
    parallel_for(tasks, threads, [&](int task) {
      const int last = first_chunk_of_part(parts, task + 1, tasks);
      for (int part = first_chunk_of_part(parts, task, tasks); part < last; ++part) {
        [[maybe_unused]] const DenormalMode gradual;
        double sum = 0;
        visit_part(isa, table, batch, part, parts, false,
                   [&](int r, i64, i64 count, const char* grad, Dtype dtype) {
                     sum += table.rows[r].norm_weight * sum_of_squares(isa, grad, dtype, count);
                   });
        partials[batch.first_partial + part] = sum;
      }
    });
  }
  double total = 0;
  for (double partial : partials) total += partial;
  store_norm(settings, total);
}

void update(const Table& table, const Settings& settings, const Isa& isa, int threads) {
  const std::unique_ptr<Prepared[]> prepared(new Prepared[table.rows.size()]);
  [[maybe_unused]] const DenormalMode gradual;  // XLA calls with flushing on.
  count_skip(settings);
  if (skips(settings)) return;
  for (size_t r = 0; r < table.rows.size(); ++r) prepare_row(table.rows[r], settings, prepared[r]);
  for (const Batch& batch : table.batches) {
    if (batch.deferred) continue;
    const int tasks = task_count(table, batch, threads, batch.chunk_count);
    const UpdateLoop usual_loop = isa.update_loop(batch.variant);
    parallel_for(tasks, threads, [&](int task) {
      DenormalMode denormals;
      visit_part(isa, table, batch, task, tasks, true,
                 [&](int r, i64 first, i64 count, const char* grad, Dtype dtype) {
                   Variant v = batch.variant;
                   v.grad = dtype;  // Repeated sparse rows arrive summed, in a wider type.
                   const UpdateLoop loop =
                       dtype == batch.variant.grad ? usual_loop : isa.update_loop(v);
                   denormals.choose(prepared[r]);
                   update_elements(loop, v, table.rows[r], prepared[r], first, count, grad);
                 });
    });
  }
}

}  // namespace gpuopt::cpu
