// Replaces csrc/cuda/kernels/primitives/ptx_sm90a.cuh when the host compiler builds the kernels.
#pragma once

#include "cuda/kernels/primitives/ptx.cuh"

namespace lstm::cuda {

using emulator::bulk_copy, emulator::red_release_add, emulator::wgmma_commit, emulator::wgmma_fence;

inline void local_barrier_init(u64* barrier, int arrivals) { barrier_init(barrier, arrivals); }
inline void local_barrier_arrive(u64* barrier) { barrier_expect(barrier, 0); }
inline void local_barrier_wait(u64* barrier, int parity) { barrier_wait(barrier, parity); }
inline void fence_proxy() {}

template <class T>
void store_for_release(T* to, const T& value) {
  static_assert(sizeof(T) <= 16);
  emulator::store_for_release(&to[0], &value, sizeof(T));
}
inline u32 load_acquire(const u32* count) { return *count; }

template <bool Bfloat>
constexpr auto kWgmmaOperand = Bfloat ? emulator::Operand::kBfloat : emulator::Operand::kHalf;

template <bool Bfloat, bool Add, int N>
void wgmma(float (&d)[N][4], const Words& a, u64 b) {
  emulator::wgmma({kWgmmaOperand<Bfloat>, Add, N, d[0], a.values, 0, b});
}
template <bool Bfloat, bool Add, int N>
void wgmma(float (&d)[N][4], u64 a, u64 b) {
  emulator::wgmma({kWgmmaOperand<Bfloat>, Add, N, d[0], nullptr, a, b});
}
template <int Pending>
void wgmma_wait() {
  emulator::wgmma_wait(Pending);
}
template <int N>
void pin(float (&)[N][4]) {}

}  // namespace lstm::cuda
