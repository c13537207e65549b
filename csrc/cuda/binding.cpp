// The Python classes of the CUDA backend.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cuda/session.h"

namespace lstm::cuda {

namespace py = pybind11;

namespace {

Geometry read_geometry(py::handle from) {
  Geometry g;
#define READ(field) g.field = from.attr(#field).cast<decltype(g.field)>()
  READ(resident), READ(cooperative), READ(own_product), READ(fuses_input), READ(threads);
  READ(shared_bytes), READ(team_blocks), READ(team_rows), READ(team_slots), READ(teams_at_once);
  READ(projects), READ(pack_blocks), READ(fragment_bytes), READ(wire_bytes);
#undef READ
  return g;
}

}  // namespace

void bind(py::module_& module) {
  const auto attribute = [](CUdevice_attribute which) {
    return [which](const Device& device) { return device.attribute(which); };
  };
  py::class_<Device>(module, "CudaDevice")
      .def(py::init<const std::string&, int>())
      .def("enter", &Device::enter)
      .def("major", attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR))
      .def("minor", attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR))
      .def("multiprocessors", attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT))
      .def("shared_bytes", attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN))
      .def("cooperative", attribute(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH));
  py::class_<BlasLibrary>(module, "BlasLibrary").def(py::init<const std::string&>());
  py::class_<Support>(module, "Support")
      .def(py::init<const Device&, const std::string&>(), py::keep_alive<1, 2>())
      .def("cluster_capacity", &Support::cluster_capacity);
  py::class_<Recurrence>(module, "Recurrence")
      .def(py::init([](const Device& device, const std::string& cubin, py::handle geometry) {
        return Recurrence(device, cubin, read_geometry(geometry));
      }));
  py::class_<Target, lstm::Target>(module, "CudaTarget")
      .def(py::init<const Support*, const BlasLibrary*, const Recurrence*, const Recurrence*,
                    uintptr_t, bool, i64>());
}

}  // namespace lstm::cuda
