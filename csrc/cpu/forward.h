// The forward pass of one layer.
#pragma once

#include "cpu/normalized.h"
#include "cpu/partition.h"

namespace lstm::cpu::INSTRUCTION_SET {

template <class Real>
struct ForwardWeights {
  ForwardWeights(const Layer& layer, const Weights& w) : gates(layer, w, true) {
    if (w.hr) projection = {usage_of(layer), w.hr, layer.output, layer.hidden, Form::kTransposed};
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
      : partition(layer, schedule, index),
        layer_(layer),
        d_(partition.direction),
        gemm_(partition.threads, usage_of(layer), schedule.processor, partition.chunk_size,
              max(kGates * layer.hidden, layer.input)),
        weights_(weights),
        x_(partition.chunk_size, layer.input),
        z_(partition.chunk_size, weights_.gates.padded_width()),
        h_(partition.block_rows, layer.output),
        c_(partition.block_rows, layer.hidden),
        h_prev_(partition.block_rows, layer.output),
        unprojected_(layer.projected() ? partition.block_rows : 0, layer.hidden) {}

  void run() {
    partition.zero_padding(d_.y, layer_.y_stride(), layer_.output);
    partition.zero_padding(d_.c_steps, layer_.directions * layer_.hidden, layer_.hidden);
    if (partition.direction_index == 0)
      partition.zero_padding(layer_.x_copy, layer_.input, layer_.input);
    partition.for_each_row_block([&] {
      for (i64 slot = 0; slot < partition.rows; ++slot) open_row(slot);
      partition.for_each_chunk(d_.reverse, [&](i64 tokens) {
        multiply_inputs(tokens);
        partition.for_each_step([&](i64 t, i64 first, i64 rows) {
          partition.for_each(rows, 4 * layer_.hidden, [&](i64 slot) { enter(t, slot); });
          layer_.normalized() ? update_normalized(t, first, rows) : update(t, first, rows);
          if (layer_.projected()) project(t, rows);
          partition.for_each(rows, (d_.gates ? 20 : 4) * layer_.hidden,
                             [&](i64 slot) { emit(first + slot, slot); });
        });
      });
      for (i64 slot = 0; slot < partition.rows; ++slot) close_row(slot);
    });
  }

  Partition partition;

 private:
  using V = Vector<Real>;

  void open_row(i64 slot) {
    const i64 row = partition.origin(slot), output = layer_.output;
    read_row<Real>(h_[slot], d_.h0 + row * output, output);
    read_row<Real>(c_[slot], d_.c0 + row * layer_.hidden, layer_.hidden);
    write_row<Real>(d_.h0_copy + row * output, h_[slot], output);
    write_row<Real>(d_.c0_copy + row * layer_.hidden, c_[slot], layer_.hidden);
  }

  void close_row(i64 slot) {
    write_row<Real>(d_.h_n + partition.origin(slot) * layer_.output, h_[slot], layer_.output);
    write_row<Real>(d_.c_n + partition.origin(slot) * layer_.hidden, c_[slot], layer_.hidden);
  }

  void multiply_inputs(i64 tokens) {
    const i64 input = layer_.input;
    partition.for_each(tokens, 4 * input, [&](i64 index) {
      read_row<Real>(x_[index], layer_.x + partition.element(layer_.x_strides, index), input);
      if (partition.direction_index == 0)
        write_row<Real>(layer_.x_copy + partition.token(index) * input, x_[index], input);
    });
    gemm_.multiply(x_, 0, tokens, weights_.gates.input, false, weights_.gates.into_slots(z_, 0, 0));
  }

  // Applies resets and dropout to the state that enters step t.
  void enter(i64 t, i64 slot) {
    const Track& track = partition.block[slot];
    const bool reset = track.is_reset(layer_.sequence, t);
    if (reset) c_.zero(slot);
    read_row<Real>(h_prev_[slot], reset ? Array{} : h_.array(slot), layer_.output);
    partition.drop(h_prev_.scalars(slot), slot);
    write_row<Real>(d_.cells + layer_.sequence.token(t, track.row) * layer_.hidden, c_[slot],
                    layer_.hidden);
  }

  const Matrix<Real>& cell_output() const { return layer_.projected() ? unprojected_ : h_; }

  void update(i64 t, i64 first, i64 rows) {
    const GateWeights<Real>& gates = weights_.gates;
    const Matrix<Real>& h = cell_output();
    const bool saving = bool(d_.gates);
    with_kind(layer_.kind, [&](auto kind) {
      gemm_.multiply(
          h_prev_, 0, rows, gates.recurrent, t % 2, [&](i64 slot, i64 panel, PanelRow<Real>& sums) {
            V* const stored = z_[first + slot] + panel;
            const i64 stride = gates.vectors;
            V z[kGates];
            gates.template join<kind.value>(z, stored, stride, sums);
            const auto step = gates.template cell<kind.value>(panel).forward(z, c_[slot][panel]);
            c_[slot][panel] = step.c;
            h[slot][panel] = step.h;
            UNROLL for (int gate = 0; gate < kGates; ++gate) {
              if (saving) stored[gate * stride] = z[gate];
            }
          });
    });
  }

  void update_normalized(i64 t, i64 first, i64 rows) {
    const GateWeights<Real>& gates = weights_.gates;
    gemm_.multiply(h_prev_, 0, rows, gates.recurrent, t % 2, gates.into_slots(z_, first, kGates));
    partition.for_each(rows, 120 * layer_.hidden, [&](i64 slot) {
      NormalizedRow(gates, layer_.hidden, z_[first + slot]).forward(c_[slot], cell_output()[slot]);
    });
  }

  void project(i64 t, i64 rows) {
    gemm_.multiply(unprojected_, 0, rows, weights_.projection, t % 2, into_rows(h_, layer_.output));
  }

  void emit(i64 index, i64 slot) {
    const GateWeights<Real>& gates = weights_.gates;
    const i64 token = partition.token(index), hidden = layer_.hidden;
    write_row<Real>(d_.y + token * layer_.y_stride(), h_[slot], layer_.output);
    write_row<Real>(d_.c_steps + token * layer_.directions * hidden, c_[slot], hidden);
    for (int part = 0; d_.gates && part < gates.slots; ++part) {
      write_row<Real>(d_.gates + (token * gates.slots + part) * hidden,
                      z_[index] + part * gates.vectors, hidden);
    }
  }

  const Layer& layer_;
  const Direction& d_;
  Gemm<Real> gemm_;
  const ForwardWeights<Real>& weights_;
  Matrix<Real> x_, z_;                         // by token of the chunk
  Matrix<Real> h_, c_, h_prev_, unprojected_;  // by slot of the group
};

template <class Real>
void forward(const Layer& layer, Processor processor) {
  const Schedule schedule(layer, processor, false);
  const i64 tokens = layer.sequence.tokens;
  std::optional<ForwardWeights<Real>> own[2];
  const ForwardWeights<Real>* weights[2];
  for (int direction_index = 0; direction_index < layer.directions; ++direction_index) {
    const Direction& d = layer.direction[direction_index];
    weights[direction_index] = layer.store ? &ForwardWeights<Real>::stored(layer, d.weights)
                                           : &own[direction_index].emplace(layer, d.weights);
    prefer_huge_pages(d.gates, tokens * layer.gate_width());
    prefer_huge_pages(d.cells, tokens * layer.hidden);
  }
  prefer_huge_pages(layer.x_copy, tokens * layer.input);
  prefer_huge_pages(layer.direction[0].y, tokens * layer.y_stride());
  prefer_huge_pages(layer.direction[0].c_steps, tokens * layer.directions * layer.hidden);
  run_partitions(schedule, own, make_workers<ForwardWorker<Real>>(layer, schedule, weights));
}

}  // namespace lstm::cpu::INSTRUCTION_SET
