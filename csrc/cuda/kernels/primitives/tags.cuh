// Messages in L2 that carry their own ready flag, so that readers poll them with no fence. A slot
// serves every second step, and the lowest bit of each 64 is the flag, or tag.
#pragma once

#include "cuda/kernels/primitives/ptx.cuh"

namespace lstm::cuda {

// The tag flips at each use of a slot. Steps 0 and 1 have 1, because the buffer starts as zeros.
INLINE u32 tag_of(int step) { return ~step >> 1 & 1; }

template <int N>
INLINE Pack<u64, N> with_tags(Pack<u64, N> message, int step) {
  UNROLL for (int i = 0; i < N; ++i) message[i] = (message[i] & ~1ull) | tag_of(step);
  return message;
}

// Returns whether every message had this step's tag. If not, they must be loaded again.
template <int N, int Count>
INLINE bool remove_tags(Pack<u64, N> (&messages)[Count], int step) {
  u32 stale = 0;
  UNROLL for (int i = 0; i < Count * N; ++i) stale |= u32(messages[i / N][i % N]) ^ tag_of(step);
  // Left to itself, the compiler tests each tag apart, and in a register of its own.
  if (in_register(stale) % 2) return false;
  UNROLL for (int i = 0; i < Count * N; ++i) messages[i / N][i % N] &= ~1ull;
  return true;
}

}  // namespace lstm::cuda
