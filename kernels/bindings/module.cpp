// gpuopt._native. gpuopt/_native.pyi lists what it holds.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binder.h"
#include "capsules.h"
#include "layouts.h"
#include "recoding.h"
#include "signals.h"
#include "torch_helpers.h"

namespace gpuopt::python {

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Optimizers often outlive the interpreter's last collection.
  nb::class_<Binder>(m, "Binder")
      .def(nb::init<nb::callable, nb::callable>())
      .def("forget", &Binder::forget)
      .def("release", &Binder::release)
      .def("bind", &Binder::bind)
      .def("cut", &Binder::cut)
      .def("read", &Binder::read)
      .def("add_pieces", &Binder::add_pieces)
      .def("finish", &Binder::finish)
      .def("contents", &Binder::contents)
      .def("run_on_cpu", &Binder::run_on_cpu)
      .def_ro("active", &Binder::active)
      .def_ro("problem", &Binder::problem);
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
  m.def("recode", recode, nb::call_guard<nb::gil_scoped_release>());
  m.def("set_pinned", set_pinned);
  m.def("signal_action", signal_action);
  m.def("set_signal_action", set_signal_action);
  m.def("capsule_is_writable", capsule_is_writable);
  m.def("relabel_bfloat16", relabel_bfloat16);
}

}  // namespace gpuopt::python
