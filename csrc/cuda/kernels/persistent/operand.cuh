// The activation operand of a persistent GEMM, in shared memory as 16-bit values. True float32 has
// a second part for each value, which holds the rounding error of the first.
#pragma once

#include "cuda/kernels/persistent/cta_group.cuh"

namespace lstm::cuda {

constexpr int kParts = kScaled && kExact ? 2 : 1;
// A generated cell's h may be of any size, so it has a scale for each chunk of a row at each step.
constexpr bool kScalesEachStep = kScaled && kGeneratedBlocks && !kBoundedH;
constexpr float kLowPartScale = 2048;
constexpr int kChunkK = 32;         // two MMA instructions
constexpr int kWordK = 8 / kParts;  // the values in 16 bytes

INLINE Pack<u32, kParts> split_pair(float first, float second) {
  Pack<u32, kParts> parts;
  parts[0] = narrow_pair(first, second);
  if constexpr (kParts == 2) {
    parts[1] = narrow_pair((first - widen_pair(parts[0], 0)) * kLowPartScale,
                           (second - widen_pair(parts[0], 1)) * kLowPartScale);
  }
  return parts;
}

// An MMA has eight columns (batch rows), and a lane gets the results of an even and an odd one. Up
// to four rows go in the even columns alone, which halves the results that a lane handles.
constexpr int kLaneRows = kRows < 8 ? 1 : 2;
INLINE int supplied_row() { return kRows < 8 ? lane_index() / 8 % kRows : lane_index() / 4; }
INLINE int result_row(int tile, int i) { return 8 * tile + lane_index() % 4 * kLaneRows + i; }

// The swizzled index of a row's 16-byte word, in a [words, Rows] array. Any range of words is
// contiguous, and neither a GEMM's loads nor the stores along a row have bank conflicts.
template <int Rows>
INLINE int place_of(u32 word, int row) {
  const int swizzle = Rows < 8 ? word * Rows / 8 % Rows : word % 4 * 2 + word / 4 % 2;
  return word * Rows + (row ^ swizzle);
}

// Writes values k .. k + N of a row. A word has pairs of values, each followed by its low parts.
template <int N>
INLINE void put_values(Words* words, int row, int k, const Pack<float, N>& values, float up = 1) {
  constexpr int kPiece = min(N, kWordK);
  UNROLL for (int first = 0; first < N; first += kPiece) {
    Words* const word = words + place_of<kRows>(u32(k + first) / kWordK, row);
    const int within = u32(k + first) % kWordK;
    if constexpr (N == 1) {
      const auto parts = split_pair(values[0] * up, 0);
      UNROLL for (int part = 0; part < kParts; ++part) {
        reinterpret_cast<u16*>(word)[(within / 2 * kParts + part) * 2 + within % 2] = parts[part];
      }
    } else {
      Pack<u32, kPiece / 2 * kParts> piece;
      UNROLL for (int i = 0; i < kPiece / 2; ++i) {
        const auto parts = split_pair(values[first + 2 * i] * up, values[first + 2 * i + 1] * up);
        UNROLL for (int part = 0; part < kParts; ++part) piece[i * kParts + part] = parts[part];
      }
      reinterpret_cast<decltype(piece)*>(word)[within / kPiece] = piece;
    }
  }
}

// kRows rows of Chunks * 32 values.
template <int Chunks>
struct Tile {
  static constexpr int kChunkWords = kChunkK / kWordK;
  Words words[Chunks * kChunkWords * kRows];

  // Zeroes the padding of K, which nothing else writes.
  INLINE void zero_from(int k) {
    for (int i = k / kWordK * kRows + thread_index(); i < Chunks * kChunkWords * kRows;
         i += kConsumers) {
      words[i] = {};
    }
  }
};

// A tile for values of any size: each row has a scale for every ScaleChunks chunks.
template <int Chunks, int ScaleChunks>
struct ScaledTile {
  Tile<Chunks> tile;
  Quad down[Chunks / ScaleChunks][ceil_div(kRows, 4)];

  INLINE float& down_of(int group, int row) { return down[group][row / 4][row % 4]; }
  INLINE void zero_from(int k) {
    tile.zero_from(k);
    const int group = k / (ScaleChunks * kChunkK) + thread_index() / kRows;
    if (group < Chunks / ScaleChunks) down_of(group, thread_index() % kRows) = 0;
  }
};

}  // namespace lstm::cuda
