// The backward exchange: each block has a partial dh for every unit, and needs its own units' sum.
#pragma once

#include "cuda/kernels/resident/operand.cuh"
#include "cuda/kernels/resident/transport.cuh"

namespace lstm::cuda {

// A team of one block may split the depth over its warps, each of which then counts as a sender.
template <int DepthWarps>
class ReduceScatter {
  static_assert(DepthWarps == 1 || kExchange == Exchange::kBlock);
  using Quad = Pack<float, 4>;
  static constexpr int kRowQuads = kUnits / 4, kQuads = kRows * kRowQuads;
  // In a grid the threads first add up the senders in a few slices.
  static constexpr int kSlices = kThreads / kQuads < kBlocks ? kThreads / kQuads : kBlocks;
  static constexpr int kTerms = kExchange == Exchange::kGrid ? kSlices : kBlocks * DepthWarps;
  using Inbox = Quad[kTerms][kRows][kRowQuads + 1];

 public:
  struct Shared {
    Inbox inboxes[kExchange == Exchange::kCluster ? kSlots : 1];
    Mailbox<kBlocks * kQuads * sizeof(Quad)> mailbox;
  };

  INLINE ReduceScatter(const Launch& launch, Shared& shared) : shared_(shared), wire_(launch) {
    if constexpr (kExchange == Exchange::kCluster) shared.mailbox.open();
  }

  INLINE void send(Turn turn, const Member& me, int slice, int row, int unit,
                   const Quad& dh) const {
    if (kPaddedHidden % kPairOutputs != 0 && unit >= kPaddedHidden) return;
    const int owner = unit / kUnits, quad = unit % kUnits / 4;
    if constexpr (kExchange == Exchange::kBlock) {
      inbox(turn)[slice][row][quad] = dh;
    } else if constexpr (kExchange == Exchange::kCluster) {
      shared_.mailbox.send(turn, owner, &inbox(turn)[me.rank][row][quad], reinterpret<Words>(dh));
    } else {
      wire_.send(turn, (owner * kBlocks + me.rank) * kQuads + row * kRowQuads + quad, encode(dh));
    }
  }

  // Called by every thread, some time before it receives the turn.
  INLINE void request(Turn turn, const Member& me) {
    if constexpr (kExchange == Exchange::kGrid) wire_.request(turn, Share{me.rank});
  }

  // Called by every thread. Outside a cluster this is also a block barrier.
  INLINE void receive(Turn turn, const Member& me) {
    if constexpr (kExchange == Exchange::kCluster) return shared_.mailbox.receive(turn);
    if constexpr (kExchange == Exchange::kGrid) {
      const Share share{me.rank};
      Quad sum{};
      wire_.receive(turn, share, [&](int, const Message& message) {
        UNROLL for (int i = 0; i < 4; ++i) sum[i] += decode(message, i);
      });
      if (share.exists())
        inbox(turn)[share.slice][share.quad / kRowQuads][share.quad % kRowQuads] = sum;
    }
    sync_block();
  }

  // The received dh of a thread's own cells.
  INLINE Values total(Turn turn, const Member& me) const {
    constexpr int kChains = kTerms * kWidth > 8 && kWidth < 4 ? 4 / kWidth : 1;
    Values sums[kChains];
    UNROLL for (int term = 0; term < kTerms; ++term) {
      const Values part = reinterpret_cast<const Values*>(
          inbox(turn)[term][me.local_row()])[me.local_unit() / kWidth];
      sums[term % kChains] = term < kChains ? part : sums[term % kChains] + part;
    }
    UNROLL for (int chain = 1; chain < kChains; ++chain) sums[0] = sums[0] + sums[chain];
    return sums[0];
  }

 private:
  // The messages on the wire that a thread adds up.
  struct Share {
    int rank, slice = thread_index() / kQuads, quad = thread_index() % kQuads;

    INLINE bool exists() const { return kSlices * kQuads == kThreads || slice < kSlices; }
    INLINE int operator()(int i) const {
      const int sender = i * kSlices + slice, index = (rank * kBlocks + sender) * kQuads + quad;
      assume(index >= 0);
      return exists() && (kBlocks % kSlices == 0 || sender < kBlocks) ? index : -1;
    }
  };

  // Partial sums cross a grid in the tensors' own type.
  using Message = Pack<u64, kSixteenBit ? 1 : 2>;

  template <class M = Message>
  static INLINE M encode(const Quad& dh) {
    if constexpr (sizeof(M) == sizeof(Quad)) {
      return reinterpret<M>(dh);
    } else {
      return {{narrow_pair(spare_last_bit(dh[0]), dh[1]) | u64(narrow_pair(dh[2], dh[3])) << 32}};
    }
  }
  static INLINE float decode(const Message& message, int i) {
    return kSixteenBit ? widen(u16(message[0] >> 16 * i))
                       : float_of(message[i / 2] >> 32 * (i % 2));
  }

  INLINE Inbox& inbox(Turn turn) const {
    return shared_.inboxes[kExchange == Exchange::kCluster ? slot_of(turn) : 0];
  }

  Shared& shared_;
  Wire<Message, i64(kBlocks) * kBlocks * kQuads, (kBlocks + kSlices - 1) / kSlices> wire_;
};

}  // namespace lstm::cuda
