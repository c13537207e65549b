// The arithmetic of the layer-normalised LSTM (Ba, Kiros and Hinton, 2016), around a Cell:
//
//   z = ln_ih * normalized(W_ih x) + ln_hh * normalized(W_hh h)     each over a row's 4H values
//   i, f, g, o and c are the Cell's
//   h = o * tanh(ln_c * normalized(c) + ln_c_bias)                  over a row's H values
//
// Each kernel takes the means over a row in its own way.
#pragma once

#include "cell.h"

namespace lstm {

constexpr double kNormEpsilon = 1e-5;

// One row's mean, and 1 / sqrt(variance + kNormEpsilon).
template <class Real>
struct Moments {
  Real mean, inverse_deviation;

  template <class Value>
  INLINE Value normalized(Value value) const {
    return (value - mean) * inverse_deviation;
  }
  // The gradient of a value, from the gradient d of its normalized form n. The means are the
  // row's, of d and of d * n.
  template <class Value>
  INLINE Value gradient(Value d, Value n, Real mean_d, Real mean_dn) const {
    return (d - mean_d - n * mean_dn) * inverse_deviation;
  }
};

// A Cell's step with the output taken from `shifted`, which is ln_c * normalized(c) + ln_c_bias.
template <class Math>
struct NormalizedStep {
  using Value = typename Math::Value;
  typename Cell<Math>::Step step;

  INLINE NormalizedStep(const typename Cell<Math>::Step& plain, Value shifted) : step(plain) {
    step.tanh_c = Math::tanh(shifted);
    step.h = step.o * step.tanh_c;
  }

  INLINE Value shifted_gradient(Value dh) const {
    return dh * step.o * (1 - step.tanh_c * step.tanh_c);
  }

  // For Cell::backward, whose dc must already hold the gradient that came through normalized(c).
  INLINE typename Cell<Math>::Jacobian linearize(const Cell<Math>& cell, Value c_previous) const {
    auto jacobian = cell.linearize(step, c_previous);
    jacobian.c_by_h = cell.has_peephole ? jacobian.o_by_h * cell.peephole[2] : Value{};
    return jacobian;
  }
};

}  // namespace lstm
