// A generated cell in the persistent backward kernel, in place of persistent/backward_cells.cuh.
#pragma once

#include "cuda/kernels/scan/unit_io.cuh"

namespace lstm::cuda {

// The consumers themselves store what depends on a step's GEMM, which comes too late for the I/O
// stage. They do not know the hops of packed input.
static_assert(!kPacked || Unit::kDirect == 0);

class Cells {
 public:
  INLINE Cells(const CtaGroup& group, const ConsumerMap& map, const Walk& walk)
      : units_(group, walk, group.unit(map)), stores_(units_.row, walk, units_.first) {
    units_.read_states(states_);
  }

  INLINE Results update(int step, const Inputs& inputs) {
    Results results{};
    add_to_sums(step, [&](int v, Values* sums) {
      Unit::update(v, units_.parameters, inputs.staged, states_, results.dz, results.stored, kept_,
                   sums);
      UNROLL for (int gate = 0; gate < kGates; ++gate) {
        if (!units_.is_real(v)) results.dz[gate][v] = 0;
      }
    });
    reset_ = inputs.reset;
    return results;
  }

  INLINE void carry(int step, const Values& gemm_out) {
    Values next[Unit::kStates], stored[room(Unit::kDirect)];
    add_to_sums(step, [&](int v, Values* sums) {
      Unit::carry(v, units_.parameters, kept_, &gemm_out, next, stored, sums);
    });
    units_.move_on(step, reset_, next, states_);
    if (units_.walk.runs(step)) stores_.store(0, stored);
  }

  INLINE void finish() const {
    units_.write_states(states_);
    units_.for_each([&](int v) { Unit::write_sums(v, units_.row, units_.first + v, sums_); });
    zero_padding<kWidth, Unit::Direct, room(Unit::kDirect)>(units_.row, units_.walk, units_.first);
  }

 private:
  // Calls run(v, sums) for each cell, and keeps what it added if the row has not ended.
  template <class Function>
  INLINE void add_to_sums(int step, const Function& run) {
    Values sums[room(Unit::kSums)];
    UNROLL for (int k = 0; k < Unit::kSums; ++k) sums[k] = sums_[k];
    UNROLL for (int v = 0; v < kWidth; ++v) run(v, sums);
    UNROLL for (int k = 0; k < Unit::kSums; ++k) {
      if (units_.runs(step)) sums_[k] = sums[k];
    }
  }

  const Units<kWidth> units_;
  Streams<kWidth, Unit::Direct, false> stores_;
  Values states_[Unit::kStates] = {}, sums_[room(Unit::kSums)] = {};
  Values kept_[room(Unit::kKept)] = {};  // from before the GEMM, for carry()
  bool reset_ = false;
};

}  // namespace lstm::cuda
