// 16-bit tensor-core operands in the resident kernels, and how float32 is fitted into them.
//
// float16 has TF32's 11 bits but not its range, so float32 values are scaled by powers of two.
// True float32 adds a second part that holds the rounding error of the first.
#pragma once

#include "cuda/kernels/resident/team.cuh"
#include "cuda/kernels/scale.cuh"

namespace lstm::cuda {

constexpr int kParts = kScaled && kExact ? 2 : 1;
constexpr float kLowPartScale = 2048;
constexpr int kChunkDepth = 32;  // two tensor-core steps

// Rounds to one bit fewer than an operand has. Just dropping that bit would bias h towards zero,
// which a long memory adds up.
INLINE float spare_last_bit(float value) {
  constexpr u32 kLastBit = kDtype == Dtype::kBfloat16 ? 1 << 16 : 1 << 13;
  const u32 bits = bits_of(value);
  return value == value
             ? float_of((bits + kLastBit - 1 + (bits / (2 * kLastBit) & 1)) & ~(2 * kLastBit - 1))
             : value;
}

// `tagged` leaves the last bit of each part's low half free for the wire's tag.
INLINE Pack<u32, kParts> split_pair(float low, float high, bool tagged = false) {
  const auto fit = [&](float value) { return tagged ? spare_last_bit(value) : value; };
  Pack<u32, kParts> parts;
  parts[0] = narrow_pair(fit(low), high);
  if constexpr (kParts == 2) {
    parts[0] &= ~u32(tagged);  // a subnormal may still have it set
    parts[1] = narrow_pair(fit((low - widen_pair(parts[0], 0)) * kLowPartScale),
                           (high - widen_pair(parts[0], 1)) * kLowPartScale);
  }
  return parts;
}

// The batch side of a product: kRows rows of Chunks * 32 values, in the order lanes read them.
template <int Chunks>
struct Tile {
  Words words[kParts][kTiles][Chunks][kWarp];

  // The eight values that include (row, k).
  INLINE Words& octet(int part, int row, int k) {
    return words[part][row / 8][k / kChunkDepth][row % 8 * 4 + k % kChunkDepth / 8];
  }
};

// A tile for values of any size: each row of each chunk has a scale of its own.
template <int Chunks>
struct ScaledTile {
  Tile<Chunks> tile;
  Pack<float, 2> down[kTiles][Chunks][4];

  // Called by whole warps, with consecutive lanes at consecutive k.
  template <int N>
  INLINE void put(int row, int k, const float (&values)[N]) {
    float peak = 0;
    if constexpr (kScaled) {
      UNROLL for (int i = 0; i < N; ++i) peak = raise_peak(peak, values[i]);
      peak = peak_of_lanes<kChunkDepth / N>(peak);
    }
    const Scale scale(peak);
    if (kScaled && k % kChunkDepth == 0)
      down[row / 8][k / kChunkDepth][row % 8 / 2][row % 2] = scale.down;
    constexpr int kPiece = N < 8 ? N : 8;
    UNROLL for (int first = 0; first < N; first += kPiece) {
      Pack<u32, kPiece / 2> pieces[kParts];
      UNROLL for (int i = 0; i < kPiece; i += 2) {
        const auto parts =
            split_pair(values[first + i] * scale.up, values[first + i + 1] * scale.up);
        UNROLL for (int part = 0; part < kParts; ++part) pieces[part][i / 2] = parts[part];
      }
      UNROLL for (int part = 0; part < kParts; ++part) {
        reinterpret_cast<Pack<u32, kPiece / 2>*>(
            &tile.octet(part, row, k + first))[k % 8 / kPiece] = pieces[part];
      }
    }
  }
};

}  // namespace lstm::cuda
