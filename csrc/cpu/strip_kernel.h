// The microkernel for weights that are not packed: dot products along the rows of W.
#pragma once

#include "cpu/microkernel.h"

namespace lstm::cpu::INSTRUCTION_SET {

// Its tile is up to kStripRows rows of A by kStripGroup rows of W.
constexpr int kStripGroup = 4, kStripRows = kTileRows * kPanelVectors / kStripGroup;

// Multiplies a few rows by one strip, which gives one vector of each row of `out`. Each turn of
// the inner loop prefetches `next` and moves it on by `next_step` bytes.
template <class Real, int Height, Instruction Kind, bool Widens>
void multiply_strip(const Real* a, i64 a_stride, i64 k_size, const Strip& strip, Dtype dtype,
                    Rows<Real> out, bool accumulate, const char* next, i64 next_step) {
  using V = Vector<Real>;
  constexpr int kWidth = kLanes<Real>, kGroup = min(kWidth, Height == 1 ? 8 : kStripGroup);
  V partial[Height][kWidth / kGroup];
  for (int group = 0; group < kWidth / kGroup; ++group) {
    // A group takes rows that are spaced apart, so that the next group continues its streams.
    const char* weights[kGroup];
    UNROLL for (int i = 0; i < kGroup; ++i) {
      weights[i] =
          strip.first + min(group + i * (kWidth / kGroup), strip.rows - 1) * strip.row_bytes;
    }
    V sums[Height][kGroup] = {};
    const auto add = [&](i64 k, i64 count, i64 weight_bytes) LAMBDA_INLINE {
      if (Height > 1) __builtin_prefetch(std::exchange(next, next + next_step), 0, 2);
      V values[Height];
      UNROLL for (int row = 0; row < Height; ++row) {
        values[row] = load_bytes<V>(a + row * a_stride + k, count * sizeof(Real));
      }
      UNROLL for (int i = 0; i < kGroup; ++i) {
        V w;
        if constexpr (Widens) {
          w = widen(load_bytes<Halves>(weights[i] + 2 * k, 2 * count), dtype);
        } else {
          w = load_bytes<V>(weights[i] + k * sizeof(Real), weight_bytes);
        }
        if (Height > 1) w = in_register(w);
        UNROLL for (int row = 0; row < Height; ++row) {
          sums[row][i] = multiply_add<Kind>(sums[row][i], values[row], V{}, &w);
        }
      }
    };
    const i64 whole = (Widens ? k_size : strip.row_bytes / i64(sizeof(Real))) / kWidth * kWidth;
    for (i64 k = 0; k < whole; k += kWidth) add(k, kWidth, kVectorBytes);
    if (whole < k_size) add(whole, k_size - whole, strip.row_bytes - whole * sizeof(Real));
    UNROLL for (int row = 0; row < Height; ++row) {
      partial[row][group] = Simd<Real>::row_sums(sums[row]);
    }
  }
  UNROLL for (int row = 0; row < Height; ++row) {
    const V totals = Simd<Real>::template transposed_lanes<kGroup>(
        Simd<Real>::template row_sums<kGroup>(partial[row]));
    *out[row] = Simd<Real>::first_lanes(accumulate ? *out[row] + totals : totals, strip.rows);
  }
}

template <class Real, int... Index>
auto strip_function(int rows, Instruction product, Dtype dtype,
                    std::integer_sequence<int, Index...>) {
  constexpr Instruction kPaired = kMayPair<Real> ? Instruction::kPairs : Instruction::kReal;
  static constexpr std::array kTables{
      std::array{multiply_strip<Real, Index + 1, Instruction::kReal, false>...},
      std::array{
          multiply_strip<Real, Index + 1, Instruction::kReal, std::is_same_v<Real, float>>...},
      std::array{multiply_strip<Real, Index + 1, kPaired, false>...}};
  return kTables[product == Instruction::kPairs ? 2 : dtype != kDtypeOf<Real>][rows - 1];
}

template <class Real>
auto strip_function(int rows, Instruction product, Dtype dtype) {
  return strip_function<Real>(rows, product, dtype, std::make_integer_sequence<int, kStripRows>());
}

}  // namespace lstm::cpu::INSTRUCTION_SET
