// The emulated GPU's state, which the scheduler shares with the twins of instructions.
#pragma once

#include <setjmp.h>

#include <cstring>
#include <memory>
#include <random>
#include <string_view>
#include <vector>

#include "scheduler.h"

#pragma GCC visibility push(hidden)
namespace emulator {

constexpr int kStackBytes = 96 << 10;

struct Barrier {
  int members = 0, arrived = 0;
  u32 round = 0;

  bool release_if_full() {
    if (arrived < members) return false;
    arrived = 0;
    ++round;
    return true;
  }
};

struct NamedBarrier {
  Barrier barrier;  // of warps
  u32 present = 0;  // a bit for each
};

// A store that other blocks see only once it has been released.
struct HeldStore {
  void* to;
  int bytes;
  char value[16];
};

struct PendingGemm {
  GroupGemm gemm;
  int group;
  size_t digest;  // of its operands in shared memory, when it began
};

struct Fibre;

struct Warp {
  Barrier barrier;
  Fibre* lanes[32];
  int block, registers;
  std::vector<HeldStore> held;  // from before its last sync
};

struct alignas(128) Line {
  char bytes[128];
};

struct Block {
  Barrier barrier;
  NamedBarrier named[16];
  u32 spare_registers = 0;  // for each lane
  std::vector<Line> shared;

  char* bytes() { return reinterpret_cast<char*>(shared.data()); }
  bool holds(size_t offset, size_t size) const {
    return offset + size <= shared.size() * sizeof(Line);
  }
};

struct Fibre {
  // It waits while *watched == seen.
  const u32* watched;
  u32 seen, polled_at = ~0u;
  bool finished;
  Place place;
  Warp* warp;
  Block* block;
  // Its side of a warp-wide instruction.
  u32 value, result, b[2];
  int source;
  const u32* a;
  float* d;
  double double_a, double_b, *double_d;
  jmp_buf context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  std::vector<HeldStore> held;
  std::vector<PendingGemm> gemms;
  int committed_groups;
  bool fenced;
};

inline std::vector<Block> blocks;
inline std::mt19937 generator;
inline Fibre* current;
inline const char* fault;

void wait_for_change(const u32& word);
// Lets every other warp have a turn.
void yield();
// Returns true in the last thread to arrive, which does not wait.
bool arrive(Barrier& barrier);

size_t messages_in_flight();
// Of those in flight, at random.
void deliver(size_t count);

inline size_t digest_of(const void* start, size_t bytes) {
  return std::hash<std::string_view>()({static_cast<const char*>(start), bytes});
}

}  // namespace emulator
#pragma GCC visibility pop
