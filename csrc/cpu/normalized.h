// One row's step of the layer-normalised LSTM, forward and backward.
#pragma once

#include <cmath>

#include "cpu/cell_rows.h"
#include "normalized_cell.h"

namespace lstm::cpu::INSTRUCTION_SET {

template <class Real>
class NormalizedRow {
 public:
  using V = Vector<Real>;
  using Math = Simd<Real>;
  using Step = typename Cell<Math>::Step;

  // `input` and `recurrent` are a token's W_ih x and W_hh h, in the order of Form::kGates.
  NormalizedRow(const GateWeights<Real>& weights, const V* input, const V* recurrent)
      : weights_(weights),
        hidden_(weights.hidden),
        vectors_(weights.vectors),
        input_(input),
        recurrent_(recurrent) {
    const auto [of_input, of_recurrent] = moments<2, kGates>({input, recurrent});
    input_moments_ = of_input, recurrent_moments_ = of_recurrent;
  }

  // Moves c one step on, and writes h.
  void forward(V* c, V* h) const {
    for (i64 v = 0; v < vectors_; ++v) {
      const Step plain = plain_step(v, c[v]);
      c[v] = plain.c;
      h[v] = plain.o;
    }
    const Moments<Real> cell_moments = moments<1, 1>({c})[0];
    for (i64 v = 0; v < vectors_; ++v) {
      Step plain{};
      plain.o = h[v];
      h[v] = finish(plain, v, cell_moments.normalized(c[v])).step.h;
    }
  }

  // The vectors of scratch that backward_normalized_row needs for each vector of units.
  static constexpr int kScratch = sizeof(Step) / sizeof(V) + 1 + 3 * kGates;

  void backward(const BackwardRow<Real> row, Gains<Real>* gain_sums, V* scratch) const {
    const auto c_prev = [&](i64 v) { return weights_.units(row.c_prev, v); };
    const auto dh = [&](i64 v) {
      return row.dy ? row.dh[v] + weights_.units(row.dy, v) : row.dh[v];
    };
    V *const c = scratch, *const dz = c + vectors_;
    auto* const steps = reinterpret_cast<NormalizedStep<Math>*>(dz + kGates * vectors_);
    for (i64 v = 0; v < vectors_; ++v) {
      const Step plain = plain_step(v, c_prev(v));
      Step& kept = steps[v].step;
      kept.i = plain.i, kept.f = plain.f, kept.g = plain.g, kept.o = plain.o;
      c[v] = kept.c = plain.c;
    }

    const Moments<Real> cell_moments = moments<1, 1>({c})[0];
    Means cell_means;
    for (i64 v = 0; v < vectors_; ++v) {
      const V n = cell_moments.normalized(c[v]);
      const auto full = finish(steps[v].step, v, n);
      steps[v].step.tanh_c = full.step.tanh_c;
      const V d_shifted = live(full.shifted_gradient(dh(v)), v);
      gain_sums[v].cell += d_shifted * n;
      gain_sums[v].cell_bias += d_shifted;
      cell_means.add(dz[v * kGates] = d_shifted * weights_.gains[v].cell, n);
      if (row.h) row.h[v] = full.step.h;
    }
    cell_means.close(unit_share_);

    Means input_means, recurrent_means;
    for (i64 v = 0; v < vectors_; ++v) {
      const auto cell = cell_at(v);
      const Gains<Real>& gains = weights_.gains[v];
      const V n = cell_moments.normalized(c[v]);
      row.dc[v] += live(cell_means.gradient(cell_moments, dz[v * kGates], n), v);
      V d[kGates];
      cell.backward(steps[v].linearize(cell, c_prev(v)), dh(v), row.dc[v], d, row.sums[v]);
      UNROLL for (int gate = 0; gate < kGates; ++gate) {
        const i64 at = v * kGates + gate;
        const V n_input = input_moments_.normalized(input_[at]);
        const V n_recurrent = recurrent_moments_.normalized(recurrent_[at]);
        dz[at] = d[gate] = live(d[gate], v);
        gain_sums[v].input[gate] += d[gate] * n_input;
        gain_sums[v].recurrent[gate] += d[gate] * n_recurrent;
        input_means.add(d[gate] * gains.input[gate], n_input);
        recurrent_means.add(d[gate] * gains.recurrent[gate], n_recurrent);
      }
    }
    input_means.close(unit_share_ / kGates);
    recurrent_means.close(unit_share_ / kGates);

    for (int gate = 0; gate < kGates; ++gate) {
      for (i64 v = 0; v < vectors_; ++v) {
        const i64 at = v * kGates + gate, unit = v * kLanes<Real>;
        const auto write = [&](Array to, const Means& means, Moments<Real> of, V gain, V product) {
          store<Real>(to, gate * hidden_ + unit, hidden_ - unit,
                      means.gradient(of, dz[at] * gain, of.normalized(product)));
        };
        const Gains<Real>& gains = weights_.gains[v];
        write(row.input_dz, input_means, input_moments_, gains.input[gate], input_[at]);
        write(row.recurrent_dz, recurrent_means, recurrent_moments_, gains.recurrent[gate],
              recurrent_[at]);
      }
    }
  }

 private:
  // The row's means of d and of d * n, where n is a normalized value and d is its gradient.
  struct Means {
    V d_sum{}, dn_sum{};
    Real d = 0, dn = 0;

    INLINE void add(V d, V n) {
      d_sum += d;
      dn_sum += d * n;
    }
    INLINE void close(Real share) {
      d = Math::sum(d_sum) * share;
      dn = Math::sum(dn_sum) * share;
    }
    INLINE V gradient(Moments<Real> of, V d_value, V n) const {
      return of.gradient(d_value, n, d, dn);
    }
  };

  INLINE Cell<Math> cell_at(i64 v) const {
    return weights_.template cell<Math, CellKind::kLstm, false>(v);
  }

  // Zeroes the lanes past the last unit.
  INLINE V live(V value, i64 v) const {
    return Math::first_lanes(value, hidden_ - v * kLanes<Real>);
  }

  // The moments of several rows at once, so that their chains of additions overlap. The variance is
  // taken about the mean, since a cell state can be large beside its spread.
  template <int Count, int Blocks>
  INLINE std::array<Moments<Real>, Count> moments(const std::array<const V*, Count>& rows) const {
    const auto means_of = [&](const auto& term) {
      V sums[Count][Blocks] = {};
      const auto add = [&](i64 v, i64 lanes) LAMBDA_INLINE {
        UNROLL for (int block = 0; block < Count * Blocks; ++block) {
          const int row = block / Blocks;
          sums[row][block % Blocks] +=
              Math::first_lanes(term(row, rows[row][v * Blocks + block % Blocks]), lanes);
        }
      };
      for (i64 v = 0; v + 1 < vectors_; ++v) add(v, kLanes<Real>);
      add(vectors_ - 1, hidden_ - (vectors_ - 1) * kLanes<Real>);
      std::array<Real, Count> means;
      UNROLL for (int row = 0; row < Count; ++row) {
        UNROLL for (int block = 1; block < Blocks; ++block) sums[row][0] += sums[row][block];
        means[row] = Math::sum(sums[row][0]) * (unit_share_ / Blocks);
      }
      return means;
    };
    const auto means = means_of([](int, V value) { return value; });
    const auto variances =
        means_of([&](int row, V value) { return (value - means[row]) * (value - means[row]); });
    std::array<Moments<Real>, Count> found;
    UNROLL for (int row = 0; row < Count; ++row) {
      found[row] = {means[row], 1 / std::sqrt(variances[row] + Real(kNormEpsilon))};
    }
    return found;
  }

  INLINE Step plain_step(i64 v, V c_prev) const {
    const Gains<Real>& gains = weights_.gains[v];
    V z[kGates];
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      const i64 at = v * kGates + gate;
      z[gate] = gains.input[gate] * input_moments_.normalized(input_[at]) +
                gains.recurrent[gate] * recurrent_moments_.normalized(recurrent_[at]);
    }
    return cell_at(v).forward(z, c_prev);
  }

  INLINE NormalizedStep<Math> finish(const Step& plain, i64 v, V normalized_c) const {
    return {plain, weights_.gains[v].cell * normalized_c + weights_.gains[v].cell_bias};
  }

  const GateWeights<Real>& weights_;
  const i64 hidden_, vectors_;
  const Real unit_share_ = Real(1) / hidden_;
  const V *const input_, *const recurrent_;
  Moments<Real> input_moments_, recurrent_moments_;
};

template <class Real>
void backward_normalized_row(const GateWeights<Real>& weights, const BackwardRow<Real>& row,
                             Gains<Real>* gain_sums, Vector<Real>* scratch) {
  const i64 size = kGates * weights.vectors;
  const Array later = row.upcoming.gates;
  if (later) prefetch(later.data, 2 * kGates * weights.hidden * size_of(later.dtype));
  for (int block = 0; block < 2 * kGates; ++block) {
    const Array from = row.gates + block * weights.hidden;
    Vector<Real>* const to = scratch + block / kGates * size + block % kGates;
    for (i64 v = 0; v < weights.vectors; ++v) to[v * kGates] = weights.units(from, v);
  }
  NormalizedRow(weights, scratch, scratch + size).backward(row, gain_sums, scratch + 2 * size);
}

}  // namespace lstm::cpu::INSTRUCTION_SET
