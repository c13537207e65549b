// The PTX that only sm_90a has: bulk copies, counters and wgmma. The emulator replaces this file.
#pragma once

#include "cuda/kernels/primitives/ptx.cuh"

namespace lstm::cuda {

// mbarriers that only their own block uses.

INLINE void local_barrier_init(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}
INLINE void local_barrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}
INLINE void local_barrier_wait(u64* barrier, int parity) {
  asm volatile(
      "{.reg .pred p;\n"
      "WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@!p bra WAIT;}" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// Bulk copies and wgmma see this thread's earlier stores only after this fence.
INLINE void fence_proxy() { asm volatile("fence.proxy.async;" ::: "memory"); }

// Copies from global to shared memory, in multiples of 16 bytes, and arrives on the barrier.
INLINE void bulk_copy(void* to, const void* from, int bytes, u64* barrier) {
  asm volatile(
      "fence.proxy.async.global;\n"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%2], %3;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %3, [%2];" ::
          "r"(shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "r"(shared_address(barrier)), "r"(bytes)
      : "memory");
}

// A counter between the blocks of a grid. A thread that acquires the count sees the stores that
// were released into it: those of the adding thread, and those of its warp before a sync_warp.

template <class T>
INLINE void store_for_release(T* to, const T& value) {
  *in_global(to) = value;
}
INLINE void red_release_add(u32* count) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(__cvta_generic_to_global(count))
               : "memory");
}
INLINE u32 load_acquire(const u32* count) {
  u32 seen;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
               : "=r"(seen)
               : "l"(__cvta_generic_to_global(count))
               : "memory");
  return seen;
}

// wgmma: d = a * b or d += a * b, with 64 x 16 values in a and 16 x 8N in b. Each of the four warps
// has 16 rows, and holds a and each tile of d as it would for mma_half. b is the descriptor of a
// matrix in shared memory, and a may be one too.

#define D(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define WGMMA_OF(type, columns, operands, ...)                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " " operands \
               ";"                                                                                \
               : __VA_ARGS__, "l"(b), "n"(int(Add)))
#define WGMMA(...)                 \
  if constexpr (Bfloat) {          \
    WGMMA_OF("bf16", __VA_ARGS__); \
  } else {                         \
    WGMMA_OF("f16", __VA_ARGS__);  \
  }
#define D8 "{%0,%1,%2,%3}, "
#define D16 "{%0,%1,%2,%3,%4,%5,%6,%7}, "
#define D24 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11}, "
#define D32 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, "
#define A "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])

template <bool Bfloat, bool Add, int N>
INLINE void wgmma(float (&d)[N][4], const Words& a, u64 b) {
  if constexpr (N == 1) {
    WGMMA(8, D8 "{%4,%5,%6,%7}, %8, %9, 1, 1, 0", D(0) : A)
  } else if constexpr (N == 2) {
    WGMMA(16, D16 "{%8,%9,%10,%11}, %12, %13, 1, 1, 0", D(0), D(1) : A)
  } else if constexpr (N == 3) {
    WGMMA(24, D24 "{%12,%13,%14,%15}, %16, %17, 1, 1, 0", D(0), D(1), D(2) : A)
  } else {
    WGMMA(32, D32 "{%16,%17,%18,%19}, %20, %21, 1, 1, 0", D(0), D(1), D(2), D(3) : A)
  }
}

template <bool Bfloat, bool Add, int N>
INLINE void wgmma(float (&d)[N][4], u64 a, u64 b) {
  if constexpr (N == 1) {
    WGMMA(8, D8 "%4, %5, %6, 1, 1, 0, 0", D(0) : "l"(a))
  } else if constexpr (N == 2) {
    WGMMA(16, D16 "%8, %9, %10, 1, 1, 0, 0", D(0), D(1) : "l"(a))
  } else if constexpr (N == 3) {
    WGMMA(24, D24 "%12, %13, %14, 1, 1, 0, 0", D(0), D(1), D(2) : "l"(a))
  } else {
    WGMMA(32, D32 "%16, %17, %18, 1, 1, 0, 0", D(0), D(1), D(2), D(3) : "l"(a))
  }
}

// Must precede the first wgmma, and follow any other use of a wgmma's registers.
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits for all but the last Pending of the committed groups.
template <int Pending>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
// Keeps the compiler from moving its own uses of d across a fence or a wait.
template <int N>
INLINE void pin(float (&d)[N][4]) {
  UNROLL for (int n = 0; n < N; ++n) asm volatile("" : D(n)::"memory");
}

#undef A
#undef D
#undef D8
#undef D16
#undef D24
#undef D32

}  // namespace lstm::cuda
