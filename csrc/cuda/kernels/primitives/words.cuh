// Short vectors that move in one instruction.
#pragma once

#include "portable.h"

namespace lstm::cuda {

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];

  INLINE T& operator[](int index) { return values[index]; }
  INLINE const T& operator[](int index) const { return values[index]; }
};

using Words = Pack<u32, 4>;

template <class To, class From>
INLINE To reinterpret(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both{from};
  return both.to;
}

// Rounds to nearest, ties to even, for GPUs with no instruction for it.
INLINE u32 round_to_bfloat(u32 bits) {
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <bool Condition, class IfTrue, class IfFalse>
struct Choose {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Choose<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};

}  // namespace lstm::cuda
