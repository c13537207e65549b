// What the host and a recurrence kernel agree on. A family's module has a kernel KERNEL_NAME that
// takes a Launch, and if it packs its weights, lstm_ext_pack_weights, which takes a Preparation.
//
// States and `keep` are indexed by Sequence::origin. The host makes x_copy and h0_copy. Whatever
// its stride, every row is aligned at least as well as it would be in a dense matrix.
#pragma once

#include "cuda/aux_ops.h"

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
  // The step just outside the span that backward carries a row's dh into.
  INLINE i64 exit(const Track& track) const {
    return track.reverse ? max(begin, min(end, track.length)) : begin - 1;
  }
};

// One direction's scratch. Matrices are indexed by the layer's tokens, even where they hold only
// the span's.
struct Work {
  Span span;
  // [tokens, gate_width()]. Forward, it holds W_ih x, is undefined in gates that W_ih does not
  // feed, and may be the memory of Direction::gates. Backward, it holds the gates, and may be the
  // memory of dz.
  Array z;
  Array dz;  // zero in the padding
  // [tokens, hidden] the cells' output before any projection, and its gradient. Backward fills h,
  // with zeros in the padding, only for a projection.
  Array h, dh;
  // [slots, kSums, hidden] wide partial sums, which the host adds up. A direction's CTA group
  // number g writes all of its Geometry::group_slots, from slot g * group_slots on.
  Array sums;
  // [tokens, output] the h that entered each step: h0 or the previous step's, with resets and
  // dropout applied, and zeros in the padding. A backward kernel fills it if it is not null. It is
  // always null with a projection, or with a span that is not the whole sequence.
  Array h_prev;
  Array total_dh;         // [tokens, output] the gradient of a projection's result
  const void* fragments;  // this direction's packed weights

  // For stepwise kernels that leave W_hh to the host. Both have a row for each batch row, with the
  // gates in the order of W_hh's blocks.
  Array gemm_out;  // wide: W_hh h, or the next step's dz times W_hh. Null for zeros.
  Array gemm_in;   // if given, the kernel writes here the h or dz that the next GEMM takes
};

struct Launch {
  Layer layer;
  Work work[2];
  i64 z_stride;  // of z, dz and Direction::gates
  i64 h_stride;  // of h, c_steps and dc_steps: always directions * hidden
  i64 h_prev_stride, gemm_out_stride, gemm_in_stride;
  Strides dh_strides;     // for Sequence::element
  i64 step;               // stepwise kernels: how many steps of the span went before
  i64 first_group;        // persistent kernels
  i64 slots;              // of sums
  bool add_sums;          // false overwrites them
  void* exchange_buffer;  // Geometry::exchange_bytes of zeros for each CTA group of the launch
};

// One direction of one layer, for Geometry::pack_blocks blocks to pack.
struct Packing {
  Array ih, hh, hr;  // unless the kernel projects, hh is W_hh W_hr
  void* fragments;   // Geometry::fragment_bytes
};

struct Preparation {
  int count, pack_blocks;
  Packing packings[2];
  AuxOps aux_ops;
  TablePiece table;
};

// The argument of a gather kernel, which covers steps first_step .. first_step + steps of the
// spans, in backward's order. For these kernels Work::gemm_out is indexed by the layer's tokens.
struct Gathering {
  Launch launch;
  i64 first_step, steps;
  i64 width;  // that h_prev is padded to
};
static_assert(sizeof(Preparation) <= 4096 && sizeof(SmallGemms) <= 4096 &&
              sizeof(Gathering) <= 4096);

// With layer normalisation, these follow the kSums of a slot, in units of `hidden`.
constexpr int kInputGainSums = kSums, kRecurrentGainSums = kInputGainSums + kGates;
constexpr int kCellGainSums = kRecurrentGainSums + kGates, kCellShiftSums = kCellGainSums + 1;
constexpr int kNormalizedSums = kCellShiftSums + 1;

constexpr int kGatherThreads = 256;
constexpr int kPackThreads = kAuxThreads;
constexpr int kSupportSharedBytes = kAuxThreads * sizeof(double);  // of a Preparation's kernel
constexpr int kGemmSharedBytes = 40 << 10;

}  // namespace lstm::cuda
