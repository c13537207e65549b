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

  // The packed weights in the layer's store, which the first call makes.
  static const ForwardWeights& stored(const Layer& layer, const Weights& w) {
    static const char kForm = 0;  // its address tells this instruction set's entry from the others'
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

  void update(i64 t, i64 first, i64 rows) {
    gemm_.multiply_gates(h_before(t), rows, weights_.gates.recurrent, recurrent_gates_, t % 2,
                         [&](i64 begin, i64 end) {
                           with_kind(layer_.kind, [&](auto kind) {
                             update_cells<kind.value>(t, first, rows, begin, end);
                           });
                         });
  }

  // Vectors [begin, end) of the units. Results go to the tensors from here, so that the traffic to
  // memory overlaps the arithmetic.
  template <CellKind Kind>
  void update_cells(i64 t, i64 first, i64 rows, i64 begin, i64 end) const {
    const i64 hidden = layer_.hidden;
    const Dtype dtype = layer_.dtype;
    for (i64 slot = 0; slot < rows; ++slot) {
      const V *const input = input_gates_[first + slot], *const recurrent = recurrent_gates_[slot];
      V *const h = cell_output(t)[slot], *const c = c_[slot];
      const i64 token = partition.token(first + slot),
                output_at = token * layer_.directions * hidden;
      const Array y = layer_.projected() ? Array{} : d_.y, c_steps = d_.c_steps;
      const Array gates = d_.gates, cells = d_.cells;
      const i64 gates_at = token * layer_.gate_stride();
      weights_.gates.template for_each_cell<Kind>(
          begin, end, [&](const auto& cell, i64 v, i64 count) LAMBDA_INLINE {
            using Values = typename std::decay_t<decltype(cell)>::Value;
            const i64 unit = v * kLanes<Real>;
            Values z[kGates];
            UNROLL for (int gate = 0; gate < kGates; ++gate) {
              z[gate] = Values::of([&](int i) LAMBDA_INLINE {
                return gate_value(Kind, gate, v + i, input, recurrent);
              });
            }
            const Values c_prev = Values::at(c + v);
            with_access<Real>(dtype, count, [&](auto access) LAMBDA_INLINE {
              if (cells) access.store(cells, token * hidden + unit, count, c_prev);
              if (!gates) return;
              UNROLL for (int gate = 0; gate < kGates; ++gate) {
                access.store(gates, gates_at + gate * hidden + unit, count, z[gate]);
              }
            });
            const auto step = cell.forward(z, c_prev);
            step.c.put(c + v);
            step.h.put(h + v);
            with_access<Real>(dtype, count, [&](auto access) LAMBDA_INLINE {
              if (y) access.store(y, output_at + unit, count, step.h);
              if (c_steps) access.store(c_steps, output_at + unit, count, step.c);
            });
          });
    }
  }

  void update_normalized(i64 t, i64 first, i64 rows) {
    const GateWeights<Real>& gates = weights_.gates;
    gemm_.multiply(h_before(t), rows, gates.recurrent, recurrent_gates_, t % 2);
    partition.for_each(rows, 140 * layer_.hidden, [&](i64 slot) {
      const i64 token = partition.token(first + slot), hidden = layer_.hidden;
      const V *const input = input_gates_[first + slot], *const recurrent = recurrent_gates_[slot];
      write_row<Real>(d_.cells + token * hidden, c_[slot], hidden);
      NormalizedRow(gates, input, recurrent).forward(c_[slot], cell_output(t)[slot]);
      if (d_.gates) gates.save(d_.gates + token * layer_.gate_stride(), input, recurrent);
      write_row<Real>(d_.c_steps + token * layer_.directions * hidden, c_[slot], hidden);
      if (!layer_.projected()) write_output(t, first, slot);
    });
  }

  void project(i64 t, i64 first, i64 rows) {
    gemm_.multiply(unprojected_, rows, weights_.projection, h_after(t), t % 2);
    partition.for_each(rows, 2 * layer_.output, [&](i64 slot) { write_output(t, first, slot); });
  }

  void write_output(i64 t, i64 first, i64 slot) const {
    write_row<Real>(d_.y + partition.token(first + slot) * layer_.y_stride(), h_after(t)[slot],
                    layer_.output);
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
