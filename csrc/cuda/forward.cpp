// The forward pass of one layer: the input product, the recurrence, and any projection.
#include "cuda/pass.h"

namespace lstm::cuda {
namespace {

class ForwardPass : public Pass {
 public:
  ForwardPass(Session& session, const Layer& layer, int depth) : Pass(session, layer, depth) {
    if (depth == 0 && sequence.order) {
      void* const inverse = scratch(sequence.batch, Dtype::kFloat64).data;
      queue.check_permutation(sequence.order, static_cast<i64*>(inverse), sequence.batch);
    }
  }

  void run() {
    lay_out();
    copy_inputs();
    if (geometry.resident) {
      pack_weights();
      open_wire();
    }
    if (!geometry.fuses_input) take_input_product();
    geometry.resident ? run_resident() : run_steps();
    if (projects_here()) gather(session.target.support.gather_last_h, launch, 0, 1);
  }

 private:
  bool projects_here() const { return layer.projected() && !geometry.projects; }
  Span all_steps() const { return {0, sequence.steps}; }

  // The directions' gates lie side by side, so that one product can serve both.
  void lay_out() {
    const Array saved = layer.direction[0].gates;
    const i64 size = sequence.tokens * launch.z_stride;
    const Array z = geometry.fuses_input ? Array{} : saved ? saved : scratch(size, layer.dtype);
    const Array unprojected =
        projects_here() ? scratch(sequence.tokens * launch.h_stride, layer.dtype) : Array{};
    for (int side = 0; side < layer.directions; ++side) {
      Work& work = launch.work[side];
      work.z = z + side * layer.gate_width();
      work.h = layer.projected() ? unprojected + side * layer.hidden : layer.direction[side].y;
      launch.layer.direction[side].gates = saved + side * layer.gate_width();
    }
  }

  // The kernel of a single step makes the copies itself, since no other launch goes before it.
  void copy_inputs() {
    if (!geometry.resident && sequence.steps == 1 && !layer.projected()) return;
    if (layer.x_copy) {
      queue.copy(dense(layer.x_copy, sequence.tokens, layer.input), x_lines());
      launch.layer.x_copy = {};
    }
    for (int side = 0; side < layer.directions; ++side) {
      Direction& d = launch.layer.direction[side];
      queue.copy(dense(d.h0_copy, sequence.batch, layer.output),
                 dense(d.h0, sequence.batch, layer.output));
      queue.copy(dense(d.c0_copy, sequence.batch, layer.hidden),
                 dense(d.c0, sequence.batch, layer.hidden));
      d.h0_copy = d.c0_copy = {};
    }
  }

  Source x_lines() const { return lines_of(layer.x, layer.x_strides, layer.input, all_steps()); }

  Matrix x_matrix(i64 width) {
    if (width == layer.input) {
      if (const auto x = matrix_of(layer.x, layer.x_strides, width, all_steps())) return *x;
      if (layer.x_copy && !launch.layer.x_copy) return dense(layer.x_copy, sequence.tokens, width);
    }
    const Matrix x = dense(brief_scratch(sequence.tokens * width), sequence.tokens, width);
    queue.copy(x, x_lines());
    return x;
  }

  void take_input_product() {
    spare = dense(layer.direction[0].y, 1, sequence.tokens * layer.y_stride());
    const i64 width = width_for(layer.input, sequence.tokens);
    const Matrix x = x_matrix(width);
    // In training the peak of memory comes later, in backward.
    const bool has_room =
        layer.store || layer.direction[0].cells || has_spare(launch.z_stride * width);
    const int count = has_room && joins_directions() ? 2 : 1;
    Matrix weights[2];
    for (int side = 0; side < layer.directions; side += count) {
      weights[side] = input_weights({side, count}, width);
    }
    for (int side = 0; side < layer.directions; side += count) {
      Matrix z = lines(launch.work[side].z, weights[side].rows, launch.z_stride, all_steps());
      // A norm would magnify its rounding, and the two saved products leave room for it wide.
      if (layer.normalized() && layer.dtype != wide(layer.dtype)) {
        z.first.dtype = wide(layer.dtype);
        z.stride /= 2;
      }
      queue.multiply_input({z, x, weights[side].transposed()});
    }
  }

  void run_resident() {
    if (folded && layer.direction[0].h0) add_product_of_h0();
    launch_resident();
    for (int side = 0; folded && side < layer.directions; ++side) project(side, all_steps());
  }

  // The folded weights cannot take h0, so its product is added to z.
  void add_product_of_h0() const {
    Launch first_steps = launch;
    Matrix fed[2];
    for (int side = 0; side < layer.directions; ++side) {
      const Direction& d = layer.direction[side];
      Work& work = first_steps.work[side];
      // Rows of different lengths start a reverse walk at different steps.
      if (!sequence.lengths) work.span = step_of(side, 0, false);
      fed[side] = is_plain() ? dense(d.h0, sequence.batch, layer.output)
                             : scratch_matrix(count_lines(work.span), layer.output);
      work.fed = origin_of(fed[side], work.span);
      first_steps.layer.direction[side].y = {};
    }
    first_steps.fed_stride = layer.output;
    if (!is_plain()) {
      gather(session.target.support.gather_fed, first_steps, 0, first_steps.work[0].span.steps(),
             layer.output);
    }
    for (int side = 0; side < layer.directions; ++side) {
      const Work& work = first_steps.work[side];
      queue.multiply({lines(work.z, gates, launch.z_stride, work.span), fed[side],
                      recurrent_weights(side, layer.output).transposed(), true});
    }
  }

  // The cell state passes from one launch to the next through c_n and c0.
  void run_steps() {
    const i64 steps = sequence.steps, cells = sequence.batch * layer.hidden;
    const Array carry = steps > 1 ? scratch(layer.directions * cells, wide(layer.dtype)) : Array{};
    std::optional<StepProduct> product;
    if (!geometry.own_product) product.emplace(*this, false, steps);
    Launch step = launch;
    for (; step.step < steps; ++step.step) {
      for (int side = 0; side < layer.directions; ++side) {
        Direction& d = step.layer.direction[side];
        if (step.step > 0) d.c0 = carry + side * cells;
        d.c_n = step.step + 1 < steps ? carry + side * cells : layer.direction[side].c_n;
      }
      if (product) multiply_h(*product, step);
      launch_step(step);
      for (int side = 0; layer.projected() && side < layer.directions; ++side) {
        project(side, step_of(side, step.step, false));
      }
    }
  }

  // Takes this step's W_hh h, and tells the kernel whether to leave the next one's h.
  void multiply_h(const StepProduct& product, Launch& step) const {
    const Direction& d = layer.direction[0];
    const i64 width = product.factor(0).columns;
    const bool in_place = is_plain() && layer.directions == 1 && width == layer.output;
    const bool from_kernel = !in_place && !layer.projected();
    const bool from_zeros = step.step == 0 && !d.h0;
    i64 rows = 0;
    for (int side = 0; side < layer.directions; ++side) {
      Work& work = step.work[side];
      work.product = from_zeros ? Array{} : launch.work[side].product;
      work.factor = from_kernel ? product.factor(side).first : Array{};
      rows = max(rows, count_lines(step_of(side, step.step, false)));
    }
    if (in_place) {
      if (from_zeros) return;
      product.take(0, step.step == 0 ? dense(d.h0, rows, width)
                                     : lines(d.y, width, width, step_of(0, step.step - 1, false)));
      return;
    }
    // The kernel leaves the factor's padding alone.
    for (int side = 0; step.step == 0 && side < layer.directions; ++side) {
      queue.copy(product.factor(side).some_columns(layer.output, width - layer.output), Matrix{});
    }
    if (from_zeros) return;
    if (step.step == 0 || !from_kernel) gather_factors(product, step.step);
    product.take(rows);
  }

  void gather_factors(const StepProduct& product, i64 step) const {
    Launch this_step = launch;
    this_step.fed_stride = launch.factor_stride;
    for (int side = 0; side < layer.directions; ++side) {
      Work& work = this_step.work[side];
      work.span = step_of(side, step, false);
      work.fed = origin_of(product.factor(side), work.span);
    }
    gather(session.target.support.gather_fed, this_step, 0, 1, layer.output);
  }

  void project(int side, Span span) const {
    queue.multiply({lines(layer.direction[side].y, layer.output, layer.y_stride(), span),
                    lines(launch.work[side].h, layer.hidden, launch.h_stride, span),
                    projection(side).transposed()});
  }
};

}  // namespace

void Session::forward(const Layer& layer, int depth) { ForwardPass(*this, layer, depth).run(); }

}  // namespace lstm::cuda
