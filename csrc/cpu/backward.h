// The backward pass of one layer.
#pragma once

#include "cpu/gates.h"
#include "cpu/schedule.h"

namespace lstm::cpu::INSTRUCTION_SET {

template <class Real>
struct BackwardWeights {
  BackwardWeights(const Layer& layer, const Direction& d, Array dx)
      : gates(layer, d.weights, !d.gates), dx(dx) {
    const i64 rows = kGates * layer.hidden, uses = layer.sequence.lines;
    if (dx) input = {d.weights.ih, rows, layer.input, Form::kPlain, uses};
    if (d.dh0 || layer.sequence.steps > 1)
      recurrent = {d.weights.hh, rows, layer.output, Form::kPlain, uses};
    if (d.weights.hr) projection = {d.weights.hr, layer.output, layer.hidden, Form::kPlain, uses};
  }

  GateWeights<Real> gates;
  PackedWeights<Real> input, recurrent, projection;
  Array dx;  // where this direction's share of the input gradient goes
};

// One lane's share of a weight gradient. The first lane works in the gradient itself if it can.
template <class Real>
class PartialGradient {
 public:
  PartialGradient(Array gradient, i64 rows, i64 columns, bool first_lane)
      : rows_(rows), columns_(columns), sum_(gradient) {
    if (gradient && !(first_lane && gradient.dtype == kDtypeOf<Real>)) {
      memory_ = Memory(rows * columns * sizeof(Real));
      sum_ = {memory_.data(), kDtypeOf<Real>};
    }
    prefer_huge_pages(gradient, rows * columns);
  }

  // Adds left^T * right over the first `lines` lines.
  void add(Multiplier<Real>& multiplier, const Matrix<Real>& left, const Matrix<Real>& right,
           i64 lines) {
    if (!sum_) return;
    multiplier.transposed(left, rows_, right, columns_, lines,
                          into<Real>(columns_, started_, [sum = sum_, stride = columns_](i64 row) {
                            return sum + row * stride;
                          }));
    started_ = true;
  }

  void finish() const {
    if (!started_) zero_row(sum_, size());
  }
  Array sum() const { return sum_; }
  i64 size() const { return rows_ * columns_; }

 private:
  i64 rows_, columns_;
  Memory memory_;
  Array sum_;
  bool started_ = false;
};

template <class Real>
class BackwardWorker {
 public:
  BackwardWorker(const Layer& layer, const Schedule& schedule, int index,
                 const std::vector<BackwardWeights<Real>>& weights)
      : lane(layer, schedule, index),
        ih(lane.direction.gradients.ih, kGates * layer.hidden, layer.input,
           index % schedule.lanes_per_direction == 0),
        hh(lane.direction.gradients.hh, kGates * layer.hidden, layer.output,
           index % schedule.lanes_per_direction == 0),
        hr(lane.direction.gradients.hr, layer.output, layer.hidden,
           index % schedule.lanes_per_direction == 0),
        sums(kSums, layer.hidden),
        layer_(layer),
        d_(lane.direction),
        multiplier_(lane.crew, layer, lane.chunk_size),
        weights_(weights[lane.side]),
        vectors_(weights_.gates.vectors),
        x_(lane.chunk_size, layer.input),
        fed_(lane.chunk_size, layer.output),
        z_(d_.gates ? 0 : lane.chunk_size, weights_.gates.padded_width()),
        dz_(lane.chunk_size, kGates * layer.hidden),
        dh_total_(layer.projected() ? lane.chunk_size : 0, layer.output),
        unprojected_(layer.projected() ? lane.chunk_size : 0, layer.hidden),
        dh_(lane.group_size, layer.output),
        dc_(lane.group_size, layer.hidden),
        d_unprojected_(layer.projected() ? lane.group_size : 0, layer.hidden),
        row_sums_(lane.group_size, kSums * vectors_ * kLanes<Real>) {}

  void run() {
    lane.zero_padding(weights_.dx, layer_.input, layer_.input);
    for (int sum = 0; sum < kSums; ++sum) sums.zero(sum);
    lane.for_each_group([&] {
      for (i64 slot = 0; slot < lane.rows; ++slot) open_row(slot);
      lane.for_each_chunk(!d_.reverse, [&](i64 lines) {
        gather_operands(lines);
        lane.for_each_step([&](i64 t, i64 first, i64 rows) {
          if (layer_.projected()) unproject(t, first, rows);
          lane.for_each(rows, 100 * layer_.hidden,
                        [&](i64 slot) { differentiate(first + slot, slot); });
          carry_dh(t, first, rows);
        });
        take_gradients(lines);
      });
      for (i64 slot = 0; slot < lane.rows; ++slot) close_row(slot);
    });
    for (const auto* gradient : {&ih, &hh, &hr}) gradient->finish();
  }

  Lane lane;
  PartialGradient<Real> ih, hh, hr;
  Matrix<Real> sums;

 private:
  using V = Vector<Real>;

  void open_row(i64 slot) {
    const i64 row = lane.group[slot].row;
    read_row<Real>(dh_[slot], d_.dh_n + row * layer_.output, layer_.output);
    read_row<Real>(dc_[slot], d_.dc_n + row * layer_.hidden, layer_.hidden);
    row_sums_.zero(slot);
  }

  void close_row(i64 slot) {
    const i64 row = lane.group[slot].row;
    write_row<Real>(d_.dh0 + row * layer_.output, dh_[slot], layer_.output);
    write_row<Real>(d_.dc0 + row * layer_.hidden, dc_[slot], layer_.hidden);
    for (i64 v = 0; v < vectors_; ++v) {
      for (int sum = 0; sum < kSums; ++sum) sums[sum][v] += sums_at(slot, v)[sum];
    }
  }

  V (&sums_at(i64 slot, i64 v) const)[kSums] {
    return reinterpret_cast<V(*)[kSums]>(row_sums_[slot])[v];
  }

  // Collects the x and h that fed the chunk, and recomputes its gates if they were not saved.
  void gather_operands(i64 lines) {
    const bool recompute = !d_.gates;
    lane.for_each(lines, 4 * (layer_.input + layer_.output), [&](i64 index) {
      const auto [t, slot] = lane.lines[index];
      if (recompute || ih.sum())
        read_row<Real>(x_[index], layer_.x + lane.line(index) * layer_.input, layer_.input);
      if (recompute || hh.sum()) {
        read_row<Real>(fed_[index], layer_.previous_h(d_, layer_.sequence, lane.group[slot], t),
                       layer_.output);
        lane.drop(fed_.scalars(index), lane.group[slot]);
      }
    });
    if (!recompute) return;
    const GateWeights<Real>& gates = weights_.gates;
    multiplier_.by_weights(x_, 0, lines, gates.input, false, gates.into(z_, false));
    multiplier_.by_weights(fed_, 0, lines, gates.recurrent, false, gates.into(z_, true));
  }

  // The gradient of a step's output: what the next step sent back, plus dy.
  INLINE V total_dh(Array dy, i64 slot, i64 v) const {
    const i64 at = v * kLanes<Real>;
    return dy ? dh_[slot][v] + load<Real>(dy, at, layer_.output - at) : dh_[slot][v];
  }

  void unproject(i64 t, i64 first, i64 rows) {
    lane.for_each(rows, 4 * layer_.output, [&](i64 slot) {
      const Array dy = d_.dy + lane.line(first + slot) * layer_.y_stride();
      for (i64 v = 0; v < vectors_for<Real>(layer_.output); ++v)
        dh_total_[first + slot][v] = total_dh(dy, slot, v);
    });
    multiplier_.by_weights(dh_total_, first, rows, weights_.projection, t % 2,
                           into<Real>(vectors_ * kLanes<Real>, false,
                                      [&](i64 slot) { return d_unprojected_.array(slot); }));
  }

  void differentiate(i64 index, i64 slot) {
    const i64 line = lane.line(index), hidden = layer_.hidden;
    const Array saved = d_.gates ? d_.gates + line * kGates * hidden : z_.array(index);
    const i64 gate_stride = d_.gates ? hidden : vectors_ * kLanes<Real>;
    const Array dy = d_.dy + line * layer_.y_stride(), cells = d_.cells + line * hidden;
    const Array dz_row = dz_.array(index);
    const bool projected = layer_.projected();
    for (i64 v = 0; v < vectors_; ++v) {
      const i64 unit = v * kLanes<Real>, count = hidden - unit;
      const auto& cell = weights_.gates.cells[v];
      V z[kGates], dz[kGates];
      UNROLL for (int gate = 0; gate < kGates; ++gate) z[gate] =
          load<Real>(saved, gate * gate_stride + unit, count);
      const auto jacobian = cell.linearize(z, load<Real>(cells, unit, count));
      const V dh = projected ? d_unprojected_[slot][v] : total_dh(dy, slot, v);
      cell.backward(jacobian, dh, dc_[slot][v], dz, sums_at(slot, v));
      UNROLL for (int gate = 0; gate < kGates; ++gate)
          store<Real>(dz_row, gate * hidden + unit, count, dz[gate]);
      if (projected) unprojected_[index][v] = jacobian.h;
    }
  }

  // Takes dh through the recurrent weights, then dropout and resets, to the step before.
  void carry_dh(i64 t, i64 first, i64 rows) {
    multiplier_.by_weights(
        dz_, first, rows, weights_.recurrent, t % 2,
        into<Real>(layer_.output, false, [&](i64 slot) { return dh_.array(slot); }));
    for (i64 slot = 0; slot < rows; ++slot) {
      lane.drop(dh_.scalars(slot), lane.group[slot]);
      if (lane.group[slot].cut(layer_.sequence, t)) {
        dh_.zero(slot);
        dc_.zero(slot);
      }
    }
  }

  void take_gradients(i64 lines) {
    multiplier_.by_weights(dz_, 0, lines, weights_.input, false,
                           into<Real>(layer_.input, false, [&](i64 index) {
                             return weights_.dx + lane.line(index) * layer_.input;
                           }));
    ih.add(multiplier_, dz_, x_, lines);
    hh.add(multiplier_, dz_, fed_, lines);
    hr.add(multiplier_, dh_total_, unprojected_, lines);
  }

  const Layer& layer_;
  const Direction& d_;
  Multiplier<Real> multiplier_;
  const BackwardWeights<Real>& weights_;
  const i64 vectors_;
  Matrix<Real> x_, fed_, z_, dz_, dh_total_, unprojected_;  // by line of the chunk
  Matrix<Real> dh_, dc_, d_unprojected_, row_sums_;         // by slot of the group
};

// total = part(0) + part(1) + ..., in that order, so that results repeat.
template <class Real, class Part>
void add_up(Array total, i64 size, int parts, int threads, const Part& part) {
  if (!total || (parts == 1 && part(0).data == total.data)) return;
  constexpr i64 kBlock = 1 << 14;
  const auto add_block = [&](i64 begin) {
    for (i64 at = begin; at < lesser(size, begin + kBlock); at += kLanes<Real>) {
      Vector<Real> sum = load<Real>(part(0), at, size - at);
      for (int index = 1; index < parts; ++index) sum += load<Real>(part(index), at, size - at);
      store<Real>(total, at, size - at, sum);
    }
  };
  if (size <= kBlock) return add_block(0);
#pragma omp parallel for num_threads(threads)
  for (i64 begin = 0; begin < size; begin += kBlock) add_block(begin);
}

template <class Real>
void combine_lanes(const Layer& layer, const Schedule& schedule,
                   const std::unique_ptr<BackwardWorker<Real>>* workers) {
  using Worker = BackwardWorker<Real>;
  const Weights& gradients = workers[0]->lane.direction.gradients;
  const auto combine = [&](Array total, i64 size, const auto& part) {
    add_up<Real>(total, size, schedule.lanes_per_direction, schedule.threads,
                 [&](int lane) { return part(*workers[lane]); });
  };
  combine(gradients.ih, workers[0]->ih.size(), [](Worker& w) { return w.ih.sum(); });
  combine(gradients.hh, workers[0]->hh.size(), [](Worker& w) { return w.hh.sum(); });
  combine(gradients.hr, workers[0]->hr.size(), [](Worker& w) { return w.hr.sum(); });
  for (int sum = 0; sum < kSums; ++sum) {
    const auto part = [&](Worker& w) { return w.sums.array(sum); };
    if (sum < kGates) {
      combine(gradients.bias_ih + sum * layer.hidden, layer.hidden, part);
      combine(gradients.bias_hh + sum * layer.hidden, layer.hidden, part);
    } else {
      combine(gradients.peephole + (sum - kGates) * layer.hidden, layer.hidden, part);
    }
  }
}

template <class Real>
void backward(const Layer& layer, int threads) {
  const Schedule schedule(layer, threads, true);
  const i64 dx_size = layer.sequence.lines * layer.input;
  const Memory second_dx(layer.dx && layer.directions == 2 ? dx_size * sizeof(Real) : 0);
  const Array dx[2] = {layer.dx, {second_dx.data(), kDtypeOf<Real>}};
  prefer_huge_pages(layer.dx, dx_size);
  std::vector<BackwardWeights<Real>> weights;
  for (int side = 0; side < layer.directions; ++side)
    weights.emplace_back(layer, layer.direction[side], dx[side]);
  std::vector<const PackedWeights<Real>*> to_pack;
  for (const auto& w : weights) {
    to_pack.insert(to_pack.end(),
                   {&w.gates.input, &w.gates.recurrent, &w.input, &w.recurrent, &w.projection});
  }
  const auto workers = hire<BackwardWorker<Real>>(layer, schedule, weights);
  run_lanes(schedule, to_pack, workers);
  for (int side = 0; side < layer.directions; ++side) {
    combine_lanes<Real>(layer, schedule, &workers[side * schedule.lanes_per_direction]);
  }
  add_up<Real>(layer.dx, dx_size, layer.directions, schedule.threads,
               [&](int side) { return dx[side]; });
}

}  // namespace lstm::cpu::INSTRUCTION_SET
