// The matrix product of the cell kernels: weights stream from L2, and the warps split the depth.
#pragma once

#include "cuda/kernels/problem.cuh"

namespace lstm::cuda {

constexpr int kWarps = WARPS, kThreads = kWarp * kWarps;
constexpr int kTiles = TILES, kRows = 8 * kTiles;  // batch rows that a block takes at once
constexpr int kUnits = UNITS;                      // hidden units that a block owns
constexpr int kOutput = OUTPUT;
constexpr bool kOwnProduct = OWN_PRODUCT;  // false leaves the products to cuBLAS
constexpr bool kTensorCores = TENSOR_CORES;
constexpr int kDepthPerLane = 16 / sizeof(Scalar), kDepthPerWarp = 4 * kDepthPerLane;
static_assert(!kOwnProduct || kTensorCores || kTiles == 1);

using Slice = Pack<Scalar, kDepthPerLane>;
using Partials = Real[kOwnProduct ? kWarps : 1][kRows][kPairOutputs + 1];

// Which cells a thread updates: one unit, in rows kRowStep apart.
struct CellPlace {
  static constexpr int kUnitBlocks = (kHidden + kUnits - 1) / kUnits, kRowStep = kThreads / kUnits;
  int first_unit, unit, side;
  i64 first_row;

  INLINE explicit CellPlace(const Layer& layer) {
    const i64 tile = block_index() / kUnitBlocks;
    first_unit = block_index() % kUnitBlocks * kUnits;
    unit = first_unit + thread_index() % kUnits;
    side = tile % layer.directions;
    first_row = tile / layer.directions * kRows;
  }
};

// Zeros for a null row.
template <int Size>
INLINE Slice load_slice(const Scalar* row, int k) {
  return row ? load_pack<kDepthPerLane, Size>(row, k) : Slice{};
}

class TensorCoreSums {
 public:
  template <class Right>
  INLINE void add(const Slice (&weights)[4], const Right& right) {
    Words w[4];
    UNROLL for (int output = 0; output < 4; ++output) w[output] = operand(weights[output]);
    UNROLL for (int n = 0; n < kTiles; ++n) {
      const Words b = operand(right(8 * n + lane_index() / 4));
      UNROLL for (int k = 0; k < 4; k += 2) {
        UNROLL for (int m = 0; m < 2; ++m) {
          const Words a{{w[2 * m][k], w[2 * m + 1][k], w[2 * m][k + 1], w[2 * m + 1][k + 1]}};
          if constexpr (kSixteenBit) {
            mma(sums_[n].tile[m], a, b[k], b[k + 1]);
          } else {
            mma_tf32(sums_[n].tile[m], a, b[k], b[k + 1]);
          }
        }
      }
    }
  }

  INLINE void scale(Real factor) {
    UNROLL for (int i = 0; i < 8 * kTiles; ++i) sums_[i / 8].at(i % 4, i / 4 % 2) *= factor;
  }

  INLINE void store(Partials& partials) {
    UNROLL for (int i = 0; i < 8 * kTiles; ++i) {
      const int n = i / 8, output = i % 4, row = i / 4 % 2;
      partials[warp_index()][8 * n + lane_index() % 4 * 2 + row][lane_index() / 4 * 4 + output] =
          sums_[n].at(output, row);
    }
  }

 private:
  static INLINE Words operand(const Slice& slice) {
    Words words = reinterpret<Words>(slice);
    if constexpr (!kSixteenBit) {
      UNROLL for (int i = 0; i < 4; ++i) words[i] = to_tf32(words[i]);
    }
    return words;
  }

  PairSums sums_[kTiles] = {};
};

// The same tile on the ordinary units: a lane takes its slice of the depth for all eight rows.
class ScalarSums {
 public:
  template <class Right>
  INLINE void add(const Slice (&weights)[4], const Right& right) {
    UNROLL for (int row = 0; row < 8; ++row) {
      const Slice b = right(row);
      UNROLL for (int output = 0; output < 4; ++output) {
        UNROLL for (int k = 0; k < kDepthPerLane; ++k) sums_[row][output] +=
            widen(weights[output][k]) * widen(b[k]);
      }
    }
  }

  INLINE void scale(Real factor) {
    UNROLL for (int i = 0; i < 32; ++i) sums_[i / 4][i % 4] *= factor;
  }

  INLINE void store(Partials& partials) {
    UNROLL for (int i = 0; i < 32; ++i) {
      Real sum = sums_[i / 4][i % 4];
      sum += from_lane(sum, lane_index() ^ 1);
      sum += from_lane(sum, lane_index() ^ 2);
      if (lane_index() % 4 == i % 4) partials[warp_index()][i / 4][lane_index()] = sum;
    }
  }

 private:
  static INLINE Real from_lane(Real value, int lane) {
    auto words = reinterpret<Pack<u32, sizeof(Real) / 4>>(value);
    UNROLL for (int i = 0; i < int(sizeof(Real)) / 4; ++i) words[i] = shuffle(words[i], lane);
    return reinterpret<Real>(words);
  }

  Real sums_[8][4] = {};
};

using WarpSums = Choose<kTensorCores, TensorCoreSums, ScalarSums>::Type;

// left(k, weights) fills a lane's four slices of the weights; right(row, k) gives a batch row's.
template <int Depth, class Left, class Right>
INLINE void accumulate(WarpSums& sums, const Left& left, const Right& right) {
  constexpr int kRounds = (Depth + kWarps * kDepthPerWarp - 1) / (kWarps * kDepthPerWarp);
  UNROLL_BY_4 for (int round = 0; round < kRounds; ++round) {
    const int k =
        (round * kWarps + warp_index()) * kDepthPerWarp + lane_index() % 4 * kDepthPerLane;
    Slice weights[4];
    left(k, weights);
    sums.add(weights, [&](int row) { return right(row, k); });
  }
}

INLINE Real total(const Partials& partials, int row, int output) {
  Real sum = 0;
  if constexpr (kOwnProduct) {
    UNROLL for (int warp = 0; warp < kWarps; ++warp) sum += partials[warp][row][output];
  }
  return sum;
}

}  // namespace lstm::cuda
