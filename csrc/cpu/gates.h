// What turns one direction's x and h into gates: its packed weights, biases, peepholes and gains.
#pragma once

#include "cell.h"
#include "cpu/gemm.h"

namespace lstm::cpu::INSTRUCTION_SET {

// Layer normalisation's parameters for one vector of units, or their gradients.
template <class Real>
struct Gains {
  Vector<Real> input[kGates], recurrent[kGates], cell, cell_bias;
};

template <class Real>
struct GateWeights {
  using V = Vector<Real>;
  using VectorCell = Cell<Simd<Real>>;

  // Without `with_products` only the cells are prepared.
  GateWeights(const Layer& layer, const Weights& w, bool with_products)
      : vectors(vectors_for<Real>(layer.hidden)),
        slots(layer.normalized() ? 2 * kGates : kGates),
        kind(layer.kind),
        memory_(vectors * (sizeof(VectorCell) + (w.ln_ih ? sizeof(Gains<Real>) : 0)), layer.store),
        cells(static_cast<VectorCell*>(memory_.data())),
        gains(w.ln_ih ? reinterpret_cast<Gains<Real>*>(cells + vectors) : nullptr) {
    const i64 hidden = layer.hidden, rows = weight_blocks(kind) * hidden;
    if (with_products) {
      input = {usage_of(layer), w.ih, rows, layer.input, Form::kGates, weight_blocks(kind)};
      recurrent = {usage_of(layer), w.hh, rows, layer.output, Form::kGates, weight_blocks(kind)};
    }
    for (i64 v = 0; v < vectors; ++v) {
      const i64 unit = v * kLanes<Real>;
      const auto part = [&](Array from, int block) {
        return from && block >= 0 ? load<Real>(from, block * hidden + unit, hidden - unit) : V{};
      };
      VectorCell& cell = cells[v];
      for (int gate = 0; gate < kGates; ++gate) {
        cell.bias[gate] =
            part(w.bias_ih, input_block(kind, gate)) + part(w.bias_hh, recurrent_block(kind, gate));
      }
      for (int gate = 0; gate < kPeepholes; ++gate) cell.peephole[gate] = part(w.peephole, gate);
      cell.has_peephole = bool(w.peephole);
      cell.has_forget_gate = layer.forget_gate;
      cell.kind = kind;
      if (!gains) continue;
      for (int gate = 0; gate < kGates; ++gate) {
        gains[v].input[gate] = part(w.ln_ih, gate);
        gains[v].recurrent[gate] = part(w.ln_hh, gate);
      }
      gains[v].cell = part(w.ln_c, 0);
      gains[v].cell_bias = part(w.ln_c_bias, 0);
    }
  }

  // A token of scratch pre-activations has the slots of Direction::gates, each padded to whole
  // vectors.
  i64 padded_width() const { return slots * vectors * kLanes<Real>; }

  // A finish that writes a product to the slots from `first_slot` on, of the tokens from `first`
  // on.
  auto into_slots(const Matrix<Real>& z, i64 first, int first_slot) const {
    return [&z, first, first_slot, stride = vectors, blocks = weight_blocks(kind)](
               i64 token, i64 panel, const PanelRow<Real>& sums) {
      V* const to = z[first + token] + first_slot * stride + panel;
      UNROLL for (int block = 0; block < kGates; ++block) {
        if (block < blocks) to[block * stride] = sums[block];
      }
    };
  }

  // With its kind as a constant, which spares a loop the tests of it.
  template <CellKind Kind>
  INLINE VectorCell cell(i64 v) const {
    const VectorCell& c = cells[v];
    return {{c.bias[0], c.bias[1], c.bias[2], c.bias[3]},
            {c.peephole[0], c.peephole[1], c.peephole[2]},
            has_cell_state(Kind) && c.has_peephole,
            !has_cell_state(Kind) || c.has_forget_gate,
            Kind};
  }

  // The gates of one vector of units, from their input products in a token and their recurrent
  // ones.
  template <CellKind Kind>
  static INLINE void join(V (&z)[kGates], const V* inputs, i64 stride,
                          const PanelRow<Real>& recurrent) {
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      const int from_input = input_block(Kind, gate), block = recurrent_block(Kind, gate);
      z[gate] = from_input < 0 ? recurrent[block]
                : block < 0    ? inputs[gate * stride]
                               : inputs[gate * stride] + recurrent[block];
    }
  }

  i64 vectors;
  int slots;
  CellKind kind;
  Scratch memory_;
  VectorCell* cells;
  Gains<Real>* gains;  // null without layer normalisation
  PackedWeights<Real> input, recurrent;
};

// Calls visit with the kind as a constant.
template <class Visit>
INLINE void with_kind(CellKind kind, const Visit& visit) {
  if (kind == CellKind::kGru) return visit(std::integral_constant<CellKind, CellKind::kGru>());
  visit(std::integral_constant<CellKind, CellKind::kLstm>());
}

}  // namespace lstm::cpu::INSTRUCTION_SET
