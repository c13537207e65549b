// The forward pass of one layer.
#pragma once

#include "cpu/cell_rows.h"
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

  // The packed weights in the layer's store, which the first call makes.
  static const ForwardWeights& stored(const Layer& layer, const Weights& w) {
    static const char kForm = 0;  // its address tells this instruction set's entry from the others'
    return layer.store->get<ForwardWeights>(WeightStore::key_of(&kForm, w), [&] {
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
              max(layer.hidden, layer.input)),
        weights_(weights),
        x_(partition.chunk_size, layer.input),
        input_gates_(partition.chunk_size, weights.gates.gemm_columns()),
        recurrent_gates_(partition.block_rows, weights.gates.gemm_columns()),
        h_{{partition.block_rows, layer.output}, {partition.block_rows, layer.output}},
        c_(partition.block_rows, layer.hidden),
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
          if (layer_.sequence.resets || d_.keep) {
            partition.for_each(rows, 2 * layer_.hidden, [&](i64 slot) { reset_and_drop(t, slot); });
          }
          layer_.normalized() ? update_normalized(t, first, rows) : update(t, first, rows);
          if (layer_.projected()) project(t, first, rows);
        });
      });
      for (i64 slot = 0; slot < partition.rows; ++slot) close_row(slot);
    });
  }

  Partition partition;

 private:
  using V = Vector<Real>;

  // Threads write a step's h while others still read the last one, so even and odd steps swap two
  // matrices. That holds in both directions, and a row that is not active is left alone.
  const Matrix<Real>& h_before(i64 t) const { return h_[t & 1]; }
  const Matrix<Real>& h_after(i64 t) const { return h_[~t & 1]; }
  const Matrix<Real>& cell_output(i64 t) const {
    return layer_.projected() ? unprojected_ : h_after(t);
  }

  void open_row(i64 slot) {
    const i64 row = partition.origin(slot), output = layer_.output;
    V* const h = h_before(partition.block[slot].first())[slot];
    read_row<Real>(h, d_.h0 + row * output, output);
    read_row<Real>(c_[slot], d_.c0 + row * layer_.hidden, layer_.hidden);
    write_row<Real>(d_.h0_copy + row * output, h, output);
    write_row<Real>(d_.c0_copy + row * layer_.hidden, c_[slot], layer_.hidden);
  }

  void close_row(i64 slot) {
    const i64 row = partition.origin(slot);
    write_row<Real>(d_.h_n + row * layer_.output, h_after(partition.block[slot].last())[slot],
                    layer_.output);
    write_row<Real>(d_.c_n + row * layer_.hidden, c_[slot], layer_.hidden);
  }

  void multiply_inputs(i64 tokens) {
    const i64 input = layer_.input;
    const Array copy = partition.direction_index == 0 ? layer_.x_copy : Array{};
    partition.for_each(tokens, 4 * input, [&](i64 index) {
      read_row<Real>(x_[index], layer_.x + partition.element(layer_.x_strides, index), input);
      if (copy) write_row<Real>(copy + partition.token(index) * input, x_[index], input);
    });
    gemm_.multiply(x_, tokens, weights_.gates.input, input_gates_);
  }

  // Applies resets and recurrent dropout to the state that enters step t.
  void reset_and_drop(i64 t, i64 slot) {
    if (partition.block[slot].is_reset(layer_.sequence, t)) {
      h_before(t).zero(slot);
      c_.zero(slot);
    }
    partition.drop(h_before(t).scalars(slot), slot);
  }

  INLINE ForwardRow<Real> row_at(i64 t, i64 first, i64 slot) const {
    const i64 token = partition.token(first + slot), hidden = layer_.hidden;
    const i64 output_at = token * layer_.directions * hidden;
    return {input_gates_[first + slot],
            recurrent_gates_[slot],
            c_[slot],
            cell_output(t)[slot],
            layer_.projected() ? Array{nullptr, layer_.dtype} : d_.y + output_at,
            d_.c_steps + output_at,
            d_.cells + token * hidden,
            d_.gates + token * layer_.gate_stride(),
            upcoming(partition, first + slot)};
  }

  void update(i64 t, i64 first, i64 rows) {
    const GateWeights<Real>& gates = weights_.gates;
    with_kind(layer_.kind, [&](auto kind) {
      gemm_.multiply_gates(h_before(t), rows, gates.recurrent, recurrent_gates_, t % 2,
                           [&](i64 begin, i64 end) {
                             for (i64 slot = 0; slot < rows; ++slot)
                               forward_row<kind.value>(gates, row_at(t, first, slot), begin, end);
                           });
    });
  }

  void update_normalized(i64 t, i64 first, i64 rows) {
    const GateWeights<Real>& gates = weights_.gates;
    gemm_.multiply(h_before(t), rows, gates.recurrent, recurrent_gates_, t % 2);
    partition.for_each(rows, 140 * gates.hidden, [&](i64 slot) {
      const ForwardRow<Real> row = row_at(t, first, slot);
      write_row<Real>(row.cells, row.c, gates.hidden);
      NormalizedRow(gates, row.input, row.recurrent).forward(row.c, row.h);
      if (row.gates) gates.save(row.gates, row.input, row.recurrent);
      write_row<Real>(row.c_steps, row.c, gates.hidden);
      write_row<Real>(row.y, row.h, gates.hidden);
    });
  }

  void project(i64 t, i64 first, i64 rows) {
    gemm_.multiply(unprojected_, rows, weights_.projection, h_after(t), t % 2);
    partition.for_each(rows, 2 * layer_.output, [&](i64 slot) {
      write_row<Real>(d_.y + partition.token(first + slot) * layer_.y_stride(), h_after(t)[slot],
                      layer_.output);
    });
  }

  const Layer& layer_;
  const Direction& d_;
  Gemm<Real> gemm_;
  const ForwardWeights<Real>& weights_;
  Matrix<Real> x_, input_gates_;                           // a row for each token of the chunk
  Matrix<Real> recurrent_gates_, h_[2], c_, unprojected_;  // a row for each slot of the block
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
    prefer_huge_pages(d.cells, tokens * layer.hidden);
  }
  prefer_huge_pages(layer.direction[0].gates, tokens * layer.gate_stride());
  prefer_huge_pages(layer.x_copy, tokens * layer.input);
  prefer_huge_pages(layer.direction[0].y, tokens * layer.y_stride());
  prefer_huge_pages(layer.direction[0].c_steps, tokens * layer.directions * layer.hidden);
  run_partitions(schedule, own, make_workers<ForwardWorker<Real>>(layer, schedule, weights));
}

}  // namespace lstm::cpu::INSTRUCTION_SET
