// How a block's helpers and workers hand values to each other through shared memory.
#pragma once

#include "cuda/kernels/resident/team.cuh"

namespace lstm::cuda {

// For even and odd steps.
template <int GivenQuads, int ResultQuads>
struct Handover {
  CellQuads given[2][GivenQuads], results[2][ResultQuads];
  Pack<u32, 4> cuts[2][ceil_div(kRows, 4)];

  INLINE void put_cut(int step, const HelperSeat& seat, bool cut) {
    if (kResets && seat.is_taken() && seat.unit() == 0)
      cuts[step & 1][seat.row() / 4][seat.row() % 4] = cut;
  }
  INLINE bool cut(int step, const WorkerSeat& seat) const {
    return kResets && cuts[step & 1][seat.row() / 4][seat.row() % 4];
  }
};

// Stands for a part of shared memory that a plan does not have.
struct alignas(16) Absent {};

// The helpers' time loop. While the workers are at one step, give(step) makes the next ready and
// take(step, what give returned) stores the last. The workers must meet it once more than there
// are steps.
template <class Give, class Take>
INLINE void relay(int steps, const Give& give, const Take& take) {
  // Even and odd steps have registers of their own, so that a load in flight is never moved.
  decltype(give(0)) even{}, odd{};
  const auto run = [&](int step, auto& two_before) {
    const auto given = give(step);
    take(step - 2, two_before);
    two_before = given;
    if (step > steps) return false;
    sync_roles();
    return true;
  };
  NO_UNROLL for (int step = 0; run(step, even) && run(step | 1, odd);) step += 2;
}

}  // namespace lstm::cuda
