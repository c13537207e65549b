// The arithmetic of one cell, forward and backward, for every CPU and GPU kernel.
#pragma once

#include "portable.h"

namespace lstm {

// The kernels know a cell only through this file. Every kind has kGates gate slots, each fed by
// W_ih x, W_hh h or their sum. A GRU's state c is its h, and its slots i, f, g and o hold r, z, the
// candidate's W_ih x and the candidate's W_hh h.
enum class CellKind { kLstm, kGru, kRnnTanh, kRnnRelu };

// The others are step programs (csrc/scan), to which nothing below applies.
INLINE constexpr bool is_built_in(CellKind kind) { return kind <= CellKind::kGru; }

constexpr int kGates = 4;      // i, f, g, o
constexpr int kPeepholes = 3;  // i, f, o
// Gradients that are plain sums over steps and rows: the biases', then the peepholes'.
constexpr int kSums = kGates + kPeepholes;

// Whether c is a state of its own. Otherwise it is h, and its gradient is part of h's.
INLINE constexpr bool has_cell_state(CellKind kind) { return kind == CellKind::kLstm; }
// Whether |h| <= 1 after any step. Otherwise it may stay as large as h0.
INLINE constexpr bool h_is_bounded(CellKind kind) { return kind == CellKind::kLstm; }
// How many of the leading gates are the sum of both GEMMs. The others take one GEMM each.
INLINE constexpr int summed_gates(CellKind kind) { return kind == CellKind::kLstm ? kGates : 2; }
// Whether every gate is such a sum, so that both GEMMs take the same dz in backward.
INLINE constexpr bool sums_gemms(CellKind kind) { return summed_gates(kind) == kGates; }

// A weight or bias is this many blocks of `hidden` rows.
INLINE constexpr int weight_blocks(CellKind kind) { return kind == CellKind::kGru ? 3 : kGates; }
// The block of W_ih and b_ih, or of W_hh and b_hh, that feeds a gate. Negative for none.
INLINE constexpr int input_block(CellKind kind, int gate) {
  return gate < weight_blocks(kind) ? gate : -1;
}
INLINE constexpr int recurrent_block(CellKind kind, int gate) {
  return sums_gemms(kind) || gate < summed_gates(kind) ? gate : gate == 3 ? 2 : -1;
}

// Math supplies Value (a scalar or a vector of cells), sigmoid and tanh.
template <class Math>
struct Cell {
  using Value = typename Math::Value;

  Value bias[kGates];
  Value peephole[kPeepholes];
  bool has_peephole, has_forget_gate;
  CellKind kind;

  struct Step {
    Value i, f, g, o, c, tanh_c, h;
  };

  // z holds the GEMMs' results without the bias. It is saved that way because a large bias would
  // cost a 16-bit z its precision.
  INLINE Step forward(const Value (&z)[kGates], Value c_previous) const {
    Value zi = z[0] + bias[0], zf = z[1] + bias[1], zo = z[3] + bias[3];
    if (has_peephole) {
      zi += peephole[0] * c_previous;
      zf += peephole[1] * c_previous;
    }
    Step s;
    s.i = Math::sigmoid(zi);
    s.f = has_forget_gate ? Math::sigmoid(zf) : Value{} + 1;
    if (kind == CellKind::kGru) {
      s.o = zo;
      s.g = Math::tanh(z[2] + bias[2] + s.i * s.o);
      s.h = s.tanh_c = s.c = s.g + s.f * (c_previous - s.g);
      return s;
    }
    s.g = Math::tanh(z[2] + bias[2]);
    s.c = s.f * c_previous + s.i * s.g;
    if (has_peephole) zo += peephole[2] * s.c;
    s.o = Math::sigmoid(zo);
    s.tanh_c = Math::tanh(s.c);
    s.h = s.o * s.tanh_c;
    return s;
  }

  // The part of a backward step that does not depend on dh, so it can overlap the wait for dh.
  struct Jacobian {
    Value i_by_c, f_by_c, g_by_c, o_by_h, c_by_h, previous_by_c;
    Value c_previous, c, h;
  };

  INLINE Jacobian linearize(const Value (&z)[kGates], Value c_previous) const {
    return linearize(forward(z, c_previous), c_previous);
  }

  INLINE Jacobian linearize(const Step& s, Value c_previous) const {
    Jacobian j;
    if (kind == CellKind::kGru) {
      j.g_by_c = (1 - s.f) * (1 - s.g * s.g);
      j.i_by_c = j.g_by_c * s.o * s.i * (1 - s.i);
      j.f_by_c = (c_previous - s.g) * s.f * (1 - s.f);
      j.o_by_h = j.g_by_c * s.i;
      j.c_by_h = Value{} + 1;
    } else {
      j.i_by_c = s.g * s.i * (1 - s.i);
      j.f_by_c = c_previous * s.f * (1 - s.f);
      j.g_by_c = s.i * (1 - s.g * s.g);
      j.o_by_h = s.tanh_c * s.o * (1 - s.o);
      j.c_by_h = s.o * (1 - s.tanh_c * s.tanh_c);
    }
    j.previous_by_c = s.f;
    if (has_peephole) {
      j.c_by_h += j.o_by_h * peephole[2];
      j.previous_by_c += j.i_by_c * peephole[0] + j.f_by_c * peephole[1];
    }
    j.c_previous = c_previous;
    j.c = s.c;
    j.h = s.h;
    return j;
  }

  // Writes dz and moves dc one step back.
  INLINE void backward(const Jacobian& j, Value dh, Value& dc, Value (&dz)[kGates]) const {
    const Value total = dc + dh * j.c_by_h;
    dz[0] = total * j.i_by_c;
    dz[1] = has_forget_gate ? total * j.f_by_c : Value{};
    dz[2] = total * j.g_by_c;
    dz[3] = (kind == CellKind::kGru ? total : dh) * j.o_by_h;
    dc = total * j.previous_by_c;
  }

  INLINE void backward(const Jacobian& j, Value dh, Value& dc, Value (&dz)[kGates],
                       Value (&sums)[kSums]) const {
    backward(j, dh, dc, dz);
    add_to_sums(j, dz, sums);
  }

  INLINE void add_to_sums(const Jacobian& j, const Value (&dz)[kGates],
                          Value (&sums)[kSums]) const {
    UNROLL for (int gate = 0; gate < kGates; ++gate) sums[gate] += dz[gate];
    if (has_peephole) {
      sums[kGates] += dz[0] * j.c_previous;
      sums[kGates + 1] += dz[1] * j.c_previous;
      sums[kGates + 2] += dz[3] * j.c;
    }
  }
};

}  // namespace lstm
