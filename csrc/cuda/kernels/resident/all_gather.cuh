// The forward exchange: every block of a team gets every unit's h.
#pragma once

#include "cuda/kernels/resident/transport.cuh"

namespace lstm::cuda {

template <int Chunks>
class AllGather {
  // A block's h is one stretch of a tile.
  static constexpr int kOwnWords = kUnits / kWordDepth * kRows, kAllWords = kBlocks * kOwnWords;

 public:
  struct Shared {
    Tile<Chunks> tiles[kSharedSlots];
    Words outbox[kBlocks > 1 ? kOwnWords : 1];
    Mailbox<kAllWords * sizeof(Words)> mailbox;
  };

  INLINE AllGather(const Team& team, Shared& shared)
      : team_(team), shared_(shared), wire_(team.launch) {
    for (Tile<Chunks>& tile : shared.tiles) tile.zero_from(kPaddedHidden);
    shared.mailbox.open();
  }

  // The h that a step gave. Step -1 gives h0, which every block reads for itself.
  INLINE Tile<Chunks>& tile(int step) const { return shared_.tiles[shared_slot_of(step)]; }

  // Called by the seated warps. They gather h in shared memory first, so that it travels in whole
  // lines.
  INLINE void send(int step, const WorkerSeat& seat, const Values& h) const {
    const int own = team_.rank * kOwnWords;
    Words* const words = kBlocks > 1 ? shared_.outbox - own : tile(step).words;
    if (seat.is_taken()) put_values(words, seat.row(), team_.unit(seat), h);
    if constexpr (kBlocks > 1) sync_seated();
    constexpr int kSenders = WorkerSeat::kWarpSeats;
    if constexpr (kExchange == Exchange::kCluster) {
      constexpr int kPeers = kSenders / kOwnWords;  // that are served at once
      const int word = seat.index % kOwnWords, lap = seat.index / kOwnWords;
      const Words value = shared_.outbox[word];
      UNROLL for (int first = 0; first < kBlocks; first += kPeers) {
        if (lap >= min(kPeers, kBlocks - first)) break;
        // Each block starts with another peer, so that they do not all queue for the same one.
        const int rank = u32(team_.rank + first + lap) % kBlocks;
        shared_.mailbox.send(step, rank, tile(step).words + own + word, value);
      }
    } else if constexpr (kExchange == Exchange::kGrid) {
      UNROLL for (int first = 0; first < 2 * kOwnWords; first += kSenders) {
        const int index = first + seat.index;
        if (index >= 2 * kOwnWords) break;
        const Pack<u32, 2> half = reinterpret_cast<const Pack<u32, 2>*>(shared_.outbox)[index];
        send_half(step, 2 * own + index, join(half[0], half[1]));
      }
    }
  }

  // Called by every worker.
  INLINE void receive(int step) const {
    if constexpr (kExchange == Exchange::kCluster) return shared_.mailbox.receive(step);
    if constexpr (kExchange == Exchange::kGrid) {
      const auto index_of = [](int i) {
        const int index = i * kWorkers + worker_seat().index;
        assume(index >= 0);
        return kAllWords % kWorkers == 0 || index < kAllWords ? index : -1;
      };
      using Load = Pack<u64, 2>;
      wire_.template receive<Load, ceil_div(kAllWords, kWorkers)>(
          step, index_of, [&](int i, Load load) {
            UNROLL for (int half = 0; half < 2; ++half) {
              if (!Format::has_correction(load[half])) continue;
              const int place = kHalves + 2 * index_of(i) + half;
              load[half] = Format::corrected(load[half], wire_.receive_rare(step, place));
            }
            tile(step).words[index_of(i)] = reinterpret<Words>(load);
          });
    }
    sync_workers();
  }

 private:
  using Format = OperandFormat;
  static constexpr int kHalves = 2 * kAllWords;  // any corrections lie after them

  INLINE void send_half(int step, int index, u64 bits) const {
    const Format::Message message = Format::encode(bits, step);
    wire_.send(step, index, message);
    if (Format::has_correction(bits)) {
      wire_.send(step, kHalves + index, Format::correction(bits ^ message[0], step));
    }
  }

  const Team& team_;
  Shared& shared_;
  const Wire<Format, (1 + Format::kCorrects) * kHalves> wire_;
};

}  // namespace lstm::cuda
