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
    const PowerOfTwo e(x * Real(-kLog2E));
    return 1 / (e.scaled(e.slope * e.rest + 1) + 1);
  }

  // Through expm1, which keeps the relative error small near zero.
  static INLINE T tanh(T x) {
    const PowerOfTwo e(each_vector([](V v) LAMBDA_INLINE { return at_most(v, kMaxExponent); },
                                   x * Real(2 * kLog2E)),
                       true);
    const T power = e.scaled(T{} + 1), expm1 = (power * e.rest) * e.slope + (power - 1);
    return expm1 / (expm1 + 2);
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

  // (2^r - 1) / r for r in [-1/2, 1/2]: Taylor's series for double, and a minimax fit for float.
  static constexpr auto slope_coefficients() {
    if constexpr (kDouble) {
      std::array<double, 13> taylor{1 / kLog2E};
      for (size_t k = 1; k < taylor.size(); ++k) taylor[k] = taylor[k - 1] / kLog2E / (k + 1);
      return taylor;
    } else {
      return std::array{0.693147182f,   0.240226492f,   0.0555036664f,
                        0.00961824786f, 0.00133877667f, 0.000153983972f};
    }
  }

  // 2^x = 2^whole * (1 + rest * slope). It saturates and keeps NaN.
  struct PowerOfTwo {
    T whole, rest, slope;

    // `capped` says that x is already at most kMaxExponent.
    INLINE explicit PowerOfTwo(T x, bool capped = false) {
      split(x, capped);
      constexpr auto kCoefficients = slope_coefficients();
      slope = T{} + kCoefficients.back();
      UNROLL for (int k = kCoefficients.size() - 2; k >= 0; --k) {
        slope = slope * rest + kCoefficients[k];
      }
    }

    // factor * 2^whole
    INLINE T scaled(T factor) const {
#ifdef __AVX512F__
      if constexpr (!kDouble) {
        return each_vector([](V f, V w)
                               LAMBDA_INLINE { return (V)_mm512_maskz_scalef_ps(-1, f, w); },
                           factor, whole);
      }
#endif
      return factor *
             each_vector([](V w) LAMBDA_INLINE { return (V)((Bits)(w + kRounder) << kMantissa); },
                         whole);
    }

   private:
    static constexpr int kMantissa = std::numeric_limits<Real>::digits - 1;
    // Adding this rounds to an integer and leaves the biased exponent in the low bits.
    static constexpr Real kRounder = Real(3ull << (kMantissa - 1)) + kMaxExponent + 2;

    INLINE void split(T x, bool capped) {
#ifdef __AVX512F__
      if constexpr (!kDouble) {
        rest = each_vector(
            [](V v) LAMBDA_INLINE {
              return (V)_mm512_maskz_reduce_ps(-1, v, _MM_FROUND_TO_NEAREST_INT);
            },
            x);
        whole = x - rest;
        return;
      }
#endif
      x = each_vector(
          [capped](V v) LAMBDA_INLINE {
            return at_least(capped ? v : at_most(v, kMaxExponent), -kMaxExponent);
          },
          x);
      whole = x + kRounder - kRounder;
      rest = x - whole;
    }
  };
};

}  // namespace lstm::cpu::INSTRUCTION_SET
