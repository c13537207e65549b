// The backward exchange: each block has a partial dh for every unit, and needs its own units' sum.
#pragma once

#include "cuda/kernels/resident/transport.cuh"

namespace lstm::cuda {

// A team of one block may split the depth over its warps, each of which then counts as a sender.
template <int DepthWarps>
class ReduceScatter {
  static_assert(DepthWarps == 1 || kExchange == Exchange::kBlock);
  static constexpr int kRowQuads = kUnits / 4, kQuads = kRows * kRowQuads;
  // In a grid the workers first add up the senders in a few slices.
  static constexpr int kSlices = min(min(kWorkers / kQuads, kBlocks), 16);
  static constexpr int kTerms = kExchange == Exchange::kGrid ? kSlices : kBlocks * DepthWarps;

 public:
  struct Shared {
    Quad inboxes[kSharedSlots][kTerms][kQuads];
    Mailbox<kBlocks * kQuads * sizeof(Quad)> mailbox;
  };

  INLINE ReduceScatter(const Team& team, Shared& shared)
      : team_(team), shared_(shared), wire_(team.launch) {
    shared.mailbox.open();
  }

  INLINE void send(int step, int slice, int row, int unit, const Quad& dh) const {
    if (kPaddedHidden % kPairOutputs != 0 && unit >= kPaddedHidden) return;
    const int owner = u32(unit) / kUnits, at = place(row, u32(unit) % kUnits);
    if constexpr (kExchange == Exchange::kBlock) {
      inbox(step, slice)[at] = dh;
    } else if constexpr (kExchange == Exchange::kCluster) {
      shared_.mailbox.send(step, owner, inbox(step, team_.rank) + at, reinterpret<Words>(dh));
    } else {
      wire_.send(step, (owner * kBlocks + team_.rank) * kQuads + at, SumFormat::encode(dh, step));
    }
  }

  // Called by every worker.
  INLINE void receive(int step, bool seated) const {
    if constexpr (kExchange == Exchange::kCluster) {
      if (seated) shared_.mailbox.receive(step);
      return;
    }
    if constexpr (kExchange == Exchange::kGrid) {
      const u32 worker = worker_seat().index;
      if (worker < kSlices * kQuads) add_up_slice(step, worker);
    }
    sync_workers();
  }

  // The received dh of a worker's own cells.
  INLINE Values total(int step, const WorkerSeat& seat) const {
    constexpr int kChains = min(kTerms, 4 / kWidth);
    Values sums[kChains];
    UNROLL for (int term = 0; term < kTerms; ++term) {
      const Quad* const quad = inbox(step, term) + place(seat.row(), seat.unit());
      const Values part = reinterpret_cast<const Values*>(quad)[seat.unit() % 4 / kWidth];
      sums[term % kChains] = term < kChains ? part : sums[term % kChains] + part;
    }
    UNROLL for (int chain = 1; chain < kChains; ++chain) sums[0] = sums[0] + sums[chain];
    return sums[0];
  }

 private:
  // The rows that a product's lanes hold at one time lie together, so that they send whole lines.
  static INLINE int place(u32 row, u32 unit) {
    if (kRows < 8) return place_of<kRows>(unit / 4, row);
    return (row / 8 * 2 + row % 2) * 4 * kRowQuads +
           place_of<4>(unit / 4, (row % 8 / 2) ^ (row % 2 * 2));
  }

  INLINE Quad* inbox(int step, int term) const {
    return shared_.inboxes[shared_slot_of(step)][term];
  }

  INLINE void add_up_slice(int step, u32 worker) const {
    using Message = SumFormat::Message;
    const auto index_of = [&](int i) {
      const int from_all = i * kSlices * kQuads + worker;
      const int index = team_.rank * kBlocks * kQuads + from_all;
      assume(index >= 0);
      return kBlocks % kSlices == 0 || from_all < kBlocks * kQuads ? index : -1;
    };
    Quad sum{};
    wire_.template receive<Message, ceil_div(kBlocks, kSlices)>(
        step, index_of, [&](int, const Message& message) { SumFormat::add(sum, message); });
    inbox(step, worker / kQuads)[worker % kQuads] = sum;
  }

  const Team& team_;
  Shared& shared_;
  const Wire<SumFormat, kBlocks * kBlocks * kQuads> wire_;
};

}  // namespace lstm::cuda
