// A warp's share of a GEMM on CUDA cores, for true float32 and float64.
#pragma once

#include "cuda/kernels/primitives/scalar.cuh"

namespace lstm::cuda {

// In each round, lane (g, q) holds 16-byte slice q of K for outputs 4g .. 4g + 3, and for row g.
constexpr int kSliceK = sizeof(Words) / sizeof(Scalar), kRoundK = 4 * kSliceK;
using Slice = Pack<Scalar, kSliceK>;

constexpr int kRealWords = sizeof(Real) / sizeof(u32);

INLINE Real from_lane(Real value, int lane) {
  auto words = reinterpret<Pack<u32, kRealWords>>(value);
  UNROLL for (int i = 0; i < kRealWords; ++i) words[i] = shuffle(words[i], lane);
  return reinterpret<Real>(words);
}

// Accumulates Rows rows of Groups * 32 outputs. Every lane needs all the rows, so they pass through
// shared memory.
template <int Groups, int Rows>
class SimtSums {
 public:
  static constexpr int kTiles = (Rows + 7) / 8;
  using Exchange = Words[kTiles][kWarp];

  INLINE explicit SimtSums(Exchange& exchange) : exchange_(exchange) {}

  INLINE void add(const Words (&weights)[Groups][4], const Words (&rows)[kTiles]) {
    sync_warp();
    UNROLL for (int tile = 0; tile < kTiles; ++tile) exchange_[tile][lane_index()] = rows[tile];
    sync_warp();
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Slice b = reinterpret<Slice>(exchange_[row / 8][row % 8 * 4 + lane_index() % 4]);
      UNROLL for (int output = 0; output < 4 * Groups; ++output) {
        const Slice a = reinterpret<Slice>(weights[output / 4][output % 4]);
        UNROLL for (int k = 0; k < kSliceK; ++k) {
          sums_[row][output] += widen(a[k]) * widen(b[k]);
        }
      }
    }
  }

  // Calls visit(sum, which of the lane's four outputs it is).
  template <class Visit>
  INLINE void for_each(const Visit& visit) {
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int output = 0; output < 4 * Groups; ++output) {
        visit(sums_[row][output], output % 4);
      }
    }
  }

  // Reduces over the four K slices by a butterfly, in which each shuffle halves what a lane holds.
  INLINE void store(Real* to, int stride) {
    const int lane = lane_index();
    UNROLL for (int i = 0; i < Rows * Groups; ++i) {
      const Real* const four = sums_[i / Groups] + i % Groups * 4;
      Real two[2];
      UNROLL for (int j = 0; j < 2; ++j) {
        const Real low = four[j], high = four[j + 2];
        two[j] = (lane & 2 ? high : low) + from_lane(lane & 2 ? low : high, lane ^ 2);
      }
      to[i / Groups * stride + i % Groups * kWarp + lane] =
          (lane & 1 ? two[1] : two[0]) + from_lane(lane & 1 ? two[0] : two[1], lane ^ 1);
    }
  }

 private:
  Exchange& exchange_;
  Real sums_[Rows][4 * Groups] = {};
};

// N elements as the 32-bit words that a load gives. Unpacking them would wait for the load.
template <int N>
using WordsOf = Pack<u32, N * sizeof(Scalar) / sizeof(u32)>;

// A slice of a [K, outputs] matrix: four neighbouring outputs for each k.
struct Across {
  WordsOf<4> at[kSliceK];

  INLINE void transpose(Words (&to)[4]) const {
    UNROLL for (int i = 0; i < 16; ++i) {
      const int output = i / 4, word = i % 4;
      if constexpr (kSixteenBit) {
        const auto half = [&](int k) { return at[k][output / 2] >> output % 2 * 16 & 0xffff; };
        to[output][word] = half(2 * word) | half(2 * word + 1) << 16;
      } else {
        to[output][word] = at[word / kRealWords][output * kRealWords + word % kRealWords];
      }
    }
  }
};

}  // namespace lstm::cuda
