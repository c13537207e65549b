// The forward exchange, an all-gather: every block of a CTA group gets every unit's h.
#pragma once

#include "cuda/kernels/persistent/transport.cuh"

namespace lstm::cuda {

template <int Chunks>
class AllGather {
  // A block's own h is one contiguous range of a tile.
  static constexpr int kOwnWords = kUnits / kWordK * kRows, kAllWords = kBlocks * kOwnWords;

 public:
  struct Shared {
    Tile<Chunks> tiles[kSharedSlots];
    Words outbox[kBlocks > 1 ? kOwnWords : 1];
    Mailbox<kAllWords * sizeof(Words)> mailbox;
  };

  INLINE AllGather(const CtaGroup& group, Shared& shared)
      : group_(group), shared_(shared), buffer_(group.launch) {
    for (Tile<Chunks>& tile : shared.tiles) tile.zero_from(kPaddedHidden);
    shared.mailbox.open();
  }

  // The h that a step produced. That of step -1 is h0, which every block reads for itself.
  INLINE Tile<Chunks>& tile(int step) const { return shared_.tiles[shared_slot_of(step)]; }

  // Called by the warps that have cells. They stage h in shared memory first, so that the stores to
  // other blocks are coalesced.
  INLINE void send(int step, const ConsumerMap& map, const Values& h) const {
    const int own = group_.rank * kOwnWords;
    Words* const words = kBlocks > 1 ? shared_.outbox - own : tile(step).words;
    if (map.has_cells()) put_values(words, map.row(), group_.unit(map), h);
    if constexpr (kBlocks > 1) sync_cell_warps();
    constexpr int kSenders = ConsumerMap::kCellWarpThreads;
    if constexpr (kExchange == Exchange::kCluster) {
      constexpr int kPeers = kSenders / kOwnWords;  // that are sent to at once
      const int word = map.index % kOwnWords, lap = map.index / kOwnWords;
      const Words value = shared_.outbox[word];
      UNROLL for (int first = 0; first < kBlocks; first += kPeers) {
        if (lap >= min(kPeers, kBlocks - first)) break;
        // Each block starts with another peer, so that they do not all queue for the same one.
        const int rank = u32(group_.rank + first + lap) % kBlocks;
        shared_.mailbox.send(step, rank, tile(step).words + own + word, value);
      }
    } else if constexpr (kExchange == Exchange::kGrid) {
      UNROLL for (int first = 0; first < 2 * kOwnWords; first += kSenders) {
        const int index = first + map.index;
        if (index >= 2 * kOwnWords) break;
        const Pack<u32, 2> half = reinterpret_cast<const Pack<u32, 2>*>(shared_.outbox)[index];
        send_half(step, 2 * own + index, join(half[0], half[1]));
      }
    }
  }

  // Called by every consumer.
  INLINE void receive(int step) const {
    if constexpr (kExchange == Exchange::kCluster) return shared_.mailbox.receive(step);
    if constexpr (kExchange == Exchange::kGrid) {
      const auto index_of = [](int i) {
        const int index = i * kConsumers + consumer_map().index;
        assume(index >= 0);
        return kAllWords % kConsumers == 0 || index < kAllWords ? index : -1;
      };
      using Load = Pack<u64, 2>;
      buffer_.template receive<Load, ceil_div(kAllWords, kConsumers)>(
          step, index_of, [&](int i, Load load) {
            UNROLL for (int half = 0; half < 2; ++half) {
              if (!Format::has_correction(load[half])) continue;
              const int place = kHalves + 2 * index_of(i) + half;
              load[half] = Format::corrected(load[half], buffer_.receive_rare(step, place));
            }
            tile(step).words[index_of(i)] = reinterpret<Words>(load);
          });
    }
    sync_consumers();
  }

 private:
  using Format = OperandFormat;
  static constexpr int kHalves = 2 * kAllWords;  // any corrections lie after this many messages

  INLINE void send_half(int step, int index, u64 bits) const {
    const Format::Message message = Format::encode(bits, step);
    buffer_.send(step, index, message);
    if (Format::has_correction(bits)) {
      buffer_.send(step, kHalves + index, Format::correction(bits ^ message[0], step));
    }
  }

  const CtaGroup& group_;
  Shared& shared_;
  const ExchangeBuffer<Format, (1 + Format::kCorrects) * kHalves> buffer_;
};

}  // namespace lstm::cuda
