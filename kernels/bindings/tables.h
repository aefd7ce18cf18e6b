// A planner's tables, as the engines in gpuopt/backends take them.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>
#include <vector>

#include "../cpu/step.h"
#include "../cpu/threads.h"

namespace gpuopt::python {

namespace nb = nanobind;

class Tables {
 public:
  // In `pieces`, an address is still an index into the workspace at `base`.
  void add_pieces(nb::bytes pieces, int kind, i32 stage, i64 base, int dtype) {
    for (size_t at = 0; at + sizeof(Piece) <= pieces.size(); at += sizeof(Piece)) {
      Piece piece;
      std::memcpy(&piece, pieces.c_str() + at, sizeof piece);
      piece.address = base + piece.address * bytes_of(Dtype(dtype));
      planner_.add_piece(piece, SweepKind(kind), stage, Dtype(dtype));
    }
  }

  nb::list finish(i64 chunk_size) {
    tables_ = &planner_.finish(chunk_size);
    nb::list summaries;
    for (const Table& t : *tables_)
      summaries.append(nb::make_tuple(t.device.type, t.device.index, t.revision));
    return summaries;
  }

  nb::tuple contents(size_t index) const {
    const Table& t = table(index);
    const size_t row_bytes = t.rows.size() * sizeof(Row),
                 start_bytes = t.starts.size() * sizeof(i32);
    const nb::bytes blob =
        nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, row_bytes + start_bytes));
    if (!blob.is_valid()) throw nb::python_error();
    std::memcpy(PyBytes_AS_STRING(blob.ptr()), t.rows.data(), row_bytes);
    std::memcpy(PyBytes_AS_STRING(blob.ptr()) + row_bytes, t.starts.data(), start_bytes);
    nb::list sweeps;
    for (const Sweep& s : t.sweeps) {
      const Variant& v = s.variant;
      const nb::tuple variant = nb::make_tuple(v.formula, int(v.weight), int(v.grad), int(v.state),
                                               v.master, v.traversal != Traversal::kDense);
      sweeps.append(nb::make_tuple(int(s.kind), s.stage, variant, s.first_row, s.row_count,
                                   s.first_start, s.block_count, s.first_partial));
    }
    return nb::make_tuple(blob, t.rows.size(), t.tensor_count, t.scratch_bytes, sweeps);
  }

  void run_on_cpu(size_t index, nb::bytes settings, size_t isa, int threads, i32 first, i32 last) {
    const Table& t = table(index);
    std::vector<i64> aligned(settings.size() / sizeof(i64));
    std::memcpy(aligned.data(), settings.c_str(), aligned.size() * sizeof(i64));
    const cpu::Isa& loops = *cpu::supported_isas().at(isa);
    const nb::gil_scoped_release unlocked;
    cpu::run(t, first, last, *reinterpret_cast<const Settings*>(aligned.data()), prepared_, loops,
             threads ? threads : cpu::default_threads());
  }

 protected:
  void begin() { planner_.begin(), tables_ = nullptr; }

  Planner planner_;

 private:
  const Table& table(size_t index) const {
    if (!tables_) throw nb::value_error("the plan is not finished");
    return tables_->at(index);
  }

  const std::vector<Table>* tables_ = nullptr;
  std::vector<Prepared> prepared_;  // Of the CPU's table.
};

}  // namespace gpuopt::python
