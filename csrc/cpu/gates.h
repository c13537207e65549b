// What turns one direction's x and h into gates: its packed weights, biases and peepholes.
#pragma once

#include "cell.h"
#include "cpu/product.h"

namespace lstm::cpu::INSTRUCTION_SET {

template <class Real>
struct GateWeights {
  using VectorCell = Cell<Simd<Real>>;

  // Without `with_products` only the cells are prepared.
  GateWeights(const Layer& layer, const Weights& w, bool with_products)
      : vectors(vectors_for<Real>(layer.hidden)),
        memory_(vectors * sizeof(VectorCell)),
        cells(static_cast<VectorCell*>(memory_.data())) {
    const i64 hidden = layer.hidden, uses = layer.sequence.lines;
    if (with_products) {
      input = {w.ih, 4 * hidden, layer.input, Form::kGates, uses};
      recurrent = {w.hh, 4 * hidden, layer.output, Form::kGates, uses};
    }
    for (i64 v = 0; v < vectors; ++v) {
      const i64 unit = v * kLanes<Real>;
      const auto part = [&](Array from, int gate) {
        return from ? load<Real>(from, gate * hidden + unit, hidden - unit) : Vector<Real>{};
      };
      VectorCell& cell = cells[v];
      for (int gate = 0; gate < kGates; ++gate)
        cell.bias[gate] = part(w.bias_ih, gate) + part(w.bias_hh, gate);
      for (int gate = 0; gate < kPeepholes; ++gate) cell.peephole[gate] = part(w.peephole, gate);
      cell.has_peephole = bool(w.peephole);
      cell.has_forget_gate = layer.forget_gate;
      cell.kind = layer.kind;
    }
  }

  // Scratch pre-activations keep each gate padded to whole vectors.
  i64 padded_width() const { return kGates * vectors * kLanes<Real>; }

  // A finish that writes, or adds, a product to scratch pre-activations.
  auto into(const Matrix<Real>& z, bool add) const {
    return [&z, add, stride = vectors](i64 line, i64 panel, const PanelRow<Real>& sums) {
      UNROLL for (int gate = 0; gate < kGates; ++gate) {
        Vector<Real>& to = z[line][gate * stride + panel];
        to = add ? to + sums[gate] : sums[gate];
      }
    };
  }

  i64 vectors;
  Memory memory_;
  VectorCell* cells;
  PackedWeights<Real> input, recurrent;
};

}  // namespace lstm::cpu::INSTRUCTION_SET
