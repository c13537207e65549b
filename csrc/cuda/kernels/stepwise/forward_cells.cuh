// What a thread reads and writes in one forward step. The host passes the cell state from one
// launch to the next through c_n and c0.
#pragma once

#include "cuda/kernels/stepwise/place.cuh"

namespace lstm::cuda {

class ForwardCells : public Place {
 public:
  INLINE explicit ForwardCells(const Launch& launch) : Place(launch, false), parameters(*this) {
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      const int block = recurrent_block(kKind, gate);
      input[gate] =
          fetch(work.z, gate_offset(gate), active && !kFusedInput && input_block(kKind, gate) >= 0);
      product[gate] = fetch<Real>(work.product, track.row * launch.product_stride + block * kHidden,
                                  active && !kOwnProduct && block >= 0);
    }
    c0_ = fetch_state(d.c0, exists);
    const bool passes_h0 = kRagged && (track.length == 0 || track.after(t) == track.first());
    h0_ = fetch(d.h0, state, exists && !kProjected && (d.h0_copy || passes_h0));
    cut_ = active && track.is_reset(sequence, t);
    feeds_next_ =
        exists && track.active(track.after(t)) && !track.is_reset(sequence, track.after(t));
  }

  INLINE Values entering() const { return cut_ ? Values{} : values_of(c0_); }

  // c and h count only if the row is active.
  INLINE void finish(const Values& c, const Values& h) const {
    if (!exists) return;
    if (active) store(d.cells, line * kHidden, entering());
    if (active || is_padding) {
      store(work.h, line * launch.h_stride, active ? h : Values{});
      if (kStates) store(d.c_steps, line * launch.h_stride, active ? c : Values{});
    }
    store_state(d.c_n, active ? c : values_of(c0_));
    if (kProjected) return;
    if (active && t == track.last()) store(d.h_n, state, h);
    if (kRagged && track.length == 0) store(d.h_n, state, values_of(h0_));
    if (!kOwnProduct) {
      store(work.factor, track.row * launch.factor_stride,
            parameters.fed(active ? h : values_of(h0_), feeds_next_));
    }
    store(d.h0_copy, state, values_of(h0_));
    store(d.c0_copy, state, values_of(c0_));
  }

  // The host leaves this to the kernel only for a single step. A row's threads share its columns.
  INLINE void copy_x() const {
    const Layer& layer = launch.layer;
    if (!layer.x_copy || side > 0 || !(active || is_padding)) return;
    const Scalar* const from = elements(layer.x) + sequence.element(layer.x_strides, t, track.row);
    Scalar* const to = elements(layer.x_copy) + line * layer.input;
    constexpr int kSharing = (kHidden + kWidth - 1) / kWidth, kInFlight = 4;
    NO_UNROLL for (i64 first = unit / kWidth; first < layer.input; first += kInFlight * kSharing) {
      Scalar values[kInFlight] = {};
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kSharing < layer.input) values[i] = *in_global(from + first + i * kSharing);
      }
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kSharing < layer.input) *in_global(to + first + i * kSharing) = values[i];
      }
    }
  }

  const Parameters parameters;
  Pending<> input[kGates];
  Pending<Real> product[kGates];

 private:
  PendingState c0_;
  Pending<> h0_;
  bool cut_, feeds_next_;
};

}  // namespace lstm::cuda
