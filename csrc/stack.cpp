#include "stack.h"

#include <algorithm>

namespace lstm {
namespace {

// Returns the table that `sequence` now points into: the steps' offsets, then the rows' lengths.
std::vector<i64> describe_packing(Stack& stack, Backend& backend) {
  if (stack.batch_sizes.empty()) return {};
  Sequence& sequence = stack.whole.sequence;
  std::vector<i64> table(sequence.steps + 1 + sequence.batch);
  const auto lengths = table.begin() + sequence.steps + 1;
  for (i64 t = 0; t < sequence.steps; ++t) {
    const i64 rows = stack.batch_sizes[t];
    const i64 continuing = t + 1 < sequence.steps ? stack.batch_sizes[t + 1] : 0;
    table[t + 1] = table[t] + rows;
    std::fill(lengths + continuing, lengths + rows, t + 1);
  }
  sequence.offsets = backend.share(table);
  sequence.lengths = sequence.offsets + sequence.steps + 1;
  return table;
}

i64 output_size(const Layer& layer) { return layer.sequence.lines * layer.y_stride(); }

Layer layer_at(const Stack& stack, int depth, Array x, Array y, Array dy) {
  Layer layer = stack.whole;
  layer.x = x;
  if (depth > 0) layer.input = layer.y_stride();
  const Sequence& s = layer.sequence;
  layer.x_strides = {s.batch * layer.input, layer.input};
  layer.dy_strides = {s.batch * layer.y_stride(), layer.y_stride()};
  const i64 batch = layer.sequence.batch, lines = layer.sequence.lines;
  for (int side = 0; side < layer.directions; ++side) {
    const int index = depth * layer.directions + side;
    Direction& d = layer.direction[side] = stack.whole.direction[0];
    d.reverse |= side == 1;
    d.weights = stack.weights[index];
    if (!stack.gradients.empty()) d.gradients = stack.gradients[index];
    if (d.keep) d.keep += index * batch * layer.output;
    for (Array* h : {&d.h0, &d.h_n, &d.dh0, &d.dh_n}) *h = *h + index * batch * layer.output;
    for (Array* c : {&d.c0, &d.c_n, &d.dc0, &d.dc_n}) *c = *c + index * batch * layer.hidden;
    d.y = y + side * layer.output;
    d.dy = dy + side * layer.output;
    d.gates = d.gates + index * lines * 4 * layer.hidden;
    d.cells = d.cells + index * lines * layer.hidden;
  }
  return layer;
}

int lowest_layer_with_gradients(const Stack& stack) {
  const Direction& first = stack.whole.direction[0];
  if (stack.whole.dx || first.dh0 || first.dc0) return 0;
  const auto wanted = std::find_if(stack.gradients.begin(), stack.gradients.end(), [](auto& g) {
    return g.ih || g.hh || g.bias_ih || g.bias_hh || g.hr || g.peephole;
  });
  return (wanted - stack.gradients.begin()) / stack.whole.directions;
}

}  // namespace

void forward(Stack& stack, Backend& backend) {
  const std::vector<i64> packing = describe_packing(stack, backend);
  const Layer& whole = stack.whole;
  Buffer x{nullptr, whole.x};
  for (int depth = 0; depth < stack.layers; ++depth) {
    Buffer y{nullptr, whole.direction[0].y};
    if (depth + 1 < stack.layers) {
      y = stack.between ? Buffer{nullptr, stack.between + depth * output_size(whole)}
                        : backend.allocate(output_size(whole), whole.dtype);
    }
    backend.forward(layer_at(stack, depth, x.array, y.array, {}), depth);
    x = y;
  }
}

void backward(Stack& stack, Backend& backend) {
  const std::vector<i64> packing = describe_packing(stack, backend);
  const Layer& whole = stack.whole;
  const int lowest = lowest_layer_with_gradients(stack);
  Array y = whole.direction[0].y;
  Buffer dy{nullptr, whole.direction[0].dy};
  for (int depth = stack.layers - 1; depth >= lowest; --depth) {
    const Array x = depth > 0 ? stack.between + (depth - 1) * output_size(whole) : whole.x;
    const Buffer dx = depth > lowest ? backend.allocate(output_size(whole), whole.dtype)
                                     : Buffer{nullptr, whole.dx};
    Layer layer = layer_at(stack, depth, x, y, dy.array);
    layer.dx = dx.array;
    backend.backward(layer, depth);
    y = x;
    dy = dx;
  }
}

}  // namespace lstm
