// The forward pass of one layer: the input product, the recurrence, and any projection.
#include "cuda/pass.h"

namespace lstm::cuda {
namespace {

class ForwardPass : Pass {
 public:
  ForwardPass(Session& session, const Layer& layer, int depth) : Pass(session, layer, depth) {}

  void run() {
    const Array unprojected =
        layer_.projected() ? scratch(sequence_.lines * launch_.h_stride) : Array{};
    for (int side = 0; side < layer_.directions; ++side) {
      const Direction& d = layer_.direction[side];
      Work& work = launch_.work[side];
      work.h = layer_.projected() ? unprojected + side * layer_.hidden : d.y;
      if (geometry_.fuses_input) continue;
      work.z = d.gates ? d.gates : scratch(sequence_.lines * gates_);
      take_input_product(side);
    }
    geometry_.resident ? run_resident() : run_steps();
    if (layer_.projected()) launch_by_line(session_.support.gather_last_h, launch_, 1);
  }

 private:
  void run_resident() {
    if (layer_.projected() && layer_.direction[0].h0) {
      // The folded weights cannot take h0, so its product is added here, with y left out.
      Launch first_steps = launch_;
      for (Direction& d : first_steps.layer.direction) d.y = {};
      for (int side = 0; !sequence_.lengths && side < layer_.directions; ++side) {
        first_steps.work[side].span = step_of(side, 0, false);
      }
      const std::vector<Fed> fed =
          fed_for(first_steps, sequence_.lengths ? sequence_.lines : sequence_.batch);
      for (int side = 0; side < layer_.directions; ++side) add_recurrent_product(side, fed[side]);
    }
    pack_weights();
    launch_resident(launch_);
    for (int side = 0; side < layer_.directions; ++side) project(side, launch_.work[side].span);
  }

  void run_steps() {
    const i64 steps = sequence_.steps, cells = sequence_.batch * layer_.hidden;
    const Array carry =
        steps > 1 ? scratch(layer_.directions * cells, wide(layer_.dtype)) : Array{};
    for (int side = 0; !geometry_.own_product && side < layer_.directions; ++side) {
      launch_.work[side].product = scratch(sequence_.batch * gates_, wide(layer_.dtype));
    }
    for (Launch launch = launch_; launch.step < steps; ++launch.step) {
      Launch this_step = launch_;
      for (int side = 0; side < layer_.directions; ++side) {
        Direction& d = launch.layer.direction[side];
        if (launch.step > 0) d.c0 = d.c_n;
        d.c_n = launch.step + 1 < steps ? carry + side * cells : layer_.direction[side].c_n;
        this_step.work[side].span = step_of(side, launch.step, false);
      }
      if (!geometry_.own_product) multiply_h(this_step);
      launch_step(launch);
      for (int side = 0; side < layer_.directions; ++side) project(side, this_step.work[side].span);
    }
  }

  void multiply_h(const Launch& step) {
    const std::vector<Fed> fed = fed_for(step, sequence_.batch);
    for (int side = 0; side < layer_.directions; ++side) {
      session_.blas.multiply(dense(step.work[side].product, fed[side].h.rows, gates_), fed[side].h,
                             recurrent_weights(side).transposed());
    }
  }

  void project(int side, Span span) const {
    if (!layer_.projected()) return;
    session_.blas.multiply(lines(layer_.direction[side].y, layer_.output, layer_.y_stride(), span),
                           lines(launch_.work[side].h, layer_.hidden, launch_.h_stride, span),
                           projection(side).transposed());
  }
};

}  // namespace

void Session::forward(const Layer& layer, int depth) { ForwardPass(*this, layer, depth).run(); }

}  // namespace lstm::cuda
