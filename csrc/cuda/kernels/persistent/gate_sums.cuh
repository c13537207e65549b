// The result of a block's forward GEMM, on its way to the cells through shared memory.
#pragma once

#include "cuda/kernels/persistent/cta_group.cuh"

namespace lstm::cuda {

constexpr int kSplitK = SPLIT_K;

struct GateSums {
  CellQuads slices[kSplitK];

  // The four gates of a consumer's cell v.
  INLINE Quad total(const ConsumerMap& map, int v) {
    Quad sums = slices[0].of(map, v);
    UNROLL for (int i = 1; i < kSplitK; ++i) sums = sums + slices[i].of(map, v);
    return sums;
  }
};

}  // namespace lstm::cuda
