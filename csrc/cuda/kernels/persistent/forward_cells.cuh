// The built-in cells in the forward kernel. scan/forward_cells.cuh has generated ones.
#pragma once

#include "cuda/kernels/persistent/forward_io.cuh"
#include "cuda/kernels/persistent/gate_sums.cuh"
#include "cuda/kernels/recurrence/cells.cuh"

namespace lstm::cuda {

using Arguments = Launch;

// A consumer's cells. Past a row's end they keep running, and their results are not stored.
class Cells {
 public:
  INLINE Cells(const CtaGroup& group, const ConsumerMap& map, const Walk& walk)
      : map_(map),
        unit_(group.unit(map)),
        keep_scale_(kDropout ? group.launch.layer.keep_scale : 1),
        mask_(StateSlice<kWidth>{walk, unit_}.mask(group.d, 1)) {
    const bool reset = walk.steps && walk.track.is_reset(walk.sequence, walk.first);
    if (!reset) c_ = StateSlice<kWidth>{walk, unit_}.read_from(group.d.c0);
    UNROLL for (int v = 0; v < kWidth; ++v) cell_[v] = cell_of(group.d, unit_ + v);
  }

  // The values k .. k + 4 that a row's first GEMM multiplies.
  static INLINE Quad first_operand(const CtaGroup& group, const Walk& walk, int k) {
    return StateSlice<4>{walk, k}.masked_h0(group.d);
  }

  INLINE void start(const Scale& of_h0) { scale_ = of_h0; }

  INLINE Results update(int, GateSums& gemm, const Inputs& inputs) {
    Results results;
    add_gemms(gemm, inputs, results.z);
    results.c_prev = c_;
    advance_cells<kWidth>(results, [&](int v) { return cell_[v]; });
    UNROLL for (int v = 0; v < kWidth; ++v) c_[v] = inputs.reset_after ? 0 : results.c[v];
    if (kBoundedH || inputs.reset_after) scale_ = Scale(1);
    return results;
  }

  // h as the next GEMM takes it. Dropout's scale factor is applied after that GEMM, where it cannot
  // overflow 16 bits.
  INLINE Values operand(int, const Inputs& inputs, const Results& results) const {
    Values h = results.h;
    UNROLL for (int v = 0; v < kWidth; ++v) {
      const bool is_real = kPaddedHidden == kHidden || unit_ + v < kHidden;
      h[v] = is_real && !inputs.reset_after ? h[v] * (mask_[v] * scale_.up) : 0;
    }
    return h;
  }

  INLINE void finish() const {}  // the I/O stage writes the last states

 private:
  // A gate that a GEMM does not feed skips its result: those weights are zeros, which an infinite
  // operand would turn to NaN.
  INLINE void add_gemms(GateSums& gemm, const Inputs& inputs, Values (&z)[kGates]) const {
    const float factor = scale_.down * keep_scale_;
    UNROLL for (int v = 0; v < kWidth; ++v) {
      const Quad sums = gemm.total(map_, v);
      UNROLL for (int gate = 0; gate < kGates; ++gate) {
        const float input = input_block(kKind, gate) < 0 ? 0 : inputs.z[gate][v];
        z[gate][v] = recurrent_block(kKind, gate) < 0 ? input : input + sums[gate] * factor;
      }
    }
  }

  const ConsumerMap& map_;
  const int unit_;
  const float keep_scale_;
  const Values mask_;
  UnitCell cell_[kWidth];
  Values c_{};
  Scale scale_{1};  // of the h that is being multiplied
};

}  // namespace lstm::cuda
