// The two operands of a block's backward GEMM, dz W_hh. K is ordered by unit, then gate.
#pragma once

#include "cuda/kernels/persistent/gemm.cuh"

namespace lstm::cuda {

// The chunks of dz that share a scale: one warp writes them all, and one warp multiplies them.
constexpr int kScaleChunks = SCALE_CHUNKS;
constexpr int kScaleK = kScaleChunks * kChunkK, kScaleLanes = kScaleK / kGates / kWidth;
static_assert(kGates * kUnits % kScaleK == 0);

// Writes dz to shared memory as the GEMM's operand. Called by the warps that have cells.
template <int Chunks, class Results>
INLINE void put_operand(ScaledTile<Chunks, kScaleChunks>& operand, const ConsumerMap& map,
                        const Results& results) {
  Pack<float, kWidth * kGates> dz;
  float peak = 0;
  UNROLL for (int i = 0; i < kWidth * kGates; ++i) {
    dz[i] = block_of_gate(i % kGates) < 0 ? 0 : results.dz[i % kGates][i / kGates];
    peak = i ? larger(peak, magnitude(dz[i])) : magnitude(dz[i]);
  }
  const Scale scale(kScaled ? peak_of_lanes<kScaleLanes>(peak) : 1);
  if (!map.has_cells()) return;
  const int k = map.unit() * kGates;
  put_values(operand.tile.words, map.row(), k, dz, scale.up);
  if (kScaled && k % kScaleK == 0) operand.down_of(k / kScaleK, map.row()) = scale.down;
}

// The `source` of a PersistentMatrix that holds W_hh transposed. W_hh has Size columns.
template <int Size>
INLINE Square transposed_weights(const CtaGroup& group, int output, int k) {
  Square square;
  UNROLL for (int gate = 0; gate < kGates; ++gate) {
    const int block = block_of_gate(gate);
    const Quad row = weight_quad<Size>(group.d.weights.hh, group, block, k / kGates, output);
    UNROLL for (int i = 0; i < 4; ++i) square.outputs[i][gate] = row[i];
  }
  return square;
}

}  // namespace lstm::cuda
