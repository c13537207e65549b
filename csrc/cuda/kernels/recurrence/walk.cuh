// How a persistent kernel follows one batch row through memory.
//
// Every row starts at step 0, from its own end of the span, and runs for its own number of steps.
// So states enter only at the start, and a kernel's arithmetic need not know a row's length.
#pragma once

#include "cuda/kernels/recurrence/problem.cuh"

namespace lstm::cuda {

using Quad = Pack<float, 4>;

template <int N>
INLINE Pack<float, N> operator+(Pack<float, N> a, const Pack<float, N>& b) {
  UNROLL for (int v = 0; v < N; ++v) a[v] += b[v];
  return a;
}

// The time steps of one row, in the order of the pass. A row past the batch has none.
struct Walk {
  Sequence sequence;
  Track track;
  Time first;
  int pace, steps;

  INLINE Walk(const Launch& launch, int dir, i64 row, bool backward)
      : sequence(sequence_of(launch)),
        track{row, length_of(sequence, row), launch.layer.direction[dir].reverse} {
    const Span& span = launch.work[dir].span;
    steps = max(0, min(span.end, track.length) - span.begin);
    pace = track.reverse != backward ? -1 : 1;
    first = pace < 0 && steps ? span.begin + steps - 1 : span.begin;
  }

  // The steps of the span past the row's length. Packed input has no tokens there, and so no steps.
  INLINE Walk padding(const Span& span) const {
    Walk rest = *this;
    rest.first = span.begin + steps;
    rest.pace = 1;
    rest.steps = kRagged && !kPacked && exists() ? span.end - rest.first : 0;
    return rest;
  }

  INLINE bool exists() const { return track.row < sequence.batch; }
  INLINE bool runs(int step) const { return u32(step) < u32(steps); }
  INLINE Time time(int step) const { return first + step * pace; }
};

// The distance in tokens between successive steps of packed input. Each offset is loaded a step
// before it is needed. Distances fit 32 bits, so only the offsets' low words are loaded.
class Hops {
 public:
  INLINE Hops(const Walk& walk, int step) : here_(offset(walk, step)), next_(here_) {}

  // The tokens from the previous step to this one. Steps must come in order, from the
  // constructor's.
  INLINE int to(const Walk& walk, int step) {
    const int hop = next_ - here_;
    here_ = next_;
    next_ = offset(walk, step + 1);
    return hop;
  }
  INLINE int since(const Hops& earlier) const { return here_ - earlier.here_; }

 private:
  static INLINE u32 offset(const Walk& walk, int step) {
    if (!kPacked) return 0;
    const Time t = walk.time(walk.runs(step) ? step : 0);
    return *in_global(reinterpret_cast<const u32*>(walk.sequence.offsets + t));
  }

  u32 here_, next_;
};

// Moves a thread's loads from step to step. DRAM's latency is longer than a step, so tokens are
// prefetched into L2 `lead` steps ahead.
class Reader {
 public:
  struct Move {
    int hop;
    int lead;  // of the prefetch: in tokens if packed, otherwise in steps; zero near the end
    bool runs;
  };

  INLINE Reader(const Walk& walk, int lead) : lead_(lead), near_(walk, 0), far_(walk, lead) {}

  INLINE Move to(const Walk& walk, int step) {
    const int hop = near_.to(walk, step);
    far_.to(walk, step + lead_);
    const int lead = kPacked ? far_.since(near_) : lead_;
    return {hop, walk.runs(step + lead_) ? lead : 0, walk.runs(step)};
  }

 private:
  const int lead_;
  Hops near_, far_;
};

// Tells the compiler that a matrix is not null, which spares each step a test.
INLINE const Array& required(const Array& matrix) {
  assume(bool(matrix));
  return matrix;
}

// A pointer to a thread's columns of a [tokens, ...] matrix, which advances step by step from just
// before step 0. The thread has Parts runs of Width columns. Without Spacing, a token has Parts
// blocks of Size columns, with one run in each. With it, a token has Size columns and the runs are
// Spacing apart. `column` is a multiple of Width.
template <int Width, int Parts = 1, int Size = kHidden, int Spacing = 0, class T = Scalar>
class Columns {
 public:
  using Values = Pack<float, Width>;
  using Loaded = Fetched<T, Width, Size>[Parts];

  INLINE Columns(const Array& matrix, const Strides& strides, const Walk& walk, int column)
      : present_(matrix),
        column_(column),
        pitch_((kPacked ? strides.row : walk.pace * strides.step) * i64(sizeof(T))) {
    const i64 start = walk.sequence.element(strides, walk.first, walk.track.row);
    at_ = reinterpret_cast<char*>(elements<T>(matrix) + (start + column)) - (kPacked ? 0 : pitch_);
  }
  INLINE Columns(const Array& matrix, i64 stride, const Walk& walk, int column)
      : Columns(matrix, Strides{walk.sequence.batch * stride, stride}, walk, column) {}

  INLINE explicit operator bool() const { return present_; }
  INLINE void move(int hop) { at_ = in_register(at_ + (kPacked ? hop * pitch_ : pitch_)); }

  // Advances, and issues the loads of the first `parts`. Past the row's end `to` stays as it is.
  INLINE void fetch(Loaded& to, const Reader::Move& step, int parts = Parts) {
    move(step.hop);
    if (!step.runs || !has(0)) return;
    UNROLL for (int part = 0; part < parts; ++part) {
      if (has(part)) to[part].fetch(start(part) - within(part), within(part));
    }
    UNROLL for (int part = 0; part < parts; ++part) {
      if (has(part)) prefetch_to_l2(start(part, step.lead));
    }
  }
  INLINE void store(const Values* parts) const {
    UNROLL for (int part = 0; part < Parts; ++part) {
      if (has(part)) store_pack<Size>(start(part) - within(part), within(part), parts[part]);
    }
  }

  static INLINE void zero(const Array& matrix, i64 stride, const Walk& walk, int column) {
    Columns columns(matrix, stride, walk, column);
    const Values zeros[Parts] = {};
    NO_UNROLL for (int step = 0; columns && step < walk.steps; ++step) {
      columns.move(0);
      columns.store(zeros);
    }
  }

 private:
  INLINE T* start(int part, int lead = 0) const {
    return reinterpret_cast<T*>(at_ + lead * pitch_) + part * (Spacing ? Spacing : Size);
  }
  INLINE bool has(int part) const { return present_ && column(part) < Size; }
  // The column within its block, which bounds checks need only if Width does not divide Size.
  INLINE int within(int part) const { return Size % Width ? column(part) : 0; }
  INLINE int column(int part) const { return column_ + part * Spacing; }

  bool present_;
  int column_;
  i64 pitch_;  // in bytes: of a token if packed, and otherwise of a step
  char* at_;
};

// Track::is_reset for each step in turn. The flag is loaded early, and waited for only when used.
class ResetReader {
 public:
  INLINE ResetReader(const Walk& walk, int step) {
    if (!kResets) return;
    const Sequence& sequence = walk.sequence;
    const i64 row = walk.exists() ? sequence.origin(walk.track.row) : 0;
    pitch_ = walk.pace * sequence.reset_step_stride;
    at_ = reinterpret_cast<const unsigned char*>(sequence.resets) +
          (marked(walk, step) * sequence.reset_step_stride + row * sequence.reset_row_stride);
  }

  // Steps must come in order, from the constructor's on.
  INLINE void fetch(const Walk& walk, int step) {
    if (!kResets) return;
    mark_ = 0;
    if (walk.runs(step) && marked(walk, step) < walk.track.length) mark_ = *in_global(at_);
    at_ += pitch_;
  }
  INLINE bool is_reset() const { return kResets && mark_; }

 private:
  static INLINE Time marked(const Walk& walk, int step) {
    return walk.time(step) + walk.track.reverse;
  }

  const unsigned char* at_;
  i64 pitch_;
  u32 mark_ = 0;
};

// Width consecutive units of one row, in the [batch, Size] states of one direction.
template <int Width, int Size = kHidden>
struct StateSlice {
  using Values = Pack<float, Width>;
  const Walk& walk;
  int unit;

  INLINE Values read_from(const Array& state) const {
    Values values{};
    for_each([&](int v, i64 at) { values[v] = read(state, at); });
    return values;
  }
  INLINE void write_to(const Array& state, const Values& values) const {
    for_each([&](int v, i64 at) { write(state, at, values[v]); });
  }
  // h0 with recurrent dropout's zeros, but without its scale factor.
  INLINE Values masked_h0(const Direction& d) const {
    Fetched<Scalar, Width, Size> h0;
    h0.fetch(elements(d.h0) + walk.sequence.origin(walk.track.row) * Size, unit);
    Values values = mask(d, 1);
    UNROLL for (int v = 0; v < Width; ++v) values[v] *= h0[v];
    return values;
  }
  // Recurrent dropout's factors: `kept`, or zero.
  INLINE Values mask(const Direction& d, float kept) const {
    Values values;
    UNROLL for (int v = 0; v < Width; ++v) values[v] = kDropout ? kept : 1;
    if (kDropout) for_each([&](int v, i64 at) { values[v] = *in_global(d.keep + at) ? kept : 0; });
    return values;
  }

 private:
  template <class Visit>
  INLINE void for_each(const Visit& visit) const {
    if (!walk.exists()) return;
    const i64 first = walk.sequence.origin(walk.track.row) * Size + unit;
    UNROLL for (int v = 0; v < Width; ++v) {
      if (unit + v < Size) visit(v, first + v);
    }
  }
};

INLINE UnitCell cell_of(const Direction& d, int unit) {
  return make_cell([&](int index) { return cell_parameter(d.weights, index, unit); });
}

}  // namespace lstm::cuda
