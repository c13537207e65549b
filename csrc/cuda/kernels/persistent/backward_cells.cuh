// The built-in cells in the backward kernel. scan/backward_cells.cuh has generated ones.
#pragma once

#include "cuda/kernels/persistent/backward_io.cuh"
#include "cuda/kernels/recurrence/cells.cuh"

namespace lstm::cuda {

using Arguments = Launch;

// A consumer's cells. Past a row's end they keep their state, and their dz is not stored.
class Cells {
 public:
  INLINE Cells(const CtaGroup& group, const ConsumerMap& map, const Walk& walk)
      : d_(group.d),
        walk_(walk),
        state_{walk, group.unit(map)},
        mask_(state_.mask(d_, group.launch.layer.keep_scale)),
        dh_(state_.read_from(d_.dh_n)),
        dc_(state_.read_from(d_.dc_n)) {}

  INLINE Results update(int step, const Inputs& inputs) {
    Results results;
    reverse_cells(inputs, walk_.runs(step), dh_, dc_, results.dz);
    reset_ = inputs.reset;
    return results;
  }

  INLINE void carry(int step, const Values& gemm_out) {
    UNROLL for (int v = 0; v < kWidth; ++v) {
      if (runs(step)) dh_[v] = reset_ ? 0 : gemm_out[v] * mask_[v];
    }
  }

  INLINE void finish() const {
    state_.write_to(d_.dh0, has_cell_state(kKind) ? dh_ : dh_ + dc_);
    state_.write_to(d_.dc0, has_cell_state(kKind) ? dc_ : Values{});
  }

 private:
  INLINE bool runs(int step) const { return !kRagged || walk_.runs(step); }

  const Direction& d_;
  const Walk& walk_;
  const StateSlice<kWidth> state_;
  const Values mask_;
  Values dh_, dc_;
  bool reset_ = false;
};

}  // namespace lstm::cuda
