// The two sides of a block's dz W_hh. The depth goes by unit, then gate.
#pragma once

#include "cuda/kernels/resident/backward_port.cuh"
#include "cuda/kernels/resident/product.cuh"

namespace lstm::cuda {

// A scale serves as many chunks of dz as come from one warp and go to one.
constexpr int kGroupChunks = GROUP_CHUNKS;
constexpr int kGroupDepth = kGroupChunks * kChunkDepth, kGroupLanes = kGroupDepth / kGates / kWidth;
static_assert(kGates * kUnits % kGroupDepth == 0);

// Called by the seated warps.
template <int Chunks>
INLINE void put_operand(ScaledTile<Chunks, kGroupChunks>& operand, const WorkerSeat& seat,
                        const Results& results) {
  Pack<float, kWidth * kGates> dz;
  float peak = 0;
  UNROLL for (int i = 0; i < kWidth * kGates; ++i) {
    dz[i] = recurrent_block(kKind, i % kGates) < 0 ? 0 : results.dz[i % kGates][i / kGates];
    peak = i ? larger(peak, magnitude(dz[i])) : magnitude(dz[i]);
  }
  const Scale scale(kScaled ? peak_of_lanes<kGroupLanes>(peak) : 1);
  if (!seat.is_taken()) return;
  const int k = seat.unit() * kGates;
  put_values(operand.tile.words, seat.row(), k, dz, scale.up);
  if (kScaled && k % kGroupDepth == 0) operand.down_of(k / kGroupDepth, seat.row()) = scale.down;
}

// A source for the product, where W_hh has Size columns.
template <int Size>
INLINE Square transposed_weights(const Team& team, int output, int k) {
  Square square;
  UNROLL for (int gate = 0; gate < kGates; ++gate) {
    const int block = recurrent_block(kKind, gate);
    const Quad row = weight_quad<Size>(team.d.weights.hh, team, block, k / kGates, output);
    UNROLL for (int i = 0; i < 4; ++i) square.outputs[i][gate] = row[i];
  }
  return square;
}

}  // namespace lstm::cuda
