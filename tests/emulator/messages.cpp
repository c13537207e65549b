// Stores, copies and counts that arrive late and out of order, and the barriers that count them.
#include "machine.h"

namespace emulator {
namespace {

// An mbarrier, in its own eight bytes.
struct CountingBarrier {
  u32 phases : 21, arrivals : 11;
  u32 missing : 11;
  int bytes : 21;

  void complete_if_done() {
    if (missing || bytes) return;
    missing = arrivals;
    ++phases;
  }
};

struct Message {
  enum Kind { kStore, kCopy, kCount } kind;
  void* to;
  int bytes;
  u32 words[4];
  CountingBarrier* barrier;  // with its block, for shared memory
  Block* block;
  const void* from;  // with the digest of what was there when the copy began
  size_t digest;
};

std::vector<Message> messages;
u32 deliveries;

CountingBarrier& barrier_at(void* word) { return *static_cast<CountingBarrier*>(word); }

size_t shared_offset(const void* local) {
  return static_cast<const char*>(local) - current->block->bytes();
}

void land(const Message& message) {
  if (message.kind == Message::kCount) return void(++*static_cast<u32*>(message.to));
  const bool copy = message.kind == Message::kCopy;
  if (copy && digest_of(message.from, message.bytes) != message.digest)
    fault = "the source of a bulk copy changed under it";
  std::memcpy(message.to, copy ? message.from : message.words, message.bytes);
  if (!message.barrier) return;
  if (message.block->barrier.members == 0) fault = "a store reached a block that had exited";
  message.barrier->bytes -= message.bytes;
  message.barrier->complete_if_done();
}

}  // namespace

size_t messages_in_flight() { return messages.size(); }

void deliver(size_t count) {
  for (; count; --count, ++deliveries) {
    std::swap(messages[generator() % messages.size()], messages.back());
    land(messages.back());
    messages.pop_back();
  }
}

void store_late(u64* to, u64 value) {
  messages.push_back({Message::kStore, to, 8, {u32(value), u32(value >> 32)}});
}

// The caller's loads may be old, so it waits only if nothing has arrived since it last asked.
void await_stores() {
  if (current->polled_at == deliveries) wait_for_change(deliveries);
  current->polled_at = deliveries;
}

void barrier_init(u64* word, int arrivals) {
  if (arrivals < 1) fail("a barrier expects no arrivals");
  barrier_at(word) = {0, u32(arrivals), u32(arrivals), 0};
}

void barrier_expect(u64* word, int bytes) {
  CountingBarrier& barrier = barrier_at(word);
  if (!barrier.missing) fail("a barrier got too many arrivals in one phase");
  --barrier.missing;
  barrier.bytes += bytes;
  barrier.complete_if_done();
}

void barrier_wait(u64* word, int parity) {
  while (int(barrier_at(word).phases % 2) == parity) wait_for_change(*reinterpret_cast<u32*>(word));
}

void store_remote(int rank, void* to, u64* barrier, const u32* words) {
  Block& block = blocks.at(rank);
  messages.push_back({Message::kStore,
                      block.bytes() + shared_offset(to),
                      16,
                      {words[0], words[1], words[2], words[3]},
                      &barrier_at(block.bytes() + shared_offset(barrier)),
                      &block});
}

// A copy may read and write at any time until it completes, so its destination is spoilt at once.
void bulk_copy(void* to, const void* from, int bytes, u64* barrier) {
  if ((size_t(to) | size_t(from) | bytes) % 16 || !current->block->holds(shared_offset(to), bytes))
    fail("a misplaced bulk copy");
  barrier_expect(barrier, bytes);
  std::memset(to, 0xff, bytes);
  messages.push_back({Message::kCopy,
                      to,
                      bytes,
                      {},
                      &barrier_at(barrier),
                      current->block,
                      from,
                      digest_of(from, bytes)});
}

void store_for_release(void* to, const void* value, int bytes) {
  if (size_t(to) % bytes) fail("a misaligned store");
  std::memcpy(current->held.emplace_back(HeldStore{to, bytes}).value, value, bytes);
}

void red_release_add(u32* count) {
  for (std::vector<HeldStore>* held : {&current->warp->held, &current->held}) {
    for (const HeldStore& store : *held) std::memcpy(store.to, store.value, store.bytes);
    held->clear();
  }
  messages.push_back({Message::kCount, count});
}

}  // namespace emulator
