// What a thread reads and writes in one backward step. The host passes dc from one launch to the
// next through dc0 and dc_n. A row's dh0 is written in the launch after its last step in the span.
#pragma once

#include "cuda/kernels/stepwise/thread_map.cuh"

namespace lstm::cuda {

class BackwardCells : public ThreadMap {
 public:
  INLINE explicit BackwardCells(const Launch& launch)
      : ThreadMap(launch, true),
        parameters(*this),
        leaves_(!kProjected && exists && t == work.span.exit(track)),
        continues_(exists && work.span.covers(track, track.after(t))) {
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      z[gate] = fetch(work.z, gate_offset(gate), active);
    }
    c_prev = fetch(d.cells, token * kHidden, active);
    dy_ = fetch(work.dh, active ? sequence.element(launch.dh_strides, t, track.row) : 0, active);
    dc_step_ = fetch(d.dc_steps, token * launch.h_stride, kStates && active);
    dc_ = fetch_state(d.dc_n, exists);
    const bool carries = !kProjected && (active || leaves_);
    dh_n_ = fetch_state(d.dh_n, carries && !continues_);
    gemm_out = fetch<Real>(work.gemm_out, track.row * launch.gemm_out_stride,
                           carries && continues_ && !kOwnGemm);
    h0_ = fetch(d.h0, state, kFillsHPrev && active && work.h_prev && t == track.first());
    reset_ = active && track.is_reset(sequence, t);
    next_is_reset_ = continues_ && track.is_reset(sequence, track.after(t));
  }

  INLINE bool h_prev_is_zero() const { return reset_ || (t == track.first() && !d.h0); }

  // `recurrent` is the next step's dz times W_hh.
  INLINE Real dh(int v, Real recurrent) const { return dy_[v] + carried(v, recurrent); }
  INLINE Real dc(int v) const { return kStates ? dc_[v] + dc_step_[v] : dc_[v]; }

  INLINE void leave(const Values& recurrent) const {
    if (!leaves_) return;
    Values dh0;
    UNROLL for (int v = 0; v < kWidth; ++v) {
      dh0[v] = carried(v, recurrent[v]) + (has_cell_state(kKind) ? 0 : dc_[v]);
    }
    store_state(d.dh0, dh0);
  }

  // Stores dz, or zeros in the padding.
  INLINE void store_gates(int first, const Values (&dz)[kGates]) const {
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      if (!active && !is_padding) continue;
      store(work.dz, gate_offset(first + gate), active ? dz[gate] : Values{});
    }
  }

  // `dz` is the gradient of W_hh h. It, dc and h are used only if the row is active.
  INLINE void finish(const Values (&dz)[kGates], const Values& dc, const Values& h) const {
    if (!exists || !in_span) return;
    store_state(d.dc0, !active ? values_of(dc_) : reset_ ? Values{} : dc);
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      const int block = recurrent_block(kKind, gate);
      if (kOwnGemm || block < 0) continue;
      store(work.gemm_in, track.row * launch.gemm_in_stride + block * kHidden,
            active ? dz[gate] : Values{});
    }
    if (kProjected && (active || is_padding)) {
      store(work.h, token * launch.h_stride, active ? h : Values{});
    }
    if (!kFillsHPrev || !work.h_prev) return;
    if (is_padding || (active && t == track.first())) {
      store(work.h_prev, token * launch.h_prev_stride, parameters.h_prev(h0_, active && !reset_));
    }
    if (active && continues_) {
      store(work.h_prev, sequence.token(track.after(t), track.row) * launch.h_prev_stride,
            parameters.h_prev(h, !next_is_reset_));
    }
  }

  const Parameters parameters;
  Pending<> z[kGates], c_prev;
  Pending<Real> gemm_out;

 private:
  INLINE Real carried(int v, Real recurrent) const {
    if (kProjected) return 0;
    return !continues_ ? dh_n_[v] : next_is_reset_ ? 0 : parameters.dropped(v, recurrent);
  }

  const bool leaves_, continues_;
  Pending<> dy_, dc_step_, h0_;
  PendingState dc_, dh_n_;
  bool reset_, next_is_reset_;
};

}  // namespace lstm::cuda
