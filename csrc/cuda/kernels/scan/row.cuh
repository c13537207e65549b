// One batch row in the stepwise kernel of a step program, which has a block for each row. Where no
// column depends on another, several blocks share a row's columns.
#pragma once

#include "cuda/kernels/primitives/simt_gemm.cuh"
#include "cuda/kernels/scan/operands.cuh"

namespace lstm::cuda {

constexpr int kThreads = THREADS, kRowBlocks = ROW_BLOCKS;

class Row : public RowOperands {
 public:
  INLINE explicit Row(const ScanArguments& arguments)
      : RowOperands{arguments, arguments.layer.sequence,
                    int(block_index() / kRowBlocks % arguments.layer.directions),
                    block_index() / kRowBlocks / arguments.layer.directions},
        track_{row, sequence.length(row), arguments.layer.direction[dir].reverse} {}

  // Goes to a step of the pass, and returns whether that is within the row's length.
  INLINE bool move_to(Time step) {
    t = descends() ? sequence.steps - 1 - step : step;
    const bool is_reset = track_.active(t) && track_.is_reset(sequence, t);
    reads_zeros = is_reset && !kBackward;
    carries_zeros = is_reset && kBackward;
    return track_.active(t);
  }

  // Calls visit(column) for this thread's share of `width` columns.
  template <class Visit>
  INLINE void for_columns(int width, const Visit& visit) const {
    NO_UNROLL for (int column = block_index() % kRowBlocks * kThreads + thread_index();
                   column < width; column += kRowBlocks * kThreads) {
      visit(column);
    }
  }

  // Combines term(column) over `width` columns in a fixed order, and gives every thread the result.
  // Successive reductions alternate between two buffers, so each needs only one barrier.
  template <class Combine, class Term>
  INLINE Real reduce(int width, Real identity, const Combine& combine, const Term& term) {
    Real own = identity;
    for_columns(width, [&](int column) { own = combine(own, term(column)); });
    UNROLL for (int distance = 1; distance < kWarp; distance *= 2) {
      own = combine(own, from_lane(own, lane_index() ^ distance));
    }
    auto& partials = shared_memory<Real[2][kThreads / kWarp], SHARED_BYTES>()[turn_ ^= 1];
    if (lane_index() == 0) partials[warp_index()] = own;
    sync_block();
    Real all = partials[0];
    UNROLL for (int warp = 1; warp < kThreads / kWarp; ++warp) all = combine(all, partials[warp]);
    return all;
  }

  // The states are double-buffered: the step at time t reads the half t & 1, and writes the other.
  INLINE int first_half() const { return (descends() ? track_.length - 1 : 0) & 1; }
  INLINE int last_half() const { return (descends() ? 1 : track_.length) & 1; }

  Time t = 0;
  bool reads_zeros = false, carries_zeros = false;  // for the states, at a reset

 private:
  INLINE bool descends() const { return track_.reverse != kBackward; }

  const Track track_;
  int turn_ = 0;
};

}  // namespace lstm::cuda
