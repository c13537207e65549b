// One layer's work in one pass, as plain pointers. Matrices are dense, row-major and time-major,
// except for x and dy, which have strides.
#pragma once

#include "cell.h"
#include "sequence.h"

namespace lstm {

enum class Dtype { kFloat32, kFloat64, kFloat16, kBfloat16 };

INLINE constexpr i64 size_of(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}
// The type of the cell state and of all arithmetic.
INLINE constexpr Dtype wide(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32;
}

// A pointer to elements whose type is known at run time. Null stays null under offsets.
struct Array {
  void* data;
  Dtype dtype;

  INLINE explicit operator bool() const { return data; }
  INLINE Array operator+(i64 elements) const {
    return {data ? static_cast<char*>(data) + elements * size_of(dtype) : nullptr, dtype};
  }
};

// to = from * keep * scale, as in torch's dropout. Both are dense, and may be the same.
struct MaskedCopy {
  Array from, to;
  i64 count;
  const bool* keep = nullptr;
  double scale = 1;
};

struct Weights {
  Array ih, hh, bias_ih, bias_hh, hr, peephole;
  Array ln_ih, ln_hh, ln_c, ln_c_bias;  // all or none
};

// A null input counts as zeros, and a null output is not computed. States and `keep` are indexed by
// Sequence::origin. A GRU's c0 is its h0, it has no c_n, dc_n or dc0, and its dh0 takes both paths.
struct Direction {
  bool reverse;
  const bool* keep;  // [batch, output] recurrent dropout mask
  Weights weights, gradients;
  Array h0, c0, h_n, c_n;
  Array dh0, dc0, dh_n, dc_n;
  Array h0_copy, c0_copy;  // forward fills them; backward gets the first as h0, and no c0
  // This direction's columns of [tokens, directions * output]. Backward has y only if it must
  // recompute the gates, and otherwise rebuilds h from `gates` and `cells`.
  Array y, dy;
  // This direction's columns of [tokens, directions * hidden]: the cell state after each step, and
  // zeros in the padding.
  Array c_steps, dc_steps;
  // This direction's gate_width() columns of a [tokens, gate_stride()] matrix: the pre-activations
  // without bias, or null if backward recomputes them. With layer normalisation they are W_ih x,
  // then W_hh h, before they are normalised.
  Array gates;
  Array cells;  // [tokens, hidden] the cell state that entered each step
};

class WeightStore;

struct Layer {
  Dtype dtype;
  Sequence sequence;
  i64 input, hidden, output;  // output is the projection's size, or hidden
  int directions;
  CellKind kind;
  bool forget_gate;
  double keep_scale;
  Array x, dx;
  Strides x_strides, dy_strides;
  Array x_copy;          // forward fills it, densely, and backward gets it as x
  bool gates_are_spent;  // no later backward will read the saved gates, so this one may reuse them
  WeightStore* store;    // where packed weights outlive the call, if they can never change
  Direction direction[2];

  INLINE i64 y_stride() const { return directions * output; }
  INLINE bool projected() const { return output != hidden; }
  INLINE bool normalized() const { return bool(direction[0].weights.ln_ih); }
  // An RNN saves the h that enters each step, and the one that leaves it.
  INLINE i64 gate_width() const {
    return (!is_built_in(kind) ? 2 : normalized() ? 2 * kGates : kGates) * hidden;
  }
  INLINE i64 gate_stride() const { return directions * gate_width(); }

  // The h that feeds step t, before recurrent dropout: null stands for zeros.
  INLINE Array previous_h(const Direction& d, const Sequence& s, const Track& track, i64 t) const {
    if (!track.active(t) || track.is_reset(s, t)) return {nullptr, dtype};
    if (t == track.first()) return d.h0 + s.origin(track.row) * output;
    return d.y + s.token(track.before(t), track.row) * y_stride();
  }
};

}  // namespace lstm
