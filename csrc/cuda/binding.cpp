// The Python classes of the CUDA backend.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cuda/target.h"

namespace lstm::cuda {

namespace py = pybind11;

namespace {

#define READ(field) to.field = from.attr(#field).cast<decltype(to.field)>()

Geometry read_geometry(py::handle from) {
  Geometry to;
  READ(persistent), READ(cooperative), READ(own_gemm), READ(fuses_input), READ(threads);
  READ(shared_bytes), READ(group_blocks), READ(group_rows), READ(group_slots), READ(groups_at_once);
  READ(projects), READ(pack_blocks), READ(fragment_bytes), READ(exchange_bytes);
  return to;
}

Settings read_settings(py::handle from) {
  Settings to;
  READ(exact), READ(sm_count), READ(chunk_bytes), READ(call_bytes), READ(own_gemm_cycles);
  READ(trial);
  return to;
}

#undef READ

CUstream stream_at(uintptr_t address) { return reinterpret_cast<CUstream>(address); }

}  // namespace

void bind(py::module_& module) {
  const auto attribute = [](CUdevice_attribute which) {
    return [which](const Device& device) { return device.attribute(which); };
  };
  py::register_exception<LaunchRefused>(module, "LaunchRefused", PyExc_RuntimeError);
  py::class_<Device>(module, "CudaDevice")
      .def(py::init<const std::string&, int>())
      .def("major", attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR))
      .def("minor", attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR))
      .def("enter",
           [](const Device& device, uintptr_t stream) { return device.enter(stream_at(stream)); })
      .def("identity", &Device::identity)
      .def("is_capturing", [](const Device& device,
                              uintptr_t stream) { return device.is_capturing(stream_at(stream)); })
      .def(
          "wait_for",
          [](const Device& device, uintptr_t stream) { device.wait_for(stream_at(stream)); },
          py::call_guard<py::gil_scoped_release>())
      .def("sm_count", attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT))
      .def("shared_bytes", attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN))
      .def("cooperative", attribute(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH));
  py::class_<BlasLibrary>(module, "BlasLibrary")
      .def(py::init<const Device&, const std::string&>(), py::keep_alive<1, 2>());
  py::class_<Support>(module, "Support")
      .def(py::init<const Device&, const std::string&>(), py::keep_alive<1, 2>())
      .def("cluster_capacity", [](const Support& support, int size, uintptr_t stream) {
        return support.cluster_capacity(size, stream_at(stream));
      });
  py::class_<Recurrence>(module, "Recurrence")
      .def(py::init([](const Device& device, const std::string& cubin, const std::string& name,
                       py::handle geometry) {
        return Recurrence(device, cubin, name, read_geometry(geometry));
      }));
  py::class_<Target, lstm::Target>(module, "CudaTarget")
      .def(py::init([](const Support& support, const BlasLibrary* blas, const Recurrence& first,
                       const Recurrence& later, uintptr_t stream, py::handle settings) {
        return std::make_unique<Target>(&support, blas, &first, &later, stream_at(stream),
                                        read_settings(settings));
      }));
}

}  // namespace lstm::cuda
