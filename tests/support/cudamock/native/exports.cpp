// What library.py, the translated kernels and the stubs of build.py call.
#include "entry.h"

extern "C" {

void cudamock_set_python(int is_up) { python_is_up = is_up; }
size_t cudamock_waits() { return waits; }
size_t cudamock_allocations() { return allocations_made; }
size_t cudamock_launches() { return launches; }
cudaError_t cudamock_refuse(const char* name) {
  return attempt(name[2] == 'd', [&] { refuse(name); });
}
cudaError_t cudamock_enqueue(cudaStream_t s, PyObject* task) {
  return attempt(false, [&] {
    Py_IncRef(task);
    enqueue_python(stream_of(s), owned(task));
  });
}
int cudamock_reaches(const void* pointer) {
  const auto* found = find(pointer);
  return found && (found->second.device == running_on || found->second.device == kPinned);
}
}
