// Runs CUDA threads as fibres, with warps in random order and stores between blocks arriving late.
#pragma once

#pragma GCC visibility push(default)
namespace emulator {

using u32 = unsigned;
using u64 = unsigned long long;

enum class Operand { kHalf, kBfloat, kTf32 };

struct Place {
  int thread;
  long long block, blocks;
  void* shared;
};
extern const Place* running;

void sync_warp();
void sync_block();
void sync_cluster();
void come_to_named(int name, int threads, bool wait);
void set_registers(int count, bool more);
u32 shuffle(u32 value, int lane);
void mma(Operand operand, float* d, const u32* a, u32 b0, u32 b1);
void store_late(u64* to, u64 value);
void await_stores();
void barrier_init(u64* barrier);
void barrier_expect(u64* barrier, int bytes);
void barrier_wait(u64* barrier, int parity);
void store_remote(int rank, void* to, u64* barrier, const u32* words);

// `together` blocks run at the same time. Returns a fault's description, or null.
const char* launch(void (*kernel)(const void*), const void* argument, long long blocks,
                   int together, int threads, int shared_bytes);

}  // namespace emulator
#pragma GCC visibility pop
