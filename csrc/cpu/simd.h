// Vectors of the widest kind that the instruction set has, and their activations.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "portable.h"

namespace lstm::cpu::INSTRUCTION_SET {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kTileRows = 6;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kTileRows = 3;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kTileRows = 5;
#else
constexpr int kVectorBytes = 16, kTileRows = 2;
#endif

template <class Element, int Lanes>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(Lanes * sizeof(Element))));
};
template <class Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);
template <class Real>
using Vector = typename VectorOf<Real, kLanes<Real>>::Type;

#if defined(__AVX2__) && !defined(__AVX512F__)
INLINE __m256i first_words(i64 bytes) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes),
                            _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}
#endif

// Reads the first `bytes` of a vector and zeroes the rest, touching no memory past them.
template <class V>
INLINE V load_bytes(const void* from, i64 bytes) {
  V value{};
  if (bytes >= i64(sizeof(V))) {
    std::memcpy(&value, from, sizeof(V));
    return value;
  }
#ifdef __AVX512F__
  const __m512i wide = _mm512_maskz_loadu_epi8((1ull << bytes) - 1, from);
  std::memcpy(&value, &wide, sizeof(V));
#else
#ifdef __AVX2__
  if constexpr (sizeof(V) == kVectorBytes) {
    if (bytes % 4 == 0) return (V)_mm256_maskload_epi32((const int*)from, first_words(bytes));
  }
#endif
  for (i64 i = 0; i < bytes; i += 2) std::memcpy((char*)&value + i, (const char*)from + i, 2);
#endif
  return value;
}

template <class V>
INLINE void store_bytes(void* to, V value, i64 bytes) {
  if (bytes >= i64(sizeof(V))) return void(std::memcpy(to, &value, sizeof(V)));
#ifdef __AVX512F__
  __m512i wide{};
  std::memcpy(&wide, &value, sizeof(V));
  _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, wide);
#else
#ifdef __AVX2__
  if constexpr (sizeof(V) == kVectorBytes) {
    if (bytes % 4 == 0) return _mm256_maskstore_epi32((int*)to, first_words(bytes), (__m256i)value);
  }
#endif
  for (i64 i = 0; i < bytes; i += 2) std::memcpy((char*)to + i, (const char*)&value + i, 2);
#endif
}

template <class Real>
struct Simd {
  using Value = Vector<Real>;
  static constexpr int kWidth = kLanes<Real>;

  static INLINE Value sigmoid(Value x) {
    const PowerOfTwo e(x * Real(-kLog2E));
    return 1 / (e.scaled(e.slope * e.rest + 1) + 1);
  }

  // Through expm1, which keeps the relative error small near zero.
  static INLINE Value tanh(Value x) {
    const PowerOfTwo e(at_most(x * Real(2 * kLog2E), kMaxExponent));
    const Value power = e.scaled(Value{} + 1), expm1 = (power * e.rest) * e.slope + (power - 1);
    return expm1 / (expm1 + 2);
  }

  template <int Round = 1>
  static INLINE void transpose(Value (&rows)[kWidth]) {
    if constexpr (Round < kWidth) {
      Value next[kWidth];
      UNROLL for (int i = 0; i < kWidth / 2; ++i) {
        next[i] = shuffle<EveryOther<Round, 0>>(rows[2 * i], rows[2 * i + 1]);
        next[i + kWidth / 2] = shuffle<EveryOther<Round, 1>>(rows[2 * i], rows[2 * i + 1]);
      }
      UNROLL for (int i = 0; i < kWidth; ++i) rows[i] = next[i];
      transpose<2 * Round>(rows);
    }
  }

  // Given kWidth rows, lane i of the result is the sum of rows[i]. Given fewer, the result stands
  // for that many `Merged` rows in a further call.
  template <int Merged = 1, int Count>
  static INLINE Value row_sums(const Value (&rows)[Count]) {
    if constexpr (Count == 1) {
      return rows[0];
    } else {
      Value halved[Count / 2];
      UNROLL for (int i = 0; i < Count / 2; ++i) {
        halved[i] = shuffle<EveryOther<Merged, 0>>(rows[2 * i], rows[2 * i + 1]) +
                    shuffle<EveryOther<Merged, 1>>(rows[2 * i], rows[2 * i + 1]);
      }
      return row_sums<2 * Merged>(halved);
    }
  }

  // Reads the lanes as a matrix of that many columns.
  template <int Columns>
  static INLINE Value transposed_lanes(Value x) {
    return shuffle<Transposed<Columns>>(x, x);
  }

  template <int Round = 1, class Combine>
  static INLINE Real reduce(Value x, const Combine& combine) {
    if constexpr (Round == kWidth) {
      return x[0];
    } else {
      return reduce<2 * Round>(
          combine(shuffle<EveryOther<Round, 0>>(x, x), shuffle<EveryOther<Round, 1>>(x, x)),
          combine);
    }
  }

  static INLINE Real sum(Value x) { return reduce(x, std::plus<>()); }

  // Zeroes the lanes from `count` on.
  static INLINE Value first_lanes(Value x, i64 count) {
    return count >= kWidth ? x : lane_numbers(kIndices) < Real(count) ? x : Value{};
  }

 private:
  static constexpr bool kDouble = sizeof(Real) == 8;
  static constexpr double kLog2E = 1.44269504088896340736;
  static constexpr Real kMaxExponent = std::numeric_limits<Real>::max_exponent - 3;
  static constexpr std::make_integer_sequence<int, kWidth> kIndices{};
  using Bits = typename VectorOf<std::conditional_t<kDouble, uint64_t, uint32_t>, kWidth>::Type;

  template <int... Lane>
  static INLINE Value lane_numbers(std::integer_sequence<int, Lane...>) {
    return Value{Lane...};
  }

  // The even or odd parts of one vector, then those of another. The first rounds take lanes within
  // each 16 bytes and the others whole 16 bytes, since processors do both quickest.
  template <int Round, int First>
  struct EveryOther {
    static constexpr int kBlock = 16 / sizeof(Real);
    static constexpr int kPart = Round < kBlock ? 1 : kBlock,
                         kSpan = Round < kBlock ? kBlock : kWidth;

    static constexpr int source(int lane) {
      const int from = (lane % kSpan / kPart * 2 + First) * kPart + lane % kPart;
      return lane / kSpan * kSpan + from % kSpan + from / kSpan * kWidth;
    }
  };
  template <int Columns>
  struct Transposed {
    static constexpr int kRows = kWidth / Columns;
    static constexpr int source(int lane) { return lane % kRows * Columns + lane / kRows; }
  };

  template <class Order, int... Lane>
  static INLINE Value shuffle(Value a, Value b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Order::source(Lane)...);
#else
    return __builtin_shuffle(a, b, Bits{Order::source(Lane)...});
#endif
  }
  template <class Order>
  static INLINE Value shuffle(Value a, Value b) {
    return shuffle<Order>(a, b, kIndices);
  }

  // These keep NaN. Compilers spend twice the instructions on the generic forms.
  static INLINE Value at_most(Value x, Real limit) {
#if defined(__AVX512F__)
    if constexpr (!kDouble) return _mm512_maskz_min_ps(-1, Value{} + limit, x);
#elif defined(__AVX2__)
    if constexpr (!kDouble) return _mm256_min_ps(Value{} + limit, x);
#endif
    return x > limit ? limit : x;
  }
  static INLINE Value at_least(Value x, Real limit) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (!kDouble) return _mm256_max_ps(Value{} + limit, x);
#endif
    return x < limit ? limit : x;
  }

  // (2^r - 1) / r for r in [-1/2, 1/2]: Taylor's series, or for float a fit of least worst error.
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
    Value whole, rest, slope;

    INLINE explicit PowerOfTwo(Value x) {
      split(x);
      constexpr auto kCoefficients = slope_coefficients();
      slope = Value{} + kCoefficients.back();
      UNROLL for (int k = kCoefficients.size() - 2; k >= 0; --k) {
        slope = slope * rest + kCoefficients[k];
      }
    }

    // factor * 2^whole
    INLINE Value scaled(Value factor) const {
#ifdef __AVX512F__
      if constexpr (!kDouble) return _mm512_maskz_scalef_ps(-1, factor, whole);
#endif
      return factor * (Value)((Bits)(whole + kRounder) << kMantissa);
    }

   private:
    static constexpr int kMantissa = std::numeric_limits<Real>::digits - 1;
    // Adding this rounds to an integer and leaves the biased exponent in the low bits.
    static constexpr Real kRounder = Real(3ull << (kMantissa - 1)) + kMaxExponent + 2;

    INLINE void split(Value x) {
#ifdef __AVX512F__
      if constexpr (!kDouble) {
        rest = _mm512_maskz_reduce_ps(-1, x, _MM_FROUND_TO_NEAREST_INT);
        whole = x - rest;
        return;
      }
#endif
      x = at_least(at_most(x, kMaxExponent), -kMaxExponent);
      whole = x + kRounder - kRounder;
      rest = x - whole;
    }
  };
};

// Vanishing gradients reach the subnormals, where many processors run a hundred times slower.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace lstm::cpu::INSTRUCTION_SET
