// How a wide kernel divides its work. A team of kBlocks blocks holds one direction's W_hh and runs
// kTiles tiles of 8 batch rows. In each block, two warpgroups do nothing but multiply, for
// kPhaseTiles tiles at a time. Each other warp owns 16 units of one tile from start to end.
#pragma once

#include "cuda/kernels/ptx_sm90a.cuh"
#include "cuda/kernels/rows/walk.cuh"
#include "cuda/kernels/scale.cuh"

namespace lstm::cuda {

constexpr int kUnits = 16, kTileRows = 8, kQuad = 4;
constexpr int kBlocks = BLOCKS, kPaddedHidden = kBlocks * kUnits;
constexpr int kPhases = PHASES, kPhaseTiles = PHASE_TILES, kTiles = kPhases * kPhaseTiles;
constexpr int kGroupThreads = 4 * kWarp, kProductThreads = 2 * kGroupThreads;
constexpr int kProductWarps = kProductThreads / kWarp;
constexpr int kThreads = kProductThreads + round_up(kTiles * kWarp, kGroupThreads);
constexpr int kProductRegisters = PRODUCT_REGISTERS, kCellRegisters = CELL_REGISTERS;
constexpr int kLead = 1;  // steps by which lines are drawn into L2; one is longer than DRAM takes

static_assert(kBlocks % 4 == 0 && kPhaseTiles <= 4 && kTiles <= 8 && !kExact);

// Every thread starts with an equal share.
template <int Count>
INLINE void set_registers() {
  constexpr int kShare = 65536 / kThreads / 8 * 8;
  static_assert(kProductRegisters * kProductThreads +
                    kCellRegisters * (kThreads - kProductThreads) <=
                kShare * kThreads);
  if constexpr (Count > kShare) {
    take_registers<Count>();
  } else {
    give_registers<Count>();
  }
}

// Unsigned, which spares the divisions below their signs.
INLINE u32 lane() { return u32(thread_index()) % kWarp; }

// A warp's place.
class Team {
 public:
  INLINE Team(const Launch& launch, bool backward)
      : launch(launch),
        // The shuffle tells the compiler that a warp keeps together, so it uses uniform registers.
        warp(shuffle(u32(thread_index()) / kWarp, 0)),
        rank(block_index() % kBlocks),
        side(number(launch) & (launch.layer.directions - 1)),
        group(number(launch) >> (launch.layer.directions - 1)),
        d(launch.layer.direction[side]),
        tiles(min(kTiles, ceil_div(launch.layer.sequence.batch, kTileRows) - group * kTiles)),
        // Packed rows are sorted.
        steps(kPacked ? shuffle(walk(0, false).steps, 0) : launch.work[side].span.steps()),
        backward_(backward) {}

  INLINE bool multiplies() const { return warp < kProductWarps; }
  INLINE int phases() const { return (tiles + kPhaseTiles - 1) / kPhaseTiles; }
  INLINE int tiles_in(int phase) const { return min(kPhaseTiles, tiles - phase * kPhaseTiles); }

  // These are for a warp that does not multiply. Each lane has a quad of units in one row.
  INLINE u32 tile() const { return warp - kProductWarps; }  // kTiles or more for a spare warp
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
  const int side;
  const i64 group;
  const Direction& d;
  const int tiles;  // that have rows
  const int steps;  // no row has more

 private:
  static INLINE i64 number(const Launch& launch) {
    return launch.first_team + block_index() / kBlocks;
  }
  INLINE Walk walk(int row, bool backward) const {
    return {launch, side, group * kTiles * kTileRows + row, backward};
  }

  const bool backward_;
};

// The biases and peepholes of a block's units, which would take too many registers.
struct CellParameters {
  Quad quads[kUsedSums][kUnits / kQuad];

  // Called by every thread, before a block barrier.
  INLINE void fill(const Team& team) {
    const u32 index = u32(thread_index()) / kUnits, unit = u32(thread_index()) % kUnits;
    if (index >= kUsedSums) return;
    quads[index][unit / kQuad][unit % kQuad] =
        cell_parameter(team.d.weights, index, team.rank * kUnits + unit);
  }

  INLINE UnitCell cell(int v) const {
    return make_cell([&](int index) { return quads[index][Team::quad()][v]; });
  }
};

// Where a quad lies among the 32 of a tile's sums, so that neither the warp that writes halves of
// quads nor the one that reads whole quads has a bank conflict.
INLINE u32 quad_place(u32 row, u32 quad) {
  return row % 2 * 16 + row / 2 * 4 + (quad ^ (row / 2 & 2));
}

}  // namespace lstm::cuda
