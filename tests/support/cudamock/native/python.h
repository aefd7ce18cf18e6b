// Calls into Python, which translates kernels and computes torch's operators.
#pragma once

#include <Python.h>

#include <memory>

#include "failure.h"

inline bool python_is_up = false;

struct WithPython {
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject *type, *value, *traceback;  // A destructor may call CUDA while an exception unwinds.
  WithPython() { PyErr_Fetch(&type, &value, &traceback); }
  ~WithPython() { PyErr_Restore(type, value, traceback), PyGILState_Release(state); }
};

using Object = std::shared_ptr<PyObject>;

inline Object owned(PyObject* object) {
  return Object(object, [](PyObject* object) {
    if (!python_is_up) return;
    WithPython held;
    Py_DecRef(object);
  });
}

// Calls a function of callbacks.py.
template <class... Arguments>
Object python(cudaError_t code, const char* function, const char* format, Arguments... arguments) {
  require(python_is_up, cudaErrorCudartUnloading, "Python is not running");
  WithPython held;
  Object module = owned(PyImport_ImportModule("tests.support.cudamock.callbacks"));
  if (PyObject* result = PyObject_CallMethod(module.get(), function, format, arguments...))
    return owned(result);
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Object kept[] = {owned(type), owned(value), owned(traceback), owned(PyObject_Repr(value))};
  throw Failure{code, PyUnicode_AsUTF8(kept[3].get())};
}
