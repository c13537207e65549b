// What both passes of a generated cell share in the persistent kernels. Generated source goes
// before this file, and defines Unit: lstm_ext/scanning/backends/cuda/units.py says what it holds.
#pragma once

#include "cuda/kernels/persistent/cta_group.cuh"
#include "cuda/kernels/scan/streams.cuh"

namespace lstm::cuda {

using Arguments = ScanArguments;

// The length of an array that may have no items.
INLINE constexpr int room(int count) { return count ? count : 1; }

// Width consecutive units of one row, with the values that are the same at every step.
template <int Width>
class Units {
 public:
  using Values = Pack<float, Width>;

  INLINE Units(const CtaGroup& group, const Walk& walk, int first)
      : walk(walk),
        row{static_cast<const Arguments&>(group.launch), walk.sequence, group.dir, walk.track.row},
        first(first) {
    for_each([&](int v) { Unit::read_parameters(v, row, first + v, parameters); });
  }

  // The units that pad a layer compute garbage, which must not reach a GEMM.
  INLINE bool is_real(int v) const { return kPaddedHidden == kHidden || first + v < kHidden; }

  // Visits the units that exist.
  template <class Visit>
  INLINE void for_each(const Visit& visit) const {
    UNROLL for (int v = 0; v < Width; ++v) {
      if (walk.exists() && is_real(v)) visit(v);
    }
  }

  INLINE void read_states(Values* states) const {
    if (!kBackward && walk.steps && walk.track.is_reset(walk.sequence, walk.first)) return;
    for_each([&](int v) { Unit::read_states(v, row, first + v, states); });
  }

  // Past its end a row keeps its states.
  INLINE void move_on(int step, bool reset, const Values* next, Values* states) const {
    UNROLL for (int k = 0; k < Unit::kStates; ++k) {
      if (runs(step)) states[k] = reset ? Values{} : next[k];
    }
  }

  INLINE void write_states(const Values* states) const {
    for_each([&](int v) { Unit::write_states(v, row, first + v, states); });
  }

  // Rows past the batch may count as running, since nothing of theirs is written.
  INLINE bool runs(int step) const { return !kRagged || walk.runs(step); }

  const Walk& walk;
  const RowOperands row;
  const int first;
  Values parameters[room(Unit::kParameters)] = {};
};

}  // namespace lstm::cuda
