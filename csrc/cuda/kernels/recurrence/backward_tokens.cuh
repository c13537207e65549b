// A thread's global loads and stores in a backward recurrence, for Width cells of one row, with the
// arithmetic that does not depend on dh.
#pragma once

#include "cuda/kernels/recurrence/walk.cuh"

namespace lstm::cuda {

template <int Width>
class BackwardTokens {
 public:
  using Values = Pack<float, Width>;
  struct Inputs {
    UnitCell::Jacobian jacobians[Width];
    Values dy, dc;  // from outside the recurrence
    bool reset;     // whether the step started from a zero state
    int hop;        // tokens from the previous step, if packed
  };
  struct Results {
    Values dz[kGates];
  };

  // The running sums that become the gradients of biases and peepholes.
  struct Sums {
    Values of[kSums];

    // Must be called only for steps within the row's length.
    INLINE void add(const Inputs& inputs, const Results& results) {
      const UnitCell cell = make_cell([](int) { return 0.f; });
      const auto& dz = results.dz;
      UNROLL for (int v = 0; v < Width; ++v) {
        float sums[kSums];
        UNROLL for (int i = 0; i < kUsedSums; ++i) sums[i] = of[i][v];
        cell.add_to_sums(inputs.jacobians[v], {dz[0][v], dz[1][v], dz[2][v], dz[3][v]}, sums);
        UNROLL for (int i = 0; i < kUsedSums; ++i) of[i][v] = sums[i];
      }
    }
    INLINE void store(const Launch& launch, int dir, i64 slot, int unit) const {
      UNROLL for (int v = 0; v < Width; ++v) {
        float sums[kSums];
        UNROLL for (int i = 0; i < kUsedSums; ++i) sums[i] = of[i][v];
        store_sums(launch, launch.work[dir], slot, unit + v, sums);
      }
    }
  };

  INLINE BackwardTokens(const Launch& launch, int dir, const Walk& walk, int unit, int lead)
      : launch_(launch),
        d_(launch.layer.direction[dir]),
        work_(launch.work[dir]),
        walk_(walk),
        state_{walk, unit},
        reader_(walk, lead),
        resets_(walk, 0),
        gates_(required(work_.z), launch.z_stride, walk, unit),
        gate_gradients_(required(work_.dz), launch.z_stride, walk, unit),
        cells_(required(d_.cells), kHidden, walk, unit),
        dy_(optional(work_.dh, launch.dh_strides)),
        dc_(optional(d_.dc_steps, {walk.sequence.batch * launch.h_stride, launch.h_stride})),
        rebuilt_(rebuilt(), rebuilt_stride(), walk, unit),
        mask_(state_.mask(d_, launch.layer.keep_scale)) {}

  // Issues a step's loads. fetch(), prepare() and store() must each be given the steps in order.
  INLINE void fetch(int step) {
    const Reader::Move move = reader_.to(walk_, step);
    hop_ = move.hop;
    gates_.fetch(loaded_.z, move);
    cells_.fetch(loaded_.c, move);
    if (!kProjects) dy_.fetch(loaded_.dy, move);
    if (kStates) dc_.fetch(loaded_.dc, move);
    resets_.fetch(walk_, step);
  }

  // Linearises the step that was fetched last. cell(v) gives unit v's UnitCell.
  template <class CellOf>
  INLINE Inputs prepare(int step, const CellOf& cell, bool fetch_next) {
    Inputs inputs{{}, {}, {}, resets_.is_reset(), hop_};
    float z[Width][kGates];
    Values c_prev, h;
    UNROLL for (int v = 0; v < Width; ++v) {
      UNROLL for (int gate = 0; gate < kGates; ++gate) z[v][gate] = loaded_.z[gate][v];
      c_prev[v] = loaded_.c[0][v];
      inputs.dy[v] = has_dy_ ? loaded_.dy[0][v] : 0;
      inputs.dc[v] = has_dc_ ? loaded_.dc[0][v] : 0;
    }
    fetch_next ? fetch(step + 1) : void(loaded_ = {});  // clearing frees the registers
    UNROLL for (int v = 0; v < Width; ++v) {
      inputs.jacobians[v] = cell(v).linearize(z[v], c_prev[v]);
      h[v] = inputs.jacobians[v].h;
    }
    store_rebuilt(step, inputs, h);
    return inputs;
  }

  INLINE void store(int step, const Inputs& inputs, const Results& results) {
    if (!walk_.runs(step)) return;
    gate_gradients_.move(inputs.hop);
    gate_gradients_.store(results.dz);
  }

  INLINE void finish() const {
    if (kStoresHPrev && work_.h_prev && walk_.steps) {
      const Time t = walk_.time(walk_.steps - 1);
      const Values h0 = as_h_prev(state_.read_from(d_.h0), walk_.track.is_reset(walk_.sequence, t));
      const i64 token = walk_.sequence.token(t, walk_.track.row);
      store_pack<kHidden>(elements(work_.h_prev) + token * launch_.h_prev_stride, state_.unit, h0);
    }
    const Walk padding = walk_.padding(work_.span);
    Columns<Width, kGates>::zero(work_.dz, launch_.z_stride, padding, state_.unit);
    Columns<Width>::zero(rebuilt(), rebuilt_stride(), padding, state_.unit);
  }

 private:
  static constexpr bool kStoresHPrev = kFillsHPrev && !kProjected;

  // For a matrix that may be null, reads a harmless address in its place. The compiler would issue
  // a load that has a condition of its own too late.
  INLINE Columns<Width> optional(const Array& matrix, const Strides& strides) const {
    const Array read = matrix ? matrix : d_.cells;
    return {required(read), matrix ? strides : Strides{}, walk_, state_.unit};
  }

  // The matrix that takes h, once it has been rebuilt from the gates.
  INLINE Array rebuilt() const {
    return kProjected ? work_.h : kStoresHPrev ? work_.h_prev : Array{};
  }
  INLINE i64 rebuilt_stride() const {
    return kProjected ? launch_.h_stride : launch_.h_prev_stride;
  }

  INLINE Values as_h_prev(Values h, bool reset) const {
    UNROLL for (int v = 0; v < Width; ++v) h[v] = (reset ? 0 : h[v]) * mask_[v];
    return h;
  }

  // A step's h is the h_prev of the step after it, which backward has just finished.
  INLINE void store_rebuilt(int step, const Inputs& inputs, const Values& h) {
    const Values h_prev = as_h_prev(h, was_reset_);
    if (kStoresHPrev && step > 0 && walk_.runs(step)) rebuilt_.store(&h_prev);
    was_reset_ = inputs.reset;
    rebuilt_.move(inputs.hop);
    if (kProjected && walk_.runs(step)) rebuilt_.store(&h);
  }

  const Launch& launch_;
  const Direction& d_;
  const Work& work_;
  const Walk& walk_;
  const StateSlice<Width> state_;
  Reader reader_;
  ResetReader resets_;
  Columns<Width, kGates> gates_, gate_gradients_;
  Columns<Width> cells_, dy_, dc_, rebuilt_;
  const Values mask_;
  const bool has_dy_{!kProjects && work_.dh}, has_dc_{kStates && d_.dc_steps};
  struct {
    typename Columns<Width, kGates>::Loaded z;
    typename Columns<Width>::Loaded c, dy, dc;
  } loaded_ = {};  // in flight
  int hop_;
  bool was_reset_ = false;
};

}  // namespace lstm::cuda
