// sigmoid and tanh, accurate to a few ulps of the result.
#pragma once

#include <array>
#include <limits>

#include "cpu/vector.h"

namespace lstm::cpu::INSTRUCTION_SET {

// `T` is a vector or a bundle of Real.
template <class Real, class T>
struct Activations {
  using Value = T;

  static INLINE T sigmoid(T x) {
    const Exponential<-1> e(x);
    const T below = e.even - e.rest * e.slope, above = e.even + e.rest * e.slope;
    return below / (e.scaled(above) + below);
  }

  // (e^2x - 1) / (e^2x + 1), with the numerator in a form that does not cancel near zero.
  static INLINE T tanh(T x) {
    const Exponential<2> e(x);
    const T power = e.scaled(T{} + 1), odd = e.rest * e.slope, above = e.even + odd;
    return ((power - 1) * above + (odd + odd)) / (power * above + (e.even - odd));
  }

 private:
  using V = Vector<Real>;
  static constexpr bool kDouble = sizeof(Real) == 8;
  using Bits =
      typename VectorOf<std::conditional_t<kDouble, uint64_t, uint32_t>, kLanes<Real>>::Type;
  static constexpr double kLog2E = 1.44269504088896340736;
  static constexpr Real kMaxExponent = std::numeric_limits<Real>::max_exponent - 3;

  // A minimum and a maximum that keep NaN. Compilers spend two instructions on the generic forms.
  static INLINE V at_most(V x, Real limit) {
#if defined(__AVX512F__)
    if constexpr (!kDouble) return _mm512_maskz_min_ps(-1, V{} + limit, x);
#elif defined(__AVX2__)
    if constexpr (!kDouble) return _mm256_min_ps(V{} + limit, x);
#endif
    return x > limit ? limit : x;
  }
  static INLINE V at_least(V x, Real limit) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (!kDouble) return _mm256_max_ps(V{} + limit, x);
#endif
    return x < limit ? limit : x;
  }

  // The coefficients of P in Pade's approximation 2^r = P(r) / P(-r), for r in [-1/2, 1/2].
  static constexpr int kDegree = kDouble ? 6 : 3;
  static constexpr std::array<Real, kDegree + 1> coefficients() {
    std::array<Real, kDegree + 1> found{};
    double term = 1;
    for (int k = 0; k <= kDegree; ++k) {
      found[k] = term;
      if (k < kDegree) term *= (kDegree - k) / (kLog2E * (k + 1) * (2 * kDegree - k));
    }
    return found;
  }

  // e^(Factor * x) = 2^whole * (even + odd) / (even - odd), where odd = rest * slope. An activation
  // divides anyway, so the quotient costs nothing, and its chain of dependent instructions is half
  // as long as a polynomial's. It saturates and keeps NaN.
  template <int Factor>
  struct Exponential {
    T rest, even, slope;

    INLINE explicit Exponential(T x) {
      split(x);
      const T square = rest * rest;
      even = terms<0>(square);
      slope = terms<1>(square);
    }

    // factor * 2^whole
    INLINE T scaled(T factor) const {
#ifdef __AVX512F__
      if constexpr (!kDouble) {
        return each_vector([](V f, V w)
                               LAMBDA_INLINE { return (V)_mm512_maskz_scalef_ps(-1, f, w); },
                           factor, whole_);
      }
#endif
      return factor *
             each_vector([](V w) LAMBDA_INLINE { return (V)((Bits)w << kMantissa); }, whole_);
    }

   private:
    static constexpr int kMantissa = std::numeric_limits<Real>::digits - 1;
    // Adding this rounds to an integer and leaves the biased exponent in the low bits.
    static constexpr Real kRounder = Real(3ull << (kMantissa - 1)) + kMaxExponent + 2;
    static constexpr Real kScale = Factor * kLog2E,
                          kLimit = kMaxExponent / (kScale < 0 ? -kScale : kScale);

    // Every other term of P from the one of degree K on, over rest^K.
    template <int K>
    static INLINE T terms(T square) {
      constexpr auto kCoefficients = coefficients();
      if constexpr (K + 4 > kDegree) {
        return square * kCoefficients[K + 2] + kCoefficients[K];
      } else {
        return square * terms<K + 2>(square) + kCoefficients[K];
      }
    }

    INLINE void split(T x) {
#ifdef __AVX512F__
      if constexpr (!kDouble) {
        // vscalefps saturates by itself, but tanh must not divide infinity by infinity.
        x = each_vector([](V v) LAMBDA_INLINE { return Factor > 0 ? at_most(v, kMaxExponent) : v; },
                        x * kScale);
        rest = each_vector(
            [](V v) LAMBDA_INLINE {
              return (V)_mm512_maskz_reduce_ps(-1, v, _MM_FROUND_TO_NEAREST_INT);
            },
            x);
        whole_ = x - rest;
        return;
      }
#endif
      x = each_vector([](V v) LAMBDA_INLINE { return at_least(at_most(v, kLimit), -kLimit); }, x);
      whole_ = x * kScale + kRounder;
      rest = x * kScale - (whole_ - kRounder);
    }

    T whole_;  // plus kRounder, except with AVX-512's instructions
  };
};

}  // namespace lstm::cpu::INSTRUCTION_SET
