// A thread's global loads and stores in a forward recurrence, for Width cells of one row.
#pragma once

#include "cuda/kernels/recurrence/walk.cuh"

namespace lstm::cuda {

template <int Width>
class ForwardTokens {
 public:
  using Values = Pack<float, Width>;
  struct Inputs {
    Values z[kGates];  // W_ih x, unless the input GEMM is fused
    bool reset_after;  // whether the next step starts from a zero state
    int hop;           // tokens from the previous step, if packed
  };
  struct Results {
    Values z[kGates], c_prev, c, h;
  };

  INLINE ForwardTokens(const Launch& launch, int dir, const Walk& walk, int unit, int lead)
      : launch_(launch),
        d_(launch.layer.direction[dir]),
        work_(launch.work[dir]),
        walk_(walk),
        state_{walk, unit},
        reader_(walk, lead),
        resets_(walk, 1),
        input_(kFusedInput ? work_.z : required(work_.z), launch.z_stride, walk, unit),
        gates_(d_.gates, launch.z_stride, walk, unit),
        cells_(d_.cells, kHidden, walk, unit),
        h_(kProjects ? Array{} : required(work_.h), launch.h_stride, walk, unit),
        c_(kStates ? d_.c_steps : Array{}, launch.h_stride, walk, unit) {
    fetch(0);
    if (!kRagged) return;
    if (!kProjects) last_h_ = state_.read_from(d_.h0);
    last_c_ = state_.read_from(d_.c0);
  }

  // Issues a step's loads. fetch() and store() must each be given the steps in order.
  INLINE void fetch(int step) {
    const Reader::Move move = reader_.to(walk_, step);
    hop_ = move.hop;
    if (!kFusedInput) input_.fetch(z_, move, weight_blocks(kKind));
    resets_.fetch(walk_, step + 1);
  }

  // The inputs of the step that was fetched last.
  INLINE Inputs inputs() const {
    Inputs inputs{{}, resets_.is_reset(), hop_};
    UNROLL for (int i = 0; i < kGates * Width; ++i) {
      inputs.z[i / Width][i % Width] = z_[i / Width][i % Width];
    }
    return inputs;
  }

  INLINE void store(int step, const Inputs& inputs, const Results& results) {
    if (!walk_.runs(step)) return;
    put(h_, inputs, &results.h);
    put(gates_, inputs, results.z);
    put(cells_, inputs, &results.c_prev);
    if (kStates) put(c_, inputs, &results.c);
    last_h_ = results.h;
    last_c_ = results.c;
  }

  INLINE void finish() const {
    if (!kProjects) state_.write_to(d_.h_n, last_h_);
    state_.write_to(d_.c_n, last_c_);
    const Walk padding = walk_.padding(work_.span);
    Columns<Width>::zero(work_.h, launch_.h_stride, padding, state_.unit);
    if (kStates) Columns<Width>::zero(d_.c_steps, launch_.h_stride, padding, state_.unit);
  }

 private:
  template <class To>
  static INLINE void put(To& columns, const Inputs& inputs, const Values* values) {
    columns.move(inputs.hop);
    columns.store(values);
  }

  const Launch& launch_;
  const Direction& d_;
  const Work& work_;
  const Walk& walk_;
  const StateSlice<Width> state_;
  Reader reader_;
  ResetReader resets_;
  Columns<Width, kGates> input_, gates_;
  Columns<Width> cells_, h_, c_;
  typename Columns<Width, kGates>::Loaded z_ = {};  // in flight
  int hop_;
  Values last_h_{}, last_c_{};
};

}  // namespace lstm::cuda
