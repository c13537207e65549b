// One pass of a step program as plain pointers, and what a device implements to run it.
#pragma once

#include <vector>

#include "backend.h"

namespace lstm::scan {

// A tensor with one row of `width` elements for each token, which Sequence::element finds.
struct Tokens {
  Array values;
  Strides strides;
  i64 width;
};

// The tensors of one direction. A null input or state counts as zeros, and a null result is not
// computed. States, rows and `keep` are dense and indexed by Sequence::origin.
struct Operands {
  bool reverse;
  // In backward: the gradients of the last states, and of the first.
  std::vector<Array> states, last_states;
  // In backward the step's inputs are followed by the output's gradient and the saved values.
  std::vector<Tokens> inputs;
  // Forward writes the output and the saved values. Backward writes the gradients of the inputs,
  // then those of the rows for every token. All are zero in the padding.
  std::vector<Tokens> outputs;
  std::vector<Array> rows, vectors, weights;
  std::vector<Array> vector_gradients, weight_gradients;
  const bool* keep;  // a layer's recurrent dropout mask
};

struct Call {
  Sequence sequence;
  Dtype dtype, weight_dtype;  // all arithmetic is in wide(dtype)
  std::vector<double> scalars;
  double keep_scale;
  WeightStore* store;  // where packed weights outlive the call, if they can never change
  int directions;      // independent of each other
  Operands direction[2];
};

// One pass of one program on a device, with the settings that the call will use.
class Executor {
 public:
  virtual ~Executor() = default;
  // In bytes, of every tensor that the kernels read.
  virtual i64 alignment() const = 0;
  // Runs without the GIL.
  virtual void run(const Call& call, const Allocator& allocator) const = 0;
};

}  // namespace lstm::scan
