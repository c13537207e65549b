// Moves vectors between tensors of any dtype and the padded matrices that the kernels work in.
#pragma once

#include "cpu/memory.h"
#include "cpu/simd.h"
#include "layer.h"

namespace lstm::cpu::INSTRUCTION_SET {

using Floats = Vector<float>;
using Words = VectorOf<uint32_t, kLanes<float>>::Type;
using Halves = VectorOf<uint16_t, kLanes<float>>::Type;

template <class Real>
constexpr Dtype kDtypeOf = std::is_same_v<Real, float> ? Dtype::kFloat32 : Dtype::kFloat64;

constexpr uint32_t kInfinityBits = 0x7f800000;
constexpr uint32_t kHalfRebias = (127 - 15) << 23;

INLINE Floats widen(Halves halves, Dtype dtype) {
  const Words bits = __builtin_convertvector(halves, Words);
  if (dtype == Dtype::kBfloat16) return (Floats)(bits << 16);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(-1, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  const Words magnitude = bits & 0x7fff, normal = (magnitude << 13) + kHalfRebias;
  const Words subnormal = (Words)((Floats)(normal + (1 << 23)) - 0x1p-14f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return (Floats)((magnitude >= 0x7c00 ? normal + kHalfRebias : finite) | (bits & 0x8000) << 16);
#endif
}

// Rounds to nearest, ties to even.
INLINE Halves narrow(Floats value, Dtype dtype) {
  const Words bits = (Words)value, magnitude = bits & 0x7fffffff;
  Words result;
  if (dtype == Dtype::kBfloat16) {
    result = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  } else {
#if defined(__AVX512F__)
    return (Halves)_mm512_maskz_cvtps_ph(-1, value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (Halves)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#endif
    const Words normal = (magnitude - kHalfRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // The unit in the last place of 0.5f is float16's smallest subnormal.
    const Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;
    result = (Floats)magnitude < 0x1p-14f ? subnormal : normal;
    result = ((Floats)magnitude >= 0x1p16f ? 0x7c00 : result) | (bits >> 16 & 0x8000);
  }
  return __builtin_convertvector(magnitude > kInfinityBits ? 0x7fff : result, Halves);
}

// Up to one vector of the `count` elements from `index` on; missing lanes are zero.
template <class Real>
INLINE Vector<Real> load(Array from, i64 index, i64 count) {
  if constexpr (std::is_same_v<Real, float>) {
    if (from.dtype != Dtype::kFloat32) {
      return widen(load_bytes<Halves>(static_cast<u16*>(from.data) + index, 2 * count), from.dtype);
    }
  }
  return load_bytes<Vector<Real>>(static_cast<Real*>(from.data) + index, count * sizeof(Real));
}

template <class Real>
INLINE void store(Array to, i64 index, i64 count, Vector<Real> value) {
  if constexpr (std::is_same_v<Real, float>) {
    if (to.dtype != Dtype::kFloat32) {
      return store_bytes(static_cast<u16*>(to.data) + index, narrow(value, to.dtype), 2 * count);
    }
  }
  store_bytes(static_cast<Real*>(to.data) + index, value, count * sizeof(Real));
}

// Loads and stores of tensors. With `Plain`, the caller has checked that a whole vector is wanted
// and that the dtype is Real, which spares an inner loop both tests.
template <class Real, bool Plain>
struct Access {
  static INLINE Vector<Real> load(Array from, i64 index, i64 count) {
    return INSTRUCTION_SET::load<Real>(checked(from), index, Plain ? kLanes<Real> : count);
  }
  static INLINE void store(Array to, i64 index, i64 count, Vector<Real> value) {
    INSTRUCTION_SET::store<Real>(checked(to), index, Plain ? kLanes<Real> : count, value);
  }
  // A bundle is either whole or a single vector, so its vectors all take the same `count`.
  template <class Values>
  static INLINE Values load_bundle(Array from, i64 index, i64 count) {
    return Values::of([&](int i)
                          LAMBDA_INLINE { return load(from, index + i * kLanes<Real>, count); });
  }
  template <int Size>
  static INLINE void store(Array to, i64 index, i64 count, const Bundle<Real, Size>& values) {
    UNROLL for (int i = 0; i < Size; ++i) store(to, index + i * kLanes<Real>, count, values[i]);
  }

 private:
  static INLINE Array checked(Array array) {
    return {array.data, Plain ? kDtypeOf<Real> : array.dtype};
  }
};

// Calls visit(access) for one vector of a row that has `count` elements left.
template <class Real, class Visit>
INLINE void with_access(Dtype dtype, i64 count, const Visit& visit) {
  if (dtype == kDtypeOf<Real> && count >= kLanes<Real>) return visit(Access<Real, true>());
  visit(Access<Real, false>());
}

// A null source gives zeros.
template <class Real>
void read_row(Vector<Real>* to, Array from, i64 count) {
  i64 i = 0;
  if (from && from.dtype == kDtypeOf<Real>) {
    for (; i + kLanes<Real> <= count; i += kLanes<Real>)
      *to++ = Access<Real, true>::load(from, i, 0);
  }
  for (; i < count; i += kLanes<Real>) {
    *to++ = from ? load<Real>(from, i, count - i) : Vector<Real>{};
  }
}

// A null destination is skipped.
template <class Real>
void write_row(Array to, const Vector<Real>* from, i64 count) {
  if (!to) return;
  i64 i = 0;
  if (to.dtype == kDtypeOf<Real>) {
    for (; i + kLanes<Real> <= count; i += kLanes<Real>)
      Access<Real, true>::store(to, i, 0, *from++);
  }
  for (; i < count; i += kLanes<Real>) store<Real>(to, i, count - i, *from++);
}

INLINE void prefetch(const void* from, i64 bytes) {
  for (i64 at = 0; at < bytes; at += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(from) + at);
}

inline void zero_row(Array to, i64 count) {
  if (to) std::memset(to.data, 0, count * size_of(to.dtype));
}

template <class Real>
constexpr i64 vectors_for(i64 count) {
  return ceil_div(count, kLanes<Real>);
}

// The vectors from one row of scratch to the next: whole cache lines, so that threads share none,
// and an odd number of them, which spreads a column over the sets of the cache.
template <class Real>
constexpr i64 row_stride(i64 columns) {
  return (ceil_div(columns * sizeof(Real), kCacheLine) | 1) * (kCacheLine / kVectorBytes);
}

// A view of a matrix whose rows are whole vectors.
template <class Real>
struct Rows {
  Vector<Real>* data = nullptr;
  i64 stride = 0;  // in vectors

  INLINE Vector<Real>* operator[](i64 row) const { return data + row * stride; }
  INLINE Real* scalars(i64 row) const { return reinterpret_cast<Real*>((*this)[row]); }
  INLINE Array array(i64 row) const { return {(*this)[row], kDtypeOf<Real>}; }
  INLINE Rows from(i64 row) const { return {(*this)[row], stride}; }
};

// Uninitialised scratch memory for such a matrix.
template <class Real>
class Matrix : public Rows<Real> {
 public:
  Matrix() = default;
  // Rows start at -margin.
  Matrix(i64 rows, i64 columns, i64 margin = 0)
      : Rows<Real>{nullptr, row_stride<Real>(columns)}, memory_((margin + rows) * row_bytes()) {
    this->data = static_cast<Vector<Real>*>(memory_.data()) + margin * this->stride;
  }

  void zero(i64 row) const { std::memset((*this)[row], 0, row_bytes()); }
  void copy(i64 from, i64 to) const { std::memcpy((*this)[to], (*this)[from], row_bytes()); }

 private:
  i64 row_bytes() const { return this->stride * kVectorBytes; }

  Scratch memory_;
};

}  // namespace lstm::cpu::INSTRUCTION_SET
