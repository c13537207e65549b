// How the blocks of a CTA group pass state to each other, with no barrier between them.
//
// There are two slots, for even and odd steps, and nothing acknowledges a read. That is safe
// because every block sends to every other at every step, and does so only after a block barrier
// that follows all its reads of the step before. A block that has received step s + 1 from all
// others therefore knows that step s has been read, and may overwrite it.
#pragma once

#include "cuda/kernels/persistent/message_formats.cuh"

namespace lstm::cuda {

constexpr int kSlots = 2;
INLINE int slot_of(int step) { return step & 1; }
// The slots that a block keeps in shared memory: only a cluster's peers write there directly.
constexpr int kSharedSlots = kExchange == Exchange::kCluster ? kSlots : 1;
INLINE int shared_slot_of(int step) { return step & (kSharedSlots - 1); }

// In a cluster, stores go straight to a peer's shared memory, where an mbarrier counts the bytes.
template <int Bytes>
struct alignas(16) Mailbox {
  u64 full[kSlots];

  INLINE void open() {
    UNROLL for (int slot = 0; kExchange == Exchange::kCluster && slot < kSlots; ++slot) {
      if (thread_index() == 0) barrier_init(full + slot);
    }
  }
  INLINE void send(int step, int rank, void* to, const Words& value) {
    store_remote(rank, to, full + slot_of(step), value);
  }
  // Thread 0 must be among the callers. Bytes may come before they are expected. A slot's barrier
  // ends a phase at each use, so the parity to wait for flips at every second step.
  INLINE void receive(int step) {
    if (thread_index() == 0) barrier_expect(full + slot_of(step), Bytes);
    barrier_wait(full + slot_of(step), step >> 1 & 1);
  }
};

// In a grid, messages lie in L2 and readers poll them. Their tags say which use of the slot wrote
// them, so no fence is needed. The buffer is zeroed before each launch, and a cooperative launch
// runs all blocks at once, so every wait ends.
template <class Format, int SlotMessages>
class ExchangeBuffer {
 public:
  using Message = typename Format::Message;
  static_assert(kExchange != Exchange::kGrid ||
                    kSlots * SlotMessages * sizeof(Message) == EXCHANGE_BYTES,
                "the planner has another size for the buffer");

  INLINE explicit ExchangeBuffer(const Launch& launch)
      : messages_(in_register(static_cast<Message*>(launch.exchange_buffer) +
                              i64(block_index() / kBlocks) * kSlots * SlotMessages)) {}

  INLINE void send(int step, int index, const Message& message) const {
    store_relaxed(slot(step) + u32(index), message);
  }

  // Polls Count loads, each of as many messages as fill a Load, and calls visit(i, load) in order
  // of i. index_of(i) is the load's index in the slot, or negative if there is none.
  template <class Load, int Count, class IndexOf, class Visit>
  INLINE void receive(int step, const IndexOf& index_of, const Visit& visit) const {
    constexpr int kElements = sizeof(Load) / sizeof(u64);
    // At most 32 registers of loads at a time.
    constexpr int kInFlight = ceil_div(Count, ceil_div(Count * kElements, 16));
    const Load* const from = reinterpret_cast<const Load*>(slot(step));
    const u32 wanted = tag_of(step) * Format::kMark;
    NO_UNROLL for (int first = 0; first < Count; first += kInFlight) {
      const auto exists = [&](int i) {
        return (Count % kInFlight == 0 || first + i < Count) && index_of(first + i) >= 0;
      };
      Load loaded[kInFlight] = {};
      for (;; poll_again()) {
        UNROLL for (int i = 0; i < kInFlight; ++i) {
          if (exists(i)) load_relaxed(loaded[i], from + u32(index_of(first + i)));
        }
        u32 stale = 0;
        UNROLL for (int i = 0; i < kInFlight * kElements; ++i) {
          const u32 marks = Format::marks(loaded[i / kElements][i % kElements]);
          stale |= exists(i / kElements) ? marks ^ wanted : 0;
        }
        if (!(in_register(stale) & Format::kMark)) break;
      }
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        if (exists(i)) visit(first + i, loaded[i]);
      }
    }
  }

  // Polls a message that carries its step's number in place of a tag, since not every step sends
  // it.
  INLINE Message receive_rare(int step, int index) const {
    for (Message message;; poll_again()) {
      load_relaxed(message, slot(step) + u32(index));
      if (Format::is_for(message, step)) return message;
    }
  }

 private:
  INLINE Message* slot(int step) const {
    return in_register(messages_ + slot_of(step) * SlotMessages);
  }

  Message* const messages_;
};

}  // namespace lstm::cuda
