#include "stack.h"

#include <algorithm>

namespace lstm {
namespace {

// What both passes do around the layers.
class LayerLoop {
 public:
  LayerLoop(const Stack& stack, Backend& backend)
      : stack_(stack), backend_(backend), sequence_(stack.whole.sequence) {
    if (!stack.batch_sizes.empty()) describe_packing();
  }

  void forward() {
    Buffer x{nullptr, stack_.whole.x};
    for (int depth = 0; depth < stack_.layers; ++depth) {
      const Buffer y = is_last(depth)   ? Buffer{nullptr, stack_.whole.direction[0].y}
                       : stack_.outputs ? Buffer{nullptr, saved_output(depth)}
                                        : allocate();
      backend_.forward(layer_at(depth, x.array, y.array, {}), depth);
      if (!is_last(depth)) {
        x = dropped(depth, y, !stack_.keeps_every_output);
      } else if (stack_.keeps_every_output) {
        backend_.copy({y.array, saved_output(depth), output_size()});
      }
    }
  }

  void backward() {
    const int lowest = lowest_layer_with_gradients();
    Buffer dy{nullptr, stack_.whole.direction[0].dy};
    for (int depth = stack_.layers - 1; depth >= lowest; --depth) {
      Buffer x{nullptr, depth > 0 ? saved_output(depth - 1) : stack_.whole.x};
      if (depth > 0 && stack_.keeps_every_output) x = dropped(depth - 1, x, false);
      const Buffer dx = depth > lowest ? allocate() : Buffer{nullptr, stack_.whole.dx};
      const Array y = stack_.keeps_every_output ? saved_output(depth) : Array{};
      Layer layer = layer_at(depth, x.array, y, dy.array);
      layer.dx = dx.array;
      backend_.backward(layer, depth);
      if (depth > lowest) dy = dropped(depth - 1, dx, true);
    }
  }

 private:
  // The table holds the steps' offsets, then the rows' lengths.
  void describe_packing() {
    table_.resize(sequence_.steps + 1 + sequence_.batch);
    const auto lengths = table_.begin() + sequence_.steps + 1;
    for (i64 t = 0; t < sequence_.steps; ++t) {
      const i64 rows = stack_.batch_sizes[t];
      const i64 continuing = t + 1 < sequence_.steps ? stack_.batch_sizes[t + 1] : 0;
      table_[t + 1] = table_[t] + rows;
      std::fill(lengths + continuing, lengths + rows, t + 1);
    }
    sequence_.offsets = backend_.share(table_);
    sequence_.lengths = sequence_.offsets + sequence_.steps + 1;
  }

  bool is_last(int depth) const { return depth + 1 == stack_.layers; }
  i64 output_size() const { return sequence_.tokens * stack_.whole.y_stride(); }
  Array saved_output(int depth) const { return stack_.outputs + depth * output_size(); }
  Buffer allocate() { return backend_.allocate(output_size(), stack_.whole.dtype); }

  // A layer's output, or its gradient, after the dropout that follows the layer.
  Buffer dropped(int depth, const Buffer& values, bool in_place) {
    if (!stack_.dropout_masks) return values;
    const Buffer result = in_place ? values : allocate();
    backend_.copy({values.array, result.array, output_size(),
                   stack_.dropout_masks + depth * output_size(), stack_.dropout_scale});
    return result;
  }

  Layer layer_at(int depth, Array x, Array y, Array dy) const {
    Layer layer = stack_.whole;
    const i64 batch = sequence_.batch, tokens = sequence_.tokens;
    const Strides dense{batch * layer.y_stride(), layer.y_stride()};
    layer.sequence = sequence_;
    layer.x = x;
    if (depth > 0) layer.input = layer.y_stride(), layer.x_strides = dense, layer.x_copy = {};
    if (!is_last(depth)) layer.dy_strides = dense;
    for (int dir = 0; dir < layer.directions; ++dir) {
      const int index = depth * layer.directions + dir;
      Direction& d = layer.direction[dir] = stack_.whole.direction[0];
      d.reverse |= dir == 1;
      d.weights = stack_.weights[index];
      if (!stack_.gradients.empty()) d.gradients = stack_.gradients[index];
      if (d.keep) d.keep += index * batch * layer.output;
      for (Array* h : {&d.h0, &d.h0_copy, &d.h_n, &d.dh0, &d.dh_n}) {
        *h = *h + index * batch * layer.output;
      }
      for (Array* c : {&d.c0, &d.c0_copy, &d.c_n, &d.dc0, &d.dc_n}) {
        *c = *c + index * batch * layer.hidden;
      }
      d.y = y + dir * layer.output;
      d.dy = dy + dir * layer.output;
      for (Array* c : {&d.c_steps, &d.dc_steps}) *c = *c + dir * layer.hidden;
      d.gates = d.gates + depth * tokens * layer.gate_stride() + dir * layer.gate_width();
      d.cells = d.cells + index * tokens * layer.hidden;
    }
    return layer;
  }

  int lowest_layer_with_gradients() const {
    const Direction& first = stack_.whole.direction[0];
    if (stack_.whole.dx || first.dh0 || first.dc0) return 0;
    const auto& gradients = stack_.gradients;
    const auto wanted = std::find_if(gradients.begin(), gradients.end(), [](const Weights& g) {
      return std::any_of(std::begin(kWeightFields), std::end(kWeightFields),
                         [&](const WeightField& field) { return bool(g.*field.member); });
    });
    return (wanted - gradients.begin()) / stack_.whole.directions;
  }

  const Stack& stack_;
  Backend& backend_;
  Sequence sequence_;
  std::vector<i64> table_;
};

}  // namespace

void forward(const Stack& stack, Backend& backend) { LayerLoop(stack, backend).forward(); }
void backward(const Stack& stack, Backend& backend) { LayerLoop(stack, backend).backward(); }

}  // namespace lstm
