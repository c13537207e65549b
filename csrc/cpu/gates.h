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

// Calls visit with the kind as a compile-time constant.
template <class Visit>
INLINE void with_kind(CellKind kind, const Visit& visit) {
  if (kind == CellKind::kGru) return visit(std::integral_constant<CellKind, CellKind::kGru>());
  visit(std::integral_constant<CellKind, CellKind::kLstm>());
}

// One gate of vector v of the units, from a token's rows of W_ih x and W_hh h.
template <class V>
INLINE V gate_value(CellKind kind, int gate, i64 v, const V* input, const V* recurrent) {
  const int from_input = input_block(kind, gate), from_h = recurrent_block(kind, gate);
  const i64 at = v * weight_blocks(kind);
  return from_input < 0 ? recurrent[at + from_h]
         : from_h < 0   ? input[at + from_input]
                        : input[at + from_input] + recurrent[at + from_h];
}

template <class Real>
class GateWeights {
 public:
  using V = Vector<Real>;

  // Without `with_gemms`, the matrices are left out.
  GateWeights(const Layer& layer, const Weights& w, bool with_gemms)
      : hidden(layer.hidden),
        vectors(vectors_for<Real>(hidden)),
        kind(layer.kind),
        has_peephole_(bool(w.peephole)),
        has_forget_gate_(layer.forget_gate),
        memory_(vectors * (kSums * sizeof(V) + (w.ln_ih ? sizeof(Gains<Real>) : 0)), layer.store),
        parameters_{static_cast<V*>(memory_.data()), vectors} {
    const int blocks = weight_blocks(kind);
    if (with_gemms) {
      input = {usage_of(layer), w.ih, blocks * hidden, layer.input, Form::kGates, blocks};
      recurrent = {usage_of(layer), w.hh, blocks * hidden, layer.output, Form::kGates, blocks};
    }
    if (w.ln_ih) gains = reinterpret_cast<Gains<Real>*>(parameters_[kSums]);
    for (i64 v = 0; v < vectors; ++v) {
      const auto part = [&](Array from, int block) {
        return from && block >= 0 ? units(from + block * hidden, v) : V{};
      };
      for (int gate = 0; gate < kGates; ++gate) {
        parameters_[gate][v] =
            part(w.bias_ih, input_block(kind, gate)) + part(w.bias_hh, recurrent_block(kind, gate));
      }
      for (int gate = 0; gate < kPeepholes; ++gate)
        parameters_[kGates + gate][v] = part(w.peephole, gate);
      if (!gains) continue;
      for (int gate = 0; gate < kGates; ++gate) {
        gains[v].input[gate] = part(w.ln_ih, gate);
        gains[v].recurrent[gate] = part(w.ln_hh, gate);
      }
      gains[v].cell = part(w.ln_c, 0);
      gains[v].cell_bias = part(w.ln_c_bias, 0);
    }
  }

  // Vector v of a row with an element for each unit.
  INLINE V units(Array row, i64 v) const {
    return load<Real>(row, v * kLanes<Real>, hidden - v * kLanes<Real>);
  }

  // The columns of either GEMM's result.
  i64 gemm_columns() const { return weight_blocks(kind) * vectors * kLanes<Real>; }

  // The cell for the vectors of units from v on. With `Plain`, it has no option to test for.
  template <class Math, CellKind Kind, bool Plain>
  INLINE Cell<Math> cell(i64 v) const {
    Cell<Math> made{};
    made.kind = Kind;
    made.has_peephole = !Plain && has_cell_state(Kind) && has_peephole_;
    made.has_forget_gate = Plain || !has_cell_state(Kind) || has_forget_gate_;
    const auto read = [&](auto& to, int row) LAMBDA_INLINE {
      if constexpr (std::is_same_v<Math, Simd<Real>>) {
        to = parameters_[row][v];
      } else {
        to = Math::Value::at(parameters_[row] + v);
      }
    };
    UNROLL for (int gate = 0; gate < kGates; ++gate) read(made.bias[gate], gate);
    UNROLL for (int gate = 0; gate < kPeepholes; ++gate) {
      if (made.has_peephole) read(made.peephole[gate], kGates + gate);
    }
    return made;
  }

  // Calls visit(cell, v, units left) over vectors [begin, end) of a row's units. Whole bundles of a
  // cell with no options take a quicker path. `begin` must be a multiple of a bundle, so that a
  // unit takes the same path, and gets the same bits, however a row is split.
  template <CellKind Kind, class Visit>
  INLINE void for_each_cell(i64 begin, i64 end, const Visit& visit) const {
    constexpr int kSize = Bundle<Real>::kSize;
    const i64 whole = has_peephole_ || !has_forget_gate_ ? 0 : min(end, hidden / kLanes<Real>);
    i64 v = begin;
    for (; v + kSize <= whole; v += kSize) {
      visit(cell<Bundled<Real>, Kind, true>(v), v, kSize * kLanes<Real>);
    }
    for (; v < end; ++v)
      visit(cell<Bundled<Real, 1>, Kind, false>(v), v, hidden - v * kLanes<Real>);
  }

  // Writes a token's rows of W_ih x and W_hh h in the form of Direction::gates.
  void save(Array to, const V* input, const V* recurrent) const {
    for (int gate = 0; gate < kGates; ++gate) {
      for (i64 v = 0; v < vectors; ++v) {
        const i64 unit = v * kLanes<Real>;
        const auto write = [&](int block, V value) {
          store<Real>(to, block * hidden + unit, hidden - unit, value);
        };
        if (gains) {
          write(gate, input[v * kGates + gate]);
          write(kGates + gate, recurrent[v * kGates + gate]);
        } else {
          write(gate, gate_value(kind, gate, v, input, recurrent));
        }
      }
    }
  }

  const i64 hidden, vectors;
  const CellKind kind;
  Gains<Real>* gains = nullptr;  // null without layer normalisation
  PackedWeights<Real> input, recurrent;

 private:
  const bool has_peephole_, has_forget_gate_;
  Scratch memory_;
  const Rows<Real> parameters_;  // each gate's bias, and then the peepholes
};

}  // namespace lstm::cpu::INSTRUCTION_SET
