// The input GEMM on a forward kernel's producer warps, for narrow inputs, so that W_ih x never goes
// through global memory.
#pragma once

#include "cuda/kernels/persistent/gemm.cuh"
#include "cuda/kernels/persistent/producers.cuh"

namespace lstm::cuda {

template <int Input, int Held>
class FusedInput {
  using Matrix = PersistentMatrix<kGates * kUnits, Input, kProducerWarps, 1, Held>;
  // Lanes of one warp share a row, and take its quads in turn.
  static constexpr int kRowLanes = min(kWarp, kProducers / kRows);
  static constexpr int kPieces = ceil_div(Input, 4 * kRowLanes);
  static constexpr int kSizeK = Matrix::kChunks * kChunkK;
  static_assert(Input == 0 || kProducers % kRows == 0);

 public:
  struct Shared {
    typename Matrix::Shared weights;
    ScaledTile<Matrix::kChunks, Matrix::kChunks> x;
  };

  INLINE FusedInput(const CtaGroup& group, Shared& shared)
      : shared_(shared),
        walk_(group.walk(row(), takes_part())),
        reader_(walk_, kPrefetchSteps),
        x_(required(group.launch.layer.x), group.launch.layer.x_strides, walk_, column()),
        matrix_(producer_index() / kWarp,
                gate_weights<Input>(group.d.weights.ih, group,
                                    [](int gate) { return input_block(kKind, gate); }),
                shared.weights) {
    fetch(0);
  }

  // Steps must come in order, with a barrier of the producers between any two.
  INLINE void multiply(int step, CellQuads& to) {
    if (takes_part()) {
      stage();
      fetch(step + 1);
    }
    sync_producers();
    matrix_.multiply(shared_.x, [&](int, int row, int output, const Quad& sums) {
      to.quads[row][output / kGates] = sums;
    });
  }

 private:
  using Pieces = Columns<4, kPieces, Input, 4 * kRowLanes>;

  static INLINE bool takes_part() { return producer_index() < kRows * kRowLanes; }
  static INLINE int row() { return producer_index() / kRowLanes; }
  static INLINE int column() { return producer_index() % kRowLanes * 4; }

  INLINE void fetch(int step) { x_.fetch(next_, reader_.to(walk_, step)); }

  INLINE void stage() const {
    float peak = 0;
    UNROLL for (int i = 0; kScaled && i < 4 * kPieces; ++i) {
      peak = larger(peak, magnitude(next_[i / 4][i % 4]));
    }
    const Scale scale(kScaled ? peak_of_lanes<kRowLanes>(peak) : 1);
    if (kScaled && column() == 0) shared_.x.down_of(0, row()) = scale.down;
    UNROLL for (int piece = 0; piece < ceil_div(kSizeK, 4 * kRowLanes); ++piece) {
      const int k = piece * 4 * kRowLanes + column();
      Quad values{};
      UNROLL for (int i = 0; piece < kPieces && i < 4; ++i) values[i] = next_[piece][i];
      if (k < kSizeK) put_values(shared_.x.tile.words, row(), k, values, scale.up);
    }
  }

  Shared& shared_;
  const Walk walk_;
  Reader reader_;
  Pieces x_;
  const Matrix matrix_;
  typename Pieces::Loaded next_ = {};  // in flight
};

// Without fusion, the host has run the input GEMM beforehand.
template <int Held>
class FusedInput<0, Held> {
 public:
  using Shared = Absent;

  INLINE FusedInput(const CtaGroup&, Shared&) {}
  INLINE void multiply(int, CellQuads&) {}
};

}  // namespace lstm::cuda
