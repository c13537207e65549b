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
  Array dx;  // where this direction's parallel_for of the input gradient goes
};

// The gradient of W_hh needs the h that fed each step. Unless y is at hand, that h appears only
// when the step before it is differentiated, one turn later. So the last step of a chunk waits in
// the margin of dz and `fed`, and joins the next chunk's product.
template <class Real>
class BackwardWorker {
 public:
  BackwardWorker(const Layer& layer, const Schedule& schedule, int index,
                 const BackwardWeights<Real>& weights)
      : partition(layer, schedule, index),
        gradients(partition, index % schedule.partitions_per_direction == 0),
        layer_(layer),
        d_(partition.direction),
        gemm_(partition.threads, usage_of(layer), schedule.processor,
              partition.chunk_size + partition.block_rows, max(kGates * layer.hidden, layer.input)),
        weights_(weights),
        vectors_(weights_.gates.vectors),
        rebuilds_h_(d_.gates && d_.gradients.hh),
        shares_dz_(sums_gemms(layer.kind) && !layer.normalized()),
        x_(partition.chunk_size, layer.input),
        h_prev_(partition.chunk_size, layer.output, partition.block_rows),
        z_(d_.gates ? 0 : partition.chunk_size, weights_.gates.padded_width()),
        dz_(partition.chunk_size, weight_blocks(layer.kind) * layer.hidden, partition.block_rows),
        own_input_dz_(shares_dz_ ? 0 : partition.chunk_size,
                      weight_blocks(layer.kind) * layer.hidden),
        dh_total_(layer.projected() ? partition.chunk_size : 0, layer.output),
        unprojected_(layer.projected() ? partition.chunk_size : 0, layer.hidden),
        dh_(partition.block_rows, layer.output),
        dc_(partition.block_rows, layer.hidden),
        d_unprojected_(layer.projected() ? partition.block_rows : 0, layer.hidden),
        normalizing_(layer.normalized() ? partition.row_slices() : 0,
                     (2 * kGates + NormalizedRow<Real>::kScratch) * vectors_ * kLanes<Real>),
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
          partition.threads.parallel_slices(rows, 100 * rows * vectors_,
                                            [&](int slice, i64 begin, i64 end) {
                                              for (i64 slot = begin; slot < end; ++slot)
                                                differentiate(first + slot, slot, slice);
                                            });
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
    const auto [t, slot] = partition.tokens[index];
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
      const auto [t, slot] = partition.tokens[index];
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
    gemm_.multiply(x_, 0, tokens, gates.input, false, gates.into_slots(z_, 0, 0));
    if (layer_.normalized()) {
      return gemm_.multiply(h_prev_, 0, tokens, gates.recurrent, false,
                            gates.into_slots(z_, 0, kGates));
    }
    gemm_.multiply(
        h_prev_, 0, tokens, gates.recurrent, false,
        [&](i64 index, i64 panel, PanelRow<Real>& sums) {
          V z[kGates], *const stored = z_[index] + panel;
          with_kind(layer_.kind,
                    [&](auto kind) { gates.template join<kind.value>(z, stored, vectors_, sums); });
          UNROLL for (int gate = 0; gate < kGates; ++gate) stored[gate * vectors_] = z[gate];
        });
  }

  // The gradient of a step's output: what the next step sent back, plus dy.
  INLINE V total_dh(Array dy, i64 slot, i64 v) const {
    const i64 at = v * kLanes<Real>;
    return dy ? dh_[slot][v] + load<Real>(dy, at, layer_.output - at) : dh_[slot][v];
  }

  void unproject(i64 t, i64 first, i64 rows) {
    partition.for_each(rows, 4 * layer_.output, [&](i64 slot) {
      const Array dy = d_.dy + partition.element(layer_.dy_strides, first + slot);
      for (i64 v = 0; v < vectors_for<Real>(layer_.output); ++v) {
        dh_total_[first + slot][v] = total_dh(dy, slot, v);
      }
    });
    gemm_.multiply(dh_total_, first, rows, weights_.unprojection, t % 2,
                   into_rows(d_unprojected_, vectors_ * kLanes<Real>));
  }

  // A normalised row is read all at once, and then nothing is for a long time.
  void prefetch_gates(i64 index) const {
    if (!d_.gates || index >= i64(partition.tokens.size())) return;
    const Array gates = d_.gates + partition.token(index) * layer_.gate_width();
    for (i64 byte = 0; byte < layer_.gate_width() * size_of(gates.dtype); byte += kCacheLine) {
      __builtin_prefetch(static_cast<const char*>(gates.data) + byte);
    }
  }

  void differentiate(i64 index, i64 slot, int slice) {
    const GateWeights<Real>& gates = weights_.gates;
    const i64 token = partition.token(index), hidden = layer_.hidden;
    const bool projected = layer_.projected();
    const Array saved = d_.gates ? d_.gates + token * gates.slots * hidden : z_.array(index);
    const i64 gate_stride = d_.gates ? hidden : vectors_ * kLanes<Real>;
    const Array dy = d_.dy + partition.element(layer_.dy_strides, index);
    const auto part = [hidden](Array row, i64 first, i64 v) {
      return load<Real>(row, first + v * kLanes<Real>, hidden - v * kLanes<Real>);
    };
    const auto c_prev = [&, cells = d_.cells + token * hidden](i64 v) { return part(cells, 0, v); };
    const auto dh = [&](i64 v) {
      return projected ? d_unprojected_[slot][v] : total_dh(dy, slot, v);
    };
    V *const dc = dc_[slot], *const h = projected          ? unprojected_[index]
                                        : next_row_[index] ? h_prev_[*next_row_[index]]
                                                           : nullptr;
    const Array recurrent_dz = dz_.array(index), input_dz = this->input_dz().array(index);
    const auto sums = gradients.cell_sums(slice);
    if (const Array dc_step = d_.dc_steps + token * layer_.directions * hidden) {
      for (i64 v = 0; v < vectors_; ++v) dc[v] += part(dc_step, 0, v);
    }

    if (layer_.normalized()) {
      V* const products = normalizing_[slice];
      prefetch_gates(index + 1);
      for (int block = 0; block < gates.slots; ++block) {
        read_row<Real>(products + block * vectors_, saved + block * gate_stride, hidden);
      }
      return NormalizedRow(gates, hidden, products)
          .backward(c_prev, dh, dc, sums, gradients.gain_sums(slice),
                    products + gates.slots * vectors_, h, input_dz, recurrent_dz);
    }
    with_kind(layer_.kind, [&](auto kind) {
      for (i64 v = 0; v < vectors_; ++v) {
        const auto cell = gates.template cell<kind.value>(v);
        V z[kGates], dz[kGates];
        UNROLL for (int gate = 0; gate < kGates; ++gate) z[gate] =
            part(saved, gate * gate_stride, v);
        const auto jacobian = cell.linearize(z, c_prev(v));
        cell.backward(jacobian, dh(v), dc[v], dz, sums[v]);
        UNROLL for (int gate = 0; gate < kGates; ++gate) {
          const i64 unit = v * kLanes<Real>;
          const auto write = [&](Array to, int block) {
            if (block >= 0) store<Real>(to, block * hidden + unit, hidden - unit, dz[gate]);
          };
          write(recurrent_dz, recurrent_block(kind, gate));
          if (!sums_gemms(kind)) write(input_dz, input_block(kind, gate));
        }
        if (h) h[v] = jacobian.h;
      }
    });
  }

  // Takes dh through the recurrent weights, then dropout and resets, to the step before.
  void carry_dh(i64 t, i64 first, i64 rows) {
    gemm_.multiply(dz_, first, rows, weights_.recurrent, t % 2, into_rows(dh_, layer_.output));
    for (i64 slot = 0; slot < rows; ++slot) {
      partition.drop(dh_.scalars(slot), slot);
      if (partition.block[slot].is_reset(layer_.sequence, t)) {
        dh_.zero(slot);
        dc_.zero(slot);
      }
    }
  }

  void take_input_gradients(i64 tokens) {
    gemm_.multiply(input_dz(), 0, tokens, weights_.input, false,
                   into<Real>(layer_.input, false, [&](i64 index) {
                     return weights_.dx + partition.token(index) * layer_.input;
                   }));
    gradients.ih.add(gemm_, input_dz(), x_, 0, tokens);
  }

  void take_recurrent_gradients(i64 tokens) {
    gradients.hr.add(gemm_, dh_total_, unprojected_, 0, tokens);
    gemm_.multiply(unprojected_, 0, tokens, weights_.projection, false,
                   into<Real>(layer_.output, false, [&](i64 index) {
                     return next_row_[index] ? h_prev_.array(*next_row_[index]) : Array{};
                   }));
    partition.for_each(d_.keep ? tokens : 0, 4 * layer_.output, [&](i64 index) {
      if (next_row_[index])
        partition.drop(h_prev_.scalars(*next_row_[index]), partition.tokens[index].slot);
    });
    i64 ready = tokens;
    for (i64 slot = 0; slot < partition.rows; ++slot)
      ready = min(ready, pending_row_[slot].value_or(tokens));
    gradients.hh.add(gemm_, dz_, h_prev_, -waiting_, waiting_ + ready);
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
  const BackwardWeights<Real>& weights_;
  const i64 vectors_;
  const bool rebuilds_h_;
  const bool shares_dz_;  // whether both products have the same gradient, the recurrent one's dz_
  Matrix<Real> x_, h_prev_, z_, dz_, own_input_dz_, dh_total_,
      unprojected_;                           // by token of the chunk
  Matrix<Real> dh_, dc_, d_unprojected_;      // by slot of the group
  Matrix<Real> normalizing_;                  // by slice of the threads
  std::vector<std::optional<i64>> next_row_;  // by token: the row of h_prev_ that its h goes to
  std::vector<std::optional<i64>>
      pending_row_;  // by slot: the row of h_prev_ that awaits its next h
  i64 waiting_ = 0;  // tokens in the margin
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
