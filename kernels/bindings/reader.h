// Reads the address, dtype and layout of Python arrays, without linking to their libraries.
#pragma once

#include <nanobind/nanobind.h>

#include <deque>
#include <vector>

#include "dlpack.h"

namespace gpuopt::python {

namespace nb = nanobind;

// Where a tensor's objects lay at the last step. Only ever prefetched, so it may be stale.
// After a backward pass they are all out of the cache, and this saves a fifth of the host's time.
struct Trail {
  static constexpr int kCapacity = 24;
  const char* places[kCapacity];
  int count = 0;

  void add(const void* place) {
    if (count < kCapacity) places[count++] = static_cast<const char*>(place);
  }
  void prefetch() const {
    for (int k = 0; k < count; ++k)
      for (int line = -1; line <= 1; ++line) __builtin_prefetch(places[k] + 64 * line);
  }
};

// Where torch keeps what DLPack leaves out. gpuopt/arrays/torch_fields.py finds these.
struct TorchFields {
  u64 implementation, keys, storage, storage_data, storage_bytes, lazy_keys;
};

class Reader {
 public:
  // `access_of(type)` and `dtype_code(numpy_dtype)` are asked once per argument.
  Reader(nb::callable access_of, nb::callable dtype_code)
      : access_of_(std::move(access_of)), dtype_code_(std::move(dtype_code)) {}

  // Ends the life of earlier views.
  void next_tensor(Trail& trail) { described_used_ = 0, trail_ = &trail, trail.count = 0; }
  // False for what only Python can make sense of. `array` may be null.
  bool read(PyObject* array, View& view);
  // Every array that was read stays alive until this, whatever other threads drop.
  void release() { held_.clear(); }
  // Whether two arrays are spread over ranks alike. Plain arrays always are.
  bool placed_alike(PyObject* a, PyObject* b);

 private:
  enum class Kind { kOpaque, kExchange, kNumpy, kSharded, kDescribed };
  struct Access {
    nb::object type;
    Kind kind;
    const dlpack::ExchangeApi* exchange;
    TorchFields fields;
    nb::object describe;
  };

  const Access& access(PyObject* array) {
    for (const Access& known : accesses_)
      if (known.type.ptr() == reinterpret_cast<PyObject*>(Py_TYPE(array))) return known;
    return learn(reinterpret_cast<PyObject*>(Py_TYPE(array)));
  }
  const Access& learn(PyObject* type);
  Dtype numpy_dtype(PyObject* descriptor);
  bool read_described(const Access& access, PyObject* array, View& view);

  nb::callable access_of_, dtype_code_;
  std::vector<Access> accesses_;
  std::vector<nb::object> held_;
  std::vector<std::pair<nb::object, Dtype>> numpy_dtypes_;
  std::deque<std::vector<i64>> described_;  // Shapes and strides that came as tuples.
  size_t described_used_ = 0;
  Trail* trail_ = nullptr;
  nb::object local_tensor_ = intern("_local_tensor"), spec_ = intern("_spec");
  nb::object placements_ = intern("placements");

  static nb::object intern(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }
};

}  // namespace gpuopt::python
