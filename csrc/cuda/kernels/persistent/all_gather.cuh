// The forward exchange, an all-gather: every block of a CTA group gets every unit's h.
#pragma once

#include "cuda/kernels/persistent/transport.cuh"

namespace lstm::cuda {

template <int Chunks>
class AllGather {
  // A block's own h is one contiguous range of a tile, and so are its scales if it sends any.
  static constexpr int kValueWords = kUnits / kWordK * kRows, kRowQuads = ceil_div(kRows, 4);
  static constexpr int kScaleWords = kScalesEachStep ? kUnits / kChunkK * kRowQuads : 0;
  static constexpr int kOwnWords = kValueWords + kScaleWords, kAllWords = kBlocks * kOwnWords;
  static_assert(!kScalesEachStep || kUnits % kChunkK == 0);

 public:
  using Operand = typename Choose<kScalesEachStep, ScaledTile<Chunks, 1>, Tile<Chunks>>::Type;

  struct Shared {
    Operand tiles[kSharedSlots];
    Words outbox[kBlocks > 1 ? kOwnWords : 1];
    Mailbox<kAllWords * sizeof(Words)> mailbox;
  };

  INLINE AllGather(const CtaGroup& group, Shared& shared)
      : group_(group), shared_(shared), buffer_(group.launch) {
    for (Operand& tile : shared.tiles) tile.zero_from(kPaddedHidden);
    shared.mailbox.open();
  }

  // The h that a step produced. That of step -1 is h0, which every block reads for itself.
  INLINE Operand& tile(int step) const { return shared_.tiles[shared_slot_of(step)]; }

  INLINE void put_h0(int row, int k, const Quad& h0, const Scale& scale) const {
    put_values(values(-1), row, k, h0, scale.up);
    if constexpr (kScalesEachStep) {
      if (k % kChunkK == 0) tile(-1).down_of(k / kChunkK, row) = scale.down;
    }
  }

  // Called by the warps that have cells. They stage h in shared memory first, so that the stores to
  // other blocks are coalesced.
  INLINE void send(int step, const ConsumerMap& map, const Values& h) const {
    const int own = group_.rank * kOwnWords;
    Words* const words = kBlocks > 1 ? shared_.outbox - group_.rank * kValueWords : values(step);
    if constexpr (kScalesEachStep) {
      put_scaled(step, words, map, h);
    } else if (map.has_cells()) {
      put_values(words, map.row(), group_.unit(map), h);
    }
    if constexpr (kBlocks > 1) sync_cell_warps();
    constexpr int kSenders = ConsumerMap::kCellWarpThreads;
    if constexpr (kExchange == Exchange::kCluster) {
      constexpr int kPeers = kSenders / kOwnWords;  // that are sent to at once
      static_assert(kExchange != Exchange::kCluster || kPeers > 0);
      const int word = map.index % kOwnWords, lap = map.index / kOwnWords;
      const Words value = shared_.outbox[word];
      UNROLL for (int first = 0; first < kBlocks; first += kPeers) {
        if (lap >= min(kPeers, kBlocks - first)) break;
        // Each block starts with another peer, so that they do not all queue for the same one.
        const int rank = u32(group_.rank + first + lap) % kBlocks;
        shared_.mailbox.send(step, rank, place(step, group_.rank, word), value);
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
            put_received(step, index_of(i), reinterpret<Words>(load));
          });
    }
    sync_consumers();
  }

 private:
  using Format = OperandFormat;
  static constexpr int kHalves = 2 * kAllWords;  // any corrections lie after this many messages

  INLINE Words* values(int step) const {
    if constexpr (kScalesEachStep) {
      return tile(step).tile.words;
    } else {
      return tile(step).words;
    }
  }

  // Where a word of a block's message belongs.
  INLINE Words* place(int step, int sender, int word) const {
    if constexpr (kScalesEachStep) {
      Words* const scales = reinterpret_cast<Words*>(tile(step).down);
      if (word >= kValueWords) return scales + sender * kScaleWords + (word - kValueWords);
    }
    return values(step) + sender * kValueWords + word;
  }

  INLINE void put_scaled(int step, Words* words, const ConsumerMap& map, const Values& h) const {
    float peak = 0;
    UNROLL for (int v = 0; v < kWidth; ++v) peak = raise_peak(peak, h[v]);
    const Scale scale(peak_of_lanes<kChunkK / kWidth>(peak));
    if (!map.has_cells()) return;
    put_values(words, map.row(), group_.unit(map), h, scale.up);
    Words* const scales = kBlocks > 1 ? shared_.outbox + kValueWords : place(step, 0, kValueWords);
    if (map.unit() % kChunkK == 0) {
      reinterpret_cast<Quad*>(
          scales)[map.unit() / kChunkK * kRowQuads + map.row() / 4][map.row() % 4] = scale.down;
    }
  }

  // A scale is a power of two, so any last bit in it is the tag's.
  INLINE void put_received(int step, int index, Words word) const {
    if constexpr (kScalesEachStep) {
      const int own = u32(index) % kOwnWords;
      UNROLL for (int i = 0; i < 4; ++i) word[i] &= own < kValueWords ? ~0u : ~1u;
      *place(step, u32(index) / kOwnWords, own) = word;
    } else {
      values(step)[index] = word;
    }
  }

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
