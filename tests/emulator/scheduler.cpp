// Runs threads as fibres, and holds the barriers between them.
#undef _FORTIFY_SOURCE  // it forbids jumping between stacks
#include <ucontext.h>

#include <algorithm>
#include <mutex>

#include "machine.h"

namespace emulator {

const Place* running;

namespace {

constexpr int kRegisters = 64 << 10;

std::vector<std::unique_ptr<Fibre>> fibres;
std::vector<Warp> warps;
Barrier cluster_barrier;
jmp_buf scheduler_context;
void (*entry)(const void*);
const void* entry_argument;
u32 passes;
int unfinished;

void suspend() {
  if (!_setjmp(current->context)) _longjmp(scheduler_context, 1);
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
    if (!moved && !skipped && !messages_in_flight()) fault = "deadlock";
    deliver(generator() % 3 ? messages_in_flight() : messages_in_flight() * 7 / 8);
    ++passes;
  }
  deliver(messages_in_flight());
}

void start_blocks(long long first, long long total, int count, int threads, int shared_bytes) {
  blocks.assign(count, {});
  warps.assign(count * threads / 32, {});
  while (int(fibres.size()) < count * threads) add_fibre();
  unfinished = count * threads;
  cluster_barrier = {unfinished};
  for (Block& block : blocks) {
    block.barrier = {threads};
    block.shared.resize(shared_bytes / sizeof(Line) + 1);
    std::memset(block.shared.data(), 0xff,
                block.shared.size() * sizeof(Line));  // NaN in every format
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
    fibre.held.clear();
    fibre.gemms.clear();
    fibre.committed_groups = 0;
    fibre.fenced = false;
  }
}

}  // namespace

void wait_for_change(const u32& word) {
  current->watched = &word;
  current->seen = word;
  suspend();
}

void yield() { wait_for_change(passes); }

void fail(const char* why) {
  fault = why;
  wait_for_change(current->value);
}

bool arrive(Barrier& barrier) {
  ++barrier.arrived;
  if (barrier.release_if_full()) return true;
  wait_for_change(barrier.round);
  return false;
}

void sync_warp() {
  std::vector<HeldStore>& held = current->warp->held;
  held.insert(held.end(), current->held.begin(), current->held.end());
  current->held.clear();
  arrive(current->warp->barrier);
}

void sync_block() { arrive(current->block->barrier); }
void sync_cluster() { arrive(cluster_barrier); }

void sync_named(int name, int threads) {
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
  if (round == current->result) wait_for_change(round);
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
