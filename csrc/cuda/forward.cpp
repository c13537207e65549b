// The forward pass of one layer: the input GEMM, the recurrence, and any projection.
#include "cuda/pass.h"

namespace lstm::cuda {
namespace {

class ForwardPass : public Pass {
 public:
  ForwardPass(Session& session, const Layer& layer, int layer_index)
      : Pass(session, layer, layer_index) {
    if (layer_index == 0 && sequence.order) {
      void* const inverse = scratch(sequence.batch, Dtype::kFloat64).data;
      queue.check_permutation(sequence.order, static_cast<i64*>(inverse), sequence.batch);
    }
  }

  void run() {
    lay_out();
    copy_inputs();
    if (geometry.persistent) {
      pack_weights();
      zero_exchange_buffer();
    }
    if (!geometry.fuses_input) run_input_gemm();
    geometry.persistent ? run_persistent() : run_steps();
    if (projects_here()) gather(session.target.support.gather_last_h, launch, 0, 1);
  }

 private:
  bool projects_here() const { return layer.projected() && !geometry.projects; }
  Span all_steps() const { return {0, sequence.steps}; }

  // The directions' gates lie side by side, so that one GEMM can serve both.
  void lay_out() {
    const Array saved = layer.direction[0].gates;
    const i64 size = sequence.tokens * launch.z_stride;
    const Array z = geometry.fuses_input ? Array{} : saved ? saved : scratch(size, layer.dtype);
    const Array unprojected =
        projects_here() ? scratch(sequence.tokens * launch.h_stride, layer.dtype) : Array{};
    for (int dir = 0; dir < layer.directions; ++dir) {
      Work& work = launch.work[dir];
      work.z = z + dir * layer.gate_width();
      work.h = layer.projected() ? unprojected + dir * layer.hidden : layer.direction[dir].y;
      launch.layer.direction[dir].gates = saved + dir * layer.gate_width();
    }
  }

  // The kernel of a single step makes the copies itself, since no other launch goes before it.
  void copy_inputs() {
    if (!geometry.persistent && sequence.steps == 1 && !layer.projected()) return;
    if (layer.x_copy) {
      queue.copy(dense(layer.x_copy, sequence.tokens, layer.input), x_tokens());
      launch.layer.x_copy = {};
    }
    for (int dir = 0; dir < layer.directions; ++dir) {
      Direction& d = launch.layer.direction[dir];
      queue.copy(dense(d.h0_copy, sequence.batch, layer.output),
                 dense(d.h0, sequence.batch, layer.output));
      queue.copy(dense(d.c0_copy, sequence.batch, layer.hidden),
                 dense(d.c0, sequence.batch, layer.hidden));
      d.h0_copy = d.c0_copy = {};
    }
  }

  Source x_tokens() const { return tokens_of(layer.x, layer.x_strides, layer.input, all_steps()); }

  Matrix x_matrix(i64 width) {
    if (width == layer.input) {
      if (const auto x = matrix_of(layer.x, layer.x_strides, width, all_steps())) return *x;
      if (layer.x_copy && !launch.layer.x_copy) return dense(layer.x_copy, sequence.tokens, width);
    }
    const Matrix x = dense(brief_scratch(sequence.tokens * width), sequence.tokens, width);
    queue.copy(x, x_tokens());
    return x;
  }

  void run_input_gemm() {
    spare = dense(layer.direction[0].y, 1, sequence.tokens * layer.y_stride());
    const i64 width = width_for(layer.input, sequence.tokens);
    const Matrix x = x_matrix(width);
    // Joining the directions' W_ih must not raise the peak of memory, which in training comes
    // later.
    const bool has_room =
        layer.store || layer.direction[0].cells || has_spare(launch.z_stride * width);
    const int count = has_room && joins_directions() ? 2 : 1;
    Matrix weights[2];
    for (int dir = 0; dir < layer.directions; dir += count) {
      weights[dir] = input_weights({dir, count}, width);
    }
    for (int dir = 0; dir < layer.directions; dir += count) {
      Matrix z = tokens(launch.work[dir].z, weights[dir].rows, launch.z_stride, all_steps());
      // A norm would magnify its rounding, so it is kept wide, in the room of both saved results.
      if (layer.normalized() && layer.dtype != wide(layer.dtype)) {
        z.first.dtype = wide(layer.dtype);
        z.stride /= 2;
      }
      queue.multiply_input({z, x, weights[dir].transposed()});
    }
  }

  void run_persistent() {
    if (folded && layer.direction[0].h0) add_h0_gemm();
    launch_persistent();
    for (int dir = 0; folded && dir < layer.directions; ++dir) project(dir, all_steps());
  }

  // The folded weights cannot multiply a projected h0, so W_hh h0 is added to z beforehand.
  void add_h0_gemm() const {
    Launch first_steps = launch;
    Matrix h_prev[2];
    for (int dir = 0; dir < layer.directions; ++dir) {
      const Direction& d = layer.direction[dir];
      Work& work = first_steps.work[dir];
      // Rows of different lengths start a reverse walk at different steps.
      if (!sequence.lengths) work.span = step_of(dir, 0, false);
      h_prev[dir] = is_plain() ? dense(d.h0, sequence.batch, layer.output)
                               : scratch_matrix(count_tokens(work.span), layer.output);
      work.h_prev = origin_of(h_prev[dir], work.span);
      first_steps.layer.direction[dir].y = {};
    }
    first_steps.h_prev_stride = layer.output;
    if (!is_plain()) {
      gather(session.target.support.gather_h_prev, first_steps, 0, first_steps.work[0].span.steps(),
             layer.output);
    }
    for (int dir = 0; dir < layer.directions; ++dir) {
      const Work& work = first_steps.work[dir];
      queue.multiply({tokens(work.z, gates, launch.z_stride, work.span), h_prev[dir],
                      recurrent_weights(dir, layer.output).transposed(), true});
    }
  }

  // The cell state passes from one launch to the next through c_n and c0.
  void run_steps() {
    const i64 steps = sequence.steps, cells = sequence.batch * layer.hidden;
    const Array carry = steps > 1 ? scratch(layer.directions * cells, wide(layer.dtype)) : Array{};
    std::optional<StepGemm> gemm;
    if (!geometry.own_gemm) gemm.emplace(*this, false, steps);
    Launch step = launch;
    for (; step.step < steps; ++step.step) {
      for (int dir = 0; dir < layer.directions; ++dir) {
        Direction& d = step.layer.direction[dir];
        if (step.step > 0) d.c0 = carry + dir * cells;
        d.c_n = step.step + 1 < steps ? carry + dir * cells : layer.direction[dir].c_n;
      }
      if (gemm) multiply_h(*gemm, step);
      launch_step(step);
      for (int dir = 0; layer.projected() && dir < layer.directions; ++dir) {
        project(dir, step_of(dir, step.step, false));
      }
    }
  }

  // Runs this step's W_hh h, and tells the kernel whether to write the next GEMM's operand.
  void multiply_h(const StepGemm& gemm, Launch& step) const {
    const Direction& d = layer.direction[0];
    const i64 width = gemm.gemm_in(0).columns;
    const bool in_place = is_plain() && layer.directions == 1 && width == layer.output;
    const bool from_kernel = !in_place && !layer.projected();
    const bool from_zeros = step.step == 0 && !d.h0;
    i64 rows = 0;
    for (int dir = 0; dir < layer.directions; ++dir) {
      Work& work = step.work[dir];
      work.gemm_out = from_zeros ? Array{} : launch.work[dir].gemm_out;
      work.gemm_in = from_kernel ? gemm.gemm_in(dir).first : Array{};
      rows = max(rows, count_tokens(step_of(dir, step.step, false)));
    }
    if (in_place) {
      if (from_zeros) return;
      gemm.run(0, step.step == 0 ? dense(d.h0, rows, width)
                                 : tokens(d.y, width, width, step_of(0, step.step - 1, false)));
      return;
    }
    // The kernel does not write the operand's padding, so it is zeroed once.
    for (int dir = 0; step.step == 0 && dir < layer.directions; ++dir) {
      queue.copy(gemm.gemm_in(dir).some_columns(layer.output, width - layer.output), Matrix{});
    }
    if (from_zeros) return;
    if (step.step == 0 || !from_kernel) gather_gemm_in(gemm, step.step);
    gemm.run(rows);
  }

  void gather_gemm_in(const StepGemm& gemm, i64 step) const {
    Launch this_step = launch;
    this_step.h_prev_stride = launch.gemm_in_stride;
    for (int dir = 0; dir < layer.directions; ++dir) {
      Work& work = this_step.work[dir];
      work.span = step_of(dir, step, false);
      work.h_prev = origin_of(gemm.gemm_in(dir), work.span);
    }
    gather(session.target.support.gather_h_prev, this_step, 0, 1, layer.output);
  }

  void project(int dir, Span span) const {
    queue.multiply({tokens(layer.direction[dir].y, layer.output, layer.y_stride(), span),
                    tokens(launch.work[dir].h, layer.hidden, launch.h_stride, span),
                    projection(dir).transposed()});
  }
};

}  // namespace

void Session::forward(const Layer& layer, int layer_index) {
  ForwardPass(*this, layer, layer_index).run();
}

}  // namespace lstm::cuda
