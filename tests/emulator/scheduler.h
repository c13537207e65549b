// What kernels and the driver ask of the emulated GPU. Threads are fibres, warps run in random
// order, and whatever is asynchronous on a GPU completes late.
#pragma once

#pragma GCC visibility push(default)
namespace emulator {

using u32 = unsigned;
using u64 = unsigned long long;

struct Place {
  int thread;
  long long block, blocks;
  void* shared;
};
extern const Place* running;

// `together` blocks run at the same time. Returns a fault's description, or null.
const char* launch(void (*kernel)(const void*), const void* argument, long long blocks,
                   int together, int threads, int shared_bytes);

// Ends the launch, and never returns to the kernel.
void fail(const char* why);

void sync_warp();
void sync_block();
void sync_cluster();
void sync_named(int name, int threads);
void set_registers(int count, bool more);
u32 shuffle(u32 value, int lane);

// messages.cpp

void store_late(u64* to, u64 value);
void await_stores();
void barrier_init(u64* barrier, int arrivals = 1);
void barrier_expect(u64* barrier, int bytes);
void barrier_wait(u64* barrier, int parity);
void store_remote(int rank, void* to, u64* barrier, const u32* words);
void bulk_copy(void* to, const void* from, int bytes, u64* barrier);
void store_for_release(void* to, const void* value, int bytes);
void red_release_add(u32* count);

// tensor_cores.cpp

enum class Operand { kHalf, kBfloat, kTf32 };

// One thread's side of a wgmma.
struct GroupGemm {
  Operand operand;
  bool add;
  int tiles;
  float* d;
  const u32* a;  // null if it is in shared memory
  u64 a_descriptor, b_descriptor;
};

void mma(Operand operand, float* d, const u32* a, u32 b0, u32 b1);
void mma_double(double* d, double a, double b);
void wgmma(const GroupGemm& gemm);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace emulator
#pragma GCC visibility pop
