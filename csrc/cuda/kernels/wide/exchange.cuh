// How a tile's operand gets from the warps that make it to the shared memory of every block that
// multiplies it. A warp writes its part to L2, counts itself in, waits for the other blocks' counts
// and starts bulk copies. Tiles never wait for each other, except to be multiplied together.
//
// The wire has slots for even and odd turns, and nothing acknowledges a read. A warp counts itself
// into turn s + 1 only after its block has multiplied turn s. Whoever has a product of turn s + 1
// from the whole depth therefore knows that turn s has been read, and may overwrite it.
#pragma once

#include "cuda/kernels/wide/team.cuh"

namespace lstm::cuda {

// Eight values of depth for each row of a tile: what wgmma calls a core matrix.
using Octets = Words[kTileRows];
constexpr int kOctets = kPaddedHidden / 8;
// Each warpgroup has half of the depth, which comes in chunks so that products overlap the copy.
constexpr int kChunks = kPaddedHidden % 128 ? 2 : 4, kChunkOctets = kOctets / (2 * kChunks);

// The depth has Parts parts of kPaddedHidden. Each is written by a run of consecutive blocks, and a
// block receives one. If Scaled, each sender gives each row a factor.
template <int Parts, bool Scaled>
struct Operands {
  static constexpr bool kHasFactors = Scaled;
  static constexpr int kSenders = kBlocks / Parts, kSenderOctets = kOctets / kSenders;
  static constexpr int kCopies = 2 * kChunks + Scaled;
  struct alignas(16) Factors {
    float of[Scaled ? kSenders : 1][kTileRows];
  };

  // For one tile. Every member is whole cache lines.
  struct Wire {
    u32 counts[Parts][32];
    Octets octets[2][Parts][kOctets];
    Factors factors[2][4];
  };

  Octets octets[kTiles][kOctets];
  Factors factors[kTiles];
  u64 full[kPhases][kCopies];

  // Called by every thread, before a proxy fence and a block barrier.
  INLINE void open(const Team& team) {
    const int phase = thread_index();
    if (phase >= team.phases()) return;
    for (u64& barrier : full[phase]) local_barrier_init(&barrier, team.tiles_in(phase));
  }

  INLINE void await_chunk(int turn, int phase, int half, int chunk) {
    local_barrier_wait(&full[phase][2 * chunk + half], turn & 1);
  }
  INLINE void await_factors(int turn, int phase) {
    local_barrier_wait(&full[phase][kCopies - 1], turn & 1);
  }

  // Where this block writes its kSenderOctets, and its factors.
  static INLINE Octets* outbox(Wire& wire, const Team& team, int turn) {
    return wire.octets[turn & 1][team.rank / kSenders] + team.rank % kSenders * kSenderOctets;
  }
  static INLINE float* outgoing_factors(Wire& wire, const Team& team, int turn) {
    return wire.factors[turn & 1][team.rank / kSenders].of[team.rank % kSenders];
  }

  // Called by a tile's warp once it has written the outbox. Returns when the copies have begun.
  INLINE void exchange(Wire& wire, const Team& team, int turn) {
    const u32 lane = cuda::lane(), tile = team.tile(), part = team.rank % Parts;
    sync_warp();  // so that the count releases every lane's stores
    if (lane == 0) count_in(wire.counts[team.rank / kSenders]);
    const u32 total = (turn + 1u) * kSenders;  // which may wrap
    while (int(read_count(wire.counts[part]) - total) < 0) poll_again();

    const u32 first = (lane % 2 * kChunks + lane / 2) * kChunkOctets;
    u64* const barriers = full[tile / kPhaseTiles];
    if (lane < 2 * kChunks) {
      bulk_copy(octets[tile] + first, wire.octets[turn & 1][part] + first,
                kChunkOctets * sizeof(Octets), barriers + lane);
    } else if (Scaled && lane == 2 * kChunks) {
      bulk_copy(factors + tile, &wire.factors[turn & 1][part], sizeof(Factors), barriers + lane);
    }
    sync_warp();
  }
};

// One for each tile.
template <class Wire>
INLINE Wire* team_wires(const Launch& launch) {
  static_assert(sizeof(Wire) * kTiles == WIRE_BYTES, "the planner has the wire's size wrong");
  return static_cast<Wire*>(launch.wire) + block_index() / kBlocks * kTiles;
}

// For a tile's warp. An address that is known to be uniform would make counting in a vote.
template <class Wire>
INLINE Wire& own_wire(const Team& team) {
  return *in_register(team_wires<Wire>(team.launch) +
                      (u32(thread_index()) / kWarp - kProductWarps));
}

}  // namespace lstm::cuda
