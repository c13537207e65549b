// The innermost loops of every matrix product: a few rows times one panel, in registers.
#pragma once

#include <array>

#include "cpu/packed_weights.h"

namespace lstm::cpu::INSTRUCTION_SET {

template <class Real>
using PanelRow = Vector<Real>[kPanelVectors];

// The left-hand side: element (row, k) is data[row * row_stride + k * k_stride].
template <class Real>
struct MatrixView {
  const Real* data;
  i64 row_stride, k_stride;
};

// The instruction that adds a product to a sum. The first three are in the order of Encoding.
enum class Instruction { kReal, kPairs, kBytes, kVnni };

template <class Real>
constexpr bool is_built(Instruction product) {
  if (product == Instruction::kPairs) return kMayPair<Real>;
  return product == Instruction::kReal ||
         (std::is_same_v<Real, float> && (product == Instruction::kBytes || kMayUseVnni));
}

template <Instruction Kind, class V, class Factor>
INLINE V multiply_add(V sum, Factor a, V b) {
  if constexpr (Kind == Instruction::kReal) return sum + a * b;
  if constexpr (Kind == Instruction::kPairs) return add_pair_products(sum, a, b);
  if constexpr (Kind == Instruction::kBytes) return add_byte_products(sum, a, b);
  if constexpr (Kind == Instruction::kVnni) return add_vnni_products(sum, a, b);
}

// What turns a tile's integer sums into real ones.
struct Scaling {
  const RowScale* rows;
  const ColumnScales* columns;
};

// `upcoming` is a part of the next panel, which comes into cache meanwhile.
template <class Real, int Rows, int Vectors, Instruction Kind>
void multiply_tile(const Real* a, const MatrixView<Real>& left, const Vector<Real>* b,
                   const Panels<Real>& right, const Vector<Real>* upcoming, Scaling scaling,
                   PanelRow<Real>* out) {
  using V = Vector<Real>;
  const i64 row_stride = left.row_stride, a_step = left.k_stride;
  const i64 b_step = right.k_stride, depth = right.k;
  // Summing in blocks keeps the rounding error of a deep product down. Integers have none.
  constexpr bool kExact = Kind >= Instruction::kBytes;
  const i64 k_block = kExact ? depth : 256;
  i64 k = 0;
  do {
    const bool is_first = kExact || k == 0;
    V sums[Rows][Vectors] = {};
    for (const i64 end = min(k + k_block, depth); k < end; ++k, a += a_step, b += b_step) {
      if (Rows == kTileRows) __builtin_prefetch(upcoming + k, 0, 2);
      // A short tile outruns the processor's own prefetching.
      UNROLL for (int v = 0; Rows <= kTileRows / 2 && v < Vectors; v += kCacheLine / kVectorBytes) {
        __builtin_prefetch(b + v + 1024 / kVectorBytes);
      }
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Real scalar = a[row * row_stride];
        UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[row][v] = multiply_add<Kind>(sums[row][v], scalar, load_bytes<V>(b + v, sizeof(V)));
        }
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        if constexpr (kExact)
          sums[row][v] = scaling.columns[v].real(sums[row][v], scaling.rows[row]);
        out[row][v] = is_first ? sums[row][v] : out[row][v] + sums[row][v];
      }
    }
  } while (k < depth);
}

template <class Real, Instruction Wanted, int... Index>
constexpr auto tile_table(std::integer_sequence<int, Index...>) {
  constexpr Instruction kKind = is_built<Real>(Wanted) ? Wanted : Instruction::kReal;
  return std::array{
      multiply_tile<Real, Index / kPanelVectors + 1, Index % kPanelVectors + 1, kKind>...};
}

template <class Real>
auto tile_function(int rows, int vectors, Instruction product) {
  constexpr std::make_integer_sequence<int, kTileRows * kPanelVectors> kShapes;
  static constexpr std::array kTables{tile_table<Real, Instruction::kReal>(kShapes),
                                      tile_table<Real, Instruction::kPairs>(kShapes),
                                      tile_table<Real, Instruction::kBytes>(kShapes),
                                      tile_table<Real, Instruction::kVnni>(kShapes)};
  return kTables[int(product)][(rows - 1) * kPanelVectors + vectors - 1];
}

// A few dense rows times one strip of weights where they lie, as dot products along their rows. The
// results are a column of `out`, which is `v`.
template <class Real, int Rows, Instruction Kind, bool Widens>
void multiply_strip(const Real* a, i64 a_stride, i64 depth, const Strip& strip, Dtype dtype,
                    PanelRow<Real>* out, int v) {
  using V = Vector<Real>;
  constexpr int kWidth = kLanes<Real>, kGroup = min(kWidth, Rows == 1 ? 8 : kPanelVectors);
  V partial[Rows][kWidth / kGroup];
  for (int group = 0; group < kWidth / kGroup; ++group) {
    // Each of these goes on through consecutive rows in the next groups, as one stream.
    const char* weights[kGroup];
    UNROLL for (int i = 0; i < kGroup; ++i) {
      weights[i] =
          strip.first + min(group + i * (kWidth / kGroup), strip.rows - 1) * strip.row_bytes;
    }
    V sums[Rows][kGroup] = {};
    const auto add = [&](i64 k, i64 count, i64 weight_bytes) __attribute__((always_inline)) {
      V values[Rows];
      UNROLL for (int row = 0; row < Rows; ++row) {
        values[row] = load_bytes<V>(a + row * a_stride + k, count * sizeof(Real));
      }
      UNROLL for (int i = 0; i < kGroup; ++i) {
        V w;
        if constexpr (Widens) {
          w = widen(load_bytes<Halves>(weights[i] + 2 * k, 2 * count), dtype);
        } else {
          w = load_bytes<V>(weights[i] + k * sizeof(Real), weight_bytes);
        }
        UNROLL for (int row = 0; row < Rows; ++row) {
          sums[row][i] = multiply_add<Kind>(sums[row][i], values[row], w);
        }
      }
    };
    const i64 whole = (Widens ? depth : strip.row_bytes / i64(sizeof(Real))) / kWidth * kWidth;
    for (i64 k = 0; k < whole; k += kWidth) add(k, kWidth, kVectorBytes);
    if (whole < depth) add(whole, depth - whole, strip.row_bytes - whole * sizeof(Real));
    UNROLL for (int row = 0; row < Rows; ++row) {
      partial[row][group] = Simd<Real>::row_sums(sums[row]);
    }
  }
  UNROLL for (int row = 0; row < Rows; ++row) {
    out[row][v] = Simd<Real>::first_lanes(Simd<Real>::template transposed_lanes<kGroup>(
                                              Simd<Real>::template row_sums<kGroup>(partial[row])),
                                          strip.rows);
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
  return strip_function<Real>(rows, product, dtype, std::make_integer_sequence<int, kTileRows>());
}

}  // namespace lstm::cpu::INSTRUCTION_SET
