// The functions of scan/operations.h on vectors. Those that cells use often are vectorised for
// float, and the rest go lane by lane through the C library.
#pragma once

#include <cmath>

#include "cpu/simd.h"

namespace lstm::cpu::INSTRUCTION_SET {

template <class Real>
struct LaneMath {
  using Value = Vector<Real>;

  static INLINE Value sigmoid(Value x) { return Simd<Real>::sigmoid(x); }
  static INLINE Value tanh(Value x) { return Simd<Real>::tanh(x); }

#define LSTM_BY_LANE(name, function)                                             \
  static INLINE Value name(Value x) {                                            \
    for (int lane = 0; lane < kLanes<Real>; ++lane) x[lane] = function(x[lane]); \
    return x;                                                                    \
  }
  LSTM_BY_LANE(floor, std::floor)
  LSTM_BY_LANE(round, std::nearbyint)
  LSTM_BY_LANE(sqrt, std::sqrt)
  LSTM_BY_LANE(exp, std::exp)
  LSTM_BY_LANE(expm1, std::expm1)
  LSTM_BY_LANE(log, std::log)
  LSTM_BY_LANE(log1p, std::log1p)
  LSTM_BY_LANE(erf, std::erf)
  LSTM_BY_LANE(sin, std::sin)
  LSTM_BY_LANE(cos, std::cos)
  LSTM_BY_LANE(atan, std::atan)
#undef LSTM_BY_LANE

  static INLINE Value pow(Value x, Value y) {
    for (int lane = 0; lane < kLanes<Real>; ++lane) x[lane] = std::pow(x[lane], y[lane]);
    return x;
  }
};

template <class Real>
struct ScanMath : LaneMath<Real> {};

template <>
struct ScanMath<float> : LaneMath<float> {
  static INLINE Value exp(Value x) {
    const Exponential e(x);
    return e.scaled(e.rest + 1);
  }

  static INLINE Value expm1(Value x) {
    const Exponential e(x);
    return e.power == 0 ? e.rest : e.scaled(e.rest + 1) - 1;
  }

  // log(m) = 2 atanh((m - 1) / (m + 1)), for the m in [sqrt(1/2), sqrt(2)) with x = 2^power * m.
  static INLINE Value log(Value x) {
    constexpr int kRootOfHalf = 0x3f3504f3;
    const Ints is_subnormal = x < 0x1p-126f;
    const Ints bits = (Ints)(is_subnormal ? (floats((Ints)x)) : x) & 0x7fffffff;
    const Ints power = (bits - kRootOfHalf) >> 23;
    const Value m = (Value)(bits - power * (1 << 23)), s = (m - 1) / (m + 1);
    const Value series = polynomial(s * s, {2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9});
    const Value whole = floats(power + (is_subnormal & -149));
    const Value finite = whole * kLn2High + (whole * kLn2Low + s * series);
    const Value special = x == 0 ? Value{} - INFINITY : x < 0 ? Value{} + NAN : x;
    return ((x > 0) & (x < INFINITY)) ? finite : special;
  }

  // The quotient makes up for the rounding of 1 + x.
  static INLINE Value log1p(Value x) {
    const Value sum = x + 1;
    return ((sum == 1) | (x == INFINITY)) ? x : log(sum) * (x / (sum - 1));
  }

  // Taylor's series below 1, and above it formula 7.1.26 of Abramowitz and Stegun.
  static INLINE Value erf(Value x) {
    const Value size = x < 0 ? -x : x, square = x * x, t = 1 / (1 + 0.3275911f * size);
    const Value series =
        polynomial(square, {1.f, -1.f / 3, 1.f / 10, -1.f / 42, 1.f / 216, -1.f / 1320, 1.f / 9360,
                            -1.f / 75600, 1.f / 685440, -1.f / 6894720});
    const Value tail =
        t * polynomial(t, {0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f});
    const Value large = 1 - tail * exp(-square);
    return size < 1 ? 1.128379167f * x * series : x < 0 ? -large : large;
  }

  static INLINE Value sin(Value x) { return is_moderate(x) ? sine(x, 0) : LaneMath::sin(x); }
  static INLINE Value cos(Value x) { return is_moderate(x) ? sine(x, 1) : LaneMath::cos(x); }

 private:
  using Ints = VectorOf<int32_t, kLanes<float>>::Type;
  static constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  static constexpr float kRounder = 0x1.8p23f;  // adding it leaves an integer in the low bits

  static INLINE Value floats(Ints x) { return __builtin_convertvector(x, Value); }
  static INLINE Ints nearest(Value x) { return (Ints)(x + kRounder) - (Ints)(Value{} + kRounder); }

  template <int Count>
  static INLINE Value polynomial(Value x, const float (&coefficients)[Count]) {
    Value sum = Value{} + coefficients[Count - 1];
    UNROLL for (int k = Count - 2; k >= 0; --k) sum = sum * x + coefficients[k];
    return sum;
  }

  // e^x = 2^power * (1 + rest)
  struct Exponential {
    Ints power;
    Value rest;

    INLINE explicit Exponential(Value x) {
      x = x > 89.f ? 89.f : x;
      x = x < -104.f ? -104.f : x;
      power = x == x ? nearest(x * 1.44269504f) : 0;
      const Value r = x - floats(power) * kLn2High - floats(power) * kLn2Low;
      rest =
          r + r * r * polynomial(r, {1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040});
    }

    // In two factors, so that it overflows and underflows where the result does.
    INLINE Value scaled(Value factor) const {
      const Ints half = power >> 1;
      return factor * (Value)((half + 127) << 23) * (Value)((power - half + 127) << 23);
    }
  };

  static INLINE bool is_moderate(Value x) {
    return Simd<float>::sum(((x < 1000.f) & (x > -1000.f)) ? Value{} : Value{} + 1) == 0;
  }

  // sin(x + quarters * pi / 2)
  static INLINE Value sine(Value x, int quarters) {
    const Ints turns = nearest(x * 0.636619772f), quadrant = turns + quarters;
    const Value n = floats(turns);
    const Value r = x - n * 1.5703125f - n * 4.837512969970703125e-4f - n * 7.54978995489188e-8f;
    const Value odd = r * polynomial(r * r, {1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880});
    const Value even =
        polynomial(r * r, {1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320, -1.f / 3628800});
    const Value size = (quadrant & 1) == 0 ? odd : even;
    return (quadrant & 2) == 0 ? size : -size;
  }
};

}  // namespace lstm::cpu::INSTRUCTION_SET
