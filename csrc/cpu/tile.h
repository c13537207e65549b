// The innermost loops of every matrix product: a few rows times one panel, in registers.
#pragma once

#include <array>

#include "cpu/operand.h"

namespace lstm::cpu::INSTRUCTION_SET {

template <class Real>
using PanelRow = Vector<Real>[kPanelVectors];

// The left-hand side: element (row, k) is data[row * row_stride + k * depth_stride].
template <class Real>
struct Left {
  const Real* data;
  i64 row_stride, depth_stride;
};

// The instruction that adds a product to a sum. The first three are in the order of Encoding.
enum class Product { kReal, kPairs, kBytes, kVnni };

template <class Real>
constexpr bool is_built(Product product) {
  if (product == Product::kPairs) return kMayPair<Real>;
  return product == Product::kReal ||
         (std::is_same_v<Real, float> && (product == Product::kBytes || kMayUseVnni));
}

template <Product Kind, class V, class Factor>
INLINE V add_product(V sum, Factor a, V b) {
  if constexpr (Kind == Product::kReal) return sum + a * b;
  if constexpr (Kind == Product::kPairs) return add_pair_products(sum, a, b);
  if constexpr (Kind == Product::kBytes) return add_byte_products(sum, a, b);
  if constexpr (Kind == Product::kVnni) return add_vnni_products(sum, a, b);
}

// What turns a tile's integer sums into real ones.
struct Scaling {
  const RowScale* rows;
  const ColumnScales* columns;
};

// `upcoming` is a part of the next panel, which comes into cache meanwhile.
template <class Real, int Rows, int Vectors, Product Kind>
void multiply_tile(const Real* a, const Left<Real>& left, const Vector<Real>* b,
                   const Panels<Real>& right, const Vector<Real>* upcoming, Scaling scaling,
                   PanelRow<Real>* out) {
  using V = Vector<Real>;
  const i64 row_stride = left.row_stride, a_step = left.depth_stride;
  const i64 b_step = right.depth_stride, depth = right.depth;
  // Summing in blocks keeps the rounding error of a deep product down. Integers have none.
  constexpr bool kExact = Kind >= Product::kBytes;
  const i64 block_depth = kExact ? depth : 256;
  i64 k = 0;
  do {
    const bool is_first = kExact || k == 0;
    V sums[Rows][Vectors] = {};
    for (const i64 end = min(k + block_depth, depth); k < end; ++k, a += a_step, b += b_step) {
      if (Rows == kTileRows) __builtin_prefetch(upcoming + k, 0, 2);
      // A short tile outruns the processor's own prefetching.
      UNROLL for (int v = 0; Rows <= kTileRows / 2 && v < Vectors; v += kCacheLine / kVectorBytes) {
        __builtin_prefetch(b + v + 1024 / kVectorBytes);
      }
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Real scalar = a[row * row_stride];
        UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[row][v] = add_product<Kind>(sums[row][v], scalar, load_bytes<V>(b + v, sizeof(V)));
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

template <class Real, Product Wanted, int... Index>
constexpr auto tile_table(std::integer_sequence<int, Index...>) {
  constexpr Product kKind = is_built<Real>(Wanted) ? Wanted : Product::kReal;
  return std::array{
      multiply_tile<Real, Index / kPanelVectors + 1, Index % kPanelVectors + 1, kKind>...};
}

template <class Real>
auto tile_function(int rows, int vectors, Product product) {
  constexpr std::make_integer_sequence<int, kTileRows * kPanelVectors> kShapes;
  static constexpr std::array kTables{
      tile_table<Real, Product::kReal>(kShapes), tile_table<Real, Product::kPairs>(kShapes),
      tile_table<Real, Product::kBytes>(kShapes), tile_table<Real, Product::kVnni>(kShapes)};
  return kTables[int(product)][(rows - 1) * kPanelVectors + vectors - 1];
}

// A few dense rows times one strip of weights where they lie, as dot products along their rows. The
// results are a column of `out`, which is `v`.
template <class Real, int Rows, Product Kind, bool Widens>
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
          sums[row][i] = add_product<Kind>(sums[row][i], values[row], w);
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
auto strip_function(int rows, Product product, Dtype dtype, std::integer_sequence<int, Index...>) {
  constexpr Product kPaired = kMayPair<Real> ? Product::kPairs : Product::kReal;
  static constexpr std::array kTables{
      std::array{multiply_strip<Real, Index + 1, Product::kReal, false>...},
      std::array{multiply_strip<Real, Index + 1, Product::kReal, std::is_same_v<Real, float>>...},
      std::array{multiply_strip<Real, Index + 1, kPaired, false>...}};
  return kTables[product == Product::kPairs ? 2 : dtype != kDtypeOf<Real>][rows - 1];
}

template <class Real>
auto strip_function(int rows, Product product, Dtype dtype) {
  return strip_function<Real>(rows, product, dtype, std::make_integer_sequence<int, kTileRows>());
}

}  // namespace lstm::cpu::INSTRUCTION_SET
