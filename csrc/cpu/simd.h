// Reductions and shuffles of whole vectors, and the Math that csrc/cell.h computes with.
#pragma once

#include <functional>

#include "cpu/activations.h"

namespace lstm::cpu::INSTRUCTION_SET {

template <class Real>
struct Simd {
  using Value = Vector<Real>;
  static constexpr int kWidth = kLanes<Real>;

  static INLINE Value sigmoid(Value x) { return Activations<Real, Value>::sigmoid(x); }
  static INLINE Value tanh(Value x) { return Activations<Real, Value>::tanh(x); }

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

  // Given kWidth rows, lane i of the result is the sum of rows[i]. Given fewer, it holds their
  // partial sums, which a second call finishes: `Merged` is the number of rows in each of its
  // inputs.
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

  // Transposes the lanes, read as a row-major matrix with that many columns.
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
  static constexpr std::make_integer_sequence<int, kWidth> kIndices{};
  using Bits = typename VectorOf<std::conditional_t<kDouble, uint64_t, uint32_t>, kWidth>::Type;

  template <int... Lane>
  static INLINE Value lane_numbers(std::integer_sequence<int, Lane...>) {
    return Value{Lane...};
  }

  // A shuffle that takes the even or odd parts of one vector, then those of another. A part is a
  // lane in the first rounds and 16 bytes in the later ones, since x86 does those two quickest.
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
};

// The Math of a Cell that computes a bundle at a time.
template <class Real, int Size = Bundle<Real>::kSize>
using Bundled = Activations<Real, Bundle<Real, Size>>;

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
