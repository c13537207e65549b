// The backward pass of one layer. It goes in chunks of time where it must recompute the gates.
#include "cuda/gradients.h"

namespace lstm::cuda {
namespace {

class BackwardPass : public Pass {
 public:
  BackwardPass(Session& session, const Layer& layer, int layer_index)
      : Pass(session, layer, layer_index),
        recompute_(!layer.direction[0].gates),
        chunk_steps_(steps_of_chunk()),
        chunks_(ceil_div(sequence.steps, chunk_steps_)),
        capacity_(min(sequence.tokens, chunk_steps_ * sequence.batch)) {}

  void run() {
    if (geometry.persistent) pack_weights();
    Gradients gradients(*this, capacity_, chunks_);
    allocate();
    for (i64 chunk = 0; chunk < chunks_; ++chunk) {
      open_chunk(chunk);
      gradients.open_chunk();
      if (geometry.persistent) zero_exchange_buffer();
      if (recompute_) {
        is_plain() ? copy_h_prev(gradients) : gather_h_prev(gradients, launch);
        gradients.recompute_gates();
      } else if (!layer.projected()) {
        point_at_h_prev(gradients, launch);
      }
      folded ? run_folded() : geometry.persistent ? launch_persistent() : run_steps();
      if (layer.projected() && !recompute_ && gradients.h_prev(0).first) rebuild_h_prev(gradients);
      gradients.run();
      launch.add_sums = true;
    }
    for (int dir = 0; dir < layer.directions; ++dir) finish_sums(dir);
  }

 private:
  // Chunk-sized scratch, moved for each chunk so that the layer's tokens index it.
  struct Window {
    Array Work::* field;
    Matrix first;
    i64 direction_offset;
  };

  i64 steps_of_chunk() const {
    constexpr i64 kMostChunks = 6;
    if (!recompute_) return sequence.steps;
    const i64 width = layer.directions * (layer.gate_width() + layer.output + layer.input);
    const i64 bytes = sequence.tokens * width * size_of(layer.dtype);
    const i64 wanted = min(kMostChunks, ceil_div(bytes, session.target.settings.chunk_bytes));
    return ceil_div(sequence.steps, wanted);
  }

  // Each direction has `columns` of each token.
  Matrix add_window(Array Work::* field, i64 columns, Array memory = {}) {
    const i64 width = layer.directions * columns;
    const Matrix all = memory ? dense(memory, capacity_, width) : scratch_matrix(capacity_, width);
    windows_.push_back({field, all, columns});
    return all;
  }

  void allocate() {
    // dz takes the place of the gates wherever nobody will read those again.
    const Matrix z = add_window(&Work::z, layer.gate_width(), layer.direction[0].gates);
    const bool in_place = recompute_ || (layer.gates_are_spent && !session.target.settings.trial);
    add_window(&Work::dz, layer.gate_width(), in_place ? z.first : Array{});
    launch.dh_strides = layer.dy_strides;
    if (layer.projected()) allocate_for_projection();
    const bool one_launch = sequence.steps == 1 && leaves_directly();
    if (chunks_ > 1 || (!geometry.persistent && !one_launch)) {
      carry_ =
          scratch(layer.directions * kCarries * sequence.batch * layer.hidden, wide(layer.dtype));
    }
    if (!geometry.persistent && !geometry.own_gemm && (!one_launch || needs_gemm_in())) {
      step_gemm_.emplace(*this, true, sequence.steps);
    }
    launch.slots = batch_slices() * geometry.group_slots;
    for (int dir = 0; dir < layer.directions; ++dir) {
      const Weights& g = layer.direction[dir].gradients;
      launch.work[dir].dh = layer.direction[dir].dy;
      if (g.bias_ih || g.bias_hh || g.peephole || g.ln_ih || g.ln_hh || g.ln_c || g.ln_c_bias) {
        launch.work[dir].sums = scratch(launch.slots * slot_size(), wide(layer.dtype));
      }
    }
  }

  void allocate_for_projection() {
    const i64 size = round_up(capacity_ * layer.output, kAlignment);
    const Array totals = scratch(layer.directions * size, layer.dtype);
    windows_.push_back({&Work::total_dh, dense(totals, capacity_, layer.output), size});
    add_window(&Work::h, layer.hidden);
    if (geometry.projects) return;
    add_window(&Work::dh, layer.hidden);
    launch.dh_strides = {sequence.batch * launch.h_stride, launch.h_stride};
    if (!folded) return;
    projected_ = add_window(&Work::gemm_out, layer.output);
    launch.gemm_out_stride = projected_.stride;
  }

  i64 slot_size() const { return (layer.normalized() ? kNormalizedSums : kSums) * layer.hidden; }

  // dh alternates between two buffers, since a chunk may write its dh0 before it has read all of
  // dh_n.
  enum Carry { kDc, kEvenDh, kOddDh, kCarries };
  Array carried(int dir, Carry carry) const {
    return carry_ + (dir * kCarries + carry) * sequence.batch * layer.hidden;
  }
  Array dh_after(int dir, i64 chunk) const { return carried(dir, chunk % 2 ? kOddDh : kEvenDh); }

  // Without a cell state of its own, dc leaves a span as part of dh.
  void open_chunk(i64 chunk) {
    const i64 steps = sequence.steps, done = chunk * chunk_steps_;
    const i64 end = min(done + chunk_steps_, steps);
    for (int dir = 0; dir < layer.directions; ++dir) {
      const Direction& whole = layer.direction[dir];
      Direction& d = launch.layer.direction[dir];
      Work& work = launch.work[dir];
      work.span = d.reverse ? Span{done, end} : Span{steps - end, steps - done};
      for (const Window& window : windows_) {
        work.*window.field = origin_of(window.first, work.span) + dir * window.direction_offset;
      }
      d.dh_n = chunk > 0 ? dh_after(dir, chunk - 1) : whole.dh_n;
      d.dh0 = end < steps ? dh_after(dir, chunk) : whole.dh0;
      if (!has_cell_state(layer.kind)) continue;
      d.dc_n = chunk > 0 ? carried(dir, kDc) : whole.dc_n;
      d.dc0 = end < steps ? carried(dir, kDc) : whole.dc0;
    }
  }

  i64 span_steps() const { return launch.work[0].span.steps(); }

  void point_at_h_prev(const Gradients& gradients, Launch& of) const {
    of.h_prev_stride = gradients.h_prev(0).stride;
    for (int dir = 0; dir < layer.directions; ++dir) {
      of.work[dir].h_prev = origin_of(gradients.h_prev(dir), of.work[dir].span);
    }
  }

  // Fills h_prev from the y and h0 of `from`.
  void gather_h_prev(const Gradients& gradients, Launch from) const {
    point_at_h_prev(gradients, from);
    gather(session.target.support.gather_h_prev, from, 0, span_steps(),
           gradients.h_prev(0).columns);
  }

  // In a plain sequence, h_prev is y shifted by a step, with h0 at the first step. Copies h0 if the
  // span has that step, and returns the other tokens of h_prev with the steps of y that belong
  // there.
  std::pair<Matrix, Span> start_h_prev(const Gradients& gradients, int dir) const {
    const Direction& d = layer.direction[dir];
    const Matrix h_prev = gradients.h_prev(dir);
    const Span span = launch.work[dir].span;
    const Span steps = d.reverse ? Span{span.begin + 1, min(span.end + 1, sequence.steps)}
                                 : Span{max(span.begin - 1, 0), span.end - 1};
    const i64 from_y = count_tokens(steps), from_h0 = h_prev.rows - from_y;
    queue.copy(h_prev.some_rows(d.reverse ? from_y : 0, from_h0),
               dense(d.h0, from_h0, layer.output));
    return {h_prev.some_rows(d.reverse ? 0 : from_h0, from_y), steps};
  }

  void copy_h_prev(const Gradients& gradients) const {
    for (int dir = 0; dir < layer.directions; ++dir) {
      const auto [h_prev, steps] = start_h_prev(gradients, dir);
      queue.copy(h_prev, tokens(layer.direction[dir].y, layer.output, layer.y_stride(), steps));
    }
  }

  // The kernel has rebuilt h as it was before the projection, so this projects it into h_prev.
  void rebuild_h_prev(const Gradients& gradients) {
    const auto project = [&](int dir, const Matrix& y, Span steps) {
      queue.multiply({y, tokens(launch.work[dir].h, layer.hidden, launch.h_stride, steps),
                      projection(dir).transposed()});
    };
    if (is_plain()) {
      for (int dir = 0; dir < layer.directions; ++dir) {
        const auto [h_prev, steps] = start_h_prev(gradients, dir);
        project(dir, h_prev.some_columns(0, layer.output), steps);
      }
      return;
    }
    if (!projected_.first) projected_ = scratch_matrix(capacity_, layer.y_stride());
    Launch rebuilt = launch;
    for (int dir = 0; dir < layer.directions; ++dir) {
      const Matrix y = projected_.some_columns(dir * layer.output, layer.output);
      project(dir, y, launch.work[dir].span);
      rebuilt.layer.direction[dir].y = y.first;
    }
    gather_h_prev(gradients, rebuilt);
  }

  // The kernel carries the recurrent part of dh itself, through the folded weights. dy and dh_n are
  // taken back through W_hr before it, and the total dh for W_hr's gradient is summed after it.
  void run_folded() {
    const CUfunction gather_dh = session.target.support.gather_dh;
    const Direction& first = launch.layer.direction[0];
    const bool only_dy =
        first.dy && !first.dh_n &&
        matrix_of(first.dy, layer.dy_strides, layer.y_stride(), launch.work[0].span);
    if (!only_dy) {
      Launch outside_only = launch;
      for (Work& work : outside_only.work) work.gemm_out = {};
      gather(gather_dh, outside_only, 0, span_steps());
    }
    for (int dir = 0; dir < layer.directions; ++dir) {
      const Span span = launch.work[dir].span;
      const Array dy = layer.direction[dir].dy;
      unproject(
          dir, span,
          only_dy ? *matrix_of(dy, layer.dy_strides, layer.output, span) : total_dh(dir, span));
    }
    launch_persistent();
    if (!first.dh0 && !layer.direction[0].gradients.hr && !layer.direction[1].gradients.hr) return;
    for (int dir = 0; dir < layer.directions; ++dir) {
      const Work& work = launch.work[dir];
      queue.multiply({tokens(work.gemm_out, layer.output, launch.gemm_out_stride, work.span),
                      tokens(work.dz, gates, launch.z_stride, work.span),
                      recurrent_weights(dir, layer.output)});
    }
    gather(gather_dh, launch, 0, span_steps() + 1);
  }

  Matrix total_dh(int dir, Span span) const {
    return tokens(launch.work[dir].total_dh, layer.output, layer.output, span);
  }

  void unproject(int dir, Span span, const Matrix& dh) const {
    queue.multiply(
        {tokens(launch.work[dir].dh, layer.hidden, launch.h_stride, span), dh, projection(dir)});
  }

  // Whether the last GEMM's result is dh0 as it stands, so that no launch need follow it.
  bool leaves_directly() const { return !geometry.own_gemm && is_plain(); }

  // dc passes from one launch to the next through dc0 and dc_n. One more launch, a step beyond the
  // span, gives dh0.
  void run_steps() {
    const i64 steps = span_steps();
    const bool wants_dh0 = bool(launch.layer.direction[0].dh0), direct = leaves_directly();
    const i64 launches = steps + (wants_dh0 && !direct);
    Launch step = launch;
    for (; step.step < launches; ++step.step) {
      const bool is_last = step.step + 1 == steps;
      for (int dir = 0; dir < layer.directions; ++dir) {
        const Direction& whole = launch.layer.direction[dir];
        Direction& d = step.layer.direction[dir];
        if (step.step > 0) d.dc_n = carried(dir, kDc);
        if (direct) d.dh0 = {};
        // Without a cell state, the last dc is part of dh0, and the last GEMM is added to it.
        const Array last_dc = has_cell_state(layer.kind) ? whole.dc0
                              : direct                   ? whole.dh0
                                                         : carried(dir, kDc);
        d.dc0 = is_last ? last_dc : carried(dir, kDc);
        if (step_gemm_ && needs_gemm_in()) {
          step.work[dir].gemm_in = step_gemm_->gemm_in(dir).first;
        }
      }
      if (layer.projected()) gather_step_dh(step);
      if (!layer.projected() || step.step < steps) launch_step(step);
      step.add_sums = true;
      if (is_last && direct && wants_dh0) multiply_into_dh0(step.step);
      if (!geometry.own_gemm && step.step + 1 < launches) multiply_dz(step.step);
    }
  }

  // Whether the kernel must copy dz for the GEMM with W_hh, which otherwise reads it in place.
  bool needs_gemm_in() const { return layer.directions == 2 || !sums_gemms(layer.kind); }

  Matrix recurrent_dz(int dir, i64 step) const {
    return tokens(launch.work[dir].dz + (layer.gate_width() - gates), gates, launch.z_stride,
                  step_of(dir, step, true));
  }

  void multiply_dz(i64 step) const {
    if (!needs_gemm_in()) return step_gemm_->run(0, recurrent_dz(0, step));
    step_gemm_->run(max(recurrent_dz(0, step).rows, recurrent_dz(layer.directions - 1, step).rows));
  }

  void multiply_into_dh0(i64 step) const {
    for (int dir = 0; dir < layer.directions; ++dir) {
      const Matrix dh0 = dense(launch.layer.direction[dir].dh0, sequence.batch, layer.output);
      const Matrix weights = recurrent_weights(dir, layer.output);
      const Matrix dz = sums_gemms(layer.kind) ? recurrent_dz(dir, step) : step_gemm_->gemm_in(dir);
      queue.multiply({dh0, dz, weights, !has_cell_state(layer.kind)});
    }
  }

  // Puts together the gradient of a step's y, and takes it back through the projection.
  void gather_step_dh(const Launch& step) const {
    Launch by_token = step;
    for (int dir = 0; step.step > 0 && dir < layer.directions; ++dir) {
      Array& gemm_out = by_token.work[dir].gemm_out;
      gemm_out = gemm_out + -first_token(step_of(dir, step.step - 1, true)) * step.gemm_out_stride;
    }
    gather(session.target.support.gather_dh, by_token, step.step, 1);
    for (int dir = 0; step.step < span_steps() && dir < layer.directions; ++dir) {
      const Span span = step_of(dir, step.step, true);
      unproject(dir, span, total_dh(dir, span));
    }
  }

  void finish_sums(int dir) const {
    const Weights& g = layer.direction[dir].gradients;
    const i64 hidden = layer.hidden;
    const Matrix slots = dense(launch.work[dir].sums, launch.slots, slot_size());
    const auto sum = [&](int first, int count, Array to, Array also = {}) {
      queue.sum(slots.some_columns(first * hidden, count * hidden), to, also);
    };
    sum(0, summed_gates(layer.kind), g.bias_ih, g.bias_hh);
    for (int gate = summed_gates(layer.kind); gate < kGates; ++gate) {
      const int ih = input_block(layer.kind, gate), hh = recurrent_block(layer.kind, gate);
      sum(gate, 1, ih < 0 ? g.bias_hh + hh * hidden : g.bias_ih + ih * hidden);
    }
    sum(kGates, kPeepholes, g.peephole);
    sum(kInputGainSums, kGates, g.ln_ih);
    sum(kRecurrentGainSums, kGates, g.ln_hh);
    sum(kCellGainSums, 1, g.ln_c);
    sum(kCellShiftSums, 1, g.ln_c_bias);
  }

  const bool recompute_;
  const i64 chunk_steps_, chunks_, capacity_;
  std::vector<Window> windows_;
  Array carry_{};
  Matrix projected_{};  // [capacity, y_stride] dz W_hh where folded, and then any rebuilt y
  std::optional<StepGemm> step_gemm_;
};

}  // namespace

void Session::backward(const Layer& layer, int layer_index) {
  BackwardPass(*this, layer, layer_index).run();
}

}  // namespace lstm::cuda
