// Turns the tensors of a call into a Stack, and runs it on a Target.
#pragma once

#include <map>
#include <string>

#include "stack.h"
#include "tensor.h"
#include "weight_store.h"

namespace lstm {

// lstm_ext.backends.passes.Passes makes one for each Call, and allocates all that is written.
class Passes {
 public:
  // Within the saved tensor, in elements.
  using Part = std::pair<i64, i64>;  // offset and size

  // `input_sizes` counts the elements of x, h0, c0 and the flat weights.
  Passes(py::handle call, const std::vector<std::string>& weight_fields,
         std::vector<i64> input_sizes, const std::map<std::string, Part>& saved_parts);

  // A frozen layer's passes, which read only x, h0 and c0 of the inputs. The weights must be
  // contiguous and aligned. They and the store must outlive the result.
  Passes with_weights(const py::tuple& weights, WeightStore* store) const;

  void forward(const Target& target, py::handle rows, const py::tuple& inputs,
               const py::tuple& outputs, py::handle saved) const;
  void backward(const Target& target, py::handle rows, const py::tuple& inputs, py::handle saved,
                const py::tuple& incoming, const py::list& gradients, bool last_use) const;

 private:
  Stack open(py::handle rows, const py::tuple& inputs, Tensors& tensors) const;
  void read_rows(Stack& stack, py::handle rows, const Tensors& tensors) const;
  template <class Read>
  std::vector<Weights> read_weights(const Read& read) const;
  // Points the stack into the saved tensor, as forward does to fill it.
  void attach(Stack& stack, Array saved, i64 size) const;
  Array read_tokens(Tensors& tensors, py::handle tensor, i64 width, Strides& strides) const;

  Stack blank_{};
  bool batch_first_;
  std::vector<Array Weights::*> fields_;
  std::vector<i64> input_sizes_;
  Part cells_, gates_, outputs_, h0_, c0_, x_;
};

}  // namespace lstm
