// What the host and a recurrence kernel agree on. A family's module has the kernel `run`, which
// takes a Launch, and if it packs its weights the kernel `prepare`, which takes a Preparation.
//
// States and `keep` are indexed by Sequence::origin. The host makes x_copy and h0_copy. Whatever
// its stride, every row is aligned at least as well as it would be in a dense matrix.
#pragma once

#include "cuda/chores.h"

namespace lstm::cuda {

// The steps that one direction covers in a launch.
struct Span {
  i64 begin, end;

  INLINE i64 steps() const { return end - begin; }
  INLINE i64 at(i64 index, bool descending) const {
    return descending ? end - 1 - index : begin + index;
  }
  INLINE bool covers(const Track& track, i64 t) const {
    return t >= begin && t < end && track.active(t);
  }
  // The step through which backward leaves the span: the one before the row's first one here.
  INLINE i64 exit(const Track& track) const {
    return track.reverse ? max(begin, min(end, track.length)) : begin - 1;
  }
};

// One direction's scratch. Matrices are indexed by the layer's lines, even where they hold only
// the span's.
struct Work {
  Span span;
  // [lines, gate_width()]. Forward, it holds W_ih x, with a GRU's last slot undefined, and may be
  // the memory of Direction::gates. Backward, it holds the gates, and may be the memory of dz.
  Array z;
  Array dz;  // zero in the padding
  // [lines, hidden] the cells' output before any projection, and its gradient. Backward fills h,
  // with zeros in the padding, only for a projection.
  Array h, dh;
  // [slots, kSums, hidden] wide partial sums, which the host adds up. Team number g of a direction
  // writes all of its Geometry::team_slots, from slot g * team_slots on.
  Array sums;
  // [lines, output] the h that fed each step: h0 or the step before's, with resets and dropout
  // applied, and zeros in the padding. A backward kernel that is given it fills it. It never is
  // with a projection, or with a span that is not the whole sequence.
  Array fed;
  Array total_dh;         // [lines, output] the gradient of a projection's result
  const void* fragments;  // what `prepare` made of this direction's weights

  // For stepwise kernels that leave W_hh to the host. Both have a line for each batch row, with the
  // gates in the order of W_hh's blocks.
  Array product;  // wide: W_hh h, or the next step's dz times W_hh. Null for zeros.
  Array factor;   // if given, the kernel leaves here the h or dz of the product that follows it
};

struct Launch {
  Layer layer;
  Work work[2];
  i64 z_stride;  // of z, dz and Direction::gates: directions * gate_width()
  i64 h_stride;  // of h, c_steps and dc_steps: always directions * hidden
  i64 fed_stride, product_stride, factor_stride;
  Strides dh_strides;  // for Sequence::element
  i64 step;            // stepwise kernels: how many steps of the span went before
  i64 first_team;      // resident kernels
  i64 slots;           // of sums
  bool add_sums;       // false overwrites them
  void* wire;          // Geometry::wire_bytes of zeros for each team of this launch
};

// One direction of one layer, for Geometry::pack_blocks blocks to pack.
struct Packing {
  Array ih, hh, hr;  // unless the kernel projects, hh is W_hh W_hr
  void* fragments;   // Geometry::fragment_bytes
};

struct Preparation {
  int count, pack_blocks;
  Packing packings[2];
  Chores chores;
  TablePiece table;
};

// For a support kernel: steps first_step .. first_step + steps of the spans, in backward's order.
// There Work::product is indexed by the layer's lines.
struct Gathering {
  Launch launch;
  i64 first_step, steps;
  i64 width;  // that `fed` is padded to
};
static_assert(sizeof(Preparation) <= 4096 && sizeof(Products) <= 4096 && sizeof(Gathering) <= 4096);

// With layer normalisation, these follow the kSums of a slot, in units of `hidden`.
constexpr int kInputGainSums = kSums, kRecurrentGainSums = kInputGainSums + kGates;
constexpr int kCellGainSums = kRecurrentGainSums + kGates, kCellShiftSums = kCellGainSums + 1;
constexpr int kNormalizedSums = kCellShiftSums + 1;

constexpr int kGatherThreads = 256;
constexpr int kPackThreads = kChoreThreads;
constexpr int kSupportSharedBytes = kChoreThreads * sizeof(double);  // `prepare` has this much
constexpr int kProductSharedBytes = 40 << 10;

}  // namespace lstm::cuda
