// How a resident kernel divides its work. A team of kBlocks blocks holds one direction's W_hh,
// kUnits units to a block, and runs kRows batch rows from start to end. A block's workers wait,
// multiply, update and send. Its helpers, if it has any, do all that a step does not wait for.
#pragma once

#include "cuda/kernels/rows/walk.cuh"
#include "cuda/kernels/scale.cuh"

namespace lstm::cuda {

enum class Exchange { kBlock, kCluster, kGrid };

constexpr Exchange kExchange = Exchange::EXCHANGE;
constexpr int kUnits = UNITS, kBlocks = ceil_div(kHidden, kUnits), kPaddedHidden = kBlocks * kUnits;
constexpr int kRows = ROWS, kTiles = ceil_div(kRows, 8);
constexpr int kWarps = WARPS, kWorkers = kWarp * kWarps;
// How many consecutive units of a row a worker has, and a helper.
constexpr int kWidth = WIDTH, kHelperWidth = HELPER_WIDTH;
constexpr bool kHelped = kHelperWidth > 0;
constexpr int kHelperWarps = 4, kHelpers = kWarp * kHelperWarps;
constexpr int kThreads = kWorkers + kHelped * kHelpers;
constexpr int kPrefetchSteps = 5;

static_assert(kUnits % 8 == 0 && (kRows % 8 == 0 || 8 % kRows == 0));
static_assert((kExchange == Exchange::kBlock) == (kBlocks == 1));

using Values = Pack<float, kWidth>;

// The cells of a thread, among threads that have Width each.
template <int Width>
struct Seat {
  static constexpr int kCells = Width, kRowThreads = kUnits / Width, kSeats = kRows * kRowThreads;
  static constexpr int kWarpSeats = round_up(kSeats, kWarp);
  u32 index;

  INLINE bool is_taken() const { return index < kSeats; }
  // Spare threads may read, as if they were in row 0.
  INLINE int row() const { return is_taken() ? index / kRowThreads : 0; }
  INLINE int unit() const { return index % kRowThreads * Width; }
};

using WorkerSeat = Seat<kWidth>;
using HelperSeat = Seat<max(kHelperWidth, kWidth)>;
static_assert(WorkerSeat::kSeats <= kWorkers && (!kHelped || HelperSeat::kSeats <= kHelpers));

// The shuffle tells the compiler that branches on this never split a warp.
INLINE u32 uniform_warp() { return shuffle(warp_index(), 0); }
INLINE bool warp_is_seated() {
  return WorkerSeat::kWarpSeats == kWorkers || uniform_warp() * kWarp < WorkerSeat::kWarpSeats;
}

INLINE WorkerSeat worker_seat() { return {u32(thread_index())}; }

// Helpers' warps count down, so that a few of them and a few seated workers share no scheduler.
INLINE u32 helper_index() { return u32(thread_index()) % kHelpers ^ (kHelpers - kWarp); }
// The others have nothing to do.
constexpr int kBusyHelpers = !kHelped ? 0 : kFusedInput ? kHelpers : HelperSeat::kWarpSeats;

// Four values for each cell of a block. Units are ordered so that neighbouring workers read
// neighbouring quads, and rows are padded so that a product's lanes write to different banks.
struct CellQuads {
  static constexpr int kRowThreads = WorkerSeat::kRowThreads;
  Quad quads[kRows][kUnits + (kRows < 8 ? 2 : 1)];

  static INLINE int unit_at(int place) {
    return place % kRowThreads * kWidth + place / kRowThreads;
  }
  template <int Width>
  INLINE Quad& of(const Seat<Width>& seat, int v) {
    static_assert(Width % kWidth == 0);
    return quads[seat.row()][v % kWidth * kRowThreads + seat.unit() / kWidth + v / kWidth];
  }
  template <int Width>
  INLINE void read(const Seat<Width>& seat, Pack<float, Width> (&to)[4]) {
    UNROLL for (int v = 0; v < Width; ++v) {
      const Quad quad = of(seat, v);
      UNROLL for (int i = 0; i < 4; ++i) to[i][v] = quad[i];
    }
  }
  template <int Width>
  INLINE void write(const Seat<Width>& seat, const Pack<float, Width> (&from)[4]) {
    UNROLL for (int v = 0; v < Width; ++v) {
      of(seat, v) = {{from[0][v], from[1][v], from[2][v], from[3][v]}};
    }
  }
};

// A block's place.
class Team {
 public:
  INLINE Team(const Launch& launch, bool backward)
      : launch(launch),
        rank(block_index() % kBlocks),
        side(number(launch) & (launch.layer.directions - 1)),
        group(number(launch) >> (launch.layer.directions - 1)),
        d(launch.layer.direction[side]),
        backward_(backward),
        steps(kRagged ? largest_in_warp(walk(lane_index() % kRows).steps)
                      : launch.work[side].span.steps()) {}

  INLINE Walk walk(int row, bool wanted = true) const {
    return {launch, side, wanted ? group * kRows + row : launch.layer.sequence.batch, backward_};
  }

  template <int Width>
  INLINE int unit(const Seat<Width>& seat) const {
    const int unit = rank * kUnits + seat.unit();
    assume(unit >= 0 && unit <= kPaddedHidden - Width);  // drops most bounds checks
    return unit;
  }

  const Launch& launch;
  const int rank, side;
  const i64 group;
  const Direction& d;

 private:
  static INLINE i64 number(const Launch& launch) {
    return launch.first_team + block_index() / kBlocks;
  }
  const bool backward_;

 public:
  const int steps;  // of its longest row
};

// Where a step is short, even and odd ones get code of their own, with constant addresses.
template <class Step>
INLINE void for_each_step(const Team& team, const Step& run) {
  constexpr int kCopies = kHelped && kExchange != Exchange::kGrid ? 2 : 1;
  NO_UNROLL for (int first = 0; first < team.steps; first += kCopies) {
    run(first);
    if (kCopies == 2 && first + 1 < team.steps) run(first | 1);
  }
}

// Workers and helpers meet once in each step.
INLINE void sync_roles() { sync_named(1, kWorkers + kBusyHelpers); }
INLINE void sync_workers() { sync_named(2, kWorkers); }
INLINE void sync_helpers() { sync_named(3, kHelpers); }
INLINE void sync_seated() {
  WorkerSeat::kWarpSeats == kWarp ? sync_warp() : sync_named(4, WorkerSeat::kWarpSeats);
}

// Every thread calls this at the start, so that no block sends to a mailbox before it is open, and
// at the end, so that none leaves while its stores are in flight.
INLINE void sync_team() {
  if constexpr (kExchange == Exchange::kCluster) sync_cluster();
}

// With twelve warps, equal shares of the registers would leave the workers few for the weights.
constexpr int kEqualShare = 65536 / kThreads / 8 * 8, kWorkerRegisters = WORKER_REGISTERS;

// kWorkerRegisters is zero for equal shares.
template <class Work, class Help>
INLINE void in_roles(const Work& work, const Help& help) {
  assume(thread_index() >= 0);
  if (kHelped && uniform_warp() >= kWarps) {
    constexpr int kLent = (kWorkerRegisters - kEqualShare) * kWarps / kHelperWarps;
    if constexpr (kWorkerRegisters > 0) give_registers<kEqualShare - kLent>();
    if (uniform_warp() >= (kThreads - kBusyHelpers) / kWarp) {
      help();
    } else {
      sync_team();
    }
    sync_team();
  } else {
    if constexpr (kWorkerRegisters > 0) take_registers<kWorkerRegisters>();
    assume(thread_index() >= 0 && thread_index() < kWorkers);
    work();
    sync_team();
  }
}

template <class Shared>
INLINE Shared& team_memory() {
  static_assert(sizeof(Shared) == SHARED_BYTES, "the planner has another size for this");
  return shared_memory<Shared, SHARED_BYTES>();
}

}  // namespace lstm::cuda
