// All that a backward recurrence reads from and writes to global memory for a few cells of one row,
// with the arithmetic that does not depend on dh.
#pragma once

#include "cuda/kernels/rows/walk.cuh"

namespace lstm::cuda {

template <int Width>
class BackwardLines {
 public:
  using Values = Pack<float, Width>;
  struct Given {
    UnitCell::Jacobian jacobians[Width];
    Values dy, dc;  // from outside the recurrence
    bool cut;       // whether the step started from zeros
    int hop;
  };
  struct Results {
    Values dz[kGates];
  };

  // The gradients of biases and peepholes, so far.
  struct Sums {
    Values of[kSums];

    // Only for steps that run.
    INLINE void add(const Given& given, const Results& results) {
      const UnitCell cell = make_cell([](int) { return 0.f; });
      const auto& dz = results.dz;
      UNROLL for (int v = 0; v < Width; ++v) {
        float sums[kSums];
        UNROLL for (int i = 0; i < kUsedSums; ++i) sums[i] = of[i][v];
        cell.add_to_sums(given.jacobians[v], {dz[0][v], dz[1][v], dz[2][v], dz[3][v]}, sums);
        UNROLL for (int i = 0; i < kUsedSums; ++i) of[i][v] = sums[i];
      }
    }
    INLINE void store(const Launch& launch, int side, i64 slot, int unit) const {
      UNROLL for (int v = 0; v < Width; ++v) {
        float sums[kSums];
        UNROLL for (int i = 0; i < kUsedSums; ++i) sums[i] = of[i][v];
        store_sums(launch, launch.work[side], slot, unit + v, sums);
      }
    }
  };

  INLINE BackwardLines(const Launch& launch, int side, const Walk& walk, int unit, int lead)
      : launch_(launch),
        d_(launch.layer.direction[side]),
        work_(launch.work[side]),
        walk_(walk),
        state_{walk, unit},
        reader_(walk, lead),
        cuts_(walk, 0),
        gates_(required(work_.z), launch.z_stride, walk, unit),
        gate_gradients_(required(work_.dz), launch.z_stride, walk, unit),
        cells_(required(d_.cells), kHidden, walk, unit),
        dy_(optional(work_.dh, launch.dh_strides)),
        dc_(optional(d_.dc_steps, {walk.sequence.batch * launch.h_stride, launch.h_stride})),
        rebuilt_(rebuilt(), rebuilt_stride(), walk, unit),
        mask_(state_.mask(d_, launch.layer.keep_scale)) {}

  // Starts a step's loads. Steps must come in order, here, in prepare() and in store().
  INLINE void fetch(int step) {
    const Reader::Move move = reader_.to(walk_, step);
    hop_ = move.hop;
    gates_.fetch(loaded_.z, move);
    cells_.fetch(loaded_.c, move);
    if (!kProjects) dy_.fetch(loaded_.dy, move);
    if (kStates) dc_.fetch(loaded_.dc, move);
    cuts_.fetch(walk_, step);
  }

  // Of the step that was fetched last. cell(v) gives a unit's UnitCell.
  template <class CellOf>
  INLINE Given prepare(int step, const CellOf& cell, bool fetch_next) {
    Given given{{}, {}, {}, cuts_.is_cut(), hop_};
    float z[Width][kGates];
    Values entering, h;
    UNROLL for (int v = 0; v < Width; ++v) {
      UNROLL for (int gate = 0; gate < kGates; ++gate) z[v][gate] = loaded_.z[gate][v];
      entering[v] = loaded_.c[0][v];
      given.dy[v] = has_dy_ ? loaded_.dy[0][v] : 0;
      given.dc[v] = has_dc_ ? loaded_.dc[0][v] : 0;
    }
    fetch_next ? fetch(step + 1) : void(loaded_ = {});  // which frees its registers
    UNROLL for (int v = 0; v < Width; ++v) {
      given.jacobians[v] = cell(v).linearize(z[v], entering[v]);
      h[v] = given.jacobians[v].h;
    }
    store_rebuilt(step, given, h);
    return given;
  }

  INLINE void store(int step, const Given& given, const Results& results) {
    if (!walk_.runs(step)) return;
    gate_gradients_.move(given.hop);
    gate_gradients_.store(results.dz);
  }

  INLINE void finish() const {
    if (kFeeds && work_.fed && walk_.steps) {
      const Time t = walk_.time(walk_.steps - 1);
      const Values h0 = as_fed(state_.read_from(d_.h0), walk_.track.is_reset(walk_.sequence, t));
      const i64 line = walk_.sequence.token(t, walk_.track.row);
      store_pack<kHidden>(elements(work_.fed) + line * launch_.fed_stride, state_.unit, h0);
    }
    const Walk padding = walk_.padding(work_.span);
    Columns<Width, kGates>::zero(work_.dz, launch_.z_stride, padding, state_.unit);
    Columns<Width>::zero(rebuilt(), rebuilt_stride(), padding, state_.unit);
  }

 private:
  static constexpr bool kFeeds = kFillsFed && !kProjected;

  // In place of a null matrix this reads a line of another. A load with a condition of its own
  // would be issued late.
  INLINE Columns<Width> optional(const Array& matrix, const Strides& strides) const {
    const Array read = matrix ? matrix : d_.cells;
    return {required(read), matrix ? strides : Strides{}, walk_, state_.unit};
  }

  // Where h goes, once rebuilt from the gates.
  INLINE Array rebuilt() const { return kProjected ? work_.h : kFeeds ? work_.fed : Array{}; }
  INLINE i64 rebuilt_stride() const { return kProjected ? launch_.h_stride : launch_.fed_stride; }

  INLINE Values as_fed(Values h, bool cut) const {
    UNROLL for (int v = 0; v < Width; ++v) h[v] = (cut ? 0 : h[v]) * mask_[v];
    return h;
  }

  // A step's h fed the step after it, which this pass has just left.
  INLINE void store_rebuilt(int step, const Given& given, const Values& h) {
    const Values fed = as_fed(h, was_cut_);
    if (kFeeds && step > 0 && walk_.runs(step)) rebuilt_.store(&fed);
    was_cut_ = given.cut;
    rebuilt_.move(given.hop);
    if (kProjected && walk_.runs(step)) rebuilt_.store(&h);
  }

  const Launch& launch_;
  const Direction& d_;
  const Work& work_;
  const Walk& walk_;
  const StatePlace<Width> state_;
  Reader reader_;
  Cuts cuts_;
  Columns<Width, kGates> gates_, gate_gradients_;
  Columns<Width> cells_, dy_, dc_, rebuilt_;
  const Values mask_;
  const bool has_dy_{!kProjects && work_.dh}, has_dc_{kStates && d_.dc_steps};
  struct {
    typename Columns<Width, kGates>::Line z;
    typename Columns<Width>::Line c, dy, dc;
  } loaded_ = {};  // in flight
  int hop_;
  bool was_cut_ = false;
};

}  // namespace lstm::cuda
