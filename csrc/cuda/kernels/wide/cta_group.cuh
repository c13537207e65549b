// How a wide kernel divides its work. A CTA group of kBlocks blocks holds one direction's W_hh and
// runs kTiles tiles of 8 batch rows. In each block, two GEMM warpgroups do nothing but multiply,
// for kPhaseTiles tiles at a time. Each other warp is a cell warp, and owns 16 units of one tile.
#pragma once

#include "cuda/kernels/primitives/ptx_sm90a.cuh"
#include "cuda/kernels/primitives/scale.cuh"
#include "cuda/kernels/recurrence/walk.cuh"

namespace lstm::cuda {

constexpr int kUnits = 16, kTileRows = 8, kQuad = 4;
constexpr int kBlocks = BLOCKS, kPaddedHidden = kBlocks * kUnits;
constexpr int kPhases = PHASES, kPhaseTiles = PHASE_TILES, kTiles = kPhases * kPhaseTiles;
constexpr int kWarpgroupThreads = 4 * kWarp, kGemmThreads = 2 * kWarpgroupThreads;
constexpr int kGemmWarps = kGemmThreads / kWarp;
constexpr int kThreads = kGemmThreads + round_up(kTiles * kWarp, kWarpgroupThreads);
constexpr int kGemmRegisters = GEMM_REGISTERS, kCellRegisters = CELL_REGISTERS;
constexpr int kLead = 1;  // steps of prefetch into L2; one is longer than DRAM's latency

static_assert(kBlocks % 4 == 0 && kPhaseTiles <= 4 && kTiles <= 8 && !kExact);

// Every thread starts with an equal share of the registers, and setmaxnreg moves it to Count.
template <int Count>
INLINE void set_registers() {
  constexpr int kShare = 65536 / kThreads / 8 * 8;
  static_assert(kGemmRegisters * kGemmThreads + kCellRegisters * (kThreads - kGemmThreads) <=
                kShare * kThreads);
  if constexpr (Count > kShare) {
    take_registers<Count>();
  } else {
    give_registers<Count>();
  }
}

// It is unsigned so that dividing it needs no sign correction.
INLINE u32 lane() { return u32(thread_index()) % kWarp; }

// A warp's place in its CTA group, and the group's direction and slice of the batch.
class CtaGroup {
 public:
  INLINE CtaGroup(const Launch& launch, bool backward)
      : launch(launch),
        // The shuffle tells the compiler that a warp keeps together, so it uses uniform registers.
        warp(shuffle(u32(thread_index()) / kWarp, 0)),
        rank(block_index() % kBlocks),
        dir(number(launch) & (launch.layer.directions - 1)),
        batch_slice(number(launch) >> (launch.layer.directions - 1)),
        d(launch.layer.direction[dir]),
        tiles(min(kTiles, ceil_div(launch.layer.sequence.batch, kTileRows) - batch_slice * kTiles)),
        // Packed rows are sorted, so the first is the longest.
        steps(kPacked ? shuffle(walk(0, false).steps, 0) : launch.work[dir].span.steps()),
        backward_(backward) {}

  INLINE bool multiplies() const { return warp < kGemmWarps; }
  INLINE int phases() const { return (tiles + kPhaseTiles - 1) / kPhaseTiles; }
  INLINE int tiles_in(int phase) const { return min(kPhaseTiles, tiles - phase * kPhaseTiles); }

  // These are for cell warps. Each lane has four consecutive units of one row.
  INLINE u32 tile() const { return warp - kGemmWarps; }  // kTiles or more for a spare warp
  static INLINE u32 row() { return lane() / 4 % 4 * 2 + lane() / 16; }
  static INLINE u32 quad() { return lane() % 4; }
  INLINE Walk walk() const { return walk(tile() * kTileRows + row(), backward_); }
  INLINE int unit() const {
    const int unit = rank * kUnits + quad() * kQuad;
    assume(unit >= 0 && unit <= kPaddedHidden - kQuad);  // drops most bounds checks
    return unit;
  }
  INLINE bool is_real(int v) const { return kPaddedHidden == kHidden || unit() + v < kHidden; }

  const Launch& launch;
  const u32 warp, rank;
  const int dir;
  const i64 batch_slice;
  const Direction& d;
  const int tiles;  // those that have rows
  const int steps;  // an upper bound for every row

 private:
  static INLINE i64 number(const Launch& launch) {
    return launch.first_group + block_index() / kBlocks;
  }
  INLINE Walk walk(int row, bool backward) const {
    return {launch, dir, batch_slice * kTiles * kTileRows + row, backward};
  }

  const bool backward_;
};

// The biases and peepholes of a block's units, in shared memory to save registers.
struct CellParameters {
  Quad quads[kUsedSums][kUnits / kQuad];

  // Called by every thread, before a block barrier.
  INLINE void fill(const CtaGroup& group) {
    const u32 index = u32(thread_index()) / kUnits, unit = u32(thread_index()) % kUnits;
    if (index >= kUsedSums) return;
    quads[index][unit / kQuad][unit % kQuad] =
        cell_parameter(group.d.weights, index, group.rank * kUnits + unit);
  }

  INLINE UnitCell cell(int v) const {
    return make_cell([&](int index) { return quads[index][CtaGroup::quad()][v]; });
  }
};

// Where a quad lies among the 32 of a tile's sums, so that neither the warp that writes halves of
// quads nor the one that reads whole quads has a bank conflict.
INLINE u32 quad_place(u32 row, u32 quad) {
  return row % 2 * 16 + row / 2 * 4 + (quad ^ (row / 2 & 2));
}

}  // namespace lstm::cuda
