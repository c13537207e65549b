// Stands in for csrc/cuda/kernels/primitives/ptx.cuh when the host compiler builds the kernels.
#pragma once

#include "cuda/kernels/primitives/words.cuh"
#include "numbers.h"
#include "scheduler.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define DEFINE_KERNEL(name, threads, Argument, argument)                                       \
  static_assert(sizeof(Argument) <= 4096);                                                     \
  void name##_body(const Argument& argument);                                                  \
  EXPORT const int name##_threads = threads;                                                   \
  EXPORT void name(const void* erased) { name##_body(*static_cast<const Argument*>(erased)); } \
  void name##_body(const Argument& argument)
#define KERNEL(...) DEFINE_KERNEL(__VA_ARGS__)  // which expands a name that is a macro
#define SHARING_KERNEL(name, threads, blocks, ...) KERNEL(name, threads, __VA_ARGS__)
#define NO_UNROLL
#define UNROLL_BY_4
// Loops stay rolled and calls stay calls, which compiles several times faster.
#undef UNROLL
#define UNROLL
#undef INLINE
#define INLINE inline

namespace lstm::cuda {

using emulator::barrier_expect, emulator::barrier_init, emulator::barrier_wait;
using emulator::bits_of, emulator::float_of, emulator::from_half, emulator::to_half;
using emulator::shuffle, emulator::sync_block, emulator::sync_cluster, emulator::sync_warp;

inline int thread_index() { return emulator::running->thread; }
inline u32 block_index() { return emulator::running->block; }
inline i64 block_count() { return emulator::running->blocks; }
inline void* shared_bytes() { return emulator::running->shared; }

inline u32 largest_in_warp(u32 value) {
  for (int distance = 1; distance < 32; distance *= 2) {
    value = max(value, shuffle(value, (thread_index() ^ distance) % 32));
  }
  return value;
}
using emulator::sync_named;
template <int Count>
void take_registers() {
  emulator::set_registers(Count, true);
}
template <int Count>
void give_registers() {
  emulator::set_registers(Count, false);
}

template <class T>
T* in_global(T* pointer) {
  return pointer;
}
template <class T>
T in_register(T value) {
  return value;
}
inline void fail_assertion(const char* message) { emulator::fail(message); }
inline void assume(bool fact) {
  if (!fact) __builtin_trap();
}
// A real read, so that a sanitizer checks the address.
inline void prefetch_to_l2(const void* address) { *static_cast<const volatile char*>(address); }

inline float magnitude(float x) { return __builtin_fabsf(x); }
inline float larger(float a, float b) { return __builtin_fmaxf(a, b); }
inline float square_root(float x) { return __builtin_sqrtf(x); }
inline double square_root(double x) { return __builtin_sqrt(x); }
inline double exponential(double x) { return __builtin_exp(x); }
inline double hyperbolic_tangent(double x) { return __builtin_tanh(x); }
inline float fast_exp2(float x) { return emulator::approximate(__builtin_exp2(x), 2); }
inline float fast_reciprocal(float x) { return emulator::approximate(1.0 / x, 1); }

inline u32 to_half_pair(float low, float high) { return to_half(low) | u32(to_half(high)) << 16; }
inline u32 to_bfloat_pair(float low, float high) {
  return emulator::to_bfloat(low) | emulator::to_bfloat(high) << 16;
}
inline u32 to_tf32(u32 bits) { return bits_of(emulator::to_tf32(float_of(bits))); }

inline void mma_half(float (&d)[4], const Words& a, u32 b0, u32 b1) {
  emulator::mma(emulator::Operand::kHalf, d, a.values, b0, b1);
}
inline void mma_bfloat(float (&d)[4], const Words& a, u32 b0, u32 b1) {
  emulator::mma(emulator::Operand::kBfloat, d, a.values, b0, b1);
}
inline void mma_tf32(float (&d)[4], const Words& a, u32 b0, u32 b1) {
  emulator::mma(emulator::Operand::kTf32, d, a.values, b0, b1);
}

inline void mma_double(double (&d)[2], double a, double b) { emulator::mma_double(d, a, b); }

template <int N>
void load_relaxed(Pack<u64, N>& to, const Pack<u64, N>* from) {
  to = *from;
}
template <int N>
void store_relaxed(Pack<u64, N>* to, const Pack<u64, N>& value) {
  for (int i = 0; i < N; ++i) emulator::store_late(&(*to)[i], value[i]);
}
inline void poll_again() { emulator::await_stores(); }

inline u32 shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - static_cast<const char*>(shared_bytes());
}
inline void store_remote(int rank, void* to, u64* barrier, const Words& value) {
  emulator::store_remote(rank, to, barrier, value.values);
}

}  // namespace lstm::cuda
