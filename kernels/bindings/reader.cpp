#include "reader.h"

// Only inline accessors are used, so NumPy's function table is never imported.
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/ndarraytypes.h>

namespace gpuopt::python {

static_assert(sizeof(npy_intp) == sizeof(i64), "gpuopt needs a 64-bit platform");

static u64 word_at(u64 address) { return *reinterpret_cast<const u64*>(address); }

// Whether the memory of a dense view exists, and holds the tensor's values as they are.
static bool holds_its_values(PyObject* array, const TorchFields& at, const View& view,
                             Trail& trail) {
  const u64 implementation = word_at(reinterpret_cast<u64>(array) + at.implementation);
  const u64 storage = word_at(implementation + at.storage);
  trail.add(reinterpret_cast<void*>(implementation + 64)),
      trail.add(reinterpret_cast<void*>(storage));
  if (!storage || (word_at(implementation + at.keys) & at.lazy_keys)) return false;
  u64 bytes = bytes_of(view.dtype);
  for (int d = 0; d < view.ndim; ++d) bytes *= view.shape[d];
  const u64 data = word_at(storage + at.storage_data);
  return bytes == 0 || (data && view.address + bytes <= data + word_at(storage + at.storage_bytes));
}

const Reader::Access& Reader::learn(PyObject* type) {
  const nb::object how = access_of_(nb::handle(type));
  Access found{nb::borrow(type), Kind::kOpaque, nullptr, {}, how};
  if (PyTuple_Check(how.ptr())) {
    found.exchange = static_cast<dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(nb::object(how[0]).ptr(), "dlpack_exchange_api"));
    if (!found.exchange) throw nb::python_error();
    if (found.exchange->major != 1 || !found.exchange->borrow)
      throw nb::type_error("gpuopt needs version 1 of the DLPack exchange API");
    const auto field = [&](int k) { return nb::cast<u64>(how[1][k]); };
    found.fields = {field(0), field(1), field(2), field(3), field(4), field(5)};
    found.kind = Kind::kExchange;
  } else if (PyCallable_Check(how.ptr())) {
    found.kind = Kind::kDescribed;
  } else if (!how.is_none()) {
    found.kind = how.equal(nb::str("numpy")) ? Kind::kNumpy : Kind::kSharded;
  }
  accesses_.push_back(std::move(found));
  return accesses_.back();
}

Dtype Reader::numpy_dtype(PyObject* descriptor) {
  for (const auto& [known, dtype] : numpy_dtypes_)
    if (known.ptr() == descriptor) return dtype;
  // Unpickled arrays each bring their own descriptor, so the list must not grow for ever.
  if (numpy_dtypes_.size() == 32) numpy_dtypes_.clear();
  const Dtype dtype = Dtype(nb::cast<int>(dtype_code_(nb::handle(descriptor))));
  numpy_dtypes_.emplace_back(nb::borrow(descriptor), dtype);
  return dtype;
}

// The description is (address, shape, byte strides, dtype, device type, device index), or None.
bool Reader::read_described(const Access& access, PyObject* array, View& view) {
  const nb::object fields = access.describe(nb::handle(array));
  if (fields.is_none()) return false;
  if (described_used_ == described_.size()) described_.emplace_back();
  std::vector<i64>& numbers = described_[described_used_++];
  numbers.clear();
  for (int field : {1, 2})
    for (nb::handle n : nb::cast<nb::tuple>(fields[field])) numbers.push_back(nb::cast<i64>(n));
  const int ndim = int(numbers.size() / 2);
  const Device device{nb::cast<i32>(fields[4]), nb::cast<i32>(fields[5])};
  view = {nb::cast<i64>(fields[0]),
          numpy_dtype(nb::object(fields[3]).ptr()),
          device,
          true,
          ndim,
          numbers.data(),
          numbers.data() + ndim,
          1};
  return true;
}

bool Reader::read(PyObject* array, View& view) {
  if (!array) return false;
  held_.push_back(nb::borrow(array));
  const Access& how = access(array);
  trail_->add(array);
  switch (how.kind) {
    case Kind::kExchange: {
      dlpack::Tensor t;
      if (how.exchange->borrow(array, &t) != 0) {
        PyErr_Clear();  // A sparse or meta tensor, which Python handles or names.
        return false;
      }
      const Dtype dtype = dlpack::dtype_of(t);
      if (t.device.type == Device::kHost) t.device.index = 0;
      view = {reinterpret_cast<i64>(t.data) + i64(t.byte_offset),
              dtype,
              t.device,
              true,
              t.ndim,
              t.shape,
              t.strides,
              bytes_of(dtype)};
      return (t.strides || t.ndim == 0) && holds_its_values(array, how.fields, view, *trail_);
    }
    case Kind::kNumpy: {
      auto* a = reinterpret_cast<PyArrayObject*>(array);
      view = {reinterpret_cast<i64>(PyArray_DATA(a)),
              numpy_dtype(reinterpret_cast<PyObject*>(PyArray_DESCR(a))),
              {Device::kHost, 0},
              (PyArray_FLAGS(a) & NPY_ARRAY_WRITEABLE) != 0,
              PyArray_NDIM(a),
              reinterpret_cast<const i64*>(PyArray_DIMS(a)),
              reinterpret_cast<const i64*>(PyArray_STRIDES(a)),
              1};
      return true;
    }
    case Kind::kSharded: return read(nb::getattr(array, local_tensor_).ptr(), view);
    case Kind::kDescribed: return read_described(how, array, view);
    default: return false;
  }
}

bool Reader::placed_alike(PyObject* a, PyObject* b) {
  const bool sharded = access(a).kind == Kind::kSharded;
  if (sharded != (access(b).kind == Kind::kSharded)) return false;
  if (!sharded) return true;
  const nb::object first = nb::getattr(a, spec_), second = nb::getattr(b, spec_);
  return first.is(second) ||
         nb::getattr(first, placements_).equal(nb::getattr(second, placements_));
}

}  // namespace gpuopt::python
