// The Python module.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "passes.h"
#include "system.h"

namespace lstm {

namespace cpu {
void bind(py::module_& module);
}
namespace cuda {
void bind(py::module_& module);
}
namespace scan {
void bind(py::module_& module);
}

PYBIND11_MODULE(_native, module) {
  find_torch();
  system::initialize();
  // Every call of a layer makes these, so they go without pybind11's dispatch.
  static PyMethodDef functions[] = {
      {"signature", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(signature)),
       METH_FASTCALL, nullptr},
      {"fingerprint", fingerprint, METH_O, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw py::error_already_set();

  py::class_<Target>(module, "Target");
  py::class_<WeightStore>(module, "WeightStore").def(py::init<std::vector<uintptr_t>>());
  py::class_<Passes>(module, "Passes")
      .def(py::init<py::handle, const std::vector<std::string>&, std::vector<i64>,
                    const std::map<std::string, Passes::Part>&>())
      .def("with_weights", &Passes::with_weights, py::keep_alive<0, 2>(), py::keep_alive<0, 3>())
      .def("forward", &Passes::forward)
      .def("backward", &Passes::backward);

  cpu::bind(module);
  scan::bind(module);
#ifndef NO_CUDA
  cuda::bind(module);
#endif
  // Built in, so that the kernels always agree with this module about their arguments.
  module.def("kernel_sources", [] {
    return std::map<std::string, std::string>{
#include "kernel_sources.inc"
    };
  });
}

}  // namespace lstm
