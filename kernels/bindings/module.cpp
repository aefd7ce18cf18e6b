// gpuopt._native: the planner over Python arrays, and the CPU backend. See gpuopt/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "../cpu/step.h"
#include "../cpu/threads.h"
#include "../traits.h"
#include "layouts.h"
#include "reader.h"

namespace gpuopt::python {
namespace {

constexpr size_t kAhead = 3;  // Tensors to prefetch ahead.

// What Python decided about one parameter, which holds until its arrays stop fitting it.
struct Binding {
  bool bound = false, sparse = false;
  i32 formula = 0, slots = 0;
  Dtype weight{}, state{};
  i32 group = 0;
  u32 seed = 0;
  double norm_weight = 1;
  nb::object master_key, slot_keys[kMaxSlots], scale_keys[kMaxScaledSlots];
  nb::object plain_keys[kMaxScaledSlots];  // Under these, a user replaces 8-bit state.
};

class ArrayPlanner {
 public:
  ArrayPlanner(nb::callable access_of, nb::callable dtype_code)
      : reader_(std::move(access_of), std::move(dtype_code)) {}

  void release() { reader_.release(); }

  void forget() { bindings_.clear(); }

  void bind(size_t position, i32 formula, int weight, int state, bool sparse, i32 group, u32 seed,
            double norm_weight, nb::object master_key, nb::tuple slot_keys, nb::tuple scale_keys,
            nb::tuple plain_keys) {
    if (bindings_.size() <= position) bindings_.resize(position + 1);
    Binding b{true,
              sparse,
              formula,
              all_traits().at(formula).slots,
              Dtype(weight),
              Dtype(state),
              group,
              seed,
              norm_weight,
              master_key,
              {},
              {},
              {}};
    for (int k = 0; k < b.slots; ++k) {
      b.slot_keys[k] = slot_keys[k];
      if (b.state == Dtype::kUint8 && k < kMaxScaledSlots)
        b.scale_keys[k] = scale_keys[k], b.plain_keys[k] = plain_keys[k];
    }
    bindings_[position] = std::move(b);
  }

  std::vector<i32> read(nb::list params, nb::list grads, nb::list states) {
    const size_t n = params.size();
    if (grads.size() != n || states.size() != n)
      throw nb::value_error("the lists differ in length");
    if (bindings_.size() < n) bindings_.resize(n);
    trails_.resize(n);
    std::vector<i32> flagged;
    planner_.begin();
    tables_ = nullptr;
    active = 0;
    for (size_t i = 0; i < n; ++i) {
      if (i + kAhead < n) __builtin_prefetch(PyList_GET_ITEM(states.ptr(), i + kAhead));
      if (i + kAhead < n) prefetch_implementation(PyList_GET_ITEM(grads.ptr(), i + kAhead));
      PyObject* grad = PyList_GET_ITEM(grads.ptr(), i);
      if (grad == Py_None) continue;
      ++active;
      const char* trouble =
          add(i32(i), PyList_GET_ITEM(params.ptr(), i), grad, PyList_GET_ITEM(states.ptr(), i));
      if (!trouble) continue;
      if (flagged.empty()) problem = trouble;
      flagged.push_back(i32(i));
    }
    const std::vector<i32>& overlapping = planner_.overlapping();
    if (flagged.empty() && !overlapping.empty()) problem = "its memory overlaps another array's";
    flagged.insert(flagged.end(), overlapping.begin(), overlapping.end());
    return flagged;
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
    nb::list batches;
    for (const Batch& b : t.batches) {
      const Variant& v = b.variant;
      batches.append(
          nb::make_tuple(nb::make_tuple(v.formula, int(v.weight), int(v.grad), int(v.state),
                                        v.master, v.traversal != Traversal::kDense),
                         b.first_row, b.row_count, b.first_start, b.chunk_count, b.first_partial,
                         b.partial_count));
    }
    return nb::make_tuple(blob, t.rows.size(), t.partial_count, batches);
  }

  template <auto kStage>
  void run_on_cpu(size_t index, nb::bytes settings, size_t isa, int threads) const {
    const Table& t = table(index);
    std::vector<i64> aligned(settings.size() / sizeof(i64));
    std::memcpy(aligned.data(), settings.c_str(), aligned.size() * sizeof(i64));
    const cpu::Isa& loops = *cpu::supported_isas().at(isa);
    const nb::gil_scoped_release unlocked;
    kStage(t, *reinterpret_cast<const Settings*>(aligned.data()), loops,
           threads ? threads : cpu::default_threads());
  }

  size_t active = 0;
  std::string problem;

 private:
  const Table& table(size_t index) const {
    if (!tables_) throw nb::value_error("the plan is not finished");
    return tables_->at(index);
  }

  bool read_state(PyObject* entry, const nb::object& key, View& view) {
    return key.is_valid() && reader_.read(PyDict_GetItem(entry, key.ptr()), view);
  }

  // A sparse gradient comes as (values, keys).
  bool read_grad(const Binding& b, PyObject* param, PyObject* grad) {
    if (b.sparse)
      return PyTuple_Check(grad) && PyTuple_GET_SIZE(grad) == 2 &&
             reader_.read(PyTuple_GET_ITEM(grad, 0), tensor_.grad) &&
             reader_.read(PyTuple_GET_ITEM(grad, 1), tensor_.keys);
    return reader_.placed_alike(param, grad) && reader_.read(grad, tensor_.grad);
  }

  bool read_rest(const Binding& b, PyObject* param, PyObject* grad, PyObject* entry) {
    Tensor& t = tensor_;
    if (!b.bound || t.weight.dtype != b.weight || !PyDict_Check(entry)) return false;
    t.formula = b.formula, t.state = b.state, t.sparse = b.sparse, t.group = b.group;
    t.seed = b.seed, t.norm_weight = b.norm_weight, t.has_master = !b.master_key.is_none();
    if (!read_grad(b, param, grad)) return false;
    if (!read_state(entry, step_key_, t.count)) return false;
    if (t.has_master && !read_state(entry, b.master_key, t.master)) return false;
    for (int k = 0; k < b.slots; ++k) {
      if (!read_state(entry, b.slot_keys[k], t.slots[k])) return false;
      if (b.state != Dtype::kUint8) continue;
      if (k >= kMaxScaledSlots || PyDict_GetItem(entry, b.plain_keys[k].ptr()) ||
          !read_state(entry, b.scale_keys[k], t.scales[k]))
        return false;
    }
    return true;
  }

  const char* add(i32 position, PyObject* param, PyObject* grad, PyObject* entry) {
    if (size_t(position) + kAhead < trails_.size()) trails_[position + kAhead].prefetch();
    reader_.next_tensor(trails_[position]);
    if (PyDict_Check(entry)) trails_[position].add(reinterpret_cast<PyDictObject*>(entry)->ma_keys);
    if (!reader_.read(param, tensor_.weight)) return "its memory cannot be reached";
    if (read_rest(bindings_[position], param, grad, entry)) return planner_.add(tensor_, position);
    planner_.add_written(tensor_.weight, position);
    return "its gradient or state cannot be reached";
  }

  Reader reader_;
  Planner planner_;
  Tensor tensor_{};
  std::vector<Binding> bindings_;
  std::vector<Trail> trails_;
  const std::vector<Table>* tables_ = nullptr;
  nb::object step_key_ = nb::steal(PyUnicode_InternFromString("step"));
};

// Each torch parameter's `.grad`, and its entry in `state` or None.
nb::tuple gather(nb::list params, nb::dict state) {
  static PyObject* const grad_name = PyUnicode_InternFromString("grad");
  nb::list grads, entries;
  Py_ssize_t next = 0;
  for (size_t i = 0; i < params.size(); ++i) {
    if (i + 2 * kAhead < params.size())
      __builtin_prefetch(PyList_GET_ITEM(params.ptr(), i + 2 * kAhead));
    if (i + kAhead < params.size())
      prefetch_implementation(PyList_GET_ITEM(params.ptr(), i + kAhead));
    PyObject* param = PyList_GET_ITEM(params.ptr(), i);
    const nb::object grad = nb::getattr(param, grad_name);
    // A tensor's hash runs Python code, but the state is usually in the parameters' order.
    PyObject *key = nullptr, *entry = nullptr;
    Py_ssize_t after = next;
    if (PyDict_Next(state.ptr(), &after, &key, &entry) && key == param) {
      next = after;
    } else {
      entry = grad.is_none() ? nullptr : PyDict_GetItem(state.ptr(), param);
    }
    grads.append(grad);
    entries.append(nb::handle(entry ? entry : Py_None));
  }
  return nb::make_tuple(grads, entries);
}

// torch's own fill would hang in a forked child, and does not ask for huge pages.
void zero_memory(i64 address, i64 bytes, int threads) {
  constexpr i64 kHugePage = 1 << 21;
#ifdef MADV_HUGEPAGE
  const i64 first = (address + kHugePage - 1) & -kHugePage, last = (address + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
  cpu::parallel_for(int((bytes + kHugePage - 1) / kHugePage), threads, [&](int page) {
    const i64 at = page * kHugePage;
    std::memset(reinterpret_cast<void*>(address + at), 0, std::min(kHugePage, bytes - at));
  });
}

// Only DLPack 1.0 and later can say so, and CuPy does not look.
bool capsule_is_writable(nb::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) return false;
  const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned");
  return !(static_cast<const dlpack::VersionedTensor*>(managed)->flags &
           (dlpack::kReadOnly | dlpack::kCopied));
}

// NumPy imports no bfloat16, so such a capsule is relabelled as uint16.
bool relabel_bfloat16(nb::handle capsule) {
  const bool versioned = PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned");
  void* pointer =
      PyCapsule_GetPointer(capsule.ptr(), versioned ? "dltensor_versioned" : "dltensor");
  if (!pointer) throw nb::python_error();
  auto* managed = static_cast<dlpack::VersionedTensor*>(pointer);
  if (versioned && managed->major != 1) return false;
  dlpack::Tensor& t = versioned ? managed->tensor : *static_cast<dlpack::Tensor*>(pointer);
  if (dlpack::dtype_of(t) != Dtype::kBfloat16) return false;
  t.code = dlpack::kUint;
  return true;
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Optimizers often outlive the interpreter's last collection.
  nb::class_<ArrayPlanner>(m, "Planner")
      .def(nb::init<nb::callable, nb::callable>())
      .def("forget", &ArrayPlanner::forget)
      .def("release", &ArrayPlanner::release)
      .def("bind", &ArrayPlanner::bind, nb::arg("position"), nb::arg("formula"), nb::arg("weight"),
           nb::arg("state"), nb::arg("sparse"), nb::arg("group"), nb::arg("seed"),
           nb::arg("norm_weight"), nb::arg("master_key").none(), nb::arg("slot_keys"),
           nb::arg("scale_keys"), nb::arg("plain_keys"))
      .def("read", &ArrayPlanner::read)
      .def("finish", &ArrayPlanner::finish)
      .def("contents", &ArrayPlanner::contents)
      .def("cpu_norm", &ArrayPlanner::run_on_cpu<cpu::norm>)
      .def("cpu_update", &ArrayPlanner::run_on_cpu<cpu::update>)
      .def_ro("active", &ArrayPlanner::active)
      .def_ro("problem", &ArrayPlanner::problem);
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const cpu::Isa* isa : cpu::supported_isas()) names.push_back(isa->name);
    return names;
  });
  m.def("formulas", describe_formulas);
  m.def("layouts", describe_layouts);
  m.attr("CHUNK_SIZE") = kDefaultChunkSize;
  m.attr("REGISTERS_FOR_8BIT") = kRegistersFor8Bit;
  m.def("gather", gather);
  m.def("default_threads", cpu::default_threads);
  m.def("zero_memory", zero_memory, nb::call_guard<nb::gil_scoped_release>());
  m.def("capsule_is_writable", capsule_is_writable);
  m.def("relabel_bfloat16", relabel_bfloat16);
}

}  // namespace gpuopt::python
