// The backward pass of one layer.
#pragma once

#include "cpu/gradients.h"
#include "cpu/normalized.h"

namespace lstm::cpu::INSTRUCTION_SET {

template <class Real>
struct BackwardWeights {
  BackwardWeights(const Layer& layer, const Direction& d, Array dx)
      : gates(layer, d.weights, !d.gates), dx(dx) {
    const Weights& w = d.weights;
    const i64 rows = weight_blocks(layer.kind) * layer.hidden;
    const bool has_steps = layer.sequence.steps > 1;
    if (dx) input = {usage_of(layer), w.ih, rows, layer.input, Form::kPlain};
    if (d.dh0 || has_steps) recurrent = {usage_of(layer), w.hh, rows, layer.output, Form::kPlain};
    if (!w.hr) return;
    unprojection = {usage_of(layer), w.hr, layer.output, layer.hidden, Form::kPlain};
    if (d.gates && d.gradients.hh && has_steps) {
      projection = {usage_of(layer), w.hr, layer.output, layer.hidden, Form::kTransposed};
    }
  }

  void pack(int part, int parts) const {
    for (const auto* matrix :
         {&gates.input, &gates.recurrent, &input, &recurrent, &unprojection, &projection}) {
      matrix->pack(part, parts);
    }
  }

  GateWeights<Real> gates;
  PackedWeights<Real> input, recurrent, unprojection, projection;
  Array dx;  // where this direction's part of the input gradient goes
};

// The gradient of W_hh pairs each token's dz with its h_prev. Where the gates were saved, y is not
// kept, and h_prev is rebuilt only when the previous step is differentiated, one turn later. So the
// last step of a chunk waits in rows of dz_ and h_prev_ below zero, and joins the next chunk's
// GEMM.
template <class Real>
class BackwardWorker {
 public:
  BackwardWorker(const Layer& layer, const Schedule& schedule, int index,
                 const BackwardWeights<Real>& weights)
      : partition(layer, schedule, index),
        gradients(partition, index % schedule.partitions_per_direction == 0),
        layer_(layer),
        d_(partition.direction),
        gemm_(partition.threads, usage_of(layer), schedule.processor, partition.chunk_size,
              max(kGates * layer.hidden, layer.input)),
        gradient_gemm_(partition.threads, layer.dtype, partition.chunk_size + partition.block_rows,
                       max(layer.hidden, layer.input)),
        weights_(weights),
        vectors_(weights_.gates.vectors),
        rebuilds_h_(d_.gates && d_.gradients.hh),
        shares_dz_(sums_gemms(layer.kind) && !layer.normalized()),
        x_(partition.chunk_size, layer.input),
        h_prev_(partition.chunk_size, layer.output, partition.block_rows),
        input_gates_(d_.gates ? 0 : partition.chunk_size, weights.gates.gemm_columns()),
        recurrent_gates_(d_.gates ? 0 : partition.chunk_size, weights.gates.gemm_columns()),
        recomputed_(d_.gates ? 0 : partition.chunk_size, layer.gate_width()),
        dz_(partition.chunk_size, weight_blocks(layer.kind) * layer.hidden, partition.block_rows),
        own_input_dz_(shares_dz_ ? 0 : partition.chunk_size,
                      weight_blocks(layer.kind) * layer.hidden),
        dh_total_(layer.projected() ? partition.chunk_size : 0, layer.output),
        unprojected_(layer.projected() ? partition.chunk_size : 0, layer.hidden),
        dh_(partition.block_rows, layer.output),
        dc_(partition.block_rows, layer.hidden),
        d_unprojected_(layer.projected() ? partition.block_rows : 0, layer.hidden),
        normalizing_(layer.normalized() ? partition.row_slices() : 0,
                     NormalizedRow<Real>::kScratch * vectors_ * kLanes<Real>),
        next_row_(partition.chunk_size),
        pending_row_(partition.block_rows) {}

  void run() {
    partition.zero_padding(weights_.dx, layer_.input, layer_.input);
    partition.for_each_row_block([&] {
      for (i64 slot = 0; slot < partition.rows; ++slot) open_row(slot);
      partition.for_each_chunk(!d_.reverse, [&](i64 tokens) {
        gather_operands(tokens);
        partition.for_each_step([&](i64 t, i64 first, i64 rows) {
          if (layer_.projected()) unproject(t, first, rows);
          partition.threads.parallel_slices(
              rows, 100 * rows * vectors_,
              [&](int slice, i64 begin, i64 end) { differentiate(first, begin, end, slice); });
          carry_dh(t, first, rows);
        });
        gradients.close_chunk();
        take_input_gradients(tokens);
        take_recurrent_gradients(tokens);
      });
      for (i64 slot = 0; slot < partition.rows; ++slot) close_row(slot);
    });
    gradients.finish();
  }

  Partition partition;
  PartitionGradients<Real> gradients;

 private:
  using V = Vector<Real>;

  void open_row(i64 slot) {
    const i64 row = partition.origin(slot);
    read_row<Real>(dh_[slot], d_.dh_n + row * layer_.output, layer_.output);
    read_row<Real>(dc_[slot], d_.dc_n + row * layer_.hidden, layer_.hidden);
  }

  void close_row(i64 slot) {
    if (!has_cell_state(layer_.kind)) {
      for (i64 v = 0; v < vectors_; ++v) dh_[slot][v] += dc_[slot][v];
    }
    write_row<Real>(d_.dh0 + partition.origin(slot) * layer_.output, dh_[slot], layer_.output);
    write_row<Real>(d_.dc0 + partition.origin(slot) * layer_.hidden, dc_[slot], layer_.hidden);
  }

  // Whether the h that feeds a token comes from a token that is still to be differentiated.
  bool awaits_h(i64 index) const {
    const auto [t, slot, token] = partition.tokens[index];
    const Track& track = partition.block[slot];
    return rebuilds_h_ && t != track.first() && !track.is_reset(layer_.sequence, t);
  }

  // Collects the x and h that fed the chunk, and recomputes its gates if they were not saved.
  void gather_operands(i64 tokens) {
    const bool recompute = !d_.gates;
    for (i64 index = 0; index < tokens; ++index) {
      const std::optional<i64> token = awaits_h(index) ? std::optional(index) : std::nullopt;
      next_row_[index] = std::exchange(pending_row_[partition.tokens[index].slot], token);
    }
    partition.for_each(tokens, 4 * (layer_.input + layer_.output), [&](i64 index) {
      const auto [t, slot, token] = partition.tokens[index];
      if (recompute || d_.gradients.ih) {
        read_row<Real>(x_[index], layer_.x + partition.element(layer_.x_strides, index),
                       layer_.input);
      }
      if (recompute || (rebuilds_h_ && !awaits_h(index))) {
        read_row<Real>(h_prev_[index],
                       layer_.previous_h(d_, layer_.sequence, partition.block[slot], t),
                       layer_.output);
        partition.drop(h_prev_.scalars(index), slot);
      }
    });
    if (recompute) recompute_gates(tokens);
  }

  void recompute_gates(i64 tokens) {
    const GateWeights<Real>& gates = weights_.gates;
    gemm_.multiply(x_, tokens, gates.input, input_gates_);
    gemm_.multiply(h_prev_, tokens, gates.recurrent, recurrent_gates_);
    partition.for_each(tokens, 4 * layer_.gate_width(), [&](i64 index) {
      gates.save(recomputed_.array(index), input_gates_[index], recurrent_gates_[index]);
    });
  }

  void unproject(i64 t, i64 first, i64 rows) {
    partition.for_each(rows, 4 * layer_.output, [&](i64 slot) {
      const Array dy = d_.dy + partition.element(layer_.dy_strides, first + slot);
      V* const total = dh_total_[first + slot];
      read_row<Real>(total, dy, layer_.output);
      for (i64 v = 0; v < vectors_for<Real>(layer_.output); ++v) total[v] += dh_[slot][v];
    });
    gemm_.multiply(dh_total_.from(first), rows, weights_.unprojection, d_unprojected_, t % 2);
  }

  INLINE Array saved_gates(i64 index) const {
    return d_.gates ? d_.gates + partition.token(index) * layer_.gate_stride()
                    : recomputed_.array(index);
  }

  INLINE BackwardRow<Real> row_at(i64 index, i64 slot, int slice) const {
    const bool projected = layer_.projected();
    return {saved_gates(index),
            d_.cells + partition.token(index) * layer_.hidden,
            projected ? Array{} : d_.dy + partition.element(layer_.dy_strides, index),
            projected ? d_unprojected_[slot] : dh_[slot],
            dc_[slot],
            projected          ? unprojected_[index]
            : next_row_[index] ? h_prev_[*next_row_[index]]
                               : nullptr,
            input_dz().array(index),
            dz_.array(index),
            gradients.cell_sums(slice),
            upcoming(partition, index)};
  }

  // Takes dh and dc to dz for slots [begin, end) of the step whose first token is `first`.
  void differentiate(i64 first, i64 begin, i64 end, int slice) const {
    const GateWeights<Real>& gates = weights_.gates;
    for (i64 slot = begin; d_.dc_steps && slot < end; ++slot) {
      const Array dc =
          d_.dc_steps + partition.token(first + slot) * layer_.directions * gates.hidden;
      for (i64 v = 0; v < vectors_; ++v) dc_[slot][v] += gates.units(dc, v);
    }
    if (!layer_.normalized()) {
      return with_kind(layer_.kind, [&](auto kind) {
        for (i64 slot = begin; slot < end; ++slot)
          backward_row<kind.value>(gates, row_at(first + slot, slot, slice));
      });
    }
    for (i64 slot = begin, index = first + begin; slot < end; ++slot, ++index) {
      backward_normalized_row(gates, row_at(index, slot, slice), gradients.gain_sums(slice),
                              normalizing_[slice]);
    }
  }

  // Takes dh through the recurrent weights, then dropout and resets, to the step before.
  void carry_dh(i64 t, i64 first, i64 rows) {
    if (d_.dh0 || t != partition.block[0].first()) {
      gemm_.multiply(dz_.from(first), rows, weights_.recurrent, dh_, t % 2);
    }
    if (!d_.keep && !layer_.sequence.resets) return;
    for (i64 slot = 0; slot < rows; ++slot) {
      partition.drop(dh_.scalars(slot), slot);
      if (partition.block[slot].is_reset(layer_.sequence, t)) {
        dh_.zero(slot);
        dc_.zero(slot);
      }
    }
  }

  void take_input_gradients(i64 tokens) {
    gradients.ih.add(gradient_gemm_, input_dz(), x_, tokens);
    if (!weights_.dx) return;
    const Matrix<Real>& dx = x_;  // which has had its last use
    gemm_.multiply(input_dz(), tokens, weights_.input, dx);
    partition.for_each(tokens, 2 * layer_.input, [&](i64 index) {
      write_row<Real>(weights_.dx + partition.token(index) * layer_.input, dx[index], layer_.input);
    });
  }

  void take_recurrent_gradients(i64 tokens) {
    gradients.hr.add(gradient_gemm_, dh_total_, unprojected_, tokens);
    const Matrix<Real>& projected = dh_total_;  // which has had its last use
    gemm_.multiply(unprojected_, tokens, weights_.projection, projected);
    partition.for_each(d_.keep || layer_.projected() ? tokens : 0, 4 * layer_.output,
                       [&](i64 index) {
                         if (!next_row_[index]) return;
                         const i64 row = *next_row_[index];
                         if (layer_.projected())
                           write_row<Real>(h_prev_.array(row), projected[index], layer_.output);
                         partition.drop(h_prev_.scalars(row), partition.tokens[index].slot);
                       });
    i64 ready = tokens;
    for (i64 slot = 0; slot < partition.rows; ++slot)
      ready = min(ready, pending_row_[slot].value_or(tokens));
    gradients.hh.add(gradient_gemm_, dz_.from(-waiting_), h_prev_.from(-waiting_),
                     waiting_ + ready);
    waiting_ = tokens - ready;
    for (i64 index = ready; index < tokens; ++index) {
      dz_.copy(index, index - tokens);
      if (auto& token = pending_row_[partition.tokens[index].slot]) {
        token = index - tokens;
      } else {
        h_prev_.copy(index, index - tokens);
      }
    }
  }

  const Matrix<Real>& input_dz() const { return shares_dz_ ? dz_ : own_input_dz_; }

  const Layer& layer_;
  const Direction& d_;
  Gemm<Real> gemm_;
  GradientGemm<Real> gradient_gemm_;
  const BackwardWeights<Real>& weights_;
  const i64 vectors_;
  const bool rebuilds_h_;
  const bool shares_dz_;  // whether dz_ is the gradient of W_ih x as well as of W_hh h
  // A row for each token of the chunk.
  Matrix<Real> x_, h_prev_, input_gates_, recurrent_gates_, recomputed_, dz_, own_input_dz_,
      dh_total_, unprojected_;
  Matrix<Real> dh_, dc_, d_unprojected_;         // a row for each slot of the block
  Matrix<Real> normalizing_;                     // a row for each slice of the thread group
  std::vector<std::optional<i64>> next_row_;     // by token: the row of h_prev_ that its h goes to
  std::vector<std::optional<i64>> pending_row_;  // by slot: the row of h_prev_ still to be filled
  i64 waiting_ = 0;                              // the tokens in rows below zero
};

template <class Real>
void backward(const Layer& layer, Processor processor) {
  const Schedule schedule(layer, processor, true);
  const i64 dx_size = layer.sequence.tokens * layer.input;
  const Scratch second_dx(layer.dx && layer.directions == 2 ? dx_size * sizeof(Real) : 0);
  std::vector<Array> dx{layer.dx, {second_dx.data(), kDtypeOf<Real>}};
  dx.resize(layer.directions);
  prefer_huge_pages(layer.dx, dx_size);
  std::optional<BackwardWeights<Real>> own[2];
  const BackwardWeights<Real>* weights[2];
  for (int direction_index = 0; direction_index < layer.directions; ++direction_index) {
    weights[direction_index] =
        &own[direction_index].emplace(layer, layer.direction[direction_index], dx[direction_index]);
  }
  const auto workers = make_workers<BackwardWorker<Real>>(layer, schedule, weights);
  run_partitions(schedule, own, workers);
  for (int direction_index = 0; direction_index < layer.directions; ++direction_index) {
    std::vector<const PartitionGradients<Real>*> partitions;
    for (const auto& worker : workers) {
      if (worker->partition.direction_index == direction_index)
        partitions.push_back(&worker->gradients);
    }
    combine_partitions(layer, layer.direction[direction_index].gradients, partitions,
                       schedule.threads);
  }
  add_up<Real>(layer.dx, dx_size, dx, schedule.threads);
}

}  // namespace lstm::cpu::INSTRUCTION_SET
