// How a block's producer and consumer warps pass values to each other through shared memory.
#pragma once

#include "cuda/kernels/persistent/cta_group.cuh"

namespace lstm::cuda {

// Double-buffered: the first index is the step's parity.
template <int InputQuads, int ResultQuads>
struct Staging {
  CellQuads inputs[2][InputQuads], results[2][ResultQuads];
  Pack<u32, 4> resets[2][ceil_div(kRows, 4)];

  INLINE void put_reset(int step, const ProducerMap& map, bool reset) {
    if (kResets && map.has_cells() && map.unit() == 0)
      resets[step & 1][map.row() / 4][map.row() % 4] = reset;
  }
  INLINE bool is_reset(int step, const ConsumerMap& map) const {
    return kResets && resets[step & 1][map.row() / 4][map.row() % 4];
  }
};

// Stands in for a part of shared memory that a plan does not have.
struct alignas(16) Absent {};

// The producers' time loop. While the consumers compute step s, give(s + 1) stages the next inputs
// and take(s - 1, what give returned for it) stores the last results. The consumers must call
// sync_handoff steps + 1 times.
template <class Give, class Take>
INLINE void producer_loop(int steps, const Give& give, const Take& take) {
  // Even and odd steps have registers of their own, so that a load in flight is never moved.
  decltype(give(0)) even{}, odd{};
  const auto run = [&](int step, auto& two_before) {
    const auto inputs = give(step);
    take(step - 2, two_before);
    two_before = inputs;
    if (step > steps) return false;
    sync_handoff();
    return true;
  };
  NO_UNROLL for (int step = 0; run(step, even) && run(step | 1, odd);) step += 2;
}

}  // namespace lstm::cuda
