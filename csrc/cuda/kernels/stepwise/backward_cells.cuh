// What a thread reads and writes in one backward step. The host passes dc from one launch to the
// next through dc0 and dc_n. A row's dh0 is written in the launch after its last step in the span.
#pragma once

#include "cuda/kernels/stepwise/place.cuh"

namespace lstm::cuda {

class BackwardCells : public Place {
 public:
  INLINE explicit BackwardCells(const Launch& launch)
      : Place(launch, true),
        parameters(*this),
        leaves_(!kProjected && exists && t == work.span.exit(track)),
        continues_(exists && work.span.covers(track, track.after(t))) {
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      z[gate] = fetch(work.z, gate_offset(gate), active);
    }
    entering = fetch(d.cells, line * kHidden, active);
    dy_ = fetch(work.dh, active ? sequence.element(launch.dh_strides, t, track.row) : 0, active);
    dc_step_ = fetch(d.dc_steps, line * launch.h_stride, kStates && active);
    dc_ = fetch_state(d.dc_n, exists);
    const bool carries = !kProjected && (active || leaves_);
    dh_n_ = fetch_state(d.dh_n, carries && !continues_);
    product = fetch<Real>(work.product, track.row * launch.product_stride,
                          carries && continues_ && !kOwnProduct);
    h0_ = fetch(d.h0, state, kFillsFed && active && work.fed && t == track.first());
    cut_ = active && track.is_reset(sequence, t);
    next_is_cut_ = continues_ && track.is_reset(sequence, track.after(t));
  }

  INLINE bool was_fed_zeros() const { return cut_ || (t == track.first() && !d.h0); }

  // `recurrent` is the next step's dz times W_hh.
  INLINE Real dh(int v, Real recurrent) const { return dy_[v] + carried(v, recurrent); }
  INLINE Real dc(int v) const { return kStates ? dc_[v] + dc_step_[v] : dc_[v]; }

  INLINE void leave(const Values& recurrent) const {
    if (!leaves_) return;
    Values dh0;
    UNROLL for (int v = 0; v < kWidth; ++v) {
      dh0[v] = carried(v, recurrent[v]) + (kIsGru ? dc_[v] : 0);
    }
    store_state(d.dh0, dh0);
  }

  // Zeros in the padding.
  INLINE void store_gates(int first, const Values (&dz)[kGates]) const {
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      if (!active && !is_padding) continue;
      store(work.dz, gate_offset(first + gate), active ? dz[gate] : Values{});
    }
  }

  // `dz` is what W_hh multiplies. It, dc and h count only if the row is active.
  INLINE void finish(const Values (&dz)[kGates], const Values& dc, const Values& h) const {
    if (!exists || !in_span) return;
    store_state(d.dc0, !active ? values_of(dc_) : cut_ ? Values{} : dc);
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      const int block = recurrent_block(kKind, gate);
      if (kOwnProduct || block < 0) continue;
      store(work.factor, track.row * launch.factor_stride + block * kHidden,
            active ? dz[gate] : Values{});
    }
    if (kProjected && (active || is_padding)) {
      store(work.h, line * launch.h_stride, active ? h : Values{});
    }
    if (!kFillsFed || !work.fed) return;
    if (is_padding || (active && t == track.first())) {
      store(work.fed, line * launch.fed_stride, parameters.fed(h0_, active && !cut_));
    }
    if (active && continues_) {
      store(work.fed, sequence.token(track.after(t), track.row) * launch.fed_stride,
            parameters.fed(h, !next_is_cut_));
    }
  }

  const Parameters parameters;
  Pending<> z[kGates], entering;
  Pending<Real> product;

 private:
  INLINE Real carried(int v, Real recurrent) const {
    if (kProjected) return 0;
    return !continues_ ? dh_n_[v] : next_is_cut_ ? 0 : parameters.dropped(v, recurrent);
  }

  const bool leaves_, continues_;
  Pending<> dy_, dc_step_, h0_;
  PendingState dc_, dh_n_;
  bool cut_, next_is_cut_;
};

}  // namespace lstm::cuda
