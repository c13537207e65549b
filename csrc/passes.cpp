#include "passes.h"

namespace lstm {
namespace {

// Places among the inputs and their gradients, and among the outputs and theirs.
enum Input { kX, kH0, kC0, kFirstWeight };
enum Output { kY, kHn, kCn, kCSteps };

py::handle item(py::handle sequence, size_t index) {
  return PySequence_Fast_GET_ITEM(sequence.ptr(), index);
}

template <class T>
T field(py::handle record, const char* name) {
  return record.attr(name).cast<T>();
}

double scale_of_kept(double rate) { return rate < 1 ? 1 / (1 - rate) : 0; }

void run(const Target& target, StackPass pass, const Stack& stack, const Tensors& tensors) {
  py::gil_scoped_release unlocked;
  target.run(pass, stack, [&](i64 count, Dtype dtype) { return tensors.allocate(count, dtype); });
}

}  // namespace

Passes::Passes(py::handle call, const std::vector<std::string>& weight_fields,
               std::vector<i64> input_sizes, const std::map<std::string, Part>& saved_parts)
    : batch_first_(field<bool>(call, "batch_first")), input_sizes_(std::move(input_sizes)) {
  const py::object config = call.attr("config");
  Layer& whole = blank_.whole;
  whole.dtype = dtype_of(call.attr("dtype"));
  whole.sequence = {field<i64>(call, "steps"), field<i64>(call, "batch"),
                    field<i64>(call, "tokens")};
  whole.input = field<i64>(config, "input_size");
  whole.hidden = field<i64>(config, "hidden_size");
  whole.output = field<i64>(config, "proj_size");
  if (whole.output == 0) whole.output = whole.hidden;
  whole.directions = field<bool>(config, "bidirectional") ? 2 : 1;
  whole.kind = static_cast<CellKind>(field<int>(config, "kind"));
  whole.forget_gate = field<bool>(config, "forget_gate");
  whole.keep_scale = scale_of_kept(field<double>(config, "recurrent_dropout"));
  whole.direction[0].reverse = field<bool>(config, "reverse");
  blank_.layers = field<int>(config, "num_layers");
  blank_.dropout_scale = scale_of_kept(field<double>(config, "dropout"));
  for (const std::string& name : weight_fields) {
    for (const WeightField& weight : kWeightFields) {
      if (name == weight.name) fields_.push_back(weight.member);
    }
  }
  const auto part = [&](const char* name) {
    return saved_parts.count(name) ? saved_parts.at(name) : Part{};
  };
  cells_ = part("cells"), gates_ = part("gates"), outputs_ = part("outputs");
  h0_ = part("h0"), c0_ = part("c0"), x_ = part("x");
}

template <class Read>
std::vector<Weights> Passes::read_weights(const Read& read) const {
  std::vector<Weights> all(blank_.layers * blank_.whole.directions);
  size_t index = kFirstWeight;
  for (Weights& weights : all) {
    for (Array Weights::* member : fields_) weights.*member = read(index++);
  }
  return all;
}

Passes Passes::with_weights(const py::tuple& weights, WeightStore* store) const {
  Passes fixed = *this;
  fixed.blank_.weights = read_weights([&](size_t at) {
    const TensorView view(weights[at - kFirstWeight]);
    view.require_storage();
    return Array{view.start(), blank_.whole.dtype};
  });
  fixed.blank_.whole.store = store;
  fixed.input_sizes_.resize(kFirstWeight);
  return fixed;
}

void Passes::read_rows(Stack& stack, py::handle rows, const Tensors& tensors) const {
  Layer& whole = stack.whole;
  Sequence& s = whole.sequence;
  if (const py::object sizes = rows.attr("batch_sizes"); !sizes.is_none()) {
    const i64* const first = reinterpret_cast<const i64*>(TensorView(sizes).start());
    stack.batch_sizes.assign(first, first + s.steps);
  }
  s.order = tensors.table<i64>(rows.attr("order"), s.batch);
  s.lengths = tensors.table<i64>(rows.attr("lengths"), s.batch);
  if (const py::object resets = rows.attr("resets"); !resets.is_none()) {
    const TensorView view(resets);
    s.resets = reinterpret_cast<const bool*>(view.start());
    s.reset_step_stride = view.strides[0];
    s.reset_row_stride = view.strides[1];
  }
  whole.direction[0].keep = tensors.table<bool>(rows.attr("recurrent_mask"), input_sizes_[kH0]);
  stack.dropout_masks = tensors.table<bool>(rows.attr("dropout_masks"),
                                            (stack.layers - 1) * s.tokens * whole.y_stride());
}

Array Passes::read_tokens(Tensors& tensors, py::handle tensor, i64 width, Strides& strides) const {
  const Sequence& s = blank_.whole.sequence;
  strides = {s.batch * width, width};
  if (tensor.is_none()) return {nullptr, blank_.whole.dtype};
  const TensorView view = tensors.strided(tensor, s.tokens * width);
  // An axis of one token has any stride. Of two axes, the first counts rows unless there is just
  // one.
  const int step_axis = view.rank == 3 ? batch_first_ : s.batch == 1 ? 0 : -1;
  const int row_axis = view.rank == 3 ? !batch_first_ : 0;
  if (s.steps > 1 && step_axis >= 0) strides.step = view.strides[step_axis];
  if (view.rank > 1 && view.shape[row_axis] > 1) strides.row = view.strides[row_axis];
  return {view.start(), blank_.whole.dtype};
}

Stack Passes::open(py::handle rows, const py::tuple& inputs, Tensors& tensors) const {
  if (inputs.size() < input_sizes_.size()) throw std::runtime_error("wrong number of weights");
  Stack stack = blank_;
  if (!rows.is_none()) read_rows(stack, rows, tensors);
  if (stack.weights.empty()) {
    stack.weights =
        read_weights([&](size_t at) { return tensors.input(item(inputs, at), input_sizes_[at]); });
  }
  Layer& whole = stack.whole;
  whole.x = read_tokens(tensors, item(inputs, kX), whole.input, whole.x_strides);
  return stack;
}

void Passes::attach(Stack& stack, Array saved, i64 size) const {
  if (size < x_.first) throw std::runtime_error("what forward saved for backward has been cut");
  const auto at = [&](const Part& part) {
    return part.second && part.first + part.second <= size ? saved + part.first : Array{};
  };
  Layer& whole = stack.whole;
  Direction& d = whole.direction[0];
  d.cells = at(cells_), d.gates = at(gates_), d.h0_copy = at(h0_), d.c0_copy = at(c0_);
  whole.x_copy = at(x_);
  stack.outputs = at(outputs_);
  stack.keeps_every_output =
      outputs_.second == stack.layers * whole.sequence.tokens * whole.y_stride();
}

void Passes::forward(const Target& target, py::handle rows, const py::tuple& inputs,
                     const py::tuple& outputs, py::handle saved) const {
  Tensors tensors(item(outputs, kY), blank_.whole.dtype, target.alignment());
  Stack stack = open(rows, inputs, tensors);
  if (!saved.is_none()) attach(stack, tensors.output(saved), TensorView(saved).size());
  Direction& d = stack.whole.direction[0];
  d.h0 = tensors.input(item(inputs, kH0), input_sizes_[kH0]);
  d.c0 =
      has_cell_state(stack.whole.kind) ? tensors.input(item(inputs, kC0), input_sizes_[kC0]) : d.h0;
  d.y = tensors.output(item(outputs, kY));
  d.h_n = tensors.output(item(outputs, kHn));
  d.c_n = tensors.output(item(outputs, kCn));
  d.c_steps = tensors.output(item(outputs, kCSteps));
  run(target, lstm::forward, stack, tensors);
}

void Passes::backward(const Target& target, py::handle rows, const py::tuple& inputs,
                      py::handle saved, const py::tuple& incoming, const py::list& gradients,
                      bool last_use) const {
  Tensors tensors(saved, blank_.whole.dtype, target.alignment());
  Stack stack = open(rows, inputs, tensors);
  const i64 saved_size = TensorView(saved).size();
  attach(stack, tensors.input(saved, saved_size), saved_size);
  Layer& whole = stack.whole;
  Direction& d = whole.direction[0];
  if (!whole.x) whole.x = whole.x_copy;
  d.h0 = d.h0_copy;
  whole.x_copy = d.h0_copy = d.c0_copy = {};
  whole.gates_are_spent = last_use;

  stack.gradients = read_weights([&](size_t at) { return tensors.output(item(gradients, at)); });
  whole.dx = tensors.output(item(gradients, kX));
  d.dh0 = tensors.output(item(gradients, kH0));
  d.dc0 = tensors.output(item(gradients, kC0));
  // autograd keeps some zeros without memory.
  const auto given = [&](Output output) {
    const py::handle gradient = item(incoming, output);
    return gradient.is_none() || TensorView(gradient).data ? gradient : py::handle(Py_None);
  };
  d.dy = read_tokens(tensors, given(kY), whole.y_stride(), whole.dy_strides);
  d.dh_n = tensors.input(given(kHn), input_sizes_[kH0]);
  d.dc_n = tensors.input(given(kCn), input_sizes_[kC0]);
  d.dc_steps =
      tensors.input(given(kCSteps), whole.sequence.tokens * whole.directions * whole.hidden);
  run(target, lstm::backward, stack, tensors);
}

}  // namespace lstm
