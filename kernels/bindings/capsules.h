// Looks inside the DLPack capsules of foreign arrays, for what NumPy and CuPy would not say.
#pragma once

#include <nanobind/nanobind.h>

#include "dlpack.h"

namespace gpuopt::python {

namespace nb = nanobind;

// Only DLPack 1.0 and later can say so, and CuPy does not look.
inline bool capsule_is_writable(nb::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) return false;
  const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned");
  return !(static_cast<const dlpack::VersionedTensor*>(managed)->flags &
           (dlpack::kReadOnly | dlpack::kCopied));
}

// NumPy imports no bfloat16, so such a capsule is relabelled as uint16.
inline bool relabel_bfloat16(nb::handle capsule) {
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

}  // namespace gpuopt::python
