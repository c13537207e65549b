// W_ih x inside the forward kernel, for narrow inputs, so that the product never crosses memory.
#pragma once

#include "cuda/kernels/resident/product.cuh"

namespace lstm::cuda {

// A block's products for one turn: by row, then gate, then unit. The padding avoids bank conflicts.
struct GateSums {
  Pack<float, 4> rows[kRows][kUnits + 1];

  INLINE Values of(const Member& me, int gate) const {
    return reinterpret_cast<const Values*>(
        rows[me.local_row()])[(gate * kUnits + me.local_unit()) / kWidth];
  }
};

// Turn j multiplies x_j, stages x_(j+1) in shared memory and fetches x_(j+2).
template <int Input, int Held>
class FusedInput {
 public:
  using Matrix = ResidentMatrix<kGates * kUnits, Input, 1, Held>;
  static constexpr int kWarpWords = Matrix::kWarpWords;

  struct Shared {
    typename Matrix::Shared weights;
    typename Matrix::ScaledOperand x[2];
    GateSums sums[2];
  };

  static INLINE void pack(const Array& weights, const PackPlace& place, Words* to, float* scale) {
    Matrix::pack(
        place.warp,
        [&](int output, int k) {
          return place.weight<Input>(weights, output / kUnits, output % kUnits, k);
        },
        to, scale);
  }

  INLINE FusedInput(const Launch& launch, const Words* weights, const float* scale, Shared& shared)
      : matrix_(weights, *scale, shared.weights), x_(elements(launch.layer.x)), shared_(shared) {}

  // Ends with a block barrier.
  INLINE void start(const Member& me) {
    fetch(me, {0, 0});
    stage({0, 0});
    fetch(me, Turn{0, 0}.next());
    sync_block();
  }

  // A block barrier must lie between two calls.
  INLINE void advance(const Member& me, Turn turn) {
    stage(turn.next());
    fetch(me, turn.next().next());
    matrix_.multiply(shared_.x[turn.parity()],
                     [&](int, int row, int output, const Pack<float, 4>& sums) {
                       shared_.sums[turn.parity()].rows[row][output / 4] = sums;
                     });
  }

  INLINE Values product(const Member& me, Turn turn, int gate) const {
    return shared_.sums[turn.parity()].of(me, gate);
  }

 private:
  static constexpr int kRowThreads = Matrix::kChunks * kChunkDepth / 4;
  static_assert(kRows * kRowThreads <= kThreads);

  static INLINE bool takes_part() { return thread_index() < kRows * kRowThreads; }
  static INLINE int column() { return thread_index() % kRowThreads * 4; }

  INLINE void fetch(const Member& me, Turn turn) {
    if (!takes_part()) return;
    const Track track = me.track(turn.phase, thread_index() / kRowThreads);
    next_ = {};
    if (me.runs(track, turn.step)) next_.fetch(x_ + me.line(track, turn.step) * Input, column());
    if (column() < Input && me.runs(track, turn.step + kPrefetchSteps)) {
      prefetch_to_l2(x_ + me.line(track, turn.step + kPrefetchSteps) * Input + column());
    }
  }

  INLINE void stage(Turn turn) const {
    if (!takes_part()) return;
    const float values[4] = {next_[0], next_[1], next_[2], next_[3]};
    shared_.x[turn.parity()].put(thread_index() / kRowThreads, column(), values);
  }

  const Matrix matrix_;
  const Scalar* const x_;
  Shared& shared_;
  Fetched<Scalar, 4, Input> next_;
};

// The input product was taken beforehand.
template <int Held>
class FusedInput<0, Held> {
 public:
  static constexpr int kWarpWords = 0;
  struct Shared {};

  static INLINE void pack(const Array&, const PackPlace&, Words*, float*) {}
  INLINE FusedInput(const Launch&, const Words*, const float*, Shared&) {}
  INLINE void start(const Member&) {}
  INLINE void advance(const Member&, Turn) {}
  INLINE Values product(const Member&, Turn, int) const { return {}; }
};

}  // namespace lstm::cuda
