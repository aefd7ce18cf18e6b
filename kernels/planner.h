// Validates a step's tensors, groups them into launches and builds the tables that kernels read.
#pragma once

#include <cstddef>
#include <vector>

#include "table.h"

namespace gpuopt {

// DLPack's numbering.
struct Device {
  static constexpr i32 kHost = 1;
  i32 type, index;
  bool operator==(Device other) const { return type == other.type && index == other.index; }
};

// An array as its library describes it. The planner keeps none of these pointers.
struct View {
  i64 address = 0;
  Dtype dtype = Dtype::kOther;
  Device device{};
  bool writable = true;
  int ndim = 0;
  const i64* shape = nullptr;
  const i64* strides = nullptr;
  i64 stride_bytes = 1;  // Bytes per unit of `strides`.
};

// A tensor's arrays of state by number. Slot k is kSlots + k, and its scales are kScales + k.
enum Field {
  kCount,
  kMemo,
  kMaster,
  kSlots,
  kScales = kSlots + kMaxSlots,
  kFields = kScales + kMaxScaledSlots
};

// How ranks have cut a factored tensor's matrices. Statistics that they must sum go to `fresh`, and
// only the rank that leads such a sum brings in the old value.
struct Cut {
  i64 whole_height, whole_width, fresh[2], means, leads[2];
};

struct Tensor {
  i32 formula = 0;
  Dtype state{};  // The format that the slots must have.
  bool has_master = false;
  bool sparse = false;  // Then `grad` is [entries, width], and `keys` is set.
  i32 group = 0;
  u32 seed = 0;
  double norm_weight = 1;
  i64 stride = 1;  // Of samples.
  const Cut* cut = nullptr;
  i64 change = 0;  // If set, the address that an emit writes in place of the weight's.
  View weight, grad, keys, arrays[kFields];
};

// A step runs its sweeps by rising stage, and the caller may work between two stages. The update
// begins with `prepare`. Its preview comes before the factors. Emits and absorbs take later stages.
constexpr i32 kNormStage = 0, kPreviewStage = 1, kMeasureStage = 2, kUpdateStage = 3;

// One launch over a batch of rows. A block of a measure takes a run of one tensor's chunks, and
// writes partial sums. Any other block takes a chunk.
struct Sweep {
  SweepKind kind;
  i32 stage;
  Variant variant;
  i32 first_row, row_count;
  i32 first_start;  // Of its row_count + 1 offsets, each that of a row's first block.
  i32 block_count;
  i32 first_partial;  // How many blocks the stage's earlier measures have.
};

// Consecutive elements of a tensor, and as many of a workspace.
struct Piece {
  i64 id, first, size, address;
};

// Everything on one device.
struct Table {
  Device device{};
  std::vector<Row> rows;  // One for each tensor, then those of the pieces.
  std::vector<i32> starts;
  std::vector<Sweep> sweeps;
  i32 tensor_count = 0;
  i32 norm_partials = 0;
  i32 measured_blocks = 0;
  i64 scratch_bytes = 0;  // For factors.
  i64 chunk_size = 0;
  i64 revision = 0;  // Changes whenever the contents do.
};

constexpr i64 kDefaultChunkSize = 4096;
constexpr i64 kMaxNormBlocks = 512;  // For one tensor.

class Planner {
 public:
  void begin();
  // Returns what is wrong with the tensor, or null once it has a row.
  const char* add(const Tensor& tensor, i32 id);
  // For a table that only serves the norm. The gradient must be dense.
  const char* add_gradient(const View& grad, i32 id);
  // A row that emits or absorbs part of a tensor, once all are added. `dtype` is the workspace's.
  void add_piece(Piece piece, SweepKind kind, i32 stage, Dtype dtype);
  // Counts an array in the overlap check although its tensor has no row.
  void add_written(const View& view, i32 id);
  // The ids whose byte ranges meet a written one. Interleaved views count too.
  const std::vector<i32>& overlapping();
  // Throws std::length_error if a launch would have 2^31 chunks or more.
  const std::vector<Table>& finish(i64 chunk_size);

 private:
  struct Extent {
    i64 begin, end, id;
  };
  // Rows that share a launch.
  struct Batch {
    Device device;
    Variant variant;
    SweepKind kind;  // kNorm for tensors' rows, which take further sweeps by their formula.
    i32 stage;
    std::vector<Row> rows;
  };
  struct Emitter {
    i32 id;
    Device device;
    Variant variant;
    Row row;
  };

  std::vector<Row>& rows_for(Device device, const Variant& variant,
                             SweepKind kind = SweepKind::kNorm, i32 stage = kNormStage);
  bool is_current(const Table& table, Device device, i64 chunk_size) const;
  void build(Table& table, i64 chunk_size) const;

  std::vector<Batch> batches_;
  size_t batches_in_use_ = 0;
  i64 scratch_bytes_ = 0;
  std::vector<Emitter> emitters_;  // By rising id.
  std::vector<Extent> written_, read_, last_written_, last_read_, sorted_;
  std::vector<i32> written_overlaps_, overlaps_;
  std::vector<Table> tables_;
  Table draft_;
  i64 revision_ = 0;
};

}  // namespace gpuopt
