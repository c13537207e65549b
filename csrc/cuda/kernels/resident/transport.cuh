// How the blocks of a team pass state to each other, with no barrier between them.
//
// Each phase has two slots, for even and odd steps, and nothing acknowledges a read. That is safe
// because every block sends to every other at every step, and does so only after a block barrier
// that follows all its reads of the step before. Whoever has received step s + 1 from everyone
// therefore knows that step s has been read, and may overwrite it.
#pragma once

#include "cuda/kernels/resident/team.cuh"

namespace lstm::cuda {

constexpr int kSlots = 2 * kPhases;
INLINE int slot_of(Turn turn) { return (turn.step & 1) * kPhases + turn.phase; }

// In a cluster, stores go straight to a peer's shared memory, where a barrier counts the bytes.
template <int Bytes>
struct Mailbox {
  u64 full[kSlots];

  INLINE void open() {
    for (int slot = thread_index(); slot < kSlots; slot += kThreads) {
      barrier_init(full + slot);
      barrier_expect(full + slot, Bytes);
    }
  }
  INLINE void send(Turn turn, int rank, void* to, const Words& value) {
    store_remote(rank, to, full + slot_of(turn), value);
  }
  // Every thread must call this.
  INLINE void receive(Turn turn) {
    barrier_wait(full + slot_of(turn), turn.step >> 1 & 1);
    if (thread_index() == 0) barrier_expect(full + slot_of(turn), Bytes);
  }
};

// In a grid, messages lie in L2 and readers poll them. The lowest bit of each 64 says which use of
// the slot wrote it, so no fence is needed. The host zeroes the wire before each launch, and a
// cooperative launch makes all blocks resident, so every wait ends.
//
// A thread receives Count messages in a turn. index_of(i) places each, or is negative for none.
template <class Message, i64 SlotMessages, int Count>
class Wire {
 public:
  INLINE explicit Wire(const Launch& launch)
      : messages_(in_register(static_cast<Message*>(launch.wire) +
                              block_index() / kBlocks * kSlots * SlotMessages)) {}

  INLINE void send(Turn turn, int index, Message message) const {
    UNROLL for (int i = 0; i < kElements; ++i) message[i] = (message[i] & ~1ull) | tag(turn);
    store_relaxed(slot(turn) + u32(index), message);
  }

  // Starts the first loads. Every receive needs one; other work may go between the two.
  template <class IndexOf>
  INLINE void request(Turn turn, const IndexOf& index_of, int first = 0) {
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      UNROLL for (int j = 0; j < kElements; ++j) loaded_[i][j] = tag(turn);
      if (exists(index_of, first + i))
        load_relaxed(loaded_[i], slot(turn) + u32(index_of(first + i)));
    }
  }

  // Calls visit(i, message) in order of i.
  template <class IndexOf, class Visit>
  INLINE void receive(Turn turn, const IndexOf& index_of, const Visit& visit) {
    NO_UNROLL for (int first = 0; first < Count; first += kInFlight) {
      if (first > 0) request(turn, index_of, first);
      while (!remove_tags(turn)) {
        poll_again();
        request(turn, index_of, first);
      }
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        if (exists(index_of, first + i)) visit(first + i, loaded_[i]);
      }
    }
  }

 private:
  static constexpr int kElements = sizeof(Message) / sizeof(u64);
  // At most 32 registers of loads at a time.
  static constexpr int kRounds = (Count * kElements + 15) / 16,
                       kInFlight = (Count + kRounds - 1) / kRounds;

  static INLINE u64 tag(Turn turn) { return ~turn.step >> 1 & 1; }
  template <class IndexOf>
  static INLINE bool exists(const IndexOf& index_of, int i) {
    return (Count % kInFlight == 0 || i < Count) && index_of(i) >= 0;
  }
  INLINE Message* slot(Turn turn) const {
    return in_register(messages_ + slot_of(turn) * SlotMessages);
  }

  // Returns whether all were this turn's.
  INLINE bool remove_tags(Turn turn) {
    u32 stale = 0;
    UNROLL for (int i = 0; i < kInFlight * kElements; ++i) stale |=
        loaded_[i / kElements][i % kElements] ^= tag(turn);
    return stale % 2 == 0;
  }

  Message* const messages_;
  Message loaded_[kInFlight] = {};
};

}  // namespace lstm::cuda
