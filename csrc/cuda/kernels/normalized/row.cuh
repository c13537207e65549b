// The part of a layer-normalised step that both passes compute, with a block for each row.
#pragma once

#include "cuda/kernels/primitives/simt_gemm.cuh"
#include "cuda/kernels/stepwise/thread_map.cuh"
#include "normalized_cell.h"

namespace lstm::cuda {

static_assert(kRows == 1 && kRowThreads == kThreads && kUnits >= kHidden && !kOwnGemm);

// Block-wide means. Successive ones alternate between two buffers, so each needs only one barrier.
class Means {
 public:
  static constexpr int kMost = 4;
  using Shared = Real[2][kMost][kWarps];

  INLINE explicit Means(Shared& shared) : shared_(shared) {}

  // Turns each thread's sums into the block's, divided by `count`.
  template <int N>
  INLINE void take(Real (&sums)[N], int count) {
    static_assert(N <= kMost);
    auto& partials = shared_[turn_ ^= 1];
    UNROLL for (int i = 0; i < N; ++i) {
      UNROLL for (int distance = 1; distance < kWarp; distance *= 2) {
        sums[i] += from_lane(sums[i], lane_index() ^ distance);
      }
      if (lane_index() == 0) partials[i][warp_index()] = sums[i];
    }
    sync_block();
    UNROLL for (int i = 0; i < N; ++i) {
      sums[i] = 0;
      UNROLL for (int warp = 0; warp < kWarps; ++warp) sums[i] += partials[i][warp];
      sums[i] /= count;
    }
  }

 private:
  Shared& shared_;
  int turn_ = 0;
};

// Replaces each of Sets sets of Parts * hidden values by its normalized form. The variance is taken
// about the mean, in a second round, so that a large mean does not cancel it.
template <int Sets, int Parts>
INLINE void normalize(const ThreadMap& at, Means& means, Values (&values)[Sets][Parts],
                      Moments<Real> (&moments)[Sets]) {
  const auto for_each = [&](const auto& visit) {
    UNROLL for (int i = 0; i < Sets * Parts * kWidth; ++i) {
      const int set = i / kWidth / Parts, v = i % kWidth;
      if (at.is_real(v)) visit(set, values[set][i / kWidth % Parts][v]);
    }
  };
  Real mean[Sets] = {}, variance[Sets] = {};
  for_each([&](int set, Real value) { mean[set] += value; });
  means.take(mean, Parts * kHidden);
  for_each(
      [&](int set, Real value) { variance[set] += (value - mean[set]) * (value - mean[set]); });
  means.take(variance, Parts * kHidden);
  UNROLL for (int set = 0; set < Sets; ++set) {
    moments[set] = {mean[set], 1 / square_root(variance[set] + Real(kNormEpsilon))};
  }
  for_each([&](int set, Real& value) { value = moments[set].normalized(value); });
}

enum Source { kFromInput, kFromState, kSources };

class Row {
 public:
  INLINE explicit Row(const ThreadMap& at) : at_(at) {
    const Weights& w = at.d.weights;
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      gain[kFromInput][gate] = at.fetch(w.ln_ih, gate * kHidden, at.exists);
      gain[kFromState][gate] = at.fetch(w.ln_hh, gate * kHidden, at.exists);
    }
    cell_gain = at.fetch(w.ln_c, 0, at.exists);
    cell_shift_ = at.fetch(w.ln_c_bias, 0, at.exists);
  }

  // `gemms` must have been filled. Every thread of an active row's block calls this.
  INLINE void run(const Parameters& parameters, const Values& c_prev, Means& means) {
    normalize(at_, means, gemms, gemm_moments);
    UNROLL for (int v = 0; v < kWidth; ++v) {
      Real z[kGates];
      UNROLL for (int gate = 0; gate < kGates; ++gate) {
        z[gate] = gain[kFromInput][gate][v] * gemms[kFromInput][gate][v] +
                  gain[kFromState][gate][v] * gemms[kFromState][gate][v];
      }
      plain_[v] = parameters.cell(v).forward(z, c_prev[v]);
      cell[0][0][v] = plain_[v].c;
    }
    normalize(at_, means, cell, cell_moments);
  }

  INLINE NormalizedStep<Activations<Real>> step(int v) const {
    return {plain_[v], cell_gain[v] * cell[0][0][v] + cell_shift_[v]};
  }

  // run() normalises `gemms` and `cell` in place.
  Values gemms[kSources][kGates], cell[1][1];
  Moments<Real> gemm_moments[kSources], cell_moments[1];
  Pending<> gain[kSources][kGates], cell_gain;

 private:
  const ThreadMap& at_;
  Pending<> cell_shift_;
  UnitCell::Step plain_[kWidth];
};

}  // namespace lstm::cuda
