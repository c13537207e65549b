// All that a forward recurrence reads from and writes to global memory for a few cells of one row.
#pragma once

#include "cuda/kernels/rows/walk.cuh"

namespace lstm::cuda {

template <int Width>
class ForwardLines {
 public:
  using Values = Pack<float, Width>;
  struct Given {
    Values z[kGates];  // W_ih x, unless the kernel takes that product itself
    bool cut_after;    // whether the next step starts from zeros
    int hop;
  };
  struct Results {
    Values z[kGates], entering, c, h;
  };

  INLINE ForwardLines(const Launch& launch, int side, const Walk& walk, int unit, int lead)
      : launch_(launch),
        d_(launch.layer.direction[side]),
        work_(launch.work[side]),
        walk_(walk),
        state_{walk, unit},
        reader_(walk, lead),
        cuts_(walk, 1),
        products_(kFusedInput ? work_.z : required(work_.z), launch.z_stride, walk, unit),
        gates_(d_.gates, launch.z_stride, walk, unit),
        cells_(d_.cells, kHidden, walk, unit),
        h_(kProjects ? Array{} : required(work_.h), launch.h_stride, walk, unit),
        c_(kStates ? d_.c_steps : Array{}, launch.h_stride, walk, unit) {
    fetch(0);
    if (!kRagged) return;
    if (!kProjects) last_h_ = state_.read_from(d_.h0);
    last_c_ = state_.read_from(d_.c0);
  }

  // Starts a step's loads. Steps must come in order, here and in store().
  INLINE void fetch(int step) {
    const Reader::Move move = reader_.to(walk_, step);
    hop_ = move.hop;
    if (!kFusedInput) products_.fetch(z_, move, weight_blocks(kKind));
    cuts_.fetch(walk_, step + 1);
  }

  // What was fetched last.
  INLINE Given given() const {
    Given given{{}, cuts_.is_cut(), hop_};
    UNROLL for (int i = 0; i < kGates * Width; ++i) {
      given.z[i / Width][i % Width] = z_[i / Width][i % Width];
    }
    return given;
  }

  INLINE void store(int step, const Given& given, const Results& results) {
    if (!walk_.runs(step)) return;
    put(h_, given, &results.h);
    put(gates_, given, results.z);
    put(cells_, given, &results.entering);
    if (kStates) put(c_, given, &results.c);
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
  static INLINE void put(To& columns, const Given& given, const Values* values) {
    columns.move(given.hop);
    columns.store(values);
  }

  const Launch& launch_;
  const Direction& d_;
  const Work& work_;
  const Walk& walk_;
  const StatePlace<Width> state_;
  Reader reader_;
  Cuts cuts_;
  Columns<Width, kGates> products_, gates_;
  Columns<Width> cells_, h_, c_;
  typename Columns<Width, kGates>::Line z_ = {};  // in flight
  int hop_;
  Values last_h_{}, last_c_{};
};

}  // namespace lstm::cuda
