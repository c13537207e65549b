// The forward exchange: every block of a team gets every unit's h.
#pragma once

#include "cuda/kernels/resident/operand.cuh"
#include "cuda/kernels/resident/transport.cuh"

namespace lstm::cuda {

template <int Chunks>
class AllGather {
 public:
  struct Shared {
    Tile<Chunks> tiles[kExchange == Exchange::kCluster ? kSlots : 1];
    Mailbox<kParts * kRows * kPaddedHidden * 2> mailbox;
  };

  INLINE AllGather(const Launch& launch, Shared& shared) : shared_(shared), wire_(launch) {
    zero_shared(shared.tiles);  // nobody sends the depth's padding
    if constexpr (kExchange == Exchange::kCluster) shared.mailbox.open();
  }

  // Called by every thread that owns cells.
  INLINE void send(Turn turn, const Member& me, const Values& h) const {
    Pack<u32, kWords> words[kParts];
    UNROLL for (int w = 0; w < kWords; ++w) {
      const bool tagged = kExchange == Exchange::kGrid && (me.unit() + 2 * w) % 4 == 0;
      const auto parts = split_pair(h[2 * w], kWidth > 1 ? h[2 * w + 1] : 0, tagged);
      UNROLL for (int part = 0; part < kParts; ++part) words[part][w] = parts[part];
    }
    UNROLL for (int part = 0; part < kParts; ++part) {
      Words& place = tile(turn).octet(part, me.local_row(), me.unit());
      if constexpr (kExchange == Exchange::kBlock && kWidth == 1) {
        reinterpret_cast<u16*>(&place)[me.unit() % 8] = words[part][0];
      } else if constexpr (kExchange == Exchange::kBlock) {
        reinterpret_cast<Pack<u32, kWords>*>(&place)[me.unit() % 8 / kWidth] = words[part];
      } else if constexpr (kExchange == Exchange::kCluster) {
        const Words octet = collect_octet(words[part]);
        UNROLL for (int first = 0; first < kBlocks; first += kOctetLanes) {
          const int rank = first + lane_index() % kOctetLanes;
          if (rank < kBlocks) shared_.mailbox.send(turn, rank, &place, octet);
        }
      } else {
        const Message octet = reinterpret<Message>(collect_octet(words[part]));
        if (lane_index() % kOctetLanes == 0) wire_.send(turn, &place - first_word(), octet);
      }
    }
  }

  // Called by every thread, some time before it receives the turn.
  INLINE void request(Turn turn) {
    if constexpr (kExchange == Exchange::kGrid) wire_.request(turn, Share());
  }

  // Called by every thread. Outside a cluster this is also a block barrier.
  INLINE const Tile<Chunks>& receive(Turn turn) {
    if constexpr (kExchange == Exchange::kCluster) {
      shared_.mailbox.receive(turn);
      return tile(turn);
    }
    if constexpr (kExchange == Exchange::kGrid) {
      wire_.receive(turn, Share(), [&](int i, const Message& message) {
        first_word()[i * kThreads + thread_index()] = reinterpret<Words>(message);
      });
    }
    sync_block();
    return tile(turn);
  }

 private:
  using Message = Pack<u64, 2>;
  static constexpr int kMessages = sizeof(Tile<Chunks>) / sizeof(Message);
  static constexpr int kWords = (kWidth + 1) / 2, kOctetLanes = 8 / kWidth;

  // The wire has a tile's layout. This gives the words of it that a thread copies.
  struct Share {
    INLINE int operator()(int i) const {
      const int index = i * kThreads + thread_index();
      const int k = index / kWarp % Chunks * kChunkDepth + index % 4 * 8;
      const bool inside = kMessages % kThreads == 0 || index < kMessages;
      assume(index >= 0);
      return inside && (Chunks * kChunkDepth == kPaddedHidden || k < kPaddedHidden) ? index : -1;
    }
  };

  INLINE Tile<Chunks>& tile(Turn turn) const {
    return shared_.tiles[kExchange == Exchange::kCluster ? slot_of(turn) : 0];
  }
  INLINE Words* first_word() const { return reinterpret_cast<Words*>(shared_.tiles); }

  // Gives each of the lanes that share eight units all eight.
  static INLINE Words collect_octet(Pack<u32, kWords> words) {
    if (kWidth == 1) words[0] = (words[0] & 0xffff) | shuffle(words[0], lane_index() | 1) << 16;
    Words octet;
    UNROLL for (int w = 0; w < 4; ++w) {
      octet[w] =
          shuffle(words[w % kWords], lane_index() / kOctetLanes * kOctetLanes + 2 * w / kWidth);
    }
    return octet;
  }

  Shared& shared_;
  Wire<Message, kMessages, (kMessages + kThreads - 1) / kThreads> wire_;
};

}  // namespace lstm::cuda
