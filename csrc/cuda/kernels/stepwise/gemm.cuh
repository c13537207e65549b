// The GEMM of the cell kernels: weights stream from L2, and the warps split K.
#pragma once

#include "cuda/kernels/primitives/simt_gemm.cuh"
#include "cuda/kernels/stepwise/thread_map.cuh"

namespace lstm::cuda {

constexpr int kOutput = OUTPUT;
constexpr bool kTensorCores = TENSOR_CORES;
constexpr int kGroups = GROUPS;  // of 32 outputs
constexpr int kTiles = (kRows + 7) / 8;
constexpr int kInFlight = IN_FLIGHT;              // rounds of loads that a warp keeps in flight
constexpr int kSharingBlocks = kOwnGemm ? 1 : 2;  // on an SM
static_assert(!kTensorCores || kRows % 8 == 0);

// Accumulates the same tile as SimtSums. Any order of K is right so long as the operands agree.
class TensorCoreSums {
 public:
  struct Exchange {};

  INLINE explicit TensorCoreSums(Exchange&) {}

  INLINE void add(const Words (&weights)[kGroups][4], const Words (&rows)[kTiles]) {
    UNROLL for (int i = 0; i < 4 * kTiles * kGroups; ++i) {
      const int group = i / (4 * kTiles), half = i / (2 * kTiles) % 2, tile = i / 2 % kTiles;
      const int m = i % 2;
      multiply(sums_[group][tile][m], weights[group][2 * m], weights[group][2 * m + 1], rows[tile],
               half);
    }
  }

  template <class Visit>
  INLINE void for_each(const Visit& visit) {
    UNROLL for (int i = 0; i < 8 * kTiles * kGroups; ++i) {
      visit(at(i / 8 / kTiles, i / 8 % kTiles, i % 4, i / 4 % 2), i % 4);
    }
  }

  INLINE void store(Real* to, int stride) {
    UNROLL for (int i = 0; i < 2 * kTiles * kGroups; ++i) {
      const int group = i / 2 / kTiles, tile = i / 2 % kTiles, row = i % 2;
      Pack<Real, 4> four;
      UNROLL for (int output = 0; output < 4; ++output) four[output] = at(group, tile, output, row);
      *reinterpret_cast<Pack<Real, 4>*>(to + (8 * tile + lane_index() % 4 * 2 + row) * stride +
                                        group * kWarp + lane_index() / 4 * 4) = four;
    }
  }

 private:
  // A lane ends with its four outputs of rows 2q and 2q + 1 of each tile.
  INLINE Real& at(int group, int tile, int output, int row) {
    return sums_[group][tile][output / 2][output % 2 * 2 + row];
  }

  // Accumulates two outputs, over one half of the slices.
  static INLINE void multiply(float (&d)[4], const Words& first, const Words& second,
                              const Words& row, int half) {
    const auto word = [&](const Words& words, int i) {
      return kSixteenBit ? words[2 * half + i] : to_tf32(words[2 * half + i]);
    };
    const Words a{{word(first, 0), word(second, 0), word(first, 1), word(second, 1)}};
    if constexpr (kSixteenBit) {
      mma(d, a, word(row, 0), word(row, 1));
    } else {
      mma_tf32(d, a, word(row, 0), word(row, 1));
    }
  }
  static INLINE void multiply(double (&d)[4], const Words& first, const Words& second,
                              const Words& row, int half) {
    const auto value = [&](const Words& words) {
      return reinterpret<Pack<double, 2>>(words)[half];
    };
    UNROLL for (int output = 0; output < 2; ++output) {
      double two[2] = {d[2 * output], d[2 * output + 1]};
      mma_double(two, value(output ? second : first), value(row));
      d[2 * output] = two[0];
      d[2 * output + 1] = two[1];
    }
  }

  Real sums_[kGroups][kTiles][2][4] = {};
};

using WarpSums = Choose<kTensorCores, TensorCoreSums, SimtSums<kGroups, kRows>>::Type;

struct Partials {
  static constexpr int kStride = kGroups * kWarp + 4;  // against bank conflicts

  alignas(16) Real partials[kWarps][kRows][kStride];
  WarpSums::Exchange exchange[kWarps];

  // Ends with a block barrier.
  INLINE void put(WarpSums& sums) {
    sums.store(&partials[warp_index()][0][0], kStride);
    sync_block();
  }

  template <int N>
  INLINE Pack<Real, N> total(int row, int first_output) const {
    Pack<Real, N> sum{};
    UNROLL for (int warp = 0; warp < kWarps; ++warp) {
      const auto part = *reinterpret_cast<const Pack<Real, N>*>(&partials[warp][row][first_output]);
      UNROLL for (int i = 0; i < N; ++i) sum[i] += part[i];
    }
    return sum;
  }
};

struct NoPartials {};
using GemmShared = Choose<kOwnGemm, Partials, NoPartials>::Type;

// Zeros for a null row. The row must be as well aligned as a dense one of this size.
template <int N, int Size>
INLINE WordsOf<N> load_words(const Scalar* row, int first) {
  constexpr int kBytes = sizeof(Scalar);
  if (!row) return {};
  if constexpr (Size * kBytes % 4 == 0) {
    return load_pack<N * kBytes / 4, Size * kBytes / 4>(reinterpret_cast<const u32*>(row),
                                                        first * kBytes / 4);
  } else {
    return reinterpret<WordsOf<N>>(load_pack<N, Size>(row, first));
  }
}
template <int Size>
INLINE Words load_slice(const Scalar* row, int k) {
  return load_words<kSliceK, Size>(row, k);
}

// Calls use(load(k)) for each of this lane's slices of K, with the loads running ahead.
template <int K, class Load, class Use>
INLINE void stream_k(const Load& load, const Use& use) {
  constexpr int kRounds = (K + kWarps * kRoundK - 1) / (kWarps * kRoundK);
  constexpr int kStages = min(kInFlight, kRounds);
  const int first = warp_index() * kRoundK + lane_index() % 4 * kSliceK;
  const auto load_round = [&](int round) { return load(first + round * kWarps * kRoundK); };
  decltype(load(0)) stages[kStages];
  UNROLL for (int stage = 0; stage < kStages; ++stage) stages[stage] = load_round(stage);
  NO_UNROLL for (int round = kStages; round < kRounds + kStages; round += kStages) {
    UNROLL for (int stage = 0; stage < kStages; ++stage) {
      if (kRounds % kStages == 0 || round - kStages + stage < kRounds) use(stages[stage]);
      if (round + stage < kRounds) stages[stage] = load_round(round + stage);
    }
  }
}

}  // namespace lstm::cuda
