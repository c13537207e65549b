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
        memory_(vectors * (sizeof(Units) + (w.ln_ih ? sizeof(Gains<Real>) : 0)), layer.store),
        units_(static_cast<Units*>(memory_.data())) {
    const int blocks = weight_blocks(kind);
    if (with_gemms) {
      input = {usage_of(layer), w.ih, blocks * hidden, layer.input, Form::kGates, blocks};
      recurrent = {usage_of(layer), w.hh, blocks * hidden, layer.output, Form::kGates, blocks};
    }
    if (w.ln_ih) gains = reinterpret_cast<Gains<Real>*>(units_ + vectors);
    for (i64 v = 0; v < vectors; ++v) {
      const i64 unit = v * kLanes<Real>;
      const auto part = [&](Array from, int block) {
        return from && block >= 0 ? load<Real>(from, block * hidden + unit, hidden - unit) : V{};
      };
      for (int gate = 0; gate < kGates; ++gate) {
        units_[v].bias[gate] =
            part(w.bias_ih, input_block(kind, gate)) + part(w.bias_hh, recurrent_block(kind, gate));
      }
      for (int gate = 0; gate < kPeepholes; ++gate)
        units_[v].peephole[gate] = part(w.peephole, gate);
      if (!gains) continue;
      for (int gate = 0; gate < kGates; ++gate) {
        gains[v].input[gate] = part(w.ln_ih, gate);
        gains[v].recurrent[gate] = part(w.ln_hh, gate);
      }
      gains[v].cell = part(w.ln_c, 0);
      gains[v].cell_bias = part(w.ln_c_bias, 0);
    }
  }

  // The columns of either GEMM's result.
  i64 gemm_columns() const { return weight_blocks(kind) * vectors * kLanes<Real>; }

  // gather(f) must give the Value that holds f(v) for each vector v of units that the cell serves.
  template <class Math, CellKind Kind, class Gather>
  INLINE Cell<Math> cell(const Gather& gather) const {
    Cell<Math> made{};
    made.kind = Kind;
    made.has_peephole = has_cell_state(Kind) && has_peephole_;
    made.has_forget_gate = !has_cell_state(Kind) || has_forget_gate_;
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      made.bias[gate] = gather([&](i64 v) LAMBDA_INLINE { return units_[v].bias[gate]; });
    }
    UNROLL for (int gate = 0; gate < kPeepholes; ++gate) {
      if (!made.has_peephole) break;
      made.peephole[gate] = gather([&](i64 v) LAMBDA_INLINE { return units_[v].peephole[gate]; });
    }
    return made;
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
  struct Units {
    V bias[kGates], peephole[kPeepholes];
  };

  const bool has_peephole_, has_forget_gate_;
  Scratch memory_;
  Units* const units_;
};

// Where the vectors of a bundle lie in a step: their rows, and their vectors of units.
template <class Real>
struct Places {
  static constexpr int kSize = Bundle<Real>::kSize;
  i64 slot[kSize], v[kSize];
  int count;  // those after this many repeat the last one

  // The bundle of read(v).
  template <class Read>
  INLINE Bundle<Real> operator()(const Read& read) const {
    return Bundle<Real>::of([&](int i) LAMBDA_INLINE { return read(v[i]); });
  }
};

// Calls visit(places) over rows [first_slot, end_slot) and vectors [begin, end) of the units.
// Bundles run on from one row into the next, so that a narrow layer fills them too.
template <class Real, class Visit>
INLINE void for_each_bundle(i64 first_slot, i64 end_slot, i64 begin, i64 end, const Visit& visit) {
  Places<Real> places;
  i64 slot = first_slot, v = begin;
  for (i64 left = (end_slot - first_slot) * (end - begin); left > 0; left -= places.kSize) {
    UNROLL for (int i = 0; i < places.kSize; ++i) {
      places.slot[i] = slot, places.v[i] = v;
      if (i + 1 < left && ++v == end) v = begin, ++slot;
    }
    places.count = min(left, places.kSize);
    visit(places);
  }
}

}  // namespace lstm::cpu::INSTRUCTION_SET
