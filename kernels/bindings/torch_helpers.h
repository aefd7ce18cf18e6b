// What the torch front end would be too slow at in Python.
#pragma once

#include <algorithm>

#include "binder.h"
#include "huge_pages.h"

namespace gpuopt::python {

// Each torch parameter's `.grad`, and its entry in `state` or None.
inline nb::tuple gather(nb::list params, nb::dict state) {
  static PyObject* const grad_name = PyUnicode_InternFromString("grad");
  nb::list grads, entries;
  Py_ssize_t next = 0;
  for (size_t i = 0; i < params.size(); ++i) {
    if (i + 2 * kAhead < params.size())
      __builtin_prefetch(PyList_GET_ITEM(params.ptr(), i + 2 * kAhead));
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
inline void zero_memory(i64 address, i64 bytes, int threads) {
  ask_for_huge_pages(address, bytes);
  cpu::parallel_for(int((bytes + kHugePage - 1) / kHugePage), threads, [&](int page) {
    const i64 at = page * kHugePage;
    std::memset(reinterpret_cast<void*>(address + at), 0, std::min(kHugePage, bytes - at));
  });
}

}  // namespace gpuopt::python
