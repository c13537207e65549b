// The persistent GEMM: weights stay in a block's registers, and in its shared memory where those
// run out.
#pragma once

#include "cuda/kernels/persistent/operand.cuh"

namespace lstm::cuda {

// Four outputs by four of K: the weights that a lane holds for one MMA step of a pair of tiles.
struct Square {
  Quad outputs[4];
};

// The matrix is divided into patches of 32 outputs by 32 of K. SplitK of the Warps split K, and
// give one partial sum each; the others split the outputs. A warp keeps up to Held patches in
// registers.
template <int Outputs, int K, int Warps, int SplitK, int Held>
class PersistentMatrix {
 public:
  static constexpr int kOutputWarps = Warps / SplitK;
  static constexpr int kAllPairs = ceil_div(Outputs, kPairOutputs);
  static constexpr int kPairs = ceil_div(kAllPairs, kOutputWarps);
  static constexpr int kWarpChunks = ceil_div(K, kChunkK* SplitK);
  static constexpr int kChunks = kWarpChunks * SplitK, kPatches = kPairs * kWarpChunks;
  static constexpr int kFragments = 4 * kParts;  // of a patch: by MMA step, part and tile
  static_assert(Held <= kPatches);

  struct Shared {
    Words fragments[max(1, (kPatches - Held) * Warps * kFragments * kWarp)];
  };

  // source(output, k) gives the Square that starts there, with zeros outside the matrix. Each warp
  // scales its share by a power of two. It guesses that scale, and loads the weights a second time
  // only if they turn out too large or too small for it, which usual weights do not.
  template <class Source>
  INLINE PersistentMatrix(int warp, const Source& source, Shared& shared)
      : warp_(warp),
        overflow_(shared.fragments + warp * (kPatches - Held) * kFragments * kWarp + lane_index()) {
    constexpr float kGuessedPeak = 4;
    constexpr u32 kAtLeastTwo = 0x40004000;  // in either half of a word
    Scale scale(kGuessedPeak);
    NO_UNROLL for (bool guessed = kScaled;; guessed = false) {
      const Extent extent = load(source, scale.up);
      if (!guessed) break;
      const float peak = peak_of_lanes<kWarp>(extent.peak);
      if (largest_in_warp(extent.bits & kAtLeastTwo) && peak < 2 * kGuessedPeak) break;
      scale = Scale(peak);
    }
    down_ = scale.down;
  }

  // Calls sink(split-K slice, row, first output, four outputs) for this lane's share of the result.
  template <class Sink>
  INLINE void multiply(const Tile<kChunks>& operand, const Sink& sink) const {
    // Tensor cores truncate their sums, so true float32 adds its chunks outside them.
    multiply<kParts == 2 ? 1 : kWarpChunks>(operand, [&](int, int) { return down_; }, sink);
  }
  template <int ScaleChunks, class Sink>
  INLINE void multiply(ScaledTile<kChunks, ScaleChunks>& operand, const Sink& sink) const {
    const auto factor = [&](int c, int row) {
      return down_ * operand.down_of((first_chunk(warp_) + c) / ScaleChunks, row % kRows);
    };
    constexpr int kRun = kParts == 2 ? 1 : kScaled ? min(ScaleChunks, kWarpChunks) : kWarpChunks;
    multiply<kRun>(operand.tile, factor, sink);
  }

 private:
  // How many pairs are multiplied together. It takes four independent tiles to hide an MMA's
  // latency, so a lone pair accumulates in two chains instead.
  static constexpr int kTogether = kTiles == 1 && kPairs > 1 && kParts == 1 ? 2 : 1;
  static constexpr bool kTwoChains = kTiles * kTogether == 1 && kParts == 1;

  static INLINE int pair_of(u32 warp, int index) { return warp / SplitK + index * kOutputWarps; }
  static INLINE int first_chunk(u32 warp) { return warp % SplitK * kWarpChunks; }
  INLINE bool has_pair(int index) const {
    return index < kAllPairs / kOutputWarps ||
           (index < kPairs && pair_of(warp_, index) < kAllPairs);
  }

  // What a lane saw of its weights: their peak, and the OR of their bits once converted.
  struct Extent {
    float peak;
    u32 bits;
  };

  // The thread's index, made to depend on the weights converted so far. Without that dependency the
  // compiler hoists more addresses and loads than it has registers for.
  INLINE u32 thread_after(const Extent& extent) const {
    const u32 any_lane = (extent.bits ^ bits_of(extent.peak)) % kWarp;
    return in_register(shuffle(warp_, any_lane) * kWarp + lane_index()) % (Warps * kWarp);
  }

  template <class Source>
  INLINE Extent load(const Source& source, float up) {
    Extent extent{};
    u32 thread = thread_after(extent);
    UNROLL_BY_4 for (int patch = Held; patch < kPatches; ++patch) {
      Words* const to = overflow_ + (patch - Held) * kFragments * kWarp;
      load_patch(source, thread, patch, up, extent, to, kWarp);
    }
    UNROLL for (int patch = 0; patch < Held; ++patch) {
      const int left = Held - patch;  // patches whose registers are free for loads in flight
      if (patch ? (left & (left - 1)) == 0 : Held < kPatches) thread = thread_after(extent);
      load_patch(source, thread, patch, up, extent, held_ + patch * kFragments, 1);
    }
    return extent;
  }

  // Lane (g, q) loads outputs 4g .. 4g + 3, at the k of the operand's words that it will read.
  template <class Source>
  static INLINE void load_patch(const Source& source, u32 thread, int patch, float up,
                                Extent& extent, Words* to, int stride) {
    const int warp = thread / kWarp, g = thread % kWarp / 4, q = thread % 4;
    const int output = pair_of(warp, patch / kWarpChunks) * kPairOutputs + 4 * g;
    const int k = (first_chunk(warp) + patch % kWarpChunks) * kChunkK + q * kWordK;
    UNROLL for (int step = 0; step < 2; ++step) {
      const Square square = source(output, k + step * (kParts == 2 ? 16 : 4));
      UNROLL for (int tile = 0; tile < 2; ++tile) {
        Words words[kParts];
        float peak = 0;
        UNROLL for (int word = 0; word < 4; ++word) {
          const Quad& values = square.outputs[2 * tile + word % 2];
          const float first = values[word / 2 * 2], second = values[word / 2 * 2 + 1];
          if (kScaled) peak = raise_peak(raise_peak(peak, first), second);
          const auto parts = split_pair(first * up, second * up);
          UNROLL for (int part = 0; part < kParts; ++part) {
            extent.bits |= words[part][word] = parts[part];
          }
        }
        extent.peak = larger(extent.peak, peak);
        UNROLL for (int part = 0; part < kParts; ++part) {
          to[((step * kParts + part) * 2 + tile) * stride] = words[part];
        }
      }
    }
  }

  INLINE Words fragment(int patch, int index) const {
    return patch < Held ? held_[patch * kFragments + index]
                        : overflow_[((patch - Held) * kFragments + index) * kWarp];
  }

  // The lane's word among the warp's j-th four words of K. The swizzle repeats every eight words.
  INLINE Words operand_word(const Tile<kChunks>& operand, int j, int tile) const {
    const int word = (first_chunk(warp_) * kParts + j % 2) * 4 + lane_index() % 4;
    return operand.words[place_of<kRows>(word, supplied_row()) + j / 2 * 8 * kRows + tile * 8];
  }

  // Accumulates one chunk of a pair. `other` takes the terms with a low part, or is the second
  // chain.
  INLINE void add(PairSums& sums, PairSums& other, const Words (&a)[kFragments],
                  const Words (&b)[kParts]) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int step = i / 2, tile = i % 2;
      if constexpr (kParts == 1) {
        mma((kTwoChains && step ? other : sums).tile[tile], a[i], b[0][2 * step],
            b[0][2 * step + 1]);
      } else {
        mma(sums.tile[tile], a[4 * step + tile], b[step][0], b[step][2]);
        mma(other.tile[tile], a[4 * step + tile], b[step][1], b[step][3]);
        mma(other.tile[tile], a[4 * step + 2 + tile], b[step][0], b[step][2]);
      }
    }
  }

  struct Sums {
    PairSums high[kTogether][kTiles], other[kTogether][kTiles];
  };

  template <int Run>
  INLINE Sums run_of_chunks(const Tile<kChunks>& operand, int first_pair, int first) const {
    Sums sums{};
    UNROLL for (int c = first; c < first + Run; ++c) {
      Words b[kTiles][kParts];
      UNROLL for (int i = 0; i < kTiles * kParts; ++i) {
        b[i / kParts][i % kParts] = operand_word(operand, c * kParts + i % kParts, i / kParts);
      }
      UNROLL for (int p = 0; p < kTogether && first_pair + p < kPairs; ++p) {
        Words a[kFragments];
        UNROLL for (int f = 0; f < kFragments; ++f) {
          a[f] = fragment((first_pair + p) * kWarpChunks + c, f);
        }
        UNROLL for (int n = 0; n < kTiles; ++n) add(sums.high[p][n], sums.other[p][n], a, b[n]);
      }
    }
    return sums;
  }

  // Runs of chunks are summed in the tensor cores, and then scaled by factor(chunk, row).
  template <int Run, class Factor, class Sink>
  INLINE void multiply(const Tile<kChunks>& operand, const Factor& factor, const Sink& sink) const {
    static_assert(kWarpChunks % Run == 0);
    constexpr int kQuads = kTogether * kTiles * kLaneRows;
    UNROLL for (int first_pair = 0; first_pair < kPairs; first_pair += kTogether) {
      if (!has_pair(first_pair)) break;
      Quad totals[kQuads], lows[kQuads];
      UNROLL for (int c = 0; c < kWarpChunks; c += Run) {
        Sums sums = run_of_chunks<Run>(operand, first_pair, c);
        UNROLL for (int q = 0; q < kQuads; ++q) {
          const int p = q / (kTiles * kLaneRows), n = q / kLaneRows % kTiles, i = q % kLaneRows;
          const float down = kScaled ? factor(c, result_row(n, i)) : 1;
          UNROLL for (int output = 0; output < 4; ++output) {
            const float high = sums.high[p][n].at(output, i),
                        other = sums.other[p][n].at(output, i);
            const float sum = kTwoChains ? high + other : high;
            totals[q][output] = c ? totals[q][output] + sum * down : sum * down;
            if (kParts == 2) lows[q][output] = c ? lows[q][output] + other * down : other * down;
          }
        }
      }
      UNROLL for (int q = 0; q < kQuads; ++q) {
        const int index = first_pair + q / (kTiles * kLaneRows);
        const int row = result_row(q / kLaneRows % kTiles, q % kLaneRows);
        // The low part of an infinity is NaN, which must not hide it.
        UNROLL for (int output = 0; kParts == 2 && output < 4; ++output) {
          if (is_finite(totals[q][output])) totals[q][output] += lows[q][output] / kLowPartScale;
        }
        if (!has_pair(index) || (kRows < 4 && row >= kRows)) continue;
        sink(warp_ % SplitK, row, pair_of(warp_, index) * kPairOutputs + lane_index() / 4 * 4,
             totals[q]);
      }
    }
  }

  Words held_[Held ? Held * kFragments : 1];
  const u32 warp_;
  Words* const overflow_;
  float down_;
};

// Four consecutive columns of the row that feeds one gate of a block's unit, in a weight that has
// Size columns. `block` is negative where a gate has no such row.
template <int Size>
INLINE Quad weight_quad(const Array& weight, const CtaGroup& group, int block, int unit,
                        int column) {
  const int layer_unit = group.rank * kUnits + unit;
  assume(layer_unit >= 0 && column >= 0);
  Fetched<Scalar, 4, Size> row{};
  if (block >= 0 && unit < kUnits && layer_unit < kHidden) {
    row.fetch(elements(weight) + (block * kHidden + layer_unit) * Size, column);
  }
  return {{row[0], row[1], row[2], row[3]}};
}

// The `source` of a forward PersistentMatrix, whose outputs are in the order of CellQuads.
template <int Size, class Block>
INLINE auto gate_weights(const Array& weight, const CtaGroup& group, const Block& block_of) {
  return [&weight, &group, block_of](int output, int k) {
    const int unit = output < kGates * kUnits ? CellQuads::unit_at(output / kGates) : kUnits;
    Square square;
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      square.outputs[gate] = weight_quad<Size>(weight, group, block_of(gate), unit, k);
    }
    return square;
  };
}

}  // namespace lstm::cuda
