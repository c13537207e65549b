// What a thread reads and writes in one forward step. The host passes the cell state from one
// launch to the next through c_n and c0.
#pragma once

#include "cuda/kernels/stepwise/thread_map.cuh"

namespace lstm::cuda {

class ForwardCells : public ThreadMap {
 public:
  INLINE explicit ForwardCells(const Launch& launch) : ThreadMap(launch, false), parameters(*this) {
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      const int block = recurrent_block(kKind, gate);
      input[gate] =
          fetch(work.z, gate_offset(gate), active && !kFusedInput && input_block(kKind, gate) >= 0);
      gemm_out[gate] =
          fetch<Real>(work.gemm_out, track.row * launch.gemm_out_stride + block * kHidden,
                      active && !kOwnGemm && block >= 0);
    }
    c0_ = fetch_state(d.c0, exists);
    const bool passes_h0 = kRagged && (track.length == 0 || track.after(t) == track.first());
    h0_ = fetch(d.h0, state, exists && !kProjected && (d.h0_copy || passes_h0));
    reset_ = active && track.is_reset(sequence, t);
    feeds_next_ =
        exists && track.active(track.after(t)) && !track.is_reset(sequence, track.after(t));
  }

  INLINE Values c_prev() const { return reset_ ? Values{} : values_of(c0_); }

  // c and h are used only if the row is active.
  INLINE void finish(const Values& c, const Values& h) const {
    if (!exists) return;
    if (active) store(d.cells, token * kHidden, c_prev());
    if (active || is_padding) {
      store(work.h, token * launch.h_stride, active ? h : Values{});
      if (kStates) store(d.c_steps, token * launch.h_stride, active ? c : Values{});
    }
    store_state(d.c_n, active ? c : values_of(c0_));
    if (kProjected) return;
    if (active && t == track.last()) store(d.h_n, state, h);
    if (kRagged && track.length == 0) store(d.h_n, state, values_of(h0_));
    if (!kOwnGemm) {
      store(work.gemm_in, track.row * launch.gemm_in_stride,
            parameters.h_prev(active ? h : values_of(h0_), feeds_next_));
    }
    store(d.h0_copy, state, values_of(h0_));
    store(d.c0_copy, state, values_of(c0_));
  }

  // Saves x for backward, which the host leaves to the kernel only for a single step. A row's
  // threads share its columns.
  INLINE void copy_x() const {
    const Layer& layer = launch.layer;
    if (!layer.x_copy || dir > 0 || !(active || is_padding)) return;
    const Scalar* const from = elements(layer.x) + sequence.element(layer.x_strides, t, track.row);
    Scalar* const to = elements(layer.x_copy) + token * layer.input;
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
  Pending<Real> gemm_out[kGates];

 private:
  PendingState c0_;
  Pending<> h0_;
  bool reset_, feeds_next_;
};

}  // namespace lstm::cuda
