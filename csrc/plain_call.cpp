#include "plain_call.h"

#include <pybind11/stl.h>

namespace lstm {
namespace {

// Beside a call with more results than this, torch's allocation takes no time to speak of.
constexpr i64 kMostQuickElements = 1 << 13;

bool requires_grad(py::handle tensor) {
  static const py::handle kName = PyUnicode_InternFromString("requires_grad");
  return !tensor.is_none() && py::getattr(tensor, kName).ptr() == Py_True;
}

}  // namespace

PlainCall::PlainCall(py::object layout, py::tuple packed, py::object store, const py::list& sources)
    : layout_(layout),
      packed_(packed),
      sources_(sources),
      store_owner_(store),
      passes_(layout.attr("native").cast<const Passes&>().with_weights(packed)),
      store_(store.cast<WeightStore*>()) {
  for (const py::handle weight : sources) addresses_.push_back(TensorView(weight).start());
  const py::object call = layout.attr("call"), config = call.attr("config");
  is_cell_ = config.attr("is_cell").cast<bool>();
  is_gru_ = config.attr("is_gru").cast<bool>();
  if (!layout.attr("on_cpu").cast<bool>()) return;
  i64 elements = 0;
  for (const py::handle model : layout.attr("allocate_results")(packed[0])) {
    Result& result = quick_results_.emplace_back();
    if (model.is_none()) continue;
    const TensorView view(model);
    result = {{view.shape, view.shape + view.rank}, {view.strides, view.strides + view.rank}};
    elements += view.size();
  }
  if (elements > kMostQuickElements) quick_results_.clear();
}

bool PlainCall::are_sources(const py::list& weights) const {
  if (weights.size() != addresses_.size()) return false;
  TensorView view;
  for (size_t index = 0; index < addresses_.size(); ++index) {
    const py::handle weight = PyList_GET_ITEM(weights.ptr(), index);
    if (!try_view(weight, view) || view.start() != addresses_[index]) return false;
  }
  return true;
}

py::tuple PlainCall::allocate_results(py::handle input) const {
  if (quick_results_.empty()) return layout_.attr("allocate_results")(input);
  py::tuple results(quick_results_.size());
  TensorView wanted(input);
  for (size_t index = 0; index < quick_results_.size(); ++index) {
    const auto& [shape, strides] = quick_results_[index];
    wanted.rank = shape.size(), wanted.shape = shape.data(), wanted.strides = strides.data();
    results[index] = shape.empty() ? py::none() : quick_tensor(wanted);
  }
  return results;
}

py::object PlainCall::run(const Target& target, py::handle input, py::handle hx,
                          const py::list& weights, bool grad_enabled) const {
  const bool is_pair = !(is_gru_ || hx.is_none());
  const py::tuple inputs =
      py::make_tuple(input, is_pair ? hx[py::int_(0)] : py::reinterpret_borrow<py::object>(hx),
                     is_pair ? hx[py::int_(1)] : py::object(py::none()));
  if (!are_sources(weights)) return py::none();
  if (grad_enabled && (std::any_of(inputs.begin(), inputs.end(), requires_grad) ||
                       std::any_of(weights.begin(), weights.end(), requires_grad))) {
    return py::none();
  }
  const py::tuple results = allocate_results(input);
  passes_.forward(target, py::none(), inputs, results, py::none(), store_);
  const py::object y = results[0], h_n = results[1], c_n = results[2];
  if (is_gru_) return is_cell_ ? y : py::object(py::make_tuple(y, h_n));
  return py::make_tuple(y, is_cell_ ? c_n : py::object(py::make_tuple(h_n, c_n)));
}

void bind_plain_call(py::module_& module) {
  py::class_<PlainCall>(module, "PlainCall")
      .def(py::init<py::object, py::tuple, py::object, const py::list&>())
      .def("run", &PlainCall::run);
}

}  // namespace lstm
