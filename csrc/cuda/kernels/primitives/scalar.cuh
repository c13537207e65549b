// The tensors' element type, and guarded vector access to rows of any length. Macro: DTYPE.
#pragma once

#include "cuda/kernels/primitives/ptx.cuh"
#include "cuda/launch.h"

namespace lstm::cuda {

constexpr Dtype kDtype = Dtype::DTYPE;
constexpr bool kSixteenBit = kDtype == Dtype::kFloat16 || kDtype == Dtype::kBfloat16;
constexpr int kWarp = 32;

using Real = Choose<kDtype == Dtype::kFloat64, double, float>::Type;
using Scalar = Choose<kSixteenBit, u16, Real>::Type;

INLINE int lane_index() { return thread_index() % kWarp; }
INLINE int warp_index() { return thread_index() / kWarp; }

template <class T, int Bytes = kSupportSharedBytes>
INLINE T& shared_memory() {
  static_assert(sizeof(T) <= Bytes, "the planner asked for too little shared memory");
  return *static_cast<T*>(shared_bytes());
}

// The 16-bit type is bfloat16 for bfloat16 tensors and float16 for all others.
INLINE float widen(u16 value) {
  return kDtype == Dtype::kBfloat16 ? float_of(u32(value) << 16) : from_half(value);
}
INLINE Real widen(Real value) { return value; }
INLINE float widen_pair(u32 pair, int index) { return widen(u16(pair >> 16 * index)); }
INLINE u32 narrow_pair(float low, float high) {
  return kDtype == Dtype::kBfloat16 ? to_bfloat_pair(low, high) : to_half_pair(low, high);
}
template <class T = Scalar>
INLINE T narrow(Real value) {
  if constexpr (sizeof(T) == 2) {
    return narrow_pair(value, 0);
  } else {
    return value;
  }
}

template <class T = Scalar>
INLINE T* elements(const Array& array) {
  return static_cast<T*>(array.data);
}

// Reads a state, which is Scalar in a caller's tensors and Real between launches. Null reads as
// zero.
INLINE Real read(const Array& array, i64 index) {
  if (!array) return 0;
  return kSixteenBit && array.dtype == kDtype ? widen(*in_global(elements(array) + index))
                                              : *in_global(elements<Real>(array) + index);
}
INLINE void write(const Array& array, i64 index, Real value) {
  if (!array) return;
  if (kSixteenBit && array.dtype == kDtype) {
    *in_global(elements(array) + index) = narrow(value);
  } else {
    *in_global(elements<Real>(array) + index) = value;
  }
}

// The widest access that stays aligned in rows of Size elements. N is a power of two.
template <int N, int Size>
constexpr int kAligned = Size % N == 0 ? N : Size & -Size;

// Elements first .. first + N of a row, with zeros past its end. N divides `first`.
template <int N, int Size, class T>
INLINE Pack<T, N> load_pack(const T* row, int first) {
  constexpr int kPiece = kAligned<N, Size>;
  Pack<T, N> pack{};
  UNROLL for (int i = 0; i < N; i += kPiece) {
    if (first + i >= Size) continue;
    const auto piece = *in_global(reinterpret_cast<const Pack<T, kPiece>*>(row + first + i));
    UNROLL for (int j = 0; j < kPiece; ++j) pack[i + j] = piece[j];
  }
  return pack;
}

template <int Size, class T, int N>
INLINE void store_pack(T* row, int first, const Pack<Real, N>& values) {
  constexpr int kPiece = kAligned<N, Size>;
  UNROLL for (int i = 0; i < N; i += kPiece) {
    if (first + i >= Size) continue;
    if constexpr (sizeof(T) == 2 && kPiece > 1) {
      Pack<u32, kPiece / 2> piece;
      UNROLL for (int j = 0; j < kPiece; j += 2) {
        piece[j / 2] = narrow_pair(values[i + j], values[i + j + 1]);
      }
      *in_global(reinterpret_cast<decltype(piece)*>(row + first + i)) = piece;
    } else {
      Pack<T, kPiece> piece;
      UNROLL for (int j = 0; j < kPiece; ++j) piece[j] = narrow<T>(values[i + j]);
      *in_global(reinterpret_cast<decltype(piece)*>(row + first + i)) = piece;
    }
  }
}

// A load that may still be in flight. Nothing touches its registers until a value is asked for.
template <class T, int N, int Size>
struct Fetched {
  static constexpr bool kPaired = sizeof(T) == 2 && kAligned<N, Size> > 1;
  using Word = typename Choose<kPaired, u32, T>::Type;
  Pack<Word, kPaired ? N / 2 : N> words;

  INLINE void fetch(const T* row, int first) {
    constexpr int kPerWord = kPaired ? 2 : 1;
    words = load_pack<N / kPerWord, Size / kPerWord>(reinterpret_cast<const Word*>(row),
                                                     first / kPerWord);
  }
  INLINE Real operator[](int index) const {
    if constexpr (kPaired) {
      return widen_pair(words[index / 2], index % 2);
    } else {
      return widen(words[index]);
    }
  }
};

}  // namespace lstm::cuda
