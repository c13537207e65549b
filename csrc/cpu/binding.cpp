// The Python classes of the CPU backend.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/target.h"

namespace lstm::cpu {

namespace py = pybind11;

void bind(py::module_& module) {
  module.def("instruction_sets", instruction_sets);
  py::class_<Target, lstm::Target>(module, "CpuTarget")
      .def(py::init<const std::string&, int, bool>());
}

}  // namespace lstm::cpu
