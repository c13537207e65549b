// A Product of cuda/chores.h, with every size given at run time.
#pragma once

#include "cuda/kernels/scalar_product.cuh"

namespace lstm::cuda {

using TileSums = ScalarSums<1, Product::kTileRows>;
static_assert(Product::kRoundBytes == kRoundDepth * sizeof(Scalar));

struct ProductShared {
  TileSums::Exchange exchange[kChoreWarps];
  Real partials[kChoreWarps * Product::kTileRows * Product::kTileColumns];
};

// N elements, `stride` apart, of which the first `available` exist. The others are zeros.
template <int N>
INLINE WordsOf<N> load_apart(const Scalar* first, i64 stride, int available) {
  using Element = Choose<kSixteenBit, u16, u32>::Type;
  Pack<Element, kRealWords> loaded[N] = {};
  UNROLL for (int i = 0; i < N; ++i) {
    const auto* const element =
        reinterpret_cast<const Pack<Element, kRealWords>*>(first + i * stride);
    if (i < available) loaded[i] = *in_global(element);
  }
  WordsOf<N> words;
  UNROLL for (int i = 0; i < int(sizeof(words) / sizeof(u32)); ++i) {
    words[i] = kSixteenBit ? loaded[2 * i % N][0] | u32(loaded[(2 * i + 1) % N][0]) << 16
                           : loaded[i / kRealWords][i % kRealWords];
  }
  return words;
}

template <int N>
INLINE WordsOf<N> load_whole(const Scalar* first) {
  return *in_global(reinterpret_cast<const WordsOf<N>*>(first));
}

INLINE bool is_aligned(const void* matrix, i64 stride) {
  return (u64(matrix) | stride * sizeof(Scalar)) % sizeof(Words) == 0;
}

// Adds the rounds of one tile from `first` on. A lane past the edge repeats another's work.
INLINE void add_rounds(const Product& p, i64 first_row, i64 first_column, int first,
                       TileSums& sums) {
  const i64 row = min(first_row + lane_index() / 4, p.rows - 1);
  const i64 column = min(first_column + lane_index() / 4 * 4, (p.columns - 1) / 4 * 4);
  const i64 a_step = p.a_transposed ? p.a_stride : 1, b_step = p.b_transposed ? 1 : p.b_stride;
  const int k = first * kRoundDepth + lane_index() % 4 * kSliceDepth;
  const int jump = p.depth_warps * kRoundDepth, columns = min(4, p.columns - column);
  const bool whole_a = !p.a_transposed && is_aligned(p.a, p.a_stride);
  const bool whole_b = p.columns % 4 == 0 && is_aligned(p.b, p.b_stride);
  auto* a = static_cast<const Scalar*>(p.a) + k * a_step + row * (p.a_transposed ? 1 : p.a_stride);
  auto* b =
      static_cast<const Scalar*>(p.b) + k * b_step + column * (p.b_transposed ? p.b_stride : 1);
  NO_UNROLL for (i64 left = p.depth - first * kRoundDepth; left > 0; left -= jump) {
    const bool full = left >= kRoundDepth;
    const int depth = int(min(left, kRoundDepth)) - lane_index() % 4 * kSliceDepth;
    const Words rows[] = {whole_a && full ? load_whole<kSliceDepth>(a)
                                          : load_apart<kSliceDepth>(a, a_step, depth)};
    Words weights[1][4];
    Across across;
    if (p.b_transposed && whole_b && full) {
      UNROLL for (int i = 0; i < 4; ++i) weights[0][i] =
          load_whole<kSliceDepth>(b + i * p.b_stride);
    } else if (p.b_transposed) {
      UNROLL for (int i = 0; i < 4; ++i) {
        weights[0][i] = load_apart<kSliceDepth>(b + i * p.b_stride, 1, i < columns ? depth : 0);
      }
    } else if (whole_b) {
      UNROLL for (int i = 0; i < kSliceDepth; ++i) {
        across.at[i] = i < depth ? load_whole<4>(b + i * p.b_stride) : WordsOf<4>{};
      }
      across.transpose(weights[0]);
    } else {
      UNROLL for (int i = 0; i < kSliceDepth; ++i) {
        across.at[i] = load_apart<4>(b + i * p.b_stride, 1, i < depth ? columns : 0);
      }
      across.transpose(weights[0]);
    }
    sums.add(weights, rows);
    a += jump * a_step;
    b += jump * b_step;
  }
}

// Neighbouring warps share a tile, and neighbouring tiles share their columns of b.
INLINE void do_product(const Product& p, i64 block) {
  constexpr int kTile = Product::kTileRows * Product::kTileColumns;
  auto& shared = shared_memory<ProductShared, kProductSharedBytes>();
  Real* const partials = shared.partials;
  const int warp = warp_index(), share = warp % p.depth_warps;
  const i64 tile = (block * kChoreWarps + warp) / p.depth_warps;
  const i64 first_row = tile % p.row_tiles() * Product::kTileRows;
  const i64 first_column = tile / p.row_tiles() * Product::kTileColumns;
  if (first_column < p.columns) {
    TileSums sums(shared.exchange[warp]);
    add_rounds(p, first_row, first_column, share, sums);
    sums.store(partials + warp * kTile, Product::kTileColumns);
  }
  sync_block();
  const i64 column = first_column + lane_index();
  const int rows = column < p.columns ? min(Product::kTileRows, p.rows - first_row) : 0;
  NO_UNROLL for (int row = share; row < rows; row += p.depth_warps) {
    const i64 at = (first_row + row) * p.c_stride + column;
    Real sum = p.add ? read(p.c, at) : 0;
    for (int other = warp - share; other < warp - share + p.depth_warps; ++other) {
      sum += partials[other * kTile + row * Product::kTileColumns + lane_index()];
    }
    write(p.c, at, sum);
  }
}

}  // namespace lstm::cuda
