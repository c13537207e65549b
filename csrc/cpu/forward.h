// The forward pass of one layer.
#pragma once

#include "cpu/normalized.h"
#include "cpu/schedule.h"

namespace lstm::cpu::INSTRUCTION_SET {

template <class Real>
struct ForwardWeights {
  ForwardWeights(const Layer& layer, const Weights& w) : gates(layer, w, true) {
    if (w.hr) projection = {layer, w.hr, layer.output, layer.hidden, Form::kTransposed};
  }

  void pack(int part, int parts) const {
    for (const auto* matrix : {&gates.input, &gates.recurrent, &projection})
      matrix->pack(part, parts);
  }

  // From the layer's store, already packed.
  static const ForwardWeights& stored(const Layer& layer, const Weights& w) {
    static const char kForm = 0;  // one for each instruction set
    return layer.store->get<ForwardWeights>({w.hh.data, &kForm}, [&] {
      const auto made = std::make_shared<ForwardWeights>(layer, w);
      made->pack(0, 1);
      return made;
    });
  }

  GateWeights<Real> gates;
  PackedWeights<Real> projection;
};

template <class Real>
class ForwardWorker {
 public:
  ForwardWorker(const Layer& layer, const Schedule& schedule, int index,
                const ForwardWeights<Real>& weights)
      : lane(layer, schedule, index),
        layer_(layer),
        d_(lane.direction),
        multiplier_(lane.crew, layer, lane.chunk_size, schedule.vnni),
        weights_(weights),
        x_(lane.chunk_size, layer.input),
        z_(lane.chunk_size, weights_.gates.padded_width()),
        h_(lane.group_size, layer.output),
        c_(lane.group_size, layer.hidden),
        fed_(lane.group_size, layer.output),
        unprojected_(layer.projected() ? lane.group_size : 0, layer.hidden) {}

  void run() {
    lane.zero_padding(d_.y, layer_.y_stride(), layer_.output);
    lane.zero_padding(d_.c_steps, layer_.directions * layer_.hidden, layer_.hidden);
    if (lane.side == 0) lane.zero_padding(layer_.x_copy, layer_.input, layer_.input);
    lane.for_each_group([&] {
      for (i64 slot = 0; slot < lane.rows; ++slot) open_row(slot);
      lane.for_each_chunk(d_.reverse, [&](i64 lines) {
        multiply_inputs(lines);
        lane.for_each_step([&](i64 t, i64 first, i64 rows) {
          lane.for_each(rows, 4 * layer_.hidden, [&](i64 slot) { enter(t, slot); });
          layer_.normalized() ? update_normalized(t, first, rows) : update(t, first, rows);
          if (layer_.projected()) project(t, rows);
          lane.for_each(rows, (d_.gates ? 20 : 4) * layer_.hidden,
                        [&](i64 slot) { emit(first + slot, slot); });
        });
      });
      for (i64 slot = 0; slot < lane.rows; ++slot) close_row(slot);
    });
  }

  Lane lane;

 private:
  using V = Vector<Real>;

  void open_row(i64 slot) {
    const i64 row = lane.origin(slot), output = layer_.output;
    read_row<Real>(h_[slot], d_.h0 + row * output, output);
    read_row<Real>(c_[slot], d_.c0 + row * layer_.hidden, layer_.hidden);
    write_row<Real>(d_.h0_copy + row * output, h_[slot], output);
    write_row<Real>(d_.c0_copy + row * layer_.hidden, c_[slot], layer_.hidden);
  }

  void close_row(i64 slot) {
    write_row<Real>(d_.h_n + lane.origin(slot) * layer_.output, h_[slot], layer_.output);
    write_row<Real>(d_.c_n + lane.origin(slot) * layer_.hidden, c_[slot], layer_.hidden);
  }

  void multiply_inputs(i64 lines) {
    const i64 input = layer_.input;
    lane.for_each(lines, 4 * input, [&](i64 index) {
      read_row<Real>(x_[index], layer_.x + lane.element(layer_.x_strides, index), input);
      if (lane.side == 0)
        write_row<Real>(layer_.x_copy + lane.line(index) * input, x_[index], input);
    });
    multiplier_.by_weights(x_, 0, lines, weights_.gates.input, false,
                           weights_.gates.into_slots(z_, 0, 0));
  }

  // Applies resets and dropout to the state that enters step t.
  void enter(i64 t, i64 slot) {
    const Track& track = lane.group[slot];
    const bool cut = track.is_reset(layer_.sequence, t);
    if (cut) c_.zero(slot);
    read_row<Real>(fed_[slot], cut ? Array{} : h_.array(slot), layer_.output);
    lane.drop(fed_.scalars(slot), slot);
    write_row<Real>(d_.cells + layer_.sequence.token(t, track.row) * layer_.hidden, c_[slot],
                    layer_.hidden);
  }

  const Matrix<Real>& cell_output() const { return layer_.projected() ? unprojected_ : h_; }

  void update(i64 t, i64 first, i64 rows) {
    const GateWeights<Real>& gates = weights_.gates;
    const Matrix<Real>& h = cell_output();
    const bool saving = bool(d_.gates);
    with_kind(layer_.kind, [&](auto kind) {
      multiplier_.by_weights(
          fed_, 0, rows, gates.recurrent, t % 2, [&](i64 slot, i64 panel, PanelRow<Real>& sums) {
            V* const stored = z_[first + slot] + panel;
            const i64 stride = gates.vectors;
            V z[kGates];
            gates.template join<kind.value>(z, stored, stride, sums);
            const auto step = gates.template cell<kind.value>(panel).forward(z, c_[slot][panel]);
            c_[slot][panel] = step.c;
            h[slot][panel] = kind == CellKind::kLstm ? step.o : step.h;
            UNROLL for (int gate = 0; gate < kGates; ++gate) {
              if (saving) stored[gate * stride] = z[gate];
            }
          });
    });
    if (layer_.kind != CellKind::kLstm) return;
    // Apart from the gates, since a processor overlaps two short chains better than one long one.
    lane.for_each(rows, 15 * layer_.hidden, [&](i64 slot) {
      V *const o = h[slot], *const c = c_[slot];
      for (i64 v = 0, count = gates.vectors; v < count; ++v) o[v] *= Simd<Real>::tanh(c[v]);
    });
  }

  void update_normalized(i64 t, i64 first, i64 rows) {
    const GateWeights<Real>& gates = weights_.gates;
    multiplier_.by_weights(fed_, 0, rows, gates.recurrent, t % 2,
                           gates.into_slots(z_, first, kGates));
    lane.for_each(rows, 120 * layer_.hidden, [&](i64 slot) {
      NormalizedRow(gates, layer_.hidden, z_[first + slot]).forward(c_[slot], cell_output()[slot]);
    });
  }

  void project(i64 t, i64 rows) {
    multiplier_.by_weights(unprojected_, 0, rows, weights_.projection, t % 2,
                           into_rows(h_, layer_.output));
  }

  void emit(i64 index, i64 slot) {
    const GateWeights<Real>& gates = weights_.gates;
    const i64 line = lane.line(index), hidden = layer_.hidden;
    write_row<Real>(d_.y + line * layer_.y_stride(), h_[slot], layer_.output);
    write_row<Real>(d_.c_steps + line * layer_.directions * hidden, c_[slot], hidden);
    for (int part = 0; d_.gates && part < gates.slots; ++part) {
      write_row<Real>(d_.gates + (line * gates.slots + part) * hidden,
                      z_[index] + part * gates.vectors, hidden);
    }
  }

  const Layer& layer_;
  const Direction& d_;
  Multiplier<Real> multiplier_;
  const ForwardWeights<Real>& weights_;
  Matrix<Real> x_, z_;                      // by line of the chunk
  Matrix<Real> h_, c_, fed_, unprojected_;  // by slot of the group
};

template <class Real>
void forward(const Layer& layer, Processor processor) {
  const Schedule schedule(layer, processor, false);
  const i64 lines = layer.sequence.tokens;
  std::optional<ForwardWeights<Real>> own[2];
  const ForwardWeights<Real>* weights[2];
  for (int side = 0; side < layer.directions; ++side) {
    const Direction& d = layer.direction[side];
    weights[side] = layer.store ? &ForwardWeights<Real>::stored(layer, d.weights)
                                : &own[side].emplace(layer, d.weights);
    prefer_huge_pages(d.gates, lines * layer.gate_width());
    prefer_huge_pages(d.cells, lines * layer.hidden);
  }
  prefer_huge_pages(layer.x_copy, lines * layer.input);
  prefer_huge_pages(layer.direction[0].y, lines * layer.y_stride());
  prefer_huge_pages(layer.direction[0].c_steps, lines * layer.directions * layer.hidden);
  run_lanes(schedule, own, hire<ForwardWorker<Real>>(layer, schedule, weights));
}

}  // namespace lstm::cpu::INSTRUCTION_SET
