// Turns the tensors of a scan into a Call, and runs it.
#include <pybind11/stl.h>

#include "scan/executor.h"
#include "tensor.h"

namespace lstm::scan {

void bind_cpu(py::module_& module);
void bind_cuda(py::module_& module);

namespace {

// autograd keeps some zeros without memory.
bool is_absent(py::handle tensor) { return tensor.is_none() || !TensorView(tensor).data; }

template <class Read>
auto each(py::handle tensors, const Read& read) {
  std::vector<decltype(read(tensors))> all;
  for (const py::handle tensor : tensors) all.push_back(read(tensor));
  return all;
}

auto dense(Tensors& tensors) {
  return [&tensors](py::handle tensor) {
    return is_absent(tensor) ? Array{} : tensors.input(tensor, TensorView(tensor).size());
  };
}

Tokens tokens_of(const TensorView& view) {
  return {{view.start(), view.dtype()}, {view.strides[0], view.strides[1]}, view.shape[2]};
}

// `operands` is a lstm_ext.scanning.backends.operands.Operands, whose shapes are the program's.
void run(const Executor& executor, py::handle operands) {
  const auto field = [&](const char* name) { return py::object(operands.attr(name)); };
  const py::object walk = field("walk");
  const i64 steps = walk.attr("steps").cast<i64>(), batch = walk.attr("batch").cast<i64>();
  const py::object like = field("last_states")[py::int_(0)], weights = field("weights");
  const py::object like_weights = py::len(weights) ? py::object(weights[py::int_(0)]) : like;
  Call call{{steps, batch, steps * batch},
            TensorView(like).dtype(),
            TensorView(like_weights).dtype(),
            field("scalars").cast<std::vector<double>>()};
  Tensors tensors(like, call.dtype, executor.alignment());
  Tensors weight_tensors(like_weights, call.weight_dtype, executor.alignment());

  Sequence& s = call.sequence;
  s.lengths = tensors.table<i64>(walk.attr("lengths"), batch);
  s.resets = tensors.table<bool>(walk.attr("resets"), s.tokens);
  s.reset_step_stride = batch, s.reset_row_stride = 1;

  const auto result = [&](py::handle tensor) { return tensors.output(tensor); };
  call.directions = 1;
  Operands& o = call.direction[0];
  o.reverse = walk.attr("reverse").cast<bool>();
  o.states = each(field("states"), dense(tensors));
  o.rows = each(field("rows"), dense(tensors));
  o.vectors = each(field("vectors"), dense(tensors));
  o.weights = each(weights, dense(weight_tensors));
  o.inputs = each(field("inputs"), [&](py::handle tensor) {
    if (is_absent(tensor)) return Tokens{};
    return tokens_of(tensors.strided(tensor, TensorView(tensor).size()));
  });
  if (const py::object saved = field("saved"); !saved.is_none()) {
    o.inputs.push_back(tokens_of(TensorView(saved)));
  }
  o.outputs = each(field("outputs"), [&](py::handle tensor) {
    return tensor.is_none() ? Tokens{} : tokens_of(TensorView(tensor));
  });
  o.last_states = each(field("last_states"), result);
  o.vector_gradients = each(field("vector_gradients"), result);
  o.weight_gradients = each(field("weight_gradients"), result);

  py::gil_scoped_release unlocked;
  executor.run(call, [&](i64 count, Dtype dtype) { return tensors.allocate(count, dtype); });
}

}  // namespace

void bind(py::module_& module) {
  py::class_<Executor>(module, "ScanExecutor").def("run", run);
  bind_cpu(module);
#ifndef NO_CUDA
  bind_cuda(module);
#endif
}

}  // namespace lstm::scan
