// Vectors of the widest kind that the instruction set has, and their activations.
#pragma once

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
    const Exponential e(-x);
    return 1 / (e.power * e.fraction + (e.power + 1));
  }

  // Through expm1, which keeps the relative error small near zero.
  static INLINE Value tanh(Value x) {
    const Exponential e(x + x);
    const Value expm1 = e.power * e.fraction + (e.power - 1);
    return expm1 / (expm1 + 2);
  }

  static INLINE void transpose(Value (&rows)[kWidth]) {
    UNROLL for (int round = 1; round < kWidth; round *= 2) {
      Value next[kWidth];
      UNROLL for (int i = 0; i < kWidth / 2; ++i) {
        next[i] = every_other<0>(rows[2 * i], rows[2 * i + 1], kIndices);
        next[i + kWidth / 2] = every_other<1>(rows[2 * i], rows[2 * i + 1], kIndices);
      }
      UNROLL for (int i = 0; i < kWidth; ++i) rows[i] = next[i];
    }
  }

  // Given kWidth rows, lane i of the result is the sum of rows[i]. Given fewer, the result is a
  // row for a further call.
  template <int Count>
  static INLINE Value row_sums(const Value (&rows)[Count]) {
    if constexpr (Count == 1) {
      return rows[0];
    } else {
      Value halved[Count / 2];
      UNROLL for (int i = 0; i < Count / 2; ++i) {
        halved[i] = every_other<0>(rows[2 * i], rows[2 * i + 1], kIndices) +
                    every_other<1>(rows[2 * i], rows[2 * i + 1], kIndices);
      }
      return row_sums(halved);
    }
  }

  template <class Combine>
  static INLINE Real reduce(Value x, const Combine& combine) {
    UNROLL for (int round = 1; round < kWidth; round *= 2) {
      x = combine(every_other<0>(x, x, kIndices), every_other<1>(x, x, kIndices));
    }
    return x[0];
  }

  static INLINE Real sum(Value x) { return reduce(x, std::plus<>()); }

  // Zeroes the lanes from `count` on.
  static INLINE Value first_lanes(Value x, i64 count) {
    return count >= kWidth ? x : lane_numbers(kIndices) < Real(count) ? x : Value{};
  }

 private:
  static constexpr bool kDouble = sizeof(Real) == 8;
  static constexpr std::make_integer_sequence<int, kWidth> kIndices{};
  using Bits = typename VectorOf<std::conditional_t<kDouble, uint64_t, uint32_t>, kWidth>::Type;

  template <int... Lane>
  static INLINE Value lane_numbers(std::integer_sequence<int, Lane...>) {
    return Value{Lane...};
  }

  template <int First, int... Lane>
  static INLINE Value every_other(Value a, Value b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (2 * Lane + First)...);
#else
    return __builtin_shuffle(a, b, Bits{(2 * Lane + First)...});
#endif
  }

  // Keeps NaN. Compilers spend twice the instructions on the generic form.
  static INLINE Value clamp(Value x, Value limit) {
#if defined(__AVX512F__)
    if constexpr (!kDouble)
      return _mm512_maskz_max_ps(-1, -limit, _mm512_maskz_min_ps(-1, limit, x));
#elif defined(__AVX2__)
    if constexpr (!kDouble) return _mm256_max_ps(-limit, _mm256_min_ps(limit, x));
#endif
    x = x > limit ? limit : x;
    return x < -limit ? -limit : x;
  }

  // exp(x) = power * (1 + fraction), where power is a power of two. It saturates and keeps NaN.
  struct Exponential {
    Value power, fraction;

    INLINE explicit Exponential(Value x) {
      constexpr int kMantissa = std::numeric_limits<Real>::digits - 1;
      constexpr int kExponentBias = std::numeric_limits<Real>::max_exponent - 1;
      constexpr int kTerms = kDouble ? 13 : 7;
      constexpr Real kLimit = kDouble ? 708 : 87;
      // Adding this rounds to an integer and leaves the biased exponent in the low bits.
      constexpr Real kRounder = Real(3ull << (kMantissa - 1)) + kExponentBias;
      constexpr Real kLn2High = 0.693359375, kLn2Low = -2.12194440054690582767e-4;
      x = clamp(x, Value{} + kLimit);
      const Value rounded = x * Real(1.44269504088896340736) + kRounder;
      const Value n = rounded - kRounder;
      const Value r = x - n * kLn2High - n * kLn2Low;
      power = (Value)((Bits)rounded << kMantissa);
      Real coefficient = 1;
      UNROLL for (int k = 2; k <= kTerms; ++k) coefficient /= k;
      Value series = Value{} + coefficient;
      UNROLL for (int k = kTerms; k > 2; --k) series = series * r + (coefficient *= k);
      fraction = series * (r * r) + r;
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
