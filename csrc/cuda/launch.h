// The arguments of the CUDA kernels, shared with the host.
#pragma once

#include "layer.h"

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
  // The step just before the row's first one here: backward leaves the span through it.
  INLINE i64 exit(const Track& track) const {
    return track.reverse ? lesser(end, track.length) : begin - 1;
  }
};

// One direction's scratch. Matrices are indexed by the layer's lines, even where they hold only
// the span's.
struct Work {
  Span span;
  Array z;        // [lines, 4 * hidden] forward: the products so far; backward: all of them
  Array dz;       // [lines, 4 * hidden]
  Array h, dh;    // [lines, hidden] the cells' output before any projection, and its gradient
  Array product;  // from cuBLAS: [batch, 4 * hidden] W_hh h, or [lines, output] dz W_hh
  Array sums;     // [slots, kSums, hidden] wide partial sums
  // [lines, output] the h that fed each step, with resets and dropout applied and zeros in the
  // padding; [batch, output] for a single step. A backward recurrence that is given it fills it.
  Array fed;
  Array x;         // [lines, input] x with its padding zeroed
  Array total_dh;  // [lines, output] the gradient of a projection's result
};

struct Launch {
  Layer layer;
  Work work[2];
  i64 h_stride;  // of h and dh
  i64 z_stride, dz_stride, fed_stride;
  i64 step;        // stepwise kernels: how many steps of the span went before
  i64 first_team;  // resident kernels
  i64 slots;       // of sums
  bool add_sums;   // false overwrites them
  void *fragments, *wire;
  float* fragment_scales;
};

// A host table travels as kernel arguments, which neither waits for the stream nor breaks a graph.
struct TablePiece {
  static constexpr int kCapacity = 500;
  i64* destination;
  i64 count;
  i64 values[kCapacity];
};

struct Conversion {
  Array from, to;
  i64 count;
};

constexpr int kSupportThreads = 256;
constexpr int kPackThreads = 512;
constexpr int kSumThreads = 512, kSumColumns = 8;
constexpr int kSupportSharedBytes = kSumThreads * sizeof(double);  // also enough for packing

}  // namespace lstm::cuda
