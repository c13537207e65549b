// Which cells a thread of a stepwise kernel updates: kWidth neighbouring units of one row. A block
// has kUnits units of kRows rows, in one direction.
#pragma once

#include "cuda/kernels/recurrence/problem.cuh"

namespace lstm::cuda {

constexpr int kWarps = WARPS, kThreads = kWarp * kWarps;
constexpr int kRows = ROWS, kUnits = UNITS, kWidth = WIDTH;
constexpr int kRowThreads = kUnits / kWidth;
constexpr bool kOwnGemm = OWN_GEMM;  // false leaves W_hh to the host
static_assert(kUnits % kWidth == 0 && kRows * kRowThreads <= kThreads);

using Values = Pack<Real, kWidth>;

// A thread issues all its loads before it uses any, so that they overlap.
template <class T = Scalar>
using Pending = Fetched<T, kWidth, kHidden>;

// States are Scalar in a caller's tensors and Real between launches. One of the two stays zero.
struct PendingState {
  Pending<Scalar> narrow{};
  Pending<Real> wide{};

  INLINE Real operator[](int v) const { return kSixteenBit ? narrow[v] + wide[v] : wide[v]; }
};

class ThreadMap {
 public:
  static constexpr int kUnitBlocks = (kHidden + kUnits - 1) / kUnits;

  INLINE ThreadMap(const Launch& launch, bool backward)
      : launch(launch),
        sequence(sequence_of(launch)),
        dir(block_index() / kUnitBlocks % u32(launch.layer.directions)),
        first_unit(block_index() % kUnitBlocks * kUnits),
        unit(first_unit + thread_index() % kRowThreads * kWidth),
        first_row(i64(block_index() / kUnitBlocks / u32(launch.layer.directions)) * kRows),
        d(launch.layer.direction[dir]),
        work(launch.work[dir]),
        t(work.span.at(launch.step, d.reverse != backward)),
        track(track_of(local_row())),
        exists(local_row() < kRows && track.row < sequence.batch && unit < kHidden),
        in_span(launch.step < work.span.steps()),
        active(exists && in_span && track.active(t)),
        is_padding(kRagged && !kPacked && exists && in_span && !active),
        token(active || is_padding ? sequence.token(t, track.row) : 0),
        state(exists ? sequence.origin(track.row) * kHidden : 0) {}

  static INLINE int local_row() { return thread_index() / kRowThreads; }
  INLINE int local_unit() const { return unit - first_unit; }
  INLINE bool is_real(int v) const { return exists && unit + v < kHidden; }
  INLINE i64 gate_offset(int gate) const { return token * launch.z_stride + gate * kHidden; }
  // Rows past the block's have length zero.
  INLINE Track track_of(int local) const {
    const i64 row = first_row + local;
    return {row, local < kRows ? length_of(sequence, row) : 0, d.reverse};
  }

  // The thread's part of the row of `hidden` elements at `offset`. Zeros if unwanted or null.
  template <class T = Scalar>
  INLINE Pending<T> fetch(const Array& array, i64 offset, bool wanted) const {
    Pending<T> pending{};
    if (wanted && array) pending.fetch(elements<T>(array) + offset, unit);
    return pending;
  }
  INLINE PendingState fetch_state(const Array& array, bool wanted) const {
    const bool narrow = kSixteenBit && array.dtype == kDtype;
    return {fetch<Scalar>(array, state, wanted && narrow),
            fetch<Real>(array, state, wanted && !narrow)};
  }
  template <class Loaded>
  static INLINE Values values_of(const Loaded& loaded) {
    Values values;
    UNROLL for (int v = 0; v < kWidth; ++v) values[v] = loaded[v];
    return values;
  }

  INLINE void store(const Array& array, i64 offset, const Values& values) const {
    if (array) store_pack<kHidden>(elements(array) + offset, unit, values);
  }
  INLINE void store_state(const Array& array, const Values& values) const {
    if (kSixteenBit && array.dtype == kDtype) return store(array, state, values);
    if (array) store_pack<kHidden>(elements<Real>(array) + state, unit, values);
  }

  const Launch& launch;
  const Sequence sequence;
  const int dir, first_unit, unit;
  const i64 first_row;
  const Direction& d;
  const Work& work;
  const Time t;
  const Track track;
  const bool exists, in_span, active, is_padding;
  const i64 token, state;  // the row's token at this step, and the offset of its states
};

// The biases and peepholes of a thread's cells, and their recurrent dropout.
class Parameters {
 public:
  INLINE explicit Parameters(const ThreadMap& at) : keep_scale_(at.launch.layer.keep_scale) {
    const Weights& w = at.d.weights;
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      const int ih = input_block(kKind, gate), hh = recurrent_block(kKind, gate);
      bias_ih_[gate] = at.fetch(w.bias_ih, ih * kHidden, at.exists && ih >= 0);
      bias_hh_[gate] = at.fetch(w.bias_hh, hh * kHidden, at.exists && hh >= 0);
    }
    UNROLL for (int gate = 0; gate < kPeepholes; ++gate) {
      peephole_[gate] = at.fetch(w.peephole, gate * kHidden, at.exists && kPeephole);
    }
    if (kDropout && !kProjected && at.exists) {
      keep_ = load_pack<kWidth, kHidden>(at.d.keep + at.state, at.unit);
    }
  }

  INLINE UnitCell cell(int v) const {
    return make_cell([&](int index) {
      return index < kGates ? bias_ih_[index][v] + bias_hh_[index][v]
                            : peephole_[index - kGates][v];
    });
  }
  INLINE Real dropped(int v, Real h) const {
    return kDropout ? h * (keep_[v] ? keep_scale_ : 0) : h;
  }
  // h as the next GEMM takes it: with dropout applied, or zeros unless it `enters`.
  template <class Loaded>
  INLINE Values h_prev(const Loaded& h, bool enters) const {
    Values values;
    UNROLL for (int v = 0; v < kWidth; ++v) values[v] = enters ? dropped(v, h[v]) : 0;
    return values;
  }

 private:
  Pending<> bias_ih_[kGates], bias_hh_[kGates], peephole_[kPeepholes];
  Pack<bool, kWidth> keep_{};
  const Real keep_scale_;
};

}  // namespace lstm::cuda
