#undef _FORTIFY_SOURCE  // it forbids jumping between stacks
#include "scheduler.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <random>
#include <vector>

#include "numbers.h"

namespace emulator {

const Place* running;

namespace {

constexpr int kStackBytes = 96 << 10, kRegisters = 64 << 10;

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

struct Fibre;

struct Warp {
  Barrier barrier;
  Fibre* lanes[32];
  int block, registers;
};

struct NamedBarrier {
  Barrier barrier;  // of warps
  u32 present = 0;  // a bit for each
};

struct alignas(16) Line {
  char bytes[16];
};

struct Block {
  Barrier barrier;
  NamedBarrier named[16];
  u32 spare_registers = 0;  // for each lane
  std::vector<Line> shared;
};

struct Fibre {
  jmp_buf context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Place place;
  Warp* warp;
  Block* block;
  bool finished;
  // It waits while *watched == seen.
  const u32* watched;
  u32 seen, polled_at = ~0u;
  // Its side of a warp-wide instruction.
  u32 value, result, b[2];
  int source;
  const u32* a;
  float* d;
};

struct TransactionBarrier {
  u32 phases;
  int outstanding : 31;
  bool armed : 1;

  void complete_if_done() {
    if (!armed || outstanding) return;
    armed = false;
    ++phases;
  }
};

struct LateStore {
  void* to;
  u32 words[4];
  TransactionBarrier* barrier;  // null for a 64-bit store to global memory
  Block* block;
};

std::vector<std::unique_ptr<Fibre>> fibres;
std::vector<Block> blocks;
std::vector<Warp> warps;
std::vector<LateStore> late_stores;
std::mt19937 generator;
Barrier cluster_barrier;
Fibre* current;
jmp_buf scheduler_context;
void (*entry)(const void*);
const void* entry_argument;
const char* fault;
u32 deliveries;
int unfinished;

void suspend() {
  if (!_setjmp(current->context)) _longjmp(scheduler_context, 1);
}

void wait_for_change(const u32& word) {
  current->watched = &word;
  current->seen = word;
  suspend();
}

// Never returns to the kernel.
void fail(const char* why) {
  fault = why;
  wait_for_change(current->value);
}

// Returns true in the last thread to arrive, which does not wait.
bool arrive(Barrier& barrier) {
  ++barrier.arrived;
  if (barrier.release_if_full()) return true;
  wait_for_change(barrier.round);
  return false;
}

void run_fibre() {
  for (;;) {
    suspend();
    entry(entry_argument);
    current->finished = true;
    --unfinished;
    // A warp-wide instruction needs every lane, but the other barriers forget threads that exit.
    for (Barrier* barrier : {&current->block->barrier, &cluster_barrier}) {
      --barrier->members;
      barrier->release_if_full();
    }
  }
}

void add_fibre() {
  current = fibres.emplace_back(std::make_unique<Fibre>()).get();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {current->stack.get(), 0, kStackBytes};
  makecontext(&context, run_fibre, 0);
  if (!_setjmp(scheduler_context)) setcontext(&context);
}

bool can_run(const Fibre& fibre) {
  return !fibre.finished && !(fibre.watched && *fibre.watched == fibre.seen);
}

__attribute__((noinline)) void resume(Fibre* fibre) {
  current = fibre;
  running = &fibre->place;
  fibre->watched = nullptr;
  if (!_setjmp(scheduler_context)) _longjmp(current->context, 1);
}

// As far as it can go, which puts it as far ahead of the others as the code allows.
bool run_warp(Warp& warp) {
  const u32 order = generator() % 32;
  for (bool ever = false;; ever = true) {
    bool moved = false;
    for (u32 index = 0; index < 32; ++index) {
      Fibre* const lane = warp.lanes[index ^ order];
      if (can_run(*lane)) resume(lane), moved = true;
    }
    if (!moved) return ever;
  }
}

void deliver(size_t count) {
  for (; count; --count) {
    std::swap(late_stores[generator() % late_stores.size()], late_stores.back());
    const LateStore store = late_stores.back();
    late_stores.pop_back();
    std::memcpy(store.to, store.words, store.barrier ? 16 : 8);
    ++deliveries;
    if (!store.barrier) continue;
    if (store.block->barrier.members == 0) fault = "a store reached a block that had exited";
    store.barrier->outstanding -= 16;
    store.barrier->complete_if_done();
  }
}

void run_together() {
  std::vector<Warp*> order;
  for (Warp& warp : warps) order.push_back(&warp);
  while (unfinished && !fault) {
    std::shuffle(order.begin(), order.end(), generator);
    const int starved = generator() % (blocks.size() + 1);
    bool moved = false, skipped = false;
    for (Warp* warp : order) {
      const bool ready =
          std::any_of(warp->lanes, warp->lanes + 32, [](Fibre* f) { return can_run(*f); });
      if (ready && (warp->block == starved || generator() % 3 == 0)) {
        skipped = true;
      } else if (ready) {
        moved |= run_warp(*warp);
      }
    }
    if (!moved && !skipped && late_stores.empty()) fault = "deadlock";
    deliver(generator() % 3 ? late_stores.size() : late_stores.size() * 7 / 8);
  }
  deliver(late_stores.size());
}

void start_blocks(long long first, long long total, int count, int threads, int shared_bytes) {
  blocks.assign(count, {});
  warps.assign(count * threads / 32, {});
  while (int(fibres.size()) < count * threads) add_fibre();
  unfinished = count * threads;
  cluster_barrier = {unfinished};
  for (Block& block : blocks) {
    block.barrier = {threads};
    block.shared.resize(shared_bytes / 16 + 1);
    std::memset(block.shared.data(), 0xff, block.shared.size() * 16);  // NaN in every format
  }
  for (int index = 0; index < unfinished; ++index) {
    Fibre& fibre = *fibres[index];
    fibre.block = &blocks[index / threads];
    fibre.warp = &warps[index / 32];
    fibre.warp->lanes[index % 32] = &fibre;
    fibre.warp->barrier = {32};
    fibre.warp->block = index / threads;
    fibre.warp->registers = std::min(256, kRegisters / threads / 8 * 8);
    fibre.place = {index % threads, first + index / threads, total, fibre.block->shared.data()};
    fibre.finished = false;
    fibre.watched = nullptr;
  }
}

template <class T>
T* in_block(Block& block, void* local) {
  const auto offset = static_cast<char*>(local) - static_cast<char*>(current->place.shared);
  return reinterpret_cast<T*>(block.shared.data()->bytes + offset);
}

}  // namespace

void sync_warp() { arrive(current->warp->barrier); }
void sync_block() { arrive(current->block->barrier); }
void sync_cluster() { arrive(cluster_barrier); }

void come_to_named(int name, int threads, bool wait) {
  if (name < 1 || name > 15 || threads % 32 || !threads) return fail("a bad named barrier");
  if (arrive(current->warp->barrier)) {
    NamedBarrier& named = current->block->named[name];
    const u32 bit = 1u << current->place.thread / 32;
    if (named.present & bit) fail("a warp came to a named barrier twice");
    if (named.present && named.barrier.members != threads / 32) fail("barrier counts differ");
    for (Fibre* lane : current->warp->lanes) lane->result = named.barrier.round;
    named.barrier.members = threads / 32;
    ++named.barrier.arrived;
    named.present = named.barrier.release_if_full() ? 0 : named.present | bit;
  }
  const u32& round = current->block->named[name].barrier.round;
  if (wait && round == current->result) wait_for_change(round);
}

void set_registers(int count, bool more) {
  Warp& warp = *current->warp;
  if (arrive(warp.barrier)) {
    const int wanted = count - warp.registers;
    if (count % 8 || count < 24 || count > 256 || (more ? wanted < 0 : wanted > 0))
      fail("a bad register count");
    u32& spare = current->block->spare_registers;
    while (int(spare) < wanted) wait_for_change(spare);
    spare -= wanted;
    warp.registers = count;
  }
  sync_warp();
}

u32 shuffle(u32 value, int lane) {
  current->value = value;
  current->source = lane;
  if (arrive(current->warp->barrier)) {
    for (Fibre* fibre : current->warp->lanes)
      fibre->result = current->warp->lanes[fibre->source]->value;
  }
  return current->result;
}

void mma(Operand operand, float* d, const u32* a, u32 b0, u32 b1) {
  current->a = a;
  current->d = d;
  current->b[0] = b0;
  current->b[1] = b1;
  if (!arrive(current->warp->barrier)) return;
  Fibre** const lanes = current->warp->lanes;
  double left[16][16], right[8][16];
  const auto unpack = [&](double* to, u32 word) {
    const bool half = operand == Operand::kHalf, whole = operand == Operand::kTf32;
    to[0] = whole ? float_of(word & ~0x1fffu) : half ? from_half(word) : float_of(word << 16);
    to[1] = whole ? 0 : half ? from_half(word >> 16) : float_of(word & ~0xffffu);
  };
  for (int lane = 0; lane < 32; ++lane) {
    const int g = lane / 4, k = lane % 4 * 2;
    for (int i = 0; i < 4; ++i) unpack(&left[g + i % 2 * 8][k + i / 2 * 8], lanes[lane]->a[i]);
    for (int i = 0; i < 2; ++i) unpack(&right[g][k + i * 8], lanes[lane]->b[i]);
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      double sum = lanes[lane]->d[i];
      for (int k = 0; k < 16; ++k)
        sum += left[lane / 4 + i / 2 * 8][k] * right[lane % 4 * 2 + i % 2][k];
      lanes[lane]->d[i] = round_toward_zero(sum);  // as tensor cores do
    }
  }
}

void store_late(u64* to, u64 value) {
  late_stores.push_back({to, {u32(value), u32(value >> 32)}, nullptr, nullptr});
}

// The caller's loads may be old, so it waits only if nothing has arrived since it last asked.
void await_stores() {
  if (current->polled_at == deliveries) wait_for_change(deliveries);
  current->polled_at = deliveries;
}

void barrier_init(u64* barrier) { *barrier = 0; }

void barrier_expect(u64* word, int bytes) {
  auto& barrier = *reinterpret_cast<TransactionBarrier*>(word);
  if (barrier.armed) fault = "a barrier got two arrivals in one phase";
  barrier.armed = true;
  barrier.outstanding += bytes;
  barrier.complete_if_done();
}

void barrier_wait(u64* word, int parity) {
  const auto& barrier = *reinterpret_cast<TransactionBarrier*>(word);
  while (int(barrier.phases % 2) == parity) wait_for_change(barrier.phases);
}

void store_remote(int rank, void* to, u64* barrier, const u32* words) {
  Block& block = blocks.at(rank);
  late_stores.push_back({in_block<void>(block, to),
                         {words[0], words[1], words[2], words[3]},
                         in_block<TransactionBarrier>(block, barrier),
                         &block});
}

const char* launch(void (*kernel)(const void*), const void* argument, long long count, int together,
                   int threads, int shared_bytes) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  entry = kernel;
  entry_argument = argument;
  fault = nullptr;
  for (long long first = 0; first < count && !fault; first += together) {
    start_blocks(first, count, together, threads, shared_bytes);
    run_together();
  }
  if (fault) fibres.clear();  // they are stuck inside the kernel
  return fault;
}

}  // namespace emulator

extern "C" void seed_emulator(unsigned seed) { emulator::generator.seed(seed); }
