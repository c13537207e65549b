// The wgmma GEMM: a block's weights stay in the registers of two warpgroups, and in shared memory
// where those run out.
#pragma once

#include "cuda/kernels/wide/exchange.cuh"
#include "cuda/kernels/wide/fragments.cuh"

namespace lstm::cuda {

constexpr int kHeld = HELD, kChunkSlices = kSlices / kChunks;

// The wgmma descriptor of an unswizzled matrix in shared memory, whose core matrices are adjacent
// along K and `stride` bytes apart along the rows.
INLINE u64 descriptor(const void* start, int stride) {
  return u64(shared_address(start) >> 4 & 0x3fff) | u64(sizeof(Octets) >> 4) << 16 |
         u64(stride >> 4) << 32;
}

class WideMatrix {
 public:
  // Weights in shared memory, indexed by warpgroup and slice, then by eight rows and half a slice.
  using Overflow = Octets[8][2];
  struct Shared {
    Overflow slices[kHeld < kSlices ? 2 * (kSlices - kHeld) : 1];
  };
  using Sums = float[kPhaseTiles][4];

  INLINE WideMatrix(const CtaGroup& group, Shared& shared)
      : half_(group.warp / 4), overflow_(shared.slices + half_ * (kSlices - kHeld)) {
    const Fragments& from =
        *in_global(static_cast<const Fragments*>(group.launch.work[group.dir].fragments) +
                   group.rank * kGemmWarps + group.warp);
    if constexpr (kHeld < kSlices) {
      UNROLL for (int slice = kHeld; slice < kSlices; ++slice) {
        store(slice, from.slices[slice][lane()]);
      }
      fence_proxy();
      sync_warpgroup();
    }
    UNROLL for (int slice = 0; slice < kHeld; ++slice) {
      held_[slice] = from.slices[slice][lane()];
    }
    down_ = kScaled ? from.down[lane()] : Pair{{1, 1}};
  }

  INLINE u32 half() const { return half_; }
  INLINE void sync_warpgroup() const { sync_named(1 + half_, kWarpgroupThreads); }

  // Computes this warpgroup's half of a phase's GEMM, chunk by chunk as the operands arrive.
  template <class Operands>
  INLINE void multiply(Sums& sums, Operands& operands, int turn, int phase) const {
    // An opaque zero. If `a` were seen to be loop-invariant, every slice's descriptor would be
    // hoisted into registers.
    const u32 zero = in_register(u32(phase)) >> 31;
    const Descriptors start{descriptor(overflow_, 2 * sizeof(Octets)) + zero,
                            descriptor(operands.octets[phase * kPhaseTiles] + half_ * kOctets / 2,
                                       sizeof(operands.octets[0]))};
    const auto await = [&](int slice) {
      operands.await_chunk(turn, phase, half_, slice / kChunkSlices);
    };
    if constexpr (Operands::kHasFactors) {
      add_by_sender(sums, operands, turn, phase, start, await);
    } else {
      pin(sums);
      UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        if (slice % kChunkSlices == 0) await(slice), wgmma_fence();
        add_slice<true>(sums, slice, start);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(sums);
    }
  }

  // The lane has half a quad in each of two rows of a tile. Calls sink(address, two sums) for each,
  // with its address among the tile's `quads`.
  template <class Sink>
  INLINE void store_sums(const float (&sums)[4], Quad* quads, const Sink& sink) const {
    const u32 unit = first_matrix_row();
    Pair* const even =
        reinterpret_cast<Pair*>(quads + quad_place(lane() % 4 * 2, unit / kQuad)) + unit / 2 % 2;
    UNROLL for (int r = 0; r < 2; ++r) {
      sink(even + 2 * quad_place(r, 0), Pair{{sums[r] * down_[0], sums[2 + r] * down_[1]}});
    }
  }

 private:
  struct Descriptors {
    u64 a, b;
  };

  INLINE void store(int slice, Words words) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      Octets& core = overflow_[slice - kHeld][u32(thread_index()) / kWarp % 4 * 2 + i % 2][i / 2];
      core[lane() / 4][lane() % 4] = words[i];
    }
  }

  template <bool Add>
  INLINE void add_slice(Sums& sums, int slice, const Descriptors& start) const {
    constexpr bool kBfloat = kDtype == Dtype::kBfloat16;
    const u64 b = start.b + slice * (2 * sizeof(Octets) >> 4);
    if (slice < kHeld) return wgmma<kBfloat, Add>(sums, held_[slice], b);
    wgmma<kBfloat, Add>(sums, start.a + (slice - kHeld) * (sizeof(Overflow) >> 4), b);
  }

  // Each sender has its own scale, so its partial result is scaled and added while the next
  // sender's wgmma is under way.
  template <class Operands, class Await>
  INLINE void add_by_sender(Sums& sums, Operands& operands, int turn, int phase,
                            const Descriptors& start, const Await& await) const {
    constexpr int kSenders = Operands::kSenders / 2, kSenderSlices = kSlices / kSenders;
    static_assert(Operands::kSenders % 2 == 0);
    Sums parts[2] = {};
    const auto add_part = [&](int sender) {
      if (sender == 0) operands.await_factors(turn, phase);
      pin(parts[sender % 2]);
      UNROLL for (int n = 0; n < kPhaseTiles; ++n) {
        const float* rows = operands.factors[phase * kPhaseTiles + n].of[half_ * kSenders + sender];
        const auto factor = reinterpret_cast<const Pair*>(rows)[lane() % 4];
        UNROLL for (int i = 0; i < 4; ++i) sums[n][i] += parts[sender % 2][n][i] * factor[i % 2];
      }
      pin(sums);
    };
    UNROLL for (int sender = 0; sender < kSenders; ++sender) {
      Sums& part = parts[sender % 2];
      pin(part);
      UNROLL for (int i = 0; i < kSenderSlices; ++i) {
        const int slice = sender * kSenderSlices + i;
        if (slice % kChunkSlices == 0) await(slice);
        if (slice % kChunkSlices == 0 || i == 0) wgmma_fence();
        i == 0 ? add_slice<false>(part, slice, start) : add_slice<true>(part, slice, start);
      }
      wgmma_commit();
      if (sender > 0) wgmma_wait<1>(), add_part(sender - 1);
    }
    wgmma_wait<0>();
    add_part(kSenders - 1);
  }

  const u32 half_;
  Overflow* const overflow_;
  Words held_[kHeld];
  Pair down_;
};

}  // namespace lstm::cuda
