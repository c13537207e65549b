// Vectors of the widest kind that the instruction set has.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "portable.h"

#define LAMBDA_INLINE __attribute__((always_inline))

namespace lstm::cpu::INSTRUCTION_SET {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class Element, int Lanes>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(Lanes * sizeof(Element))));
};
template <class Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);
template <class Real>
using Vector = typename VectorOf<Real, kLanes<Real>>::Type;

// Stops GCC from loading a vector again for each instruction that uses it.
template <class V>
INLINE V in_register(V value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
  return value;
}

// Copies the bits, which need not be a number's, to every lane.
template <class Real, int... Lane>
INLINE Vector<Real> broadcast(Real x, std::integer_sequence<int, Lane...>) {
  return Vector<Real>{(void(Lane), x)...};
}
template <class Real>
INLINE Vector<Real> broadcast(Real x) {
  return broadcast(x, std::make_integer_sequence<int, kLanes<Real>>());
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// The mask of the 32-bit lanes that lie within the first `bytes`.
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

// Several vectors that take each operation together. An activation is a long chain of dependent
// instructions, and the processor overlaps only those chains whose instructions are interleaved.
// More than two make a whole cell spill more than they gain.
template <class Real, int Size = 2>
struct Bundle {
  static constexpr int kSize = Size;
  Vector<Real> vectors[kSize];

  // Calls make(i) for each vector.
  template <class Make>
  static INLINE Bundle of(const Make& make) {
    Bundle result;
    UNROLL for (int i = 0; i < kSize; ++i) result[i] = make(i);
    return result;
  }

  static INLINE Bundle at(const Vector<Real>* from) {
    return of([&](int i) LAMBDA_INLINE { return from[i]; });
  }
  INLINE void put(Vector<Real>* to) const {
    UNROLL for (int i = 0; i < kSize; ++i) to[i] = vectors[i];
  }

  INLINE Vector<Real>& operator[](int i) { return vectors[i]; }
  INLINE const Vector<Real>& operator[](int i) const { return vectors[i]; }

#define BUNDLE_OPERATOR(op)                                            \
  friend INLINE Bundle operator op(const Bundle& a, const Bundle& b) { \
    return of([&](int i) LAMBDA_INLINE { return a[i] op b[i]; });      \
  }                                                                    \
  friend INLINE Bundle operator op(const Bundle& a, Real b) {          \
    return of([&](int i) LAMBDA_INLINE { return a[i] op b; });         \
  }                                                                    \
  friend INLINE Bundle operator op(Real a, const Bundle& b) {          \
    return of([&](int i) LAMBDA_INLINE { return a op b[i]; });         \
  }                                                                    \
  INLINE void operator op## = (const Bundle& b) { *this = *this op b; }
  BUNDLE_OPERATOR(+)
  BUNDLE_OPERATOR(-)
  BUNDLE_OPERATOR(*)
  BUNDLE_OPERATOR(/)
#undef BUNDLE_OPERATOR
};

// Applies a function of vectors to vectors, or to each vector of bundles.
template <class Function, class V, class... Others>
INLINE V each_vector(const Function& function, V x, Others... others) {
  return function(x, others...);
}
template <class Function, class Real, int Size, class... Others>
INLINE Bundle<Real, Size> each_vector(const Function& function, Bundle<Real, Size> x,
                                      Others... others) {
  return Bundle<Real, Size>::of([&](int i) LAMBDA_INLINE { return function(x[i], others[i]...); });
}

}  // namespace lstm::cpu::INSTRUCTION_SET
