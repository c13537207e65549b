// Every CUDA built-in and PTX instruction that the kernels use. The emulator replaces this file.
#pragma once

#include "cuda/kernels/primitives/words.cuh"

// Launch bounds make the compiler leave registers for `blocks` blocks on an SM.
#define SHARING_KERNEL(name, threads, blocks, Argument, argument) \
  extern "C" __global__ void __launch_bounds__(threads, blocks)   \
      name(const __grid_constant__ Argument argument)
#define KERNEL(name, threads, Argument, argument) \
  SHARING_KERNEL(name, threads, 1, Argument, argument)
#define NO_UNROLL _Pragma("unroll 1")
#define UNROLL_BY_4 _Pragma("unroll 4")

extern __shared__ __align__(128) lstm::cuda::Words dynamic_shared[];

namespace lstm::cuda {

INLINE int thread_index() { return threadIdx.x; }
INLINE u32 block_index() { return blockIdx.x; }
INLINE i64 block_count() { return gridDim.x; }
INLINE void* shared_bytes() { return dynamic_shared; }
INLINE void sync_block() { __syncthreads(); }
INLINE u32 shuffle(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }
// Needs sm_80.
INLINE u32 largest_in_warp(u32 value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// Warp specialisation. Named barriers are 1 to 15, and whole warps take part in them.

INLINE void sync_warp() { __syncwarp(); }
// Waits until `threads` threads have reached barrier `name`, and makes their stores visible.
INLINE void sync_named(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
// For sm_90a. Every warp of a warpgroup sets the same count, a multiple of 8 from 24 to 256.
template <int Count>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
INLINE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

// Lets the compiler use global, not generic, loads and stores.
template <class T>
INLINE T* in_global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Stops the compiler from reading a kernel argument again at each use.
template <class T>
INLINE T* in_register(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}
// Stops the compiler from rearranging the arithmetic on either side of a value.
INLINE u32 in_register(u32 value) {
  asm("" : "+r"(value));
  return value;
}

// A device-side assertion: the launch fails, and so does all later work.
INLINE void fail_assertion(const char* message) { __assertfail(message, "lstm_ext", 0, "", 1); }

INLINE void assume(bool fact) { __builtin_assume(fact); }

INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Arithmetic.

INLINE u32 bits_of(float value) { return __float_as_uint(value); }
INLINE float float_of(u32 bits) { return __uint_as_float(bits); }
INLINE float magnitude(float x) { return fabsf(x); }
INLINE float larger(float a, float b) { return fmaxf(a, b); }  // ignores NaN
INLINE float square_root(float x) { return sqrtf(x); }
INLINE double square_root(double x) { return sqrt(x); }
INLINE double exponential(double x) { return exp(x); }
INLINE double hyperbolic_tangent(double x) { return tanh(x); }

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float from_half(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}
INLINE u16 to_half(float value) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

#if __CUDA_ARCH__ >= 800
INLINE u32 to_half_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
INLINE u32 to_bfloat_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
#else
INLINE u32 to_half_pair(float low, float high) { return to_half(low) | u32(to_half(high)) << 16; }
INLINE u32 to_bfloat_pair(float low, float high) {
  return round_to_bfloat(bits_of(low)) | round_to_bfloat(bits_of(high)) << 16;
}
#endif

// Tensor cores: d += a * b on a 16 x 8 tile. With g = lane / 4 and q = lane % 4, a holds the words
// (g, q), (g + 8, q), (g, q + 4), (g + 8, q + 4), b0 and b1 are words q and q + 4 of column g,
// and d is (g, 2q), (g, 2q + 1), (g + 8, 2q), (g + 8, 2q + 1). A word is two halves or one TF32.

#define MMA(shape_and_types)                                                \
  asm volatile("mma.sync.aligned." shape_and_types                          \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

INLINE void mma_half(float (&d)[4], const Words& a, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  MMA("m16n8k16.row.col.f32.f16.f16");
#else
  UNROLL for (int k = 0; k < 2; ++k) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
        "{%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
  }
#endif
}
INLINE void mma_bfloat(float (&d)[4], const Words& a, u32 b0, u32 b1) {
  MMA("m16n8k16.row.col.f32.bf16.bf16");
}
INLINE void mma_tf32(float (&d)[4], const Words& a, u32 b0, u32 b1) {
  MMA("m16n8k8.row.col.f32.tf32.tf32");
}
// From sm_80 on, an 8 x 8 tile: a is (g, q), b is row q of column g, and d is (g, 2q), (g, 2q + 1).
INLINE void mma_double(double (&d)[2], double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
               : "+d"(d[0]), "+d"(d[1])
               : "d"(a), "d"(b));
}
INLINE u32 to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(float_of(bits)));
  return bits;
}

// Between the blocks of a grid. Each 64-bit element is accessed atomically; a pair is not.

INLINE void load_relaxed(Pack<u64, 1>& to, const Pack<u64, 1>* from) {
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];"
               : "=l"(to[0])
               : "l"(__cvta_generic_to_global(from))
               : "memory");
}
INLINE void load_relaxed(Pack<u64, 2>& to, const Pack<u64, 2>* from) {
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0,%1}, [%2];"
               : "=l"(to[0]), "=l"(to[1])
               : "l"(__cvta_generic_to_global(from))
               : "memory");
}
INLINE void store_relaxed(Pack<u64, 1>* to, const Pack<u64, 1>& value) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(__cvta_generic_to_global(to)),
               "l"(value[0])
               : "memory");
}
INLINE void store_relaxed(Pack<u64, 2>* to, const Pack<u64, 2>& value) {
  asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1,%2};" ::"l"(__cvta_generic_to_global(to)),
               "l"(value[0]), "l"(value[1])
               : "memory");
}
// Called between two polls. Only the emulator does anything here.
INLINE void poll_again() {}

// Between the blocks of a cluster, from sm_90 on.

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}
INLINE void barrier_init(u64* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\nfence.mbarrier_init.release.cluster;" ::"r"(
                   shared_address(barrier))
               : "memory");
}
// Arrives on an mbarrier that expects one arrival. Its phase ends once `bytes` have been stored.
INLINE void barrier_expect(u64* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}
// Acquires at cluster scope. From CUDA 12.8 the fence can be limited to shared memory, so that it
// does not invalidate L1.
INLINE void barrier_wait(u64* barrier, int parity) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define WAIT_ORDER "relaxed"
#define WAIT_FENCE "fence.acquire.sync_restrict::shared::cluster.cluster;"
#else
#define WAIT_ORDER "acquire"
#define WAIT_FENCE ""
#endif
  u32 done;
  do {
    asm volatile(
        "{.reg .pred p;\n"
        "mbarrier.try_wait.parity." WAIT_ORDER
        ".cluster.shared::cta.b64 p, [%1], %2;\n"
        "selp.u32 %0, 1, 0, p;}"
        : "=r"(done)
        : "r"(shared_address(barrier)), "r"(parity)
        : "memory");
  } while (!done);
  asm volatile(WAIT_FENCE ::: "memory");
}
// Stores to the same address in the shared memory of block `rank`, and counts the bytes on that
// block's mbarrier.
INLINE void store_remote(int rank, void* to, u64* barrier, const Words& value) {
  asm volatile(
      "{.reg .u32 to, barrier;\n"
      "mapa.shared::cluster.u32 to, %0, %2;\n"
      "mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3,%4,%5,%6}, "
      "[barrier];}" ::"r"(shared_address(to)),
      "r"(shared_address(barrier)), "r"(rank), "r"(value[0]), "r"(value[1]), "r"(value[2]),
      "r"(value[3])
      : "memory");
}

}  // namespace lstm::cuda
