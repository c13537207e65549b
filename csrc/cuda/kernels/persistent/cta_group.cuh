// How a persistent kernel divides its work. A CTA group of kBlocks blocks holds one direction's
// W_hh, kUnits units to a block, and runs kRows batch rows from start to end. A block's consumer
// warps receive, multiply, update and send. Its producer warps, if it has any, do the global loads
// and stores, and whatever else is off the critical path.
#pragma once

#include "cuda/kernels/primitives/scale.cuh"
#include "cuda/kernels/recurrence/walk.cuh"

namespace lstm::cuda {

enum class Exchange { kBlock, kCluster, kGrid };

constexpr Exchange kExchange = Exchange::EXCHANGE;
constexpr int kUnits = UNITS, kBlocks = ceil_div(kHidden, kUnits), kPaddedHidden = kBlocks * kUnits;
constexpr int kRows = ROWS, kTiles = ceil_div(kRows, 8);
constexpr int kWarps = WARPS, kConsumers = kWarp * kWarps;
// How many consecutive units of one row a consumer thread has, and a producer thread.
constexpr int kWidth = WIDTH, kProducerWidth = PRODUCER_WIDTH;
constexpr bool kHasProducers = kProducerWidth > 0;
constexpr int kProducerWarps = 4, kProducers = kWarp * kProducerWarps;
constexpr int kThreads = kConsumers + kHasProducers * kProducers;
constexpr int kPrefetchSteps = 5;

constexpr bool kBoundedH = BOUNDED_H;  // whether |h| <= 1 after any step
// The blocks of W_hh in a cell that was generated from a step program. Zero for a built-in cell.
constexpr int kGeneratedBlocks = GENERATED_BLOCKS;

// The block of W_hh that feeds a gate. Negative for none.
INLINE constexpr int block_of_gate(int gate) {
  return !kGeneratedBlocks ? recurrent_block(kKind, gate) : gate < kGeneratedBlocks ? gate : -1;
}

static_assert(kUnits % 8 == 0 && (kRows % 8 == 0 || 8 % kRows == 0));
static_assert((kExchange == Exchange::kBlock) == (kBlocks == 1));

using Values = Pack<float, kWidth>;

// Maps threads to cells, with Width consecutive units of one row for each.
template <int Width>
struct ThreadMap {
  static constexpr int kCells = Width, kRowThreads = kUnits / Width,
                       kCellThreads = kRows * kRowThreads;
  static constexpr int kCellWarpThreads = round_up(kCellThreads, kWarp);
  u32 index;

  INLINE bool has_cells() const { return index < kCellThreads; }
  // A thread without cells reads as if it were in row 0.
  INLINE int row() const { return has_cells() ? index / kRowThreads : 0; }
  INLINE int unit() const { return index % kRowThreads * Width; }
};

using ConsumerMap = ThreadMap<kWidth>;
using ProducerMap = ThreadMap<max(kProducerWidth, kWidth)>;
static_assert(ConsumerMap::kCellThreads <= kConsumers &&
              (!kHasProducers || ProducerMap::kCellThreads <= kProducers));

// The shuffle tells the compiler that branches on this never split a warp.
INLINE u32 uniform_warp() { return shuffle(warp_index(), 0); }
INLINE bool is_cell_warp() {
  return ConsumerMap::kCellWarpThreads == kConsumers ||
         uniform_warp() * kWarp < ConsumerMap::kCellWarpThreads;
}

INLINE ConsumerMap consumer_map() { return {u32(thread_index())}; }

// Producer warps are numbered in reverse, so that when few of them and few consumers have cells,
// those are on different schedulers.
INLINE u32 producer_index() { return u32(thread_index()) % kProducers ^ (kProducers - kWarp); }
// The producer threads that have work to do.
constexpr int kBusyProducers = !kHasProducers ? 0
                               : kFusedInput  ? kProducers
                                              : ProducerMap::kCellWarpThreads;

// Four values for each cell of a block. Units are ordered so that neighbouring consumers read
// neighbouring quads, and rows are padded so that a GEMM's lanes write to different banks.
struct CellQuads {
  static constexpr int kRowThreads = ConsumerMap::kRowThreads;
  Quad quads[kRows][kUnits + (kRows < 8 ? 2 : 1)];

  static INLINE int unit_at(int place) {
    return place % kRowThreads * kWidth + place / kRowThreads;
  }
  template <int Width>
  INLINE Quad& of(const ThreadMap<Width>& map, int v) {
    static_assert(Width % kWidth == 0);
    return quads[map.row()][v % kWidth * kRowThreads + map.unit() / kWidth + v / kWidth];
  }
  template <int Width>
  INLINE void read(const ThreadMap<Width>& map, Pack<float, Width> (&to)[4]) {
    UNROLL for (int v = 0; v < Width; ++v) {
      const Quad quad = of(map, v);
      UNROLL for (int i = 0; i < 4; ++i) to[i][v] = quad[i];
    }
  }
  template <int Width>
  INLINE void write(const ThreadMap<Width>& map, const Pack<float, Width> (&from)[4]) {
    UNROLL for (int v = 0; v < Width; ++v) {
      of(map, v) = {{from[0][v], from[1][v], from[2][v], from[3][v]}};
    }
  }
};

// A block's place in its CTA group, and the group's direction and slice of the batch.
class CtaGroup {
 public:
  INLINE CtaGroup(const Launch& launch, bool backward)
      : launch(launch),
        rank(block_index() % kBlocks),
        dir(number(launch) & (launch.layer.directions - 1)),
        batch_slice(number(launch) >> (launch.layer.directions - 1)),
        d(launch.layer.direction[dir]),
        backward_(backward),
        steps(kRagged ? largest_in_warp(walk(lane_index() % kRows).steps)
                      : launch.work[dir].span.steps()) {}

  INLINE Walk walk(int row, bool wanted = true) const {
    return {launch, dir, wanted ? batch_slice * kRows + row : launch.layer.sequence.batch,
            backward_};
  }

  template <int Width>
  INLINE int unit(const ThreadMap<Width>& map) const {
    const int unit = rank * kUnits + map.unit();
    assume(unit >= 0 && unit <= kPaddedHidden - Width);  // drops most bounds checks
    return unit;
  }

  const Launch& launch;
  const int rank, dir;
  const i64 batch_slice;
  const Direction& d;

 private:
  static INLINE i64 number(const Launch& launch) {
    return launch.first_group + block_index() / kBlocks;
  }
  const bool backward_;

 public:
  const int steps;  // of its longest row
};

// Where a step is short the loop is unrolled by two, which makes the double buffers' addresses
// constants.
template <class Step>
INLINE void for_each_step(const CtaGroup& group, const Step& run) {
  constexpr int kCopies = kHasProducers && kExchange != Exchange::kGrid ? 2 : 1;
  NO_UNROLL for (int first = 0; first < group.steps; first += kCopies) {
    run(first);
    if (kCopies == 2 && first + 1 < group.steps) run(first | 1);
  }
}

// Producers and consumers meet at this barrier once in each step.
INLINE void sync_handoff() { sync_named(1, kConsumers + kBusyProducers); }
INLINE void sync_consumers() { sync_named(2, kConsumers); }
INLINE void sync_producers() { sync_named(3, kProducers); }
INLINE void sync_cell_warps() {
  ConsumerMap::kCellWarpThreads == kWarp ? sync_warp()
                                         : sync_named(4, ConsumerMap::kCellWarpThreads);
}

// Every thread calls this at the start, so that no block sends to a mailbox before it is
// initialised, and at the end, so that no block exits while remote stores are in flight.
INLINE void sync_group() {
  if constexpr (kExchange == Exchange::kCluster) sync_cluster();
}

// With twelve warps, equal shares of the registers would leave the consumers too few for the
// weights, so setmaxnreg moves some over. kConsumerRegisters is zero for equal shares.
constexpr int kEqualShare = 65536 / kThreads / 8 * 8, kConsumerRegisters = CONSUMER_REGISTERS;

// Warp specialisation: runs consume() on the consumer warps and produce() on the others.
template <class Consume, class Produce>
INLINE void specialize_warps(const Consume& consume, const Produce& produce) {
  assume(thread_index() >= 0);
  if (kHasProducers && uniform_warp() >= kWarps) {
    constexpr int kLent = (kConsumerRegisters - kEqualShare) * kWarps / kProducerWarps;
    if constexpr (kConsumerRegisters > 0) give_registers<kEqualShare - kLent>();
    if (uniform_warp() >= (kThreads - kBusyProducers) / kWarp) {
      produce();
    } else {
      sync_group();
    }
    sync_group();
  } else {
    if constexpr (kConsumerRegisters > 0) take_registers<kConsumerRegisters>();
    assume(thread_index() >= 0 && thread_index() < kConsumers);
    consume();
    sync_group();
  }
}

template <class Shared>
INLINE Shared& block_memory() {
  static_assert(sizeof(Shared) == SHARED_BYTES, "the planner has another size for this");
  return shared_memory<Shared, SHARED_BYTES>();
}

}  // namespace lstm::cuda
