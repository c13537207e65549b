// How a tile's operand gets from the warps that compute it to the shared memory of every block that
// multiplies it. A warp writes its part to L2, increments a counter, waits until every block has,
// and starts bulk copies. Tiles never wait for each other, except to be multiplied together.
//
// The exchange buffer has slots for even and odd turns, and nothing acknowledges a read. A warp
// increments the counter for turn s + 1 only after its block has multiplied turn s. A block that
// has the full result of turn s + 1 therefore knows that turn s has been read, and may overwrite
// it.
#pragma once

#include "cuda/kernels/wide/cta_group.cuh"

namespace lstm::cuda {

// Eight values of K for each row of a tile: what wgmma calls a core matrix.
using Octets = Words[kTileRows];
constexpr int kOctets = kPaddedHidden / 8;
// Each warpgroup has half of K, which arrives in chunks so that the GEMM overlaps the copy.
constexpr int kChunks = kPaddedHidden % 128 ? 2 : 4, kChunkOctets = kOctets / (2 * kChunks);

// K has Parts parts of kPaddedHidden. Each is written by a run of consecutive blocks, and a block
// receives one. If Scaled, each sender has a scale factor for each row.
template <int Parts, bool Scaled>
struct Operands {
  static constexpr bool kHasFactors = Scaled;
  static constexpr int kSenders = kBlocks / Parts, kSenderOctets = kOctets / kSenders;
  static constexpr int kCopies = 2 * kChunks + Scaled;
  struct alignas(16) Factors {
    float of[Scaled ? kSenders : 1][kTileRows];
  };

  // One tile's buffer. Every member is a whole number of cache lines.
  struct ExchangeBuffer {
    u32 counts[Parts][32];
    Octets octets[2][Parts][kOctets];
    Factors factors[2][4];
  };

  Octets octets[kTiles][kOctets];
  Factors factors[kTiles];
  u64 full[kPhases][kCopies];

  // Called by every thread, before a proxy fence and a block barrier.
  INLINE void open(const CtaGroup& group) {
    const int phase = thread_index();
    if (phase >= group.phases()) return;
    for (u64& barrier : full[phase]) local_barrier_init(&barrier, group.tiles_in(phase));
  }

  INLINE void await_chunk(int turn, int phase, int half, int chunk) {
    local_barrier_wait(&full[phase][2 * chunk + half], turn & 1);
  }
  INLINE void await_factors(int turn, int phase) {
    local_barrier_wait(&full[phase][kCopies - 1], turn & 1);
  }

  // Where this block writes its kSenderOctets, and its factors.
  static INLINE Octets* outbox(ExchangeBuffer& buffer, const CtaGroup& group, int turn) {
    return buffer.octets[turn & 1][group.rank / kSenders] + group.rank % kSenders * kSenderOctets;
  }
  static INLINE float* outgoing_factors(ExchangeBuffer& buffer, const CtaGroup& group, int turn) {
    return buffer.factors[turn & 1][group.rank / kSenders].of[group.rank % kSenders];
  }

  // Called by a tile's warp once it has written the outbox. Returns when the copies have begun.
  INLINE void exchange(ExchangeBuffer& buffer, const CtaGroup& group, int turn) {
    const u32 lane = cuda::lane(), tile = group.tile(), part = group.rank % Parts;
    sync_warp();  // so that the count releases every lane's stores
    if (lane == 0) red_release_add(buffer.counts[group.rank / kSenders]);
    const u32 total = (turn + 1u) * kSenders;  // which may wrap
    while (int(load_acquire(buffer.counts[part]) - total) < 0) poll_again();

    const u32 first = (lane % 2 * kChunks + lane / 2) * kChunkOctets;
    u64* const barriers = full[tile / kPhaseTiles];
    if (lane < 2 * kChunks) {
      bulk_copy(octets[tile] + first, buffer.octets[turn & 1][part] + first,
                kChunkOctets * sizeof(Octets), barriers + lane);
    } else if (Scaled && lane == 2 * kChunks) {
      bulk_copy(factors + tile, &buffer.factors[turn & 1][part], sizeof(Factors), barriers + lane);
    }
    sync_warp();
  }
};

// The CTA group's buffers, one for each tile.
template <class ExchangeBuffer>
INLINE ExchangeBuffer* group_buffers(const Launch& launch) {
  static_assert(sizeof(ExchangeBuffer) * kTiles == EXCHANGE_BYTES,
                "the planner has the buffer's size wrong");
  return static_cast<ExchangeBuffer*>(launch.exchange_buffer) + block_index() / kBlocks * kTiles;
}

// The buffer of a cell warp's tile. Its address is hidden from the compiler, which would otherwise
// turn the atomic add on a uniform address into a warp vote.
template <class ExchangeBuffer>
INLINE ExchangeBuffer& own_buffer(const CtaGroup& group) {
  return *in_register(group_buffers<ExchangeBuffer>(group.launch) +
                      (u32(thread_index()) / kWarp - kGemmWarps));
}

}  // namespace lstm::cuda
