// A block's 64 x kPaddedHidden share of W_hh, in the order in which its lanes hold it. Each of the
// two warpgroups has half of K, and each of its warps 16 rows.
#pragma once

#include "cuda/kernels/support/aux_ops.cuh"
#include "cuda/kernels/wide/cta_group.cuh"

namespace lstm::cuda {

constexpr int kSliceK = 16;  // of one wgmma
constexpr int kSlices = kPaddedHidden / (2 * kSliceK);

using Pair = Pack<float, 2>;

// Lane (g, q) holds rows 2g and 2g + 1 of its warp, which go in as wgmma's rows g and g + 8.
INLINE u32 first_matrix_row() { return lane() / 4 * 2; }
// A lane's two rows, at two consecutive k.
using Patch = Pack<Pair, 2>;

// One warp's weights. Each row has a scale of its own.
struct Fragments {
  Words slices[kSlices][kWarp];
  Pair down[kWarp];

  // One block of the packing kernel fills one Fragments. patch_at(rank, warp of the warpgroup, k)
  // gives the lane's Patch at k.
  template <class PatchAt>
  static INLINE void pack(const Packing& packing, int block, const PatchAt& patch_at) {
    static_assert(sizeof(Fragments) * kGemmWarps * kBlocks == FRAGMENT_BYTES);
    constexpr int kPackWarps = kPackThreads / kWarp, kShare = ceil_div(kSlices, kPackWarps);
    const int rank = block / kGemmWarps, warp = block % 4, half = block / 4 % 2;
    Patch patches[kShare][2];
    float peak[2] = {};
    UNROLL for (int i = 0; i < 2 * kShare; ++i) {
      const int slice = half * kSlices + min(i / 2 * kPackWarps + warp_index(), kSlices - 1);
      Patch& patch = patches[i / 2][i % 2];
      patch = patch_at(rank, warp, slice * kSliceK + i % 2 * 8 + lane_index() % 4 * 2);
      UNROLL for (int j = 0; j < 4; ++j) peak[j / 2] = raise_peak(peak[j / 2], patch[j / 2][j % 2]);
    }
    if constexpr (kScaled) share_peaks(peak);
    const Scale scales[2] = {Scale(peak[0]), Scale(peak[1])};
    Fragments& to = *in_global(static_cast<Fragments*>(packing.fragments) + block);
    if (warp_index() == 0) to.down[lane_index()] = {{scales[0].down, scales[1].down}};
    UNROLL for (int i = 0; i < kShare; ++i) {
      Words words;
      UNROLL for (int w = 0; w < 4; ++w) {
        const Pair& pair = patches[i][w / 2][w % 2];
        words[w] = narrow_pair(pair[0] * scales[w % 2].up, pair[1] * scales[w % 2].up);
      }
      const int slice = i * kPackWarps + warp_index();
      if (slice < kSlices) to.slices[slice][lane_index()] = words;
    }
  }

 private:
  static INLINE void share_peaks(float (&peak)[2]) {
    auto& peaks = shared_memory<float[kPackThreads / kWarp][16]>();
    UNROLL for (int row = 0; row < 2; ++row) {
      peak[row] = peak_of_lanes<4>(peak[row]);
      if (lane_index() % 4 == 0) peaks[warp_index()][first_matrix_row() + row] = peak[row];
    }
    sync_block();
    for (const auto& other : peaks) {
      UNROLL for (int row = 0; row < 2; ++row) {
        peak[row] = larger(peak[row], other[first_matrix_row() + row]);
      }
    }
  }
};

// Two consecutive columns of W_hh, in the row that feeds a unit's gate. Zero where there are none.
INLINE Pair weight_pair(const Array& weights, int gate, int unit, int column) {
  const int block = recurrent_block(kKind, gate);
  Fetched<Scalar, 2, kHidden> pair{};
  if (block >= 0 && unit < kHidden)
    pair.fetch(elements(weights) + (block * kHidden + unit) * kHidden, column);
  return {{pair[0], pair[1]}};
}

}  // namespace lstm::cuda
