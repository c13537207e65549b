// Computes a SmallGemm of cuda/aux_ops.h, with every size given at run time.
#pragma once

#include "cuda/kernels/primitives/simt_gemm.cuh"

namespace lstm::cuda {

using TileSums = SimtSums<1, SmallGemm::kTileRows>;
static_assert(SmallGemm::kRoundBytes == kRoundK * sizeof(Scalar));

struct GemmShared {
  TileSums::Exchange exchange[kAuxWarps];
  Real partials[kAuxWarps * SmallGemm::kTileRows * SmallGemm::kTileColumns];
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

// Accumulates this warp's split-K share of a tile, from round `first` on. A lane past the matrix's
// edge repeats another lane's work.
INLINE void add_rounds(const SmallGemm& p, i64 first_row, i64 first_column, int first,
                       TileSums& sums) {
  const i64 row = min(first_row + lane_index() / 4, p.rows - 1);
  const i64 column = min(first_column + lane_index() / 4 * 4, (p.columns - 1) / 4 * 4);
  const i64 a_step = p.a_transposed ? p.a_stride : 1, b_step = p.b_transposed ? 1 : p.b_stride;
  const int k = first * kRoundK + lane_index() % 4 * kSliceK;
  const int jump = p.split_k * kRoundK, columns = min(4, p.columns - column);
  const bool whole_a = !p.a_transposed && is_aligned(p.a, p.a_stride);
  const bool whole_b = p.columns % 4 == 0 && is_aligned(p.b, p.b_stride);
  auto* a = static_cast<const Scalar*>(p.a) + k * a_step + row * (p.a_transposed ? 1 : p.a_stride);
  auto* b =
      static_cast<const Scalar*>(p.b) + k * b_step + column * (p.b_transposed ? p.b_stride : 1);
  NO_UNROLL for (i64 left = p.size_k - first * kRoundK; left > 0; left -= jump) {
    const bool full = left >= kRoundK;
    const int size_k = int(min(left, kRoundK)) - lane_index() % 4 * kSliceK;
    const Words rows[] = {whole_a && full ? load_whole<kSliceK>(a)
                                          : load_apart<kSliceK>(a, a_step, size_k)};
    Words weights[1][4];
    Across across;
    if (p.b_transposed && whole_b && full) {
      UNROLL for (int i = 0; i < 4; ++i) weights[0][i] = load_whole<kSliceK>(b + i * p.b_stride);
    } else if (p.b_transposed) {
      UNROLL for (int i = 0; i < 4; ++i) {
        weights[0][i] = load_apart<kSliceK>(b + i * p.b_stride, 1, i < columns ? size_k : 0);
      }
    } else if (whole_b) {
      UNROLL for (int i = 0; i < kSliceK; ++i) {
        across.at[i] = i < size_k ? load_whole<4>(b + i * p.b_stride) : WordsOf<4>{};
      }
      across.transpose(weights[0]);
    } else {
      UNROLL for (int i = 0; i < kSliceK; ++i) {
        across.at[i] = load_apart<4>(b + i * p.b_stride, 1, i < size_k ? columns : 0);
      }
      across.transpose(weights[0]);
    }
    sums.add(weights, rows);
    a += jump * a_step;
    b += jump * b_step;
  }
}

// Neighbouring warps share a tile, and neighbouring tiles share their columns of b.
INLINE void do_small_gemm(const SmallGemm& p, i64 block) {
  constexpr int kTile = SmallGemm::kTileRows * SmallGemm::kTileColumns;
  auto& shared = shared_memory<GemmShared, kGemmSharedBytes>();
  Real* const partials = shared.partials;
  const int warp = warp_index(), share = warp % p.split_k;
  const i64 tile = (block * kAuxWarps + warp) / p.split_k;
  const i64 first_row = tile % p.row_tiles() * SmallGemm::kTileRows;
  const i64 first_column = tile / p.row_tiles() * SmallGemm::kTileColumns;
  if (first_column < p.columns) {
    TileSums sums(shared.exchange[warp]);
    add_rounds(p, first_row, first_column, share, sums);
    sums.store(partials + warp * kTile, SmallGemm::kTileColumns);
  }
  sync_block();
  const i64 column = first_column + lane_index();
  const int rows = column < p.columns ? min(SmallGemm::kTileRows, p.rows - first_row) : 0;
  NO_UNROLL for (int row = share; row < rows; row += p.split_k) {
    const i64 at = (first_row + row) * p.c_stride + column;
    Real sum = p.add ? read(p.c, at) : 0;
    for (int other = warp - share; other < warp - share + p.split_k; ++other) {
      sum += partials[other * kTile + row * SmallGemm::kTileColumns + lane_index()];
    }
    write(p.c, at, sum);
  }
}

}  // namespace lstm::cuda
