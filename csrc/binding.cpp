// The Python module. It trusts lstm_ext.checks to have validated every shape.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/target.h"
#include "cuda/session.h"
#include "stack.h"
#include "tensor.h"

namespace lstm {
namespace {

// The fields of lstm_ext.config.Config and lstm_ext.config.Rows, in order.
enum ConfigField {
  kInput,
  kHidden,
  kProjection,
  kLayers,
  kBidirectional,
  kBias,
  kBatchFirst,
  kReverse,
  kPeephole,
  kForgetGate,
  kSaveMemory,
  kIsCell,
  kRecurrentDropout
};
enum RowsField { kBatchSizes, kLengths, kResets, kKeep };

template <class T>
const T* pointer_or_null(py::handle tensor) {
  return tensor.is_none() ? nullptr : reinterpret_cast<const T*>(TensorView(tensor).start());
}

void read_sequence(Stack& stack, const py::tuple& config, const py::tuple& rows,
                   const TensorView& x) {
  Sequence& s = stack.whole.sequence;
  if (!rows[kBatchSizes].is_none()) {
    const TensorView sizes(rows[kBatchSizes]);
    const i64* first = reinterpret_cast<const i64*>(sizes.start());
    stack.batch_sizes.assign(first, first + sizes.shape[0]);
    s = {sizes.shape[0], first[0], x.shape[0]};
  } else if (config[kIsCell].cast<bool>()) {
    s = {1, x.shape[0], x.shape[0]};
  } else {
    s = {x.shape[0], x.shape[1], x.shape[0] * x.shape[1]};
  }
  if (s.steps > kMostSteps) throw std::runtime_error("input has more than 2^30 steps");
  s.lengths = pointer_or_null<i64>(rows[kLengths]);
  if (!rows[kResets].is_none()) {
    const TensorView resets(rows[kResets]);
    s.resets = reinterpret_cast<const bool*>(resets.start());
    s.reset_step_stride = resets.strides[0];
    s.reset_row_stride = resets.strides[1];
  }
}

// Groups what follows x, h0 and c0 in `tensors` by layer and direction.
template <class Read>
std::vector<Weights> read_weights(const py::tuple& config, const py::sequence& tensors, Read read) {
  const bool bias = config[kBias].cast<bool>(), peephole = config[kPeephole].cast<bool>();
  const bool projected = config[kProjection].cast<i64>() > 0;
  std::vector<Weights> all;
  size_t index = 3;
  while (index < tensors.size()) {
    const auto next = [&](bool present) { return present ? read(tensors[index++]) : Array{}; };
    all.push_back(
        {next(true), next(true), next(bias), next(bias), next(projected), next(peephole)});
  }
  return all;
}

// `inputs` is x, h0, c0 and the weights.
Stack read_stack(const py::tuple& config, const py::tuple& rows, const py::sequence& inputs,
                 Tensors& tensors) {
  Stack stack{};
  Layer& whole = stack.whole;
  read_sequence(stack, config, rows, TensorView(inputs[0]));
  stack.layers = config[kLayers].cast<int>();
  stack.weights = read_weights(config, inputs, [&](py::handle w) { return tensors.input(w); });
  whole.dtype = tensors.dtype();
  whole.input = config[kInput].cast<i64>();
  whole.hidden = config[kHidden].cast<i64>();
  whole.output = config[kProjection].cast<i64>();
  if (whole.output == 0) whole.output = whole.hidden;
  whole.directions = config[kBidirectional].cast<bool>() ? 2 : 1;
  whole.forget_gate = config[kForgetGate].cast<bool>();
  const double dropped = config[kRecurrentDropout].cast<double>();
  whole.keep_scale = dropped < 1 ? 1 / (1 - dropped) : 0;
  whole.x = tensors.input(inputs[0]);
  Direction& d = whole.direction[0];
  d.reverse = config[kReverse].cast<bool>();
  d.keep = pointer_or_null<bool>(rows[kKeep]);
  d.h0 = tensors.input(inputs[1]);
  d.c0 = tensors.input(inputs[2]);
  return stack;
}

void read_saved(Stack& stack, const py::sequence& saved, Tensors& tensors) {
  stack.whole.direction[0].gates = tensors.input(saved[0]);
  stack.whole.direction[0].cells = tensors.input(saved[1]);
  stack.between = tensors.input(saved[2]);
}

template <class Target>
void run(void (*pass)(Stack&, Backend&), const Target& target, Stack& stack,
         const Tensors& tensors) {
  py::gil_scoped_release unlocked;
  auto backend =
      target.open([&](i64 count, Dtype dtype) { return tensors.allocate(count, dtype); });
  pass(stack, backend);
}

template <class Target>
void run_forward(const Target& target, const py::tuple& config, const py::tuple& rows,
                 const py::sequence& inputs, const py::sequence& outputs,
                 const py::sequence& saved) {
  const py::object x = inputs[0];
  Tensors tensors(x, Target::kAlignment);
  Stack stack = read_stack(config, rows, inputs, tensors);
  read_saved(stack, saved, tensors);
  Direction& d = stack.whole.direction[0];
  d.y = tensors.output(outputs[0]);
  d.h_n = tensors.output(outputs[1]);
  d.c_n = tensors.output(outputs[2]);
  run(forward, target, stack, tensors);
}

template <class Target>
void run_backward(const Target& target, const py::tuple& config, const py::tuple& rows,
                  const py::sequence& inputs, py::handle y, const py::sequence& saved,
                  const py::sequence& incoming, const py::sequence& gradients) {
  const py::object x = inputs[0];
  Tensors tensors(x, Target::kAlignment);
  Stack stack = read_stack(config, rows, inputs, tensors);
  read_saved(stack, saved, tensors);
  stack.gradients =
      read_weights(config, gradients, [&](py::handle g) { return tensors.output(g); });
  stack.whole.dx = tensors.output(gradients[0]);
  Direction& d = stack.whole.direction[0];
  d.dh0 = tensors.output(gradients[1]);
  d.dc0 = tensors.output(gradients[2]);
  d.y = tensors.input(y);
  d.dy = tensors.gradient(incoming[0]);
  d.dh_n = tensors.gradient(incoming[1]);
  d.dc_n = tensors.gradient(incoming[2]);
  run(backward, target, stack, tensors);
}

template <class Target>
py::class_<Target> bind_target(py::module_& module, const char* name) {
  return py::class_<Target>(module, name)
      .def("forward", run_forward<Target>)
      .def("backward", run_backward<Target>);
}

cuda::Geometry read_geometry(py::handle from) {
  cuda::Geometry g;
#define READ(field) g.field = from.attr(#field).cast<decltype(g.field)>()
  READ(resident), READ(cooperative), READ(own_product), READ(fuses_input), READ(threads);
  READ(shared_bytes), READ(team_blocks), READ(team_rows), READ(team_slots), READ(teams_at_once);
  READ(projects), READ(pack_blocks), READ(fragment_bytes), READ(wire_bytes);
#undef READ
  return g;
}

void bind_cuda(py::module_& module) {
  using namespace cuda;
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
  bind_target<Target>(module, "CudaTarget")
      .def(py::init<const Support*, const BlasLibrary*, const Recurrence*, const Recurrence*,
                    uintptr_t, bool, i64>());
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("all_alike", all_alike);
  module.def("instruction_sets", cpu::instruction_sets);
  bind_target<cpu::Target>(module, "CpuTarget").def(py::init<const std::string&, int>());
  bind_cuda(module);
  // Built in, so that the kernels always agree with this module about their arguments.
  module.def("kernel_sources", [] {
    return std::map<std::string, std::string>{
#include "kernel_sources.inc"
    };
  });
}

}  // namespace lstm
