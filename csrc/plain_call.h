// A frozen layer's repeated call, with as little as possible done around the kernels.
#pragma once

#include "passes.h"

namespace lstm {

class PlainCall {
 public:
  // `layout` is the call's lstm_ext.backends.passes.Passes. `packed` are the weights as the kernels
  // read them, and `sources` the layer's own, from which they came.
  PlainCall(py::object layout, py::tuple packed, py::object store, const py::list& sources);

  // What torch's layer or cell would return. None if the layer's weights are no longer the sources,
  // or if a gradient is wanted. The input and the state must have the call's signature.
  py::object run(const Target& target, py::handle input, py::handle hx, const py::list& weights,
                 bool grad_enabled) const;

 private:
  struct Result {
    std::vector<int64_t> shape, strides;
  };

  bool are_sources(const py::list& weights) const;
  py::tuple allocate_results(py::handle input) const;

  py::object layout_, packed_, sources_, store_owner_;
  Passes passes_;
  WeightStore* store_;
  std::vector<const char*> addresses_;
  std::vector<Result> quick_results_;  // empty if torch allocates them
  bool is_cell_, is_gru_;
};

void bind_plain_call(py::module_& module);

}  // namespace lstm
