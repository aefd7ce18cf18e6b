#include "step.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "lanes.h"

#include "../prepare.h"
#include "../traits.h"
#include "visiting.h"

namespace gpuopt::cpu {
namespace {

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

// Adds up the columns of a matrix's runs, or takes the mean of its rows.
template <class T>
void total_factors(const Row& row, const Prepared& prepared, i64 block) {
  const i64 parts = column_blocks(row), matrix = block / (parts + 1), part = block % (parts + 1);
  if (part == parts) {
    double sums[8] = {};  // Apart, so that the additions overlap.
    const char* rows = element(row.fresh[0], matrix * row.height, sizeof(T));
    i64 r = 0;
    for (; r + 8 <= row.height; r += 8)
      for (int k = 0; k < 8; ++k) sums[k] += lanes::load<T>(rows + (r + k) * sizeof(T));
    for (; r < row.height; ++r) sums[0] += lanes::load<T>(rows + r * sizeof(T));
    const double mean = std::accumulate(sums, sums + 8, 0.0) / row.whole_height;
    return lanes::store(element(means_of(row, prepared), matrix, sizeof(T)), T(mean));
  }
  const i64 runs = Runs(row).of_matrix, left = part * kTotalColumns;
  const i64 count = std::min<i64>(kTotalColumns, row.width - left);
  const T* partials = reinterpret_cast<const T*>(prepared.scratch) + row.matrices + left;
  double sums[kTotalColumns] = {};
  for (i64 run = matrix * runs; run < (matrix + 1) * runs; ++run)
    for (i64 j = 0; j < count; ++j) sums[j] += partials[run * row.width + j];
  const auto c = by_position<Factoring<T>>(prepared.coefficients(T{}).own);
  for (i64 j = 0, at = matrix * row.width + left; j < count; ++j, ++at) {
    const T old = lanes::load<T>(element(row.slots[kStatistics + 1], at, sizeof(T)));
    const T fresh = c.gain / T(row.whole_height) * T(sums[j]);
    lanes::store(element(row.fresh[1], at, sizeof(T)),
                 c.kept(old, row.flags & Row::kLeadsColumns) + fresh);
  }
}

void keep_factors(const Row& row) {
  const int bytes = row.flags & Row::kFloat64 ? 8 : 4;
  for (int k = 0; k < 2; ++k)
    if (const i64 state = row.slots[kStatistics + k]; state && state != row.fresh[k])
      std::memcpy(element(state, 0, 0), element(row.fresh[k], 0, 0),
                  row.matrices * (k ? row.width : row.height) * bytes);
}

// Every `stride`-th element from `first`, side by side.
struct Gathered {
  alignas(kCacheLine) char bytes[kSpanElements * sizeof(double)];

  // Returns the address at which an array of all such elements would begin.
  i64 fill(i64 base, i64 first, i64 count, i64 stride, int size) {
    const auto copy = [&](auto word) {
      for (i64 i = 0; i < count; ++i)
        std::memcpy(bytes + i * sizeof word, element(base, (first + i) * stride, size),
                    sizeof word);
    };
    if (size) size == 2 ? copy(u16{}) : size == 4 ? copy(u32{}) : copy(u64{});
    return reinterpret_cast<i64>(bytes) - first * size;
  }
};

// Too large for a thread's stack, which may have 128 kB.
struct Buffers {
  FactorBuffer factors;
  Gathered weight, grad, master;

  static Buffers& for_next_tensor() {
    thread_local Buffers own;
    own.factors.begin = own.factors.end = 0;
    return own;
  }
};

// The sweeps after the norm.
class Sweeper {
 public:
  Sweeper(const Table& table, const Settings& settings, Prepared* prepared, const Isa& isa)
      : table_(table),
        settings_(settings),
        prepared_(prepared),
        isa_(isa),
        partials_(table.measured_blocks) {}

  void prepare(int first_row, int end_row, bool previews) {
    for (int r = first_row; r < end_row; ++r) {
      prepare_row(table_.rows[r], settings_, prepared_[r], previews);
      if (previews)
        prepared_[r].scratch =
            reinterpret_cast<i64>(prepared_ + table_.rows.size()) + table_.rows[r].scratch;
    }
  }

  void run(const Sweep& sweep, int threads) {
    visit_blocks(table_, sweep, threads, [&](Blocks blocks, DenormalMode& denormals) {
      const Row& row = table_.rows[blocks.row];
      const Prepared& prepared = prepared_[blocks.row];
      if (prepared.flags & Prepared::kSkip) return;
      denormals.choose(prepared);
      switch (sweep.kind) {
        case SweepKind::kFactor: {
          const Runs runs(row);
          return isa_.factor_runs(row, sweep.variant.grad, prepared, blocks.begin * runs.of_block,
                                  std::min(runs.count, blocks.end * runs.of_block));
        }
        case SweepKind::kTotalFactors:
          for (int block = blocks.begin; block < blocks.end; ++block)
            (row.flags & Row::kFloat64 ? total_factors<double>
                                       : total_factors<float>)(row, prepared, block);
          return;
        case SweepKind::kKeepFactors: return keep_factors(row);
        case SweepKind::kMeasure: return measure(sweep, blocks);
        default: return update(sweep.variant, blocks);
      }
    });
    if (sweep.kind == SweepKind::kMeasure) total_sums(sweep);
  }

  // Takes each tensor of a batch through all its sweeps at once, while it is in the cache. A thread
  // takes whole tensors, but for those that would leave the others waiting.
  void run_by_tensor(const Sweep* first, const Sweep* update, int threads) {
    const auto step = [&](int r, int sharing) {
      const int row = first->first_row + r;
      prepare(row, row + 1, true);
      for (const Sweep* sweep = first; sweep <= update; ++sweep) {
        if (sweep == update) prepare(row, row + 1, false);
        Sweep part = *sweep;
        part.first_row = row, part.row_count = 1, part.first_start += r;
        run(part, sharing);
      }
    };
    const i64 elements = elements_of(table_, *first), count = first->row_count;
    const auto is_shared = [&](int r) {
      return threads > 1 && table_.rows[first->first_row + r].size * threads * 8 > elements;
    };
    const int tasks = task_count(elements, count, threads);
    parallel_for(tasks, threads, [&](int task) {
      [[maybe_unused]] const DenormalMode gradual;
      const int end = first_chunk_of_part(count, task + 1, tasks);
      for (int r = first_chunk_of_part(count, task, tasks); r < end; ++r)
        if (!is_shared(r)) step(r, 1);
    });
    for (int r = 0; r < count; ++r)
      if (is_shared(r)) step(r, threads);
  }

 private:
  void measure(const Sweep& sweep, Blocks blocks) {
    const Row& whole = table_.rows[blocks.row];
    const Prepared& prepared = prepared_[blocks.row];
    Row row = whole;
    Variant v = sweep.variant;
    const Measured measured = all_traits()[v.formula].measured;
    const bool samples = measured == Measured::kSamples;
    if (samples) {
      v.state = statistics_dtype(v, measured), v.slots = 2, row.size = samples_of(whole);
      std::copy_n(whole.slots + kStatistics, v.slots, row.slots);
    }
    const MeasureLoop loop = isa_.measure_loop(v);
    Buffers& buffers = Buffers::for_next_tensor();
    const i64 end = std::min(row.size, i64(blocks.end) * kMeasuredElements);
    for (i64 first = i64(blocks.begin) * kMeasuredElements; first < end; first += kSpanElements) {
      const i64 count = std::min<i64>(kSpanElements, end - first);
      if (samples && row.width > 1) {
        row.weight = buffers.weight.fill(whole.weight, first, count, row.width, bytes_of(v.weight));
        row.grad = buffers.grad.fill(whole.grad, first, count, row.width, bytes_of(v.grad));
        row.master = buffers.master.fill(whole.master, first, count, row.width, master_bytes(v));
      }
      const char* factors = measured == Measured::kFactors
                                ? isa_.expand_factors(row, prepared, first, count, buffers.factors)
                                : nullptr;
      double* sums = partials_[sweep.first_partial + blocks.start + first / kMeasuredElements].sums;
      visit_elements(v, row, first, count, element(row.grad, first, bytes_of(v.grad)), factors,
                     samples,
                     [&](const Span& span, int live) { loop(span, v, prepared, live, sums); });
    }
  }

  void total_sums(const Sweep& sweep) {
    const i32* starts = &table_.starts[sweep.first_start];
    for (int r = 0; r < sweep.row_count; ++r) {
      const Row& row = table_.rows[sweep.first_row + r];
      Totals& total = reinterpret_cast<Totals*>(settings_.sums)[row.position];
      total = {{}, double(row.size)};
      for (int block = starts[r]; block < starts[r + 1]; ++block)
        for (int k = 0; k < kMaxSums; ++k)
          total.sums[k] += partials_[sweep.first_partial + block].sums[k];
    }
  }

  // Also emits and absorbs, whose rows point into a workspace.
  void update(const Variant& of_batch, Blocks blocks) {
    const Row& row = table_.rows[blocks.row];
    const Prepared& prepared = prepared_[blocks.row];
    const UpdateLoop usual_loop = isa_.update_loop(of_batch);
    const auto update_run = [&](i64 first, i64 count, const char* grad, Dtype dtype) {
      Variant v = of_batch;
      v.grad = dtype;  // Repeated sparse rows arrive summed, in a wider type.
      const UpdateLoop loop = dtype == of_batch.grad ? usual_loop : isa_.update_loop(v);
      const auto on_span = [&](const Span& span, int) { loop(span, v, prepared); };
      if (!row.height) return visit_elements(v, row, first, count, grad, nullptr, true, on_span);
      FactorBuffer& buffer = Buffers::for_next_tensor().factors;
      for (i64 done = 0; done < count; done += kSpanElements) {
        const i64 size = std::min<i64>(kSpanElements, count - done);
        visit_elements(v, row, first + done, size, grad + done * bytes_of(dtype),
                       isa_.expand_factors(row, prepared, first + done, size, buffer), true,
                       on_span);
      }
    };
    visit_chunks(isa_, row, of_batch, table_.chunk_size, blocks.begin, blocks.end, true,
                 update_run);
  }

  const Table& table_;
  const Settings& settings_;
  Prepared* const prepared_;
  const Isa& isa_;
  std::vector<Totals> partials_;
};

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

void run(const Table& table, i32 first_stage, i32 last_stage, const Settings& settings,
         std::vector<Prepared>& prepared, const Isa& isa, int threads) {
  [[maybe_unused]] const DenormalMode gradual;  // XLA calls with flushing on.
  if (last_stage == kNormStage) return measure_norm(table, settings, isa, threads);
  if (last_stage == kUpdateStage) count_skip(settings);
  if (skips(settings)) return;
  prepared.resize(table.rows.size() + table.scratch_bytes / sizeof(Prepared) + 1);
  Sweeper sweeper(table, settings, prepared.data(), isa);
  if (first_stage == last_stage) {
    if (last_stage == kPreviewStage) sweeper.prepare(0, int(table.rows.size()), true);
    if (last_stage == kUpdateStage) sweeper.prepare(0, table.tensor_count, false);
    for (const Sweep& sweep : table.sweeps)
      if (sweep.stage == last_stage) sweeper.run(sweep, threads);
    return;
  }
  sweeper.prepare(table.tensor_count, int(table.rows.size()), true);
  // A batch's sweeps follow its norm's.
  const Sweep* const end = table.sweeps.data() + table.sweeps.size();
  for (const Sweep* norm = table.sweeps.data(); norm < end; ++norm) {
    if (norm->kind != SweepKind::kNorm) continue;
    const SweepKind kind = all_traits()[norm->variant.formula].first_sweep;
    if (kind == SweepKind::kMeasure) {
      const auto updates = [](const Sweep& sweep) { return sweep.kind == SweepKind::kUpdate; };
      sweeper.run_by_tensor(norm + 1, std::find_if(norm, end, updates), threads);
      continue;
    }
    sweeper.prepare(norm->first_row, norm->first_row + norm->row_count, false);
    if (kind == SweepKind::kUpdate) sweeper.run(norm[1], threads);
  }
}

}  // namespace gpuopt::cpu
