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
  kProduct,
  kMaster,
  kSlots,
  kScales = kSlots + kMaxSlots,
  kFields = kScales + kMaxScaledSlots
};

struct Tensor {
  i32 formula = 0;
  Dtype state{};  // The format that the slots must have.
  bool has_master = false;
  bool sparse = false;    // Then `grad` is [entries, width], and `keys` is set.
  bool deferred = false;  // Its row only serves the norm and the count: passes update it.
  i32 group = 0;
  u32 seed = 0;
  double norm_weight = 1;
  View weight, grad, keys, arrays[kFields];
};

// The tensors of one launch.
struct Batch {
  Variant variant;
  i32 first_row, row_count;
  i32 first_start;  // Of its row_count + 1 chunk offsets.
  i32 chunk_count;
  i32 first_partial, partial_count;  // The norm's partial sums, one per block.
  bool deferred;
};

// Consecutive elements of a deferred tensor, and as many of a workspace.
struct Piece {
  i64 id, first, size, address;
};

// The first pass writes the workspace in place of the weights. The second is a step of SGD, with
// the workspace as its gradient.
enum class Pass { kFirst, kSecond };

// Everything on one device.
struct Table {
  Device device{};
  std::vector<Row> rows;
  std::vector<i32> starts;
  std::vector<Batch> batches;
  i32 partial_count = 0;
  i64 chunk_size = 0;
  i64 revision = 0;  // Changes whenever the contents do.
};

constexpr i64 kDefaultChunkSize = 4096;
// A table has at most this many partial sums, plus one per batch.
constexpr i32 kPartialBudget = 4096;

class Planner {
 public:
  void begin();
  // Returns what is wrong with the tensor, or null once it has a row.
  const char* add(const Tensor& tensor, i32 id);
  // For a table that only serves the norm. The gradient must be dense.
  const char* add_gradient(const View& grad, i32 id);
  // A row of a pass, from a tensor that `whole` has checked. `dtype` is the workspace's.
  void add_piece(const Planner& whole, Piece piece, Pass pass, Dtype dtype);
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
  struct Bin {
    Device device;
    Variant variant;
    bool deferred;
    std::vector<Row> rows;
  };
  struct Deferred {
    i32 id;
    Device device;
    Variant variant;
    Row row;
  };

  std::vector<Row>& rows_for(Device device, const Variant& variant, bool deferred = false);
  void build(Table& table, i64 chunk_size) const;

  std::vector<Bin> bins_;
  size_t bins_in_use_ = 0;
  std::vector<Deferred> deferred_;  // By rising id.
  std::vector<Extent> written_, read_, last_written_, last_read_, sorted_;
  std::vector<i32> written_overlaps_, overlaps_;
  std::vector<Table> tables_;
  Table draft_;
  i64 revision_ = 0;
};

}  // namespace gpuopt
