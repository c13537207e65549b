// The backward pass of one layer. It goes in chunks of time where it must recompute the gates.
#include "cuda/gradients.h"

namespace lstm::cuda {
namespace {

class BackwardPass : public Pass {
 public:
  BackwardPass(Session& session, const Layer& layer, int depth)
      : Pass(session, layer, depth),
        recompute_(!layer.direction[0].gates),
        chunk_steps_(steps_of_chunk()),
        chunks_(ceil_div(sequence.steps, chunk_steps_)),
        capacity_(min(sequence.tokens, chunk_steps_ * sequence.batch)) {}

  void run() {
    if (geometry.resident) pack_weights();
    Gradients gradients(*this, capacity_, chunks_);
    allocate();
    for (i64 chunk = 0; chunk < chunks_; ++chunk) {
      open_chunk(chunk);
      gradients.open_chunk();
      if (geometry.resident) open_wire();
      if (recompute_) {
        is_plain() ? copy_fed(gradients) : gather_fed(gradients, launch);
        gradients.recompute_gates();
      } else if (!layer.projected()) {
        point_at_fed(gradients, launch);
      }
      folded ? run_folded() : geometry.resident ? launch_resident() : run_steps();
      if (layer.projected() && !recompute_ && gradients.fed(0).first) rebuild_fed(gradients);
      gradients.take();
      launch.add_sums = true;
    }
    for (int side = 0; side < layer.directions; ++side) finish_sums(side);
  }

 private:
  // Chunk-sized scratch, moved for each chunk so that the layer's lines index it.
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

  // Each direction has `columns` of each line.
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
    if (chunks_ > 1 || (!geometry.resident && !one_launch)) {
      carry_ =
          scratch(layer.directions * kCarries * sequence.batch * layer.hidden, wide(layer.dtype));
    }
    if (!geometry.resident && !geometry.own_product && (!one_launch || needs_factors())) {
      step_product_.emplace(*this, true, sequence.steps);
    }
    launch.slots = groups() * geometry.team_slots;
    for (int side = 0; side < layer.directions; ++side) {
      const Weights& g = layer.direction[side].gradients;
      launch.work[side].dh = layer.direction[side].dy;
      if (g.bias_ih || g.bias_hh || g.peephole || g.ln_ih || g.ln_hh || g.ln_c || g.ln_c_bias) {
        launch.work[side].sums = scratch(launch.slots * slot_size(), wide(layer.dtype));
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
    projected_ = add_window(&Work::product, layer.output);
    launch.product_stride = projected_.stride;
  }

  i64 slot_size() const { return (layer.normalized() ? kNormalizedSums : kSums) * layer.hidden; }

  // dh has two, because a chunk may write the one before it has read all of the other.
  enum Carry { kDc, kEvenDh, kOddDh, kCarries };
  Array carried(int side, Carry carry) const {
    return carry_ + (side * kCarries + carry) * sequence.batch * layer.hidden;
  }
  Array dh_after(int side, i64 chunk) const { return carried(side, chunk % 2 ? kOddDh : kEvenDh); }

  // A GRU's dc is part of its dh wherever it leaves a span.
  void open_chunk(i64 chunk) {
    const i64 steps = sequence.steps, done = chunk * chunk_steps_;
    const i64 end = min(done + chunk_steps_, steps);
    for (int side = 0; side < layer.directions; ++side) {
      const Direction& whole = layer.direction[side];
      Direction& d = launch.layer.direction[side];
      Work& work = launch.work[side];
      work.span = d.reverse ? Span{done, end} : Span{steps - end, steps - done};
      for (const Window& window : windows_) {
        work.*window.field = origin_of(window.first, work.span) + side * window.direction_offset;
      }
      d.dh_n = chunk > 0 ? dh_after(side, chunk - 1) : whole.dh_n;
      d.dh0 = end < steps ? dh_after(side, chunk) : whole.dh0;
      if (layer.kind == CellKind::kGru) continue;
      d.dc_n = chunk > 0 ? carried(side, kDc) : whole.dc_n;
      d.dc0 = end < steps ? carried(side, kDc) : whole.dc0;
    }
  }

  i64 span_steps() const { return launch.work[0].span.steps(); }

  void point_at_fed(const Gradients& gradients, Launch& of) const {
    of.fed_stride = gradients.fed(0).stride;
    for (int side = 0; side < layer.directions; ++side) {
      of.work[side].fed = origin_of(gradients.fed(side), of.work[side].span);
    }
  }

  // From the launch's y.
  void gather_fed(const Gradients& gradients, Launch from) const {
    point_at_fed(gradients, from);
    gather(session.target.support.gather_fed, from, 0, span_steps(), gradients.fed(0).columns);
  }

  // Where rows are plain, fed is y a step away, after h0 if the span has the first step. Writes h0,
  // and returns the other lines of fed with the steps of y that belong there.
  std::pair<Matrix, Span> start_fed(const Gradients& gradients, int side) const {
    const Direction& d = layer.direction[side];
    const Matrix fed = gradients.fed(side);
    const Span span = launch.work[side].span;
    const Span steps = d.reverse ? Span{span.begin + 1, min(span.end + 1, sequence.steps)}
                                 : Span{max(span.begin - 1, 0), span.end - 1};
    const i64 from_y = count_lines(steps), from_h0 = fed.rows - from_y;
    queue.copy(fed.some_rows(d.reverse ? from_y : 0, from_h0), dense(d.h0, from_h0, layer.output));
    return {fed.some_rows(d.reverse ? 0 : from_h0, from_y), steps};
  }

  void copy_fed(const Gradients& gradients) const {
    for (int side = 0; side < layer.directions; ++side) {
      const auto [fed, steps] = start_fed(gradients, side);
      queue.copy(fed, lines(layer.direction[side].y, layer.output, layer.y_stride(), steps));
    }
  }

  // The kernel has rebuilt h as it was before the projection.
  void rebuild_fed(const Gradients& gradients) {
    const auto project = [&](int side, const Matrix& y, Span steps) {
      queue.multiply({y, lines(launch.work[side].h, layer.hidden, launch.h_stride, steps),
                      projection(side).transposed()});
    };
    if (is_plain()) {
      for (int side = 0; side < layer.directions; ++side) {
        const auto [fed, steps] = start_fed(gradients, side);
        project(side, fed.some_columns(0, layer.output), steps);
      }
      return;
    }
    if (!projected_.first) projected_ = scratch_matrix(capacity_, layer.y_stride());
    Launch rebuilt = launch;
    for (int side = 0; side < layer.directions; ++side) {
      const Matrix y = projected_.some_columns(side * layer.output, layer.output);
      project(side, y, launch.work[side].span);
      rebuilt.layer.direction[side].y = y.first;
    }
    gather_fed(gradients, rebuilt);
  }

  // The kernel carries the recurrent part of dh itself, through the folded weights. The rest goes
  // in before it, and the whole is put together again after it.
  void run_folded() {
    const CUfunction gather_dh = session.target.support.gather_dh;
    const Direction& first = launch.layer.direction[0];
    const bool only_dy =
        first.dy && !first.dh_n &&
        matrix_of(first.dy, layer.dy_strides, layer.y_stride(), launch.work[0].span);
    if (!only_dy) {
      Launch outside_only = launch;
      for (Work& work : outside_only.work) work.product = {};
      gather(gather_dh, outside_only, 0, span_steps());
    }
    for (int side = 0; side < layer.directions; ++side) {
      const Span span = launch.work[side].span;
      const Array dy = layer.direction[side].dy;
      unproject(
          side, span,
          only_dy ? *matrix_of(dy, layer.dy_strides, layer.output, span) : total_dh(side, span));
    }
    launch_resident();
    if (!first.dh0 && !layer.direction[0].gradients.hr && !layer.direction[1].gradients.hr) return;
    for (int side = 0; side < layer.directions; ++side) {
      const Work& work = launch.work[side];
      queue.multiply({lines(work.product, layer.output, launch.product_stride, work.span),
                      lines(work.dz, gates, launch.z_stride, work.span),
                      recurrent_weights(side, layer.output)});
    }
    gather(gather_dh, launch, 0, span_steps() + 1);
  }

  Matrix total_dh(int side, Span span) const {
    return lines(launch.work[side].total_dh, layer.output, layer.output, span);
  }

  void unproject(int side, Span span, const Matrix& dh) const {
    queue.multiply(
        {lines(launch.work[side].dh, layer.hidden, launch.h_stride, span), dh, projection(side)});
  }

  // Whether the last product is dh0 as it stands, so that no launch need follow it.
  bool leaves_directly() const { return !geometry.own_product && is_plain(); }

  // dc passes from one launch to the next through dc0 and dc_n. One more launch, a step beyond the
  // span, gives dh0.
  void run_steps() {
    const i64 steps = span_steps();
    const bool wants_dh0 = bool(launch.layer.direction[0].dh0), direct = leaves_directly();
    const bool is_gru = layer.kind == CellKind::kGru;
    const i64 launches = steps + (wants_dh0 && !direct);
    Launch step = launch;
    for (; step.step < launches; ++step.step) {
      const bool is_last = step.step + 1 == steps;
      for (int side = 0; side < layer.directions; ++side) {
        const Direction& whole = launch.layer.direction[side];
        Direction& d = step.layer.direction[side];
        if (step.step > 0) d.dc_n = carried(side, kDc);
        if (direct) d.dh0 = {};
        // A GRU's last dc waits for the product that is added to it.
        const Array last_dc = !is_gru ? whole.dc0 : direct ? whole.dh0 : carried(side, kDc);
        d.dc0 = is_last ? last_dc : carried(side, kDc);
        if (step_product_ && needs_factors()) {
          step.work[side].factor = step_product_->factor(side).first;
        }
      }
      if (layer.projected()) gather_step_dh(step);
      if (!layer.projected() || step.step < steps) launch_step(step);
      step.add_sums = true;
      if (is_last && direct && wants_dh0) multiply_into_dh0(step.step);
      if (!geometry.own_product && step.step + 1 < launches) multiply_dz(step.step);
    }
  }

  // Otherwise dz is multiplied where it lies.
  bool needs_factors() const { return layer.directions == 2 || layer.kind == CellKind::kGru; }

  Matrix recurrent_dz(int side, i64 step) const {
    return lines(launch.work[side].dz + (layer.gate_width() - gates), gates, launch.z_stride,
                 step_of(side, step, true));
  }

  void multiply_dz(i64 step) const {
    if (!needs_factors()) return step_product_->take(0, recurrent_dz(0, step));
    step_product_->take(
        max(recurrent_dz(0, step).rows, recurrent_dz(layer.directions - 1, step).rows));
  }

  void multiply_into_dh0(i64 step) const {
    for (int side = 0; side < layer.directions; ++side) {
      const Matrix dh0 = dense(launch.layer.direction[side].dh0, sequence.batch, layer.output);
      const Matrix weights = recurrent_weights(side, layer.output);
      const bool is_gru = layer.kind == CellKind::kGru;
      queue.multiply(
          {dh0, is_gru ? step_product_->factor(side) : recurrent_dz(side, step), weights, is_gru});
    }
  }

  // Puts together the gradient of a step's y, and takes it back through the projection.
  void gather_step_dh(const Launch& step) const {
    Launch by_line = step;
    for (int side = 0; step.step > 0 && side < layer.directions; ++side) {
      Array& product = by_line.work[side].product;
      product = product + -first_line(step_of(side, step.step - 1, true)) * step.product_stride;
    }
    gather(session.target.support.gather_dh, by_line, step.step, 1);
    for (int side = 0; step.step < span_steps() && side < layer.directions; ++side) {
      const Span span = step_of(side, step.step, true);
      unproject(side, span, total_dh(side, span));
    }
  }

  void finish_sums(int side) const {
    const Weights& g = layer.direction[side].gradients;
    const i64 hidden = layer.hidden;
    const Matrix slots = dense(launch.work[side].sums, launch.slots, slot_size());
    const auto sum = [&](int first, int count, Array to, Array also = {}) {
      queue.sum(slots.some_columns(first * hidden, count * hidden), to, also);
    };
    if (layer.kind == CellKind::kLstm) {
      sum(0, kGates, g.bias_ih, g.bias_hh);
    } else {
      sum(0, 2, g.bias_ih, g.bias_hh);
      sum(2, 1, g.bias_ih + 2 * hidden);
      sum(3, 1, g.bias_hh + 2 * hidden);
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
  std::optional<StepProduct> step_product_;
};

}  // namespace

void Session::backward(const Layer& layer, int depth) { BackwardPass(*this, layer, depth).run(); }

}  // namespace lstm::cuda
