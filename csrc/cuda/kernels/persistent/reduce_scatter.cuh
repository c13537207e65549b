// The backward exchange, a reduce-scatter: each block has a partial dh for every unit, and needs
// the sum for its own units.
#pragma once

#include "cuda/kernels/persistent/transport.cuh"

namespace lstm::cuda {

// A CTA group of one block may use split-K, and each slice then counts as a sender.
template <int SplitK>
class ReduceScatter {
  static_assert(SplitK == 1 || kExchange == Exchange::kBlock);
  static constexpr int kRowQuads = kUnits / 4, kQuads = kRows * kRowQuads;
  // In a grid the consumers first reduce the senders' messages to this many partial sums.
  static constexpr int kSlices = min(min(kConsumers / kQuads, kBlocks), 16);
  static constexpr int kTerms = kExchange == Exchange::kGrid ? kSlices : kBlocks * SplitK;

 public:
  struct Shared {
    Quad inboxes[kSharedSlots][kTerms][kQuads];
    Mailbox<kBlocks * kQuads * sizeof(Quad)> mailbox;
  };

  INLINE ReduceScatter(const CtaGroup& group, Shared& shared)
      : group_(group), shared_(shared), buffer_(group.launch) {
    shared.mailbox.open();
  }

  INLINE void send(int step, int slice, int row, int unit, const Quad& dh) const {
    if (kPaddedHidden % kPairOutputs != 0 && unit >= kPaddedHidden) return;
    const int owner = u32(unit) / kUnits, at = place(row, u32(unit) % kUnits);
    if constexpr (kExchange == Exchange::kBlock) {
      inbox(step, slice)[at] = dh;
    } else if constexpr (kExchange == Exchange::kCluster) {
      shared_.mailbox.send(step, owner, inbox(step, group_.rank) + at, reinterpret<Words>(dh));
    } else {
      buffer_.send(step, (owner * kBlocks + group_.rank) * kQuads + at,
                   SumFormat::encode(dh, step));
    }
  }

  // Called by every consumer.
  INLINE void receive(int step, bool cell_warp) const {
    if constexpr (kExchange == Exchange::kCluster) {
      if (cell_warp) shared_.mailbox.receive(step);
      return;
    }
    if constexpr (kExchange == Exchange::kGrid) {
      const u32 consumer = consumer_map().index;
      if (consumer < kSlices * kQuads) add_up_slice(step, consumer);
    }
    sync_consumers();
  }

  // The received dh of a consumer's own cells.
  INLINE Values total(int step, const ConsumerMap& map) const {
    constexpr int kChains = min(kTerms, 4 / kWidth);
    Values sums[kChains];
    UNROLL for (int term = 0; term < kTerms; ++term) {
      const Quad* const quad = inbox(step, term) + place(map.row(), map.unit());
      const Values part = reinterpret_cast<const Values*>(quad)[map.unit() % 4 / kWidth];
      sums[term % kChains] = term < kChains ? part : sums[term % kChains] + part;
    }
    UNROLL for (int chain = 1; chain < kChains; ++chain) sums[0] = sums[0] + sums[chain];
    return sums[0];
  }

 private:
  // The rows that a GEMM's lanes hold at one time lie together, so that their stores coalesce.
  static INLINE int place(u32 row, u32 unit) {
    if (kRows < 8) return place_of<kRows>(unit / 4, row);
    return (row / 8 * 2 + row % 2) * 4 * kRowQuads +
           place_of<4>(unit / 4, (row % 8 / 2) ^ (row % 2 * 2));
  }

  INLINE Quad* inbox(int step, int term) const {
    return shared_.inboxes[shared_slot_of(step)][term];
  }

  INLINE void add_up_slice(int step, u32 consumer) const {
    using Message = SumFormat::Message;
    const auto index_of = [&](int i) {
      const int from_all = i * kSlices * kQuads + consumer;
      const int index = group_.rank * kBlocks * kQuads + from_all;
      assume(index >= 0);
      return kBlocks % kSlices == 0 || from_all < kBlocks * kQuads ? index : -1;
    };
    Quad sum{};
    buffer_.template receive<Message, ceil_div(kBlocks, kSlices)>(
        step, index_of, [&](int, const Message& message) { SumFormat::add(sum, message); });
    inbox(step, consumer / kQuads)[consumer % kQuads] = sum;
  }

  const CtaGroup& group_;
  Shared& shared_;
  const ExchangeBuffer<SumFormat, kBlocks * kBlocks * kQuads> buffer_;
};

}  // namespace lstm::cuda
