// A matrix that stays in a block's registers, and in its shared memory where they run out.
#pragma once

#include "cuda/kernels/chores.cuh"
#include "cuda/kernels/resident/operand.cuh"

namespace lstm::cuda {

// The matrix is cut into patches of 32 outputs by 32 of depth. DepthWarps warps split the depth,
// and give one partial sum each; the others split the outputs. A warp keeps up to Held patches in
// registers. pack() writes the patches to global memory in the order that load() reads them.
template <int Outputs, int Depth, int DepthWarps, int Held>
class ResidentMatrix {
 public:
  static constexpr int kOutputWarps = kWarps / DepthWarps;
  static constexpr int kAllPairs = (Outputs + kPairOutputs - 1) / kPairOutputs;
  static constexpr int kPairs = (kAllPairs + kOutputWarps - 1) / kOutputWarps;
  static constexpr int kWarpChunks =
      (Depth + kChunkDepth * DepthWarps - 1) / (kChunkDepth * DepthWarps);
  static constexpr int kChunks = kWarpChunks * DepthWarps;
  static constexpr int kPatches = kPairs * kWarpChunks;
  static constexpr int kFragments = 4 * kParts;  // of a patch: by part, tile and tensor-core step
  static constexpr int kWarpWords = kPatches * kFragments * kWarp;
  static_assert(Held <= kPatches);

  using Operand = Tile<kChunks>;
  using ScaledOperand = ScaledTile<kChunks>;

  struct Shared {
    Words fragments[Held < kPatches ? kWarps * (kPatches - Held) * kFragments * kWarp : 1];
  };

  // Run by kPackThreads threads for one warp of the resident kernel. weight(output, k) gives zero
  // outside the matrix. Each warp's share gets a scale of its own.
  template <class Weight>
  static INLINE void pack(int warp, const Weight& weight, Words* to, float* scale_down) {
    // Calls visit(index of the first part, word, its two values).
    const auto for_each_word = [&](const auto& visit) {
      NO_UNROLL for (int item = thread_index(); item < kPatches * 4 * kWarp; item += kPackThreads) {
        const int lane = item % kWarp, fragment = item / kWarp % 4, patch = item / kWarp / 4;
        const int output =
            pair_of(warp, patch / kWarpChunks) * kPairOutputs + lane / 4 * 4 + fragment / 2 * 2;
        const int k =
            chunk_of(warp, patch % kWarpChunks) * kChunkDepth + lane % 4 * 8 + fragment % 2 * 4;
        float values[4][2];
        UNROLL for (int i = 0; i < 8; ++i) values[i / 2][i % 2] =
            weight(output + i / 2 % 2, k + i / 4 * 2 + i % 2);
        visit((patch * kFragments + fragment) * kWarp + lane, values);
      }
    };
    float peak = 0;
    if constexpr (kScaled) {
      auto& peaks = shared_memory<float[kPackThreads / kWarp]>();
      for_each_word([&](int, const float (&values)[4][2]) {
        UNROLL for (int i = 0; i < 8; ++i) peak = raise_peak(peak, values[i / 2][i % 2]);
      });
      peak = peak_of_lanes<kWarp>(peak);
      if (lane_index() == 0) peaks[warp_index()] = peak;
      sync_block();
      for (const float other : peaks) peak = larger(peak, other);
    }
    const Scale scale(peak);
    if (thread_index() == 0) *scale_down = scale.down;
    for_each_word([&](int index, const float (&values)[4][2]) {
      Words words[kParts];
      UNROLL for (int word = 0; word < 4; ++word) {
        const auto parts = split_pair(values[word][0] * scale.up, values[word][1] * scale.up);
        UNROLL for (int part = 0; part < kParts; ++part) words[part][word] = parts[part];
      }
      UNROLL for (int part = 0; part < kParts; ++part) * in_global(to + index + part * 4 * kWarp) =
          words[part];
    });
  }

  INLINE ResidentMatrix(const Words* from, float scale_down, Shared& shared)
      : scale_down_(scale_down),
        overflow_(shared.fragments + warp_index() * (kPatches - Held) * kFragments * kWarp +
                  lane_index()) {
    from += lane_index();
    UNROLL for (int i = 0; i < Held * kFragments; ++i) held_[i] = *in_global(from + i * kWarp);
    UNROLL_BY_4 for (int i = 0; i < (kPatches - Held) * kFragments; ++i) {
      overflow_[i * kWarp] = *in_global(from + (Held * kFragments + i) * kWarp);
    }
  }

  // Calls sink(depth slice, row, first output, four outputs) for this lane's share of the product.
  template <class Sink>
  INLINE void multiply(const Operand& operand, const Sink& sink) const {
    multiply<false>(operand, nullptr, sink);
  }
  template <class Sink>
  INLINE void multiply(const ScaledOperand& operand, const Sink& sink) const {
    multiply<kScaled>(operand.tile, operand.down, sink);
  }

 private:
  static INLINE int pair_of(int warp, int index) {
    return warp / DepthWarps + index * kOutputWarps;
  }
  static INLINE int chunk_of(int warp, int index) {
    return warp % DepthWarps * kWarpChunks + index;
  }

  // Adds one part of a patch times one part of a chunk, a tensor-core step to each of the sums.
  static INLINE void add(PairSums& first, PairSums& second, const Words* a, const Words& b) {
    UNROLL for (int m = 0; m < 2; ++m) mma(first.tile[m], a[2 * m], b[0], b[1]);
    UNROLL for (int m = 0; m < 2; ++m) mma(second.tile[m], a[2 * m + 1], b[2], b[3]);
  }

  template <bool ByChunk, class Sink>
  INLINE void multiply(const Operand& operand, const Pack<float, 2> (*down)[kChunks][4],
                       const Sink& sink) const {
    // Tensor cores truncate their sums, so true float32 adds its chunks outside them too.
    constexpr bool kAddOutside = ByChunk || kParts == 2;
    const int warp = warp_index(), lane = lane_index();
    UNROLL for (int p = 0; p < kPairs; ++p) {
      const int pair = pair_of(warp, p);
      if (kAllPairs % kOutputWarps != 0 && p == kPairs - 1 && pair >= kAllPairs) break;
      // `extra` is the low parts' sum, or else a second chain that hides a lone tile's latency.
      PairSums sums[kTiles] = {}, extra[kTiles] = {};
      UNROLL for (int c = 0; c < kWarpChunks; ++c) {
        const int patch = p * kWarpChunks + c, chunk = chunk_of(warp, c);
        Words a[kFragments];
        UNROLL for (int f = 0; f < kFragments; ++f) {
          a[f] = patch < Held ? held_[patch * kFragments + f]
                              : overflow_[((patch - Held) * kFragments + f) * kWarp];
        }
        UNROLL for (int n = 0; n < kTiles; ++n) {
          const Words b = operand.words[0][n][chunk][lane];
          if constexpr (!kAddOutside) {
            add(sums[n], kTiles == 1 ? extra[n] : sums[n], a, b);
          } else {
            PairSums high{}, scaled_low{};
            PairSums& low = ByChunk ? scaled_low : extra[n];
            add(high, high, a, b);
            if constexpr (kParts == 2) {
              add(low, low, a + 4, b);
              add(low, low, a, operand.words[1][n][chunk][lane]);
            }
            const Pack<float, 2> factor =
                ByChunk ? down[n][chunk][lane % 4] : Pack<float, 2>{{1, 1}};
            UNROLL for (int i = 0; i < 8; ++i) {
              sums[n].at(i / 2, i % 2) += high.at(i / 2, i % 2) * factor[i % 2];
              if (kParts == 2 && ByChunk)
                extra[n].at(i / 2, i % 2) += low.at(i / 2, i % 2) * factor[i % 2];
            }
          }
        }
      }
      UNROLL for (int i = 0; i < 2 * kTiles; ++i) {
        Pack<float, 4> outputs;
        UNROLL for (int output = 0; output < 4; ++output) {
          float sum = sums[i / 2].at(output, i % 2);
          const float more = extra[i / 2].at(output, i % 2);
          // The low part of an infinity is NaN, which must not hide it.
          if (kParts == 2 && magnitude(sum) <= 0x1.fffffep127f) sum += more / kLowPartScale;
          if (!kAddOutside && kTiles == 1) sum += more;
          outputs[output] = kScaled ? sum * scale_down_ : sum;
        }
        sink(warp % DepthWarps, i / 2 * 8 + lane % 4 * 2 + i % 2,
             pair * kPairOutputs + lane / 4 * 4, outputs);
      }
    }
  }

  Words held_[Held ? Held * kFragments : 1];
  const float scale_down_;
  Words* const overflow_;
};

// The packed weights hold `Words` for each warp of each block, and then their scales.
INLINE i64 packed_warp(const Member& me) { return me.rank * kWarps + warp_index(); }

template <int WarpWords>
INLINE float* packed_scales(const void* fragments) {
  return reinterpret_cast<float*>((Words*)fragments + kBlocks * kWarps * WarpWords);
}

// The same place, from a block of the packing kernel.
struct PackPlace {
  int block, warp = block % kWarps, rank = block / kWarps;

  // A block's row of a [4 * hidden, Width] matrix, or zero outside it.
  template <int Width>
  INLINE float weight(const Array& matrix, int gate, int local_unit, int column) const {
    const int unit = rank * kUnits + local_unit;
    if (gate >= kGates || local_unit >= kUnits || unit >= kHidden || column >= Width) return 0;
    return widen(*in_global(elements(matrix) + i64(gate * kHidden + unit) * Width + column));
  }
};

}  // namespace lstm::cuda
