// A layer of a stack whose cell is a step program, as the call that an Executor takes.
#pragma once

#include "scan/executor.h"

namespace lstm::scan {

// The operands are in the order that lstm_ext/scanning/elman.py gives them. Both directions would
// write dx, so the second writes `second_dx`, which the caller adds to it. The caller also copies
// h0 to h0_copy.
inline Call call_of(const Layer& layer, bool backward, Array second_dx) {
  const Sequence& s = layer.sequence;
  Call call{s, layer.dtype, layer.dtype, {}, layer.keep_scale, layer.store, layer.directions};
  const auto tokens = [&](Array values, i64 width, i64 stride) {
    return Tokens{values, {s.batch * stride, stride}, width};
  };
  for (int index = 0; index < layer.directions; ++index) {
    const Direction& d = layer.direction[index];
    const Tokens x{layer.x, layer.x_strides, layer.input};
    const Tokens saved = tokens(d.gates, layer.gate_width(), layer.gate_stride());
    Operands& o = call.direction[index];
    o.reverse = d.reverse;
    o.keep = d.keep;
    o.vectors = {d.weights.bias_ih, d.weights.bias_hh};
    o.weights = {d.weights.ih, d.weights.hh};
    if (backward) {
      o.states = {d.dh_n};
      o.last_states = {d.dh0};
      o.inputs = {x, {d.dy, layer.dy_strides, layer.output}, saved};
      o.outputs = {tokens(index == 0 ? layer.dx : second_dx, layer.input, layer.input)};
      o.vector_gradients = {d.gradients.bias_ih, d.gradients.bias_hh};
      o.weight_gradients = {d.gradients.ih, d.gradients.hh};
    } else {
      o.states = {d.h0};
      o.last_states = {d.h_n};
      o.inputs = {x};
      o.outputs = {tokens(d.y, layer.output, layer.y_stride()), saved,
                   tokens(index == 0 ? layer.x_copy : Array{}, layer.input, layer.input)};
    }
  }
  return call;
}

}  // namespace lstm::scan
