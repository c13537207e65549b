// A generated cell in the persistent forward kernel, in place of persistent/forward_cells.cuh.
#pragma once

#include "cuda/kernels/persistent/gate_sums.cuh"
#include "cuda/kernels/persistent/operand.cuh"
#include "cuda/kernels/scan/unit_io.cuh"

namespace lstm::cuda {

// A step's operand is sent by the step before it. If it depends on inputs, the consumers load those
// themselves, since the I/O stage does not have them yet.
template <int Width>
class GemmOperand {
 public:
  using Values = Pack<float, Width>;

  // It keeps no reference to `units`. An object that points into itself is put in local memory.
  INLINE explicit GemmOperand(const Units<Width>& units)
      : reader_(units.walk, kPrefetchSteps), loads_(units.row, units.walk, units.first) {}

  // Steps must come in order, from 0.
  INLINE void fetch(const Walk& walk, int step) { loads_.fetch(reader_.to(walk, step)); }

  // Of the step that was fetched last.
  INLINE Values of(const Units<Width>& units, const Values* states) const {
    Values loaded[room(Unit::kDirect)], operand;
    loads_.unpack(loaded);
    UNROLL for (int v = 0; v < Width; ++v) {
      Unit::operand(v, units.parameters, loaded, states, &operand);
      if (!units.is_real(v)) operand[v] = 0;
    }
    return operand;
  }

 private:
  Reader reader_;
  Streams<Width, Unit::Direct, true> loads_;
};

class Cells {
 public:
  INLINE Cells(const CtaGroup& group, const ConsumerMap& map, const Walk& walk)
      : map_(map), units_(group, walk, group.unit(map)), operand_(units_) {
    units_.read_states(states_);
    operand_.fetch(walk, 0);
    operand_.fetch(walk, 1);
  }

  // The values k .. k + 4 that a row's first GEMM multiplies.
  static INLINE Quad first_operand(const CtaGroup& group, const Walk& walk, int k) {
    Quad quad;
    UNROLL for (int v = 0; v < 4; ++v) {
      const Units<1> unit(group, walk, k + v);
      Pack<float, 1> states[Unit::kStates] = {};
      unit.read_states(states);
      GemmOperand<1> operand(unit);
      operand.fetch(walk, 0);
      quad[v] = operand.of(unit, states)[0];
    }
    return quad;
  }

  INLINE void start(const Scale& of_h0) { down_ = of_h0.down; }

  INLINE Results update(int step, GateSums& gemm, const Inputs& inputs) {
    Results results{};
    Values z[kGates], next[Unit::kStates];
    UNROLL for (int v = 0; v < kWidth; ++v) {
      const Quad sums = gemm.total(map_, v);
      UNROLL for (int gate = 0; gate < kGates; ++gate) {
        z[gate][v] = kScalesEachStep ? sums[gate] : sums[gate] * down_;
      }
      Unit::update(v, units_.parameters, inputs.staged, states_, z, next, results.stored);
    }
    units_.move_on(step, inputs.reset, next, states_);
    down_ = Scale(1).down;
    return results;
  }

  INLINE Values operand(int step, const Inputs&, const Results&) {
    Values h = operand_.of(units_, states_);
    operand_.fetch(units_.walk, step + 2);
    UNROLL for (int v = 0; !kScalesEachStep && v < kWidth; ++v) h[v] *= Scale(1).up;
    return h;
  }

  INLINE void finish() const { units_.write_states(states_); }

 private:
  const ConsumerMap& map_;
  const Units<kWidth> units_;
  GemmOperand<kWidth> operand_;
  Values states_[Unit::kStates] = {};
  float down_ = 1;  // undoes the scale of the operand that is being multiplied
};

}  // namespace lstm::cuda
