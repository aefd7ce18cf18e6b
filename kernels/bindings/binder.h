// Reads a step's Python arrays into the planner, by what Python decided about each parameter.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "../traits.h"
#include "pinned.h"
#include "reader.h"
#include "tables.h"

namespace gpuopt::python {

constexpr size_t kAhead = 3;  // Tensors to prefetch ahead.

// What Python decided about one parameter, which holds until its arrays stop fitting it.
struct Binding {
  bool bound = false, sparse = false;
  i32 formula = 0;
  Dtype weight{}, state{};
  i32 group = 0;
  u32 seed = 0;
  double norm_weight = 1;
  nb::object keys[kFields];        // Null for an array that it lacks.
  nb::object plain_keys[kFields];  // Under these, a user replaces 8-bit state.
  i64 stride = 1;
  u32 on_host = 0;  // A bit for each field that a GPU finds in pinned memory.
  std::optional<Cut> cut = {};
};

class Binder : public Tables {
 public:
  Binder(nb::callable access_of, nb::callable dtype_code)
      : reader_(std::move(access_of), std::move(dtype_code)) {}

  void release() { reader_.release(); }

  void forget() { bindings_.clear(); }

  // Each of `arrays` is (field, key, plain key or None, whether it is pinned).
  void bind(size_t position, bool sparse, i32 group, u32 seed, double norm_weight, i32 formula,
            int weight, int state, i64 stride, nb::tuple arrays) {
    if (bindings_.size() <= position) bindings_.resize(position + 1);
    Binding b{true,        sparse, formula, Dtype(weight), Dtype(state), group, seed,
              norm_weight, {},     {},      stride};
    for (const nb::handle array : arrays) {
      const size_t field = nb::cast<size_t>(array[0]);
      if (field >= kFields) throw nb::value_error("a row has no such field");
      b.keys[field] = array[1];
      if (!array[2].is_none()) b.plain_keys[field] = array[2];
      if (nb::cast<bool>(array[3])) b.on_host |= 1u << field;
    }
    bindings_[position] = std::move(b);
  }

  // After `bind`, with the numbers of a `Cut`.
  void cut(size_t position, const std::vector<i64>& numbers) {
    if (numbers.size() * sizeof(i64) != sizeof(Cut)) throw nb::value_error("this is no Cut");
    std::memcpy(&bindings_.at(position).cut.emplace(), numbers.data(), sizeof(Cut));
  }

  std::vector<i32> read(nb::list params, nb::list grads, nb::list states) {
    const size_t n = params.size();
    if (grads.size() != n || states.size() != n)
      throw nb::value_error("the lists differ in length");
    if (bindings_.size() < n) bindings_.resize(n);
    trails_.resize(n);
    std::vector<i32> flagged;
    begin();
    active = 0;
    for (size_t i = 0; i < n; ++i) {
      if (i + kAhead < n) __builtin_prefetch(PyList_GET_ITEM(states.ptr(), i + kAhead));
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

  size_t active = 0;
  std::string problem;

 private:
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
    t.formula = b.formula, t.state = b.state, t.sparse = b.sparse;
    t.group = b.group, t.stride = b.stride, t.cut = b.cut ? &*b.cut : nullptr;
    t.seed = b.seed, t.norm_weight = b.norm_weight, t.has_master = b.keys[kMaster].is_valid();
    if (!read_grad(b, param, grad)) return false;
    t.arrays[kSlots + kStatistics + 1].dtype = Dtype::kOther;  // It may have become a matrix.
    for (int k = 0; k < kFields; ++k) {
      if (!b.keys[k].is_valid()) continue;
      if (b.plain_keys[k].is_valid() && PyDict_GetItem(entry, b.plain_keys[k].ptr())) return false;
      if (!reader_.read(PyDict_GetItem(entry, b.keys[k].ptr()), t.arrays[k])) return false;
      if (b.on_host >> k & 1 && !reach_from(t.weight.device, t.arrays[k])) return false;
    }
    return true;
  }

  const char* add(i32 position, PyObject* param, PyObject* grad, PyObject* entry) {
    if (size_t(position) + kAhead < trails_.size()) trails_[position + kAhead].prefetch();
    reader_.next_tensor(trails_[position]);
    if (!reader_.read(param, tensor_.weight)) return "its memory cannot be reached";
    if (read_rest(bindings_[position], param, grad, entry)) return planner_.add(tensor_, position);
    planner_.add_written(tensor_.weight, position);
    return "its gradient or state cannot be reached";
  }

  Reader reader_;
  Tensor tensor_{};
  std::vector<Binding> bindings_;
  std::vector<Trail> trails_;
};

}  // namespace gpuopt::python
