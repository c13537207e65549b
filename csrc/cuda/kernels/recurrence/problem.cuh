// The sizes and options that a recurrence kernel is compiled for, and the cell that they give.
#pragma once

#include "cell.h"
#include "cuda/kernels/primitives/scalar.cuh"

namespace lstm::cuda {

constexpr int kHidden = HIDDEN;
constexpr int kFusedInput = FUSED_INPUT;  // the input size, if the kernel multiplies x itself
constexpr bool kExact = EXACT;            // float32 may not round its operands to 11 bits
constexpr bool kPacked = PACKED, kRagged = RAGGED, kResets = RESETS, kDropout = DROPOUT;
constexpr bool kPeephole = PEEPHOLE, kForgetGate = FORGET_GATE, kProjected = PROJECTED;
// Whether the kernel applies W_hr itself, so that h and dy have the projection's width.
constexpr bool kProjects = PROJECTS;
constexpr CellKind kKind = CellKind::CELL_KIND;
constexpr bool kLayerNorm = LAYER_NORM;
constexpr bool kStates = STATES;            // false if c_steps and dc_steps are null
constexpr bool kFillsHPrev = FILLS_H_PREV;  // false if a backward kernel's Work::h_prev is null
constexpr int kUsedSums = kPeephole ? kSums : kGates;

// The launch's Sequence, with the options that are off set to null so that their code folds away.
INLINE Sequence sequence_of(const Launch& launch) {
  Sequence sequence = launch.layer.sequence;
  if (!kPacked) sequence.offsets = sequence.order = nullptr;
  if (!kRagged) sequence.lengths = nullptr;
  if (!kResets) sequence.resets = nullptr;
  return sequence;
}

// Rows past the batch have length zero.
INLINE Time length_of(const Sequence& sequence, i64 row) {
  return row < sequence.batch ? sequence.length(row) : 0;
}

template <class T>
struct Activations;

template <>
struct Activations<double> {
  using Value = double;
  static INLINE double sigmoid(double x) { return 1 / (1 + exponential(-x)); }
  static INLINE double tanh(double x) { return hyperbolic_tangent(x); }
};

// Not tanh.approx: its 11 bits are too few for 1 - tanh^2 and for a forget gate near 1.
template <>
struct Activations<float> {
  using Value = float;
  static constexpr float kLog2E = 1.44269504f;

  static INLINE float sigmoid(float x) {
    const float e = fast_exp2(-kLog2E * x), r = fast_reciprocal(1 + e);
    // Near 1 the reciprocal's last bit is the whole error of a long memory's forget gate.
    return kExact && x > 0 ? 1 - e * r : r;
  }
  static INLINE float tanh(float x) {
    const float size = magnitude(x), s = x * x;
    const float far = 1 - 2 * fast_reciprocal(1 + fast_exp2(2 * kLog2E * size));
    // A minimax fit on [0, 0.6], where the form above would cancel.
    const float series = ((0.015612472f * s - 0.052211710f) * s + 0.133131149f) * s - 0.333325974f;
    return size < 0.6f ? x + x * s * series : x < 0 ? -far : far;
  }
};

using UnitCell = Cell<Activations<Real>>;

// Parameter `index` of a unit's cell: the four summed biases, then the three peepholes.
INLINE Real cell_parameter(const Weights& w, int index, int unit) {
  if (unit >= kHidden) return 0;
  if (index >= kGates) return read(w.peephole, (index - kGates) * kHidden + unit);
  const auto bias = [&](Array from, int block) {
    return block < 0 ? 0 : read(from, block * kHidden + unit);
  };
  return bias(w.bias_ih, input_block(kKind, index)) +
         bias(w.bias_hh, recurrent_block(kKind, index));
}

template <class Parameter>
INLINE UnitCell make_cell(const Parameter& parameter) {
  UnitCell cell{{}, {}, kPeephole, kForgetGate, kKind};
  UNROLL for (int gate = 0; gate < kGates; ++gate) cell.bias[gate] = parameter(gate);
  UNROLL for (int gate = 0; gate < kUsedSums - kGates; ++gate) {
    cell.peephole[gate] = parameter(kGates + gate);
  }
  return cell;
}

INLINE void store_sums(const Launch& launch, const Work& work, i64 slot, int unit,
                       const Real (&sums)[kSums]) {
  if (!work.sums || unit >= kHidden) return;
  UNROLL for (int index = 0; index < kUsedSums; ++index) {
    Real& to = *in_global(elements<Real>(work.sums) + (slot * kSums + index) * kHidden + unit);
    to = launch.add_sums ? to + sums[index] : sums[index];
  }
}

// A pair is two MMA tiles: 32 outputs of 8 batch rows. Lane (g, q) = (lane / 4, lane % 4) supplies
// 16 consecutive bytes of weight rows 4g .. 4g + 3 and of batch row g, and ends with those four
// outputs of batch rows 2q and 2q + 1. Any order of k is right so long as the two operands agree.
constexpr int kPairOutputs = 32;

struct PairSums {
  float tile[2][4];

  INLINE float& at(int output, int row) { return tile[output / 2][output % 2 * 2 + row]; }
};

INLINE void mma(float (&d)[4], const Words& a, u32 b0, u32 b1) {
  if constexpr (kDtype == Dtype::kBfloat16) {
    mma_bfloat(d, a, b0, b1);
  } else {
    mma_half(d, a, b0, b1);
  }
}

}  // namespace lstm::cuda
