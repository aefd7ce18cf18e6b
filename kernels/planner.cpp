#include "planner.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "planner_checks.h"
#include "traversal.h"

namespace gpuopt {
namespace {

void describe_factors(const Tensor& t, Row& row) {
  const Stack stack(t.weight);
  const Cut cut = t.cut ? *t.cut : Cut{stack.height, stack.width, {}, 0, {true, true}};
  row.depth = i32(stack.depth), row.matrices = i32(stack.matrices / stack.depth);
  row.height = i32(stack.height), row.width = stack.width * stack.depth;
  row.whole_height = i32(cut.whole_height), row.whole_width = i32(cut.whole_width);
  row.means = cut.means;
  for (int k = 0; k < 2; ++k) {
    row.fresh[k] = cut.fresh[k] ? cut.fresh[k] : row.slots[kStatistics + k];
    if (cut.leads[k]) row.flags |= Row::kLeadsRows << k;
  }
}

i64 scratch_bytes_of(const Row& row) {
  if (!stores_means(row)) return 0;
  const i64 numbers = row.matrices + (column_blocks(row) ? Runs(row).count * row.width : 0);
  return (numbers * (row.flags & Row::kFloat64 ? 8 : 4) + 15) / 16 * 16;
}

u32 alignment_flags(const Row& row, const Variant& v) {
  const i64 n = vector_elements(v);
  i64 slots = 0;
  for (int k = 0; k < v.slots; ++k) slots |= row.slots[k];
  const bool samples = all_traits()[v.formula].measured != Measured::kSamples ||
                       is_multiple(row.slots[kStatistics] | row.slots[kStatistics + 1], 16);
  const bool written = samples && is_multiple(row.weight | row.fresh[0], n * bytes_of(v.weight)) &&
                       (!v.master || is_multiple(row.master, n * master_bytes(v))) &&
                       is_multiple(slots, n * bytes_of(v.state));
  return (written ? Row::kWrittenAligned : 0u) |
         (is_multiple(row.grad, n * bytes_of(v.grad)) ? Row::kGradAligned : 0u);
}

// A measure's blocks follow from the tensor's size, so its sums depend on no other tensor.
i64 blocks_of(SweepKind kind, const Variant& v, const Row& row, i64 chunks) {
  switch (kind) {
    case SweepKind::kNorm: return std::min({chunks, 64 + chunks / 16, kMaxNormBlocks});
    case SweepKind::kMeasure: {
      const bool samples = all_traits()[v.formula].measured == Measured::kSamples;
      return ((samples ? samples_of(row) : row.size) + kMeasuredElements - 1) / kMeasuredElements;
    }
    case SweepKind::kFactor: {
      const Runs runs(row);
      return row.size ? (runs.count + runs.of_block - 1) / runs.of_block : 0;
    }
    case SweepKind::kTotalFactors:
      return row.size && stores_means(row) ? row.matrices * (column_blocks(row) + 1) : 0;
    case SweepKind::kKeepFactors: return row.means != 0;
    default: return chunks;
  }
}

// Over the table's last `row_count` rows.
Sweep& add_sweep(Table& table, SweepKind kind, i32 stage, const Variant& v, i32 row_count) {
  const i32 first_row = i32(table.rows.size()) - row_count, first_start = i32(table.starts.size());
  i64 chunks = 0, blocks = 0;
  table.starts.push_back(0);
  for (i32 r = first_row; r < first_row + row_count; ++r) {
    const i64 own = chunks_of(table.rows[r], v.traversal, table.chunk_size);
    chunks += own, blocks += blocks_of(kind, v, table.rows[r], own);
    table.starts.push_back(i32(blocks));
  }
  if (std::max(chunks, blocks) > std::numeric_limits<i32>::max())
    throw std::length_error("one step takes fewer than 2^31 chunks or sparse rows");
  table.sweeps.push_back({kind, stage, v, first_row, row_count, first_start, i32(blocks), 0});
  return table.sweeps.back();
}

bool same(const Variant& a, const Variant& b) {
  return a.formula == b.formula && a.weight == b.weight && a.grad == b.grad && a.state == b.state &&
         a.master == b.master && a.traversal == b.traversal;
}

template <class T>
bool same_bytes(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && (a.empty() || !std::memcmp(&a[0], &b[0], a.size() * sizeof(T)));
}

}  // namespace

void Planner::begin() {
  batches_.erase(
      std::remove_if(batches_.begin(), batches_.end(), [](Batch& b) { return b.rows.empty(); }),
      batches_.end());
  for (Batch& batch : batches_) batch.rows.clear();
  batches_in_use_ = scratch_bytes_ = 0;
  emitters_.clear();
  written_.clear();
  read_.clear();
}

// Batches stand in order of first use, so the norm's order of summation has no history.
std::vector<Row>& Planner::rows_for(Device device, const Variant& variant, SweepKind kind,
                                    i32 stage) {
  size_t b = 0;
  const auto fits = [&](const Batch& batch) {
    return batch.stage == stage && batch.device == device && same(batch.variant, variant);
  };
  while (b < batches_.size() && !fits(batches_[b])) ++b;
  if (b == batches_.size()) batches_.push_back({device, variant, kind, stage, {}});
  if (b < batches_in_use_) return batches_[b].rows;
  std::swap(batches_[b], batches_[batches_in_use_]);
  return batches_[batches_in_use_++].rows;
}

void Planner::add_written(const View& v, i32 id) {
  if (!v.address || element_count(v) == 0) return;
  Extent extent{v.address, v.address + bytes_of(v.dtype), id};
  for (int d = 0; d < v.ndim; ++d) {
    const i64 reach = (v.shape[d] - 1) * v.strides[d] * v.stride_bytes;
    (reach < 0 ? extent.begin : extent.end) += reach;
  }
  written_.push_back(extent);
}

const char* Planner::add(const Tensor& t, i32 id) {
  const i64 count = element_count(t.weight);
  if (const char* problem = check(t, count)) {
    add_written(t.weight, id);
    return problem;
  }
  const Variant variant = variant_of(t);
  const i64 reals = is_float(t.weight.dtype) ? 1 : 2;
  const auto writes = [&](const View& view, i64 bytes) {
    if (bytes) written_.push_back({view.address, view.address + bytes, id});
    return view.address;
  };

  Row row{};
  row.size = count * reals;
  const i64 weight_bytes = row.size * bytes_of(variant.weight);
  row.weight = writes(t.weight, t.change ? 0 : weight_bytes);
  if (t.change) row.fresh[0] = writes({t.change}, t.change == t.grad.address ? 0 : weight_bytes);
  row.count = writes(t.arrays[kCount], bytes_of(t.arrays[kCount].dtype));
  if (traits_of(t).has_memo) {
    row.memo = writes(t.arrays[kMemo], bytes_of(t.arrays[kMemo].dtype));
    row.memo_dtype = t.arrays[kMemo].dtype;
  }
  if (t.has_master) row.master = writes(t.arrays[kMaster], row.size * master_bytes(variant));
  for (int k = 0; k < variant.slots; ++k) {
    row.slots[k] = writes(t.arrays[kSlots + k], row.size * bytes_of(variant.state));
    if (t.state == Dtype::kUint8)
      row.scales[k] = writes(t.arrays[kScales + k], element_count(t.arrays[kScales + k]));
  }
  for (int k = kStatistics; k < kStatistics + statistics_count(t); ++k) {
    const View& v = t.arrays[kSlots + k];
    row.slots[k] = writes(v, element_count(v) * bytes_of(v.dtype));
  }
  row.grad = t.grad.address;
  if (const i64 bytes = element_count(t.grad) * bytes_of(t.grad.dtype))
    read_.push_back({row.grad, row.grad + bytes, id});
  if (t.sparse) {
    row.keys = t.keys.address;
    row.entries = i32(t.grad.shape[0]);
    row.width = t.grad.shape[1] * reals;
  }
  row.norm_weight = t.norm_weight;
  row.seed = t.seed;
  row.group = t.group;
  row.position = id;
  row.flags = t.sparse ? Row::kSparse : alignment_flags(row, variant);
  if (variant.weight == Dtype::kFloat64) row.flags |= Row::kFloat64;
  if (t.change)
    row.flags |= Row::kEmitsChange | (bytes_of(variant.weight) > 2 ? Row::kExactChange : 0u);
  row.count_dtype = t.arrays[kCount].dtype;
  if (traits_of(t).measured == Measured::kSamples) row.width = t.stride;
  if (traits_of(t).measured == Measured::kFactors) {
    describe_factors(t, row);
    row.scratch = scratch_bytes_, scratch_bytes_ += scratch_bytes_of(row);
  }
  rows_for(t.weight.device, variant).push_back(row);
  if (traits_of(t).first_sweep == SweepKind::kEmit)
    emitters_.push_back({id, t.weight.device, variant, row});
  return nullptr;
}

void Planner::add_piece(Piece piece, SweepKind kind, i32 stage, Dtype dtype) {
  const auto found = std::partition_point(emitters_.begin(), emitters_.end(),
                                          [&](const Emitter& e) { return e.id < piece.id; });
  if (found == emitters_.end() || found->id != piece.id ||
      piece.first + piece.size > found->row.size)
    throw std::out_of_range("a piece lies outside the step's tensors");
  Variant v = found->variant;
  Row row = found->row;
  row.size = piece.size;
  row.weight += piece.first * bytes_of(v.weight);
  row.grad += piece.first * bytes_of(v.grad);
  row.master += piece.first * master_bytes(v);
  for (int k = 0; k < v.slots; ++k) {
    row.slots[k] += piece.first * bytes_of(v.state);
    if (v.state == Dtype::kUint8) row.scales[k] += piece.first / kScaleBlock;
  }
  row.flags &= Row::kFloat64;
  if (kind == SweepKind::kEmit) {
    row.weight = piece.address, v.weight = dtype, v.master = false;
  } else {
    static const i32 sgd = formula_named("Sgd");
    row.grad = piece.address, v.grad = dtype, v.formula = sgd, v.slots = 0;
    v.state = v.weight == Dtype::kFloat64 ? v.weight : Dtype::kFloat32;
    std::fill_n(row.slots, kMaxSlots, 0);
    row.flags |= Row::kAbsorbs;
  }
  row.flags |= alignment_flags(row, v);
  rows_for(found->device, v, kind, stage).push_back(row);
}

const char* Planner::add_gradient(const View& grad, i32 id) {
  Row row{};
  row.grad = grad.address;
  row.size = element_count(grad);
  row.norm_weight = 1;
  if (!is_float(grad.dtype) || !is_reachable(grad, grad.device, row.size))
    return "its gradient is misaligned or not floating-point";
  if (row.size) read_.push_back({row.grad, row.grad + row.size * bytes_of(grad.dtype), id});
  Variant only_gradient{};  // The norm reads nothing else of it.
  only_gradient.grad = grad.dtype;
  rows_for(grad.device, only_gradient).push_back(row);
  return nullptr;
}

// All devices share one address space, so extents need no device.
const std::vector<i32>& Planner::overlapping() {
  const bool written_moved = !same_bytes(written_, last_written_);
  if (written_moved) {
    sorted_ = last_written_ = written_;
    std::sort(sorted_.begin(), sorted_.end(),
              [](const Extent& a, const Extent& b) { return a.begin < b.begin; });
    written_overlaps_.clear();
    // Each extent then carries the furthest end so far, and that end's owner.
    for (size_t i = 1; i < sorted_.size(); ++i) {
      const Extent& before = sorted_[i - 1];
      Extent& extent = sorted_[i];
      if (extent.begin >= before.end) continue;
      written_overlaps_.insert(written_overlaps_.end(), {i32(before.id), i32(extent.id)});
      if (before.end > extent.end) extent.end = before.end, extent.id = before.id;
    }
  }
  if (written_moved || !same_bytes(read_, last_read_)) {
    last_read_ = read_;
    overlaps_ = written_overlaps_;
    for (const Extent& grad : read_) {
      if (sorted_.empty()) break;
      const Extent* last = sorted_.data();  // The last to begin before the gradient ends.
      for (size_t n = sorted_.size(); n > 1; n -= n / 2)
        last += last[n / 2].begin < grad.end ? n / 2 : 0;
      if (last->begin < grad.end && last->end > grad.begin)
        overlaps_.insert(overlaps_.end(), {i32(last->id), i32(grad.id)});
    }
  }
  return overlaps_;
}

// The rest of a table follows from its batches, so a steady step only compares those.
bool Planner::is_current(const Table& table, Device device, i64 chunk_size) const {
  if (!(table.device == device) || table.chunk_size != chunk_size) return false;
  auto sweep = table.sweeps.begin();
  for (const Batch& batch : batches_) {
    if (batch.rows.empty() || !(batch.device == device)) continue;
    if (sweep == table.sweeps.end() || sweep->stage != batch.stage ||
        !same(sweep->variant, batch.variant) || size_t(sweep->row_count) != batch.rows.size() ||
        std::memcmp(&table.rows[sweep->first_row], &batch.rows[0], batch.rows.size() * sizeof(Row)))
      return false;
    const i32 first_row = sweep->first_row;
    while (sweep != table.sweeps.end() && sweep->first_row == first_row) ++sweep;
  }
  return sweep == table.sweeps.end();
}

void Planner::build(Table& table, i64 chunk_size) const {
  table.rows.clear();
  table.starts.clear();
  table.sweeps.clear();
  table.chunk_size = chunk_size;
  table.tensor_count = table.norm_partials = table.measured_blocks = 0;
  table.scratch_bytes = 0;
  for (const Batch& batch : batches_) {
    if (batch.rows.empty() || !(batch.device == table.device)) continue;
    const i32 count = i32(batch.rows.size());
    table.rows.insert(table.rows.end(), batch.rows.begin(), batch.rows.end());
    Sweep& first = add_sweep(table, batch.kind, batch.stage, batch.variant, count);
    if (batch.kind != SweepKind::kNorm) continue;
    table.tensor_count += count;
    first.first_partial = table.norm_partials;
    table.norm_partials += first.block_count;
    const SweepKind kind = all_traits()[batch.variant.formula].first_sweep;
    if (all_traits()[batch.variant.formula].measured == Measured::kFactors) {
      add_sweep(table, SweepKind::kFactor, kPreviewStage, batch.variant, count);
      add_sweep(table, SweepKind::kTotalFactors, kPreviewStage, batch.variant, count);
      add_sweep(table, SweepKind::kKeepFactors, kMeasureStage, batch.variant, count);
      const Row& last = batch.rows.back();
      table.scratch_bytes = std::max(table.scratch_bytes, last.scratch + scratch_bytes_of(last));
    }
    if (kind == SweepKind::kMeasure) {
      Sweep& measure = add_sweep(table, kind, kMeasureStage, batch.variant, count);
      measure.first_partial = table.measured_blocks;
      table.measured_blocks += measure.block_count;
    }
    if (kind != SweepKind::kEmit)
      add_sweep(table,
                batch.rows[0].flags & Row::kEmitsChange ? SweepKind::kEmit : SweepKind::kUpdate,
                kUpdateStage, batch.variant, count);
  }
}

const std::vector<Table>& Planner::finish(i64 chunk_size) {
  size_t used = 0;
  for (size_t b = 0; b < batches_in_use_; ++b) {
    const auto on_device = [&](const Table& table) { return table.device == batches_[b].device; };
    if (std::any_of(tables_.begin(), tables_.begin() + used, on_device)) continue;
    if (used == tables_.size()) tables_.emplace_back();
    if (!is_current(tables_[used], batches_[b].device, chunk_size)) {
      draft_.device = batches_[b].device;
      build(draft_, chunk_size);  // Apart, since it may throw.
      draft_.revision = ++revision_;
      std::swap(draft_, tables_[used]);
    }
    ++used;
  }
  tables_.resize(used);
  return tables_;
}

}  // namespace gpuopt
