// How a resident kernel divides its work. A team of kBlocks blocks holds one direction's W_hh,
// kUnits units to a block, and runs kPhases groups of kRows batch rows. The groups are independent
// recurrences that take turns, so one computes while the others' state is in flight.
#pragma once

#include "cuda/kernels/problem.cuh"

namespace lstm::cuda {

enum class Exchange { kBlock, kCluster, kGrid };

constexpr Exchange kExchange = Exchange::EXCHANGE;
constexpr int kWarps = WARPS, kThreads = kWarp * kWarps;
constexpr int kTiles = TILES, kRows = 8 * kTiles;  // batch rows that a block takes at once
constexpr int kUnits = UNITS;                      // hidden units that a block owns
constexpr int kBlocks = (kHidden + kUnits - 1) / kUnits, kPaddedHidden = kBlocks * kUnits;
constexpr int kPhases = PHASES;
constexpr int kWidth = WIDTH;  // consecutive units that a thread updates
constexpr int kCellThreads = kRows * kUnits / kWidth;
// DRAM takes longer than a step, so lines are drawn into L2 this many steps ahead.
constexpr int kPrefetchSteps = kPhases > 1 ? 2 : 4;

static_assert(kUnits % 8 == 0 && kCellThreads % kWarp == 0 && kCellThreads <= kThreads);
static_assert((kExchange == Exchange::kBlock) == (kBlocks == 1) && (kBlocks > 1 || kPhases == 1));

using Values = Pack<float, kWidth>;

INLINE Values operator+(Values a, const Values& b) {
  UNROLL for (int v = 0; v < kWidth; ++v) a[v] += b[v];
  return a;
}

// One phase of one step. Steps count from the start of the walk.
struct Turn {
  int step, phase;

  INLINE Turn next() const {
    return phase + 1 < kPhases ? Turn{step, phase + 1} : Turn{step + 1, 0};
  }
  // The same rows' previous turn.
  INLINE Turn before() const { return {step - 1, phase}; }
  // Alternates from each turn to the next, for double buffers.
  INLINE int parity() const { return (step * (kPhases % 2) + phase) & 1; }
};

struct TeamShared {
  Time length[kPhases][kRows];
  Values parameters[kUsedSums][kUnits / kWidth];
  unsigned char keep[kPhases][kCellThreads];  // a bit for each of a thread's units
};

// What a thread knows of its place. The first kCellThreads threads each own kWidth cells.
class Member {
 public:
  INLINE Member(const Launch& launch, TeamShared& shared, bool backward)
      : sequence(sequence_of(launch)),
        rank(block_index() % kBlocks),
        side((launch.first_team + block_index() / kBlocks) % launch.layer.directions),
        group((launch.first_team + block_index() / kBlocks) / launch.layer.directions),
        d(launch.layer.direction[side]),
        work(launch.work[side]),
        descending(d.reverse != backward),
        shared_(shared) {
    // Packed rows are sorted, and have no padding to fill past the first one's end.
    const Time end = kPacked ? lesser(work.span.end, sequence.length(row(0, 0))) : work.span.end;
    steps = greater(0, end - work.span.begin);
    start_ = descending ? end - 1 : work.span.begin;
  }

  // The caller's next barrier publishes this.
  INLINE void fill_shared() const {
    for (int i = thread_index(); i < kPhases * kRows; i += kThreads) {
      shared_.length[i / kRows][i % kRows] = length_of(sequence, row(i / kRows, i % kRows));
    }
    for (int i = thread_index(); i < kUsedSums * kUnits; i += kThreads) {
      const int index = i / kUnits, unit = i % kUnits;
      shared_.parameters[index][unit / kWidth][unit % kWidth] =
          cell_parameter(d.weights, index, rank * kUnits + unit);
    }
    for (int phase = 0; kDropout && owns_cells() && phase < kPhases; ++phase) {
      int bits = 0;
      for_each_state(phase, [&](int v, i64 at) { bits |= d.keep[at] << v; });
      shared_.keep[phase][thread_index()] = bits;
    }
  }

  static INLINE bool owns_cells() {
    return kCellThreads == kThreads || thread_index() < kCellThreads;
  }
  static INLINE int local_row() { return thread_index() / (kUnits / kWidth); }
  static INLINE int local_unit() { return thread_index() % (kUnits / kWidth) * kWidth; }
  INLINE int unit() const {
    const int unit = rank * kUnits + local_unit();
    assume(unit >= 0 && unit <= kPaddedHidden - kWidth);  // drops most bounds checks
    return unit;
  }
  INLINE bool is_real(int v) const { return kPaddedHidden == kHidden || unit() + v < kHidden; }
  INLINE i64 row(int phase, int local) const { return (group * kPhases + phase) * kRows + local; }
  INLINE Time time(int step) const { return descending ? start_ - step : start_ + step; }
  INLINE bool keeps(int phase, int v) const {
    return !kDropout || shared_.keep[phase][thread_index()] >> v & 1;
  }

  INLINE Track track(int phase, int local = local_row()) const {
    const i64 at = row(phase, local);
    return {at, kRagged ? shared_.length[phase][local] : length_of(sequence, at), d.reverse};
  }
  INLINE bool runs(const Track& track, int step) const {
    return step < steps && (kRagged ? track.active(time(step)) : track.length > 0);
  }
  // Whether the row has a line at a step where it is not active.
  INLINE bool is_padding(const Track& track) const {
    return kRagged && !kPacked && track.row < sequence.batch;
  }
  INLINE i64 line(const Track& track, int step) const {
    return sequence.line(time(step), track.row);
  }

  INLINE UnitCell cell(int v) const {
    return make_cell(
        [&](int index) { return shared_.parameters[index][local_unit() / kWidth][v]; });
  }

  // Visits those of the thread's cells that exist, with their index in a [batch, hidden] state.
  template <class Visit>
  INLINE void for_each_state(int phase, const Visit& visit) const {
    const i64 at = row(phase, local_row());
    UNROLL for (int v = 0; v < kWidth; ++v) {
      if (at < sequence.batch && is_real(v)) visit(v, at * kHidden + unit() + v);
    }
  }
  INLINE Values read_state(const Array& state, int phase) const {
    Values values{};
    for_each_state(phase, [&](int v, i64 at) { values[v] = read(state, at); });
    return values;
  }
  INLINE void write_state(const Array& state, int phase, const Values& values) const {
    for_each_state(phase, [&](int v, i64 at) { write(state, at, values[v]); });
  }

  const Sequence sequence;
  const int rank, side;
  const i64 group;
  const Direction& d;
  const Work& work;
  const bool descending;
  int steps;

 private:
  TeamShared& shared_;
  Time start_;
};

// A thread's kWidth columns of a matrix whose lines have Parts * kHidden elements.
template <class T, int Parts = 1>
class Columns {
 public:
  using Line = Fetched<T, kWidth, kHidden>[Parts];

  INLINE Columns(const Member& me, const Array& matrix, i64 stride = Parts * kHidden)
      : me_(me), first_(in_register(elements<T>(matrix))), stride_(stride) {}

  INLINE explicit operator bool() const { return first_; }
  INLINE void fetch(Line& to, i64 line) const {
    UNROLL for (int part = 0; part < Parts; ++part) to[part].fetch(start(line, part), me_.unit());
  }
  INLINE void prefetch(i64 line) const {
    UNROLL for (int part = 0; part < Parts; ++part) {
      if (me_.is_real(0)) prefetch_to_l2(start(line, part) + me_.unit());
    }
  }
  INLINE void store(i64 line, const Values* parts) const {
    UNROLL for (int part = 0; part < Parts; ++part)
        store_pack<kHidden>(start(line, part), me_.unit(), parts[part]);
  }

 private:
  INLINE T* start(i64 line, int part) const { return first_ + line * stride_ + part * kHidden; }

  const Member& me_;
  T* const first_;
  const i64 stride_;
};

using GateColumns = Columns<Scalar, kGates>;

template <class T>
INLINE void zero_shared(T& object) {
  for (int i = thread_index(); i < int(sizeof(T) / sizeof(Words)); i += kThreads)
    reinterpret_cast<Words*>(&object)[i] = {};
}

INLINE void sync_team_start() {
  if constexpr (kExchange == Exchange::kCluster) {
    sync_cluster();
  } else {
    sync_block();
  }
}

// No block of a cluster may leave while stores to or from it are in flight.
INLINE void sync_team_end() {
  if constexpr (kExchange == Exchange::kCluster) sync_cluster();
}

}  // namespace lstm::cuda
