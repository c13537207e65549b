// The backward pass of one layer. It goes in chunks of time where it must recompute the gates.
#include <array>

#include "cell.h"
#include "cuda/pass.h"

namespace lstm::cuda {
namespace {

class BackwardPass : Pass {
 public:
  BackwardPass(Session& session, const Layer& layer, int depth)
      : Pass(session, layer, depth), recompute_(!layer.direction[0].gates) {
    constexpr i64 kMostChunks = 8;
    const i64 bytes = layer.directions * sequence_.lines * gates_ * size_of(layer.dtype);
    const i64 wanted =
        recompute_ ? lesser(kMostChunks, ceil_div(bytes, session.target.chunk_bytes)) : 1;
    chunk_steps_ = ceil_div(sequence_.steps, wanted);
    chunks_ = ceil_div(sequence_.steps, chunk_steps_);
    capacity_ = lesser(sequence_.lines, chunk_steps_ * sequence_.batch);
  }

  void run() {
    allocate();
    if (geometry_.resident) pack_weights();
    if (layer_.dx && overlapping_chunks())
      session_.zero(layer_.dx.data, sequence_.lines * layer_.input * size_of(layer_.dtype));
    for (i64 chunk = 0; chunk < chunks_; ++chunk) {
      open_chunk(chunk);
      const bool wants_hh = layer_.direction[0].gradients.hh || layer_.direction[1].gradients.hh;
      const std::vector<Fed> fed =
          recompute_ || wants_hh ? fed_for(launch_, capacity_) : std::vector<Fed>();
      for (int side = 0; recompute_ && side < layer_.directions; ++side)
        recompute_gates(side, fed[side]);
      geometry_.resident ? run_resident() : run_steps();
      if (layer_.projected() && launch_.layer.direction[0].dh0)
        launch_by_line(session_.support.gather_entering_dh, launch_, 1);
      take_gradients(fed, chunk > 0);
      launch_.add_sums = true;
    }
    finish();
  }

 private:
  // Chunk-sized scratch, moved for each chunk so that the layer's lines index it.
  struct Window {
    Array Work::* field;
    Array first;
    i64 stride, direction_offset;
  };

  // With two directions, each part of dx gets its two shares from different chunks.
  bool overlapping_chunks() const { return chunks_ > 1 && layer_.directions == 2; }

  void add_window(Array Work::* field, i64 width) {
    // Aligned for vector access, whatever the width.
    const i64 size = round_up(capacity_ * width, Target::kAlignment);
    windows_.push_back({field, scratch(layer_.directions * size), width, size});
  }

  void allocate() {
    const i64 hidden = layer_.hidden, batch = sequence_.batch;
    add_window(&Work::dz, gates_);
    if (recompute_) add_window(&Work::z, gates_);
    if (layer_.projected() || !geometry_.own_product) add_window(&Work::product, layer_.output);
    if (layer_.projected()) {
      add_window(&Work::total_dh, layer_.output);
      for (Array Work::* field : {&Work::h, &Work::dh})
        windows_.push_back(
            {field, scratch(capacity_ * launch_.h_stride), launch_.h_stride, hidden});
    }
    if (chunks_ > 1 || (!geometry_.resident && sequence_.steps > 1))
      carry_ = scratch(layer_.directions * 2 * batch * hidden, wide(layer_.dtype));
    launch_.slots = groups() * geometry_.team_slots;
    for (int side = 0; side < layer_.directions; ++side) {
      const Direction& d = layer_.direction[side];
      Work& work = launch_.work[side];
      work.z = d.gates;
      work.dh = d.dy;
      if (d.gradients.bias_ih || d.gradients.bias_hh || d.gradients.peephole)
        work.sums = scratch(launch_.slots * kSums * hidden, wide(layer_.dtype));
      // Sixteen bits would lose too much in a sum over chunks.
      for (const auto& [field, size] : matrices()) {
        const bool widen = d.gradients.*field && chunks_ > 1 && layer_.dtype != wide(layer_.dtype);
        totals_[side].*field = widen ? scratch(size, wide(layer_.dtype)) : d.gradients.*field;
      }
    }
  }

  std::array<std::pair<Array Weights::*, i64>, 3> matrices() const {
    return {{{&Weights::ih, gates_ * layer_.input},
             {&Weights::hh, gates_ * layer_.output},
             {&Weights::hr, layer_.output * layer_.hidden}}};
  }

  Array carried_dh(int side) const { return carry_ + 2 * side * sequence_.batch * layer_.hidden; }
  Array carried_dc(int side) const {
    return carry_ + (2 * side + 1) * sequence_.batch * layer_.hidden;
  }

  void open_chunk(i64 chunk) {
    const i64 steps = sequence_.steps, done = chunk * chunk_steps_,
              end = lesser(done + chunk_steps_, steps);
    for (int side = 0; side < layer_.directions; ++side) {
      const Direction& whole = layer_.direction[side];
      Direction& d = launch_.layer.direction[side];
      Work& work = launch_.work[side];
      work.span = d.reverse ? Span{done, end} : Span{steps - end, steps - done};
      for (const Window& window : windows_) work.*window.field = moved(window, side);
      d.dh_n = chunk > 0 ? carried_dh(side) : whole.dh_n;
      d.dc_n = chunk > 0 ? carried_dc(side) : whole.dc_n;
      d.dh0 = end < steps ? carried_dh(side) : whole.dh0;
      d.dc0 = end < steps ? carried_dc(side) : whole.dc0;
    }
  }

  Array moved(const Window& window, int side) const {
    return window.first +
           (side * window.direction_offset - first_line(launch_.work[side].span) * window.stride);
  }

  void recompute_gates(int side, const Fed& fed) const {
    take_input_product(side);
    add_recurrent_product(side, fed);
  }

  void run_resident() {
    if (!layer_.projected()) return launch_resident(launch_);
    // The kernel carries the recurrent part of dh itself, through the folded weights.
    Launch outside_only = launch_;
    for (Work& work : outside_only.work) work.product = {};
    const i64 steps = launch_.work[0].span.steps();
    launch_by_line(session_.support.gather_span_dh, outside_only, steps);
    for (int side = 0; side < layer_.directions; ++side) unproject(side, launch_.work[side].span);
    launch_resident(launch_);
    for (int side = 0; side < layer_.directions; ++side) multiply_dz(side, launch_.work[side].span);
    launch_by_line(session_.support.gather_span_dh, launch_, steps);
  }

  void run_steps() {
    const i64 steps = launch_.work[0].span.steps();
    const bool wants_dh0 = bool(launch_.layer.direction[0].dh0);
    Launch launch = launch_;
    for (; launch.step < steps; ++launch.step) {
      if (layer_.projected()) launch_by_line(session_.support.gather_step_dh, launch, 1);
      for (int side = 0; side < layer_.directions; ++side) {
        Direction& d = launch.layer.direction[side];
        if (launch.step > 0) d.dc_n = d.dc0;
        d.dc0 = launch.step + 1 < steps ? carried_dc(side) : launch_.layer.direction[side].dc0;
        if (layer_.projected()) unproject(side, step_of(side, launch.step, true));
      }
      launch_step(launch);
      launch.add_sums = true;
      if (geometry_.own_product || (launch.step + 1 == steps && !wants_dh0)) continue;
      for (int side = 0; side < layer_.directions; ++side)
        multiply_dz(side, step_of(side, launch.step, true));
    }
    if (wants_dh0 && !layer_.projected()) launch_step(launch);
  }

  void unproject(int side, Span span) const {
    const Work& work = launch_.work[side];
    session_.blas.multiply(lines(work.dh, layer_.hidden, launch_.h_stride, span),
                           lines(work.total_dh, layer_.output, span), projection(side));
  }

  void multiply_dz(int side, Span span) const {
    const Work& work = launch_.work[side];
    session_.blas.multiply(lines(work.product, layer_.output, span), lines(work.dz, gates_, span),
                           recurrent_weights(side));
  }

  // The padding's dz is zero, but zero times a NaN in its x is not.
  std::array<Array, 2> inputs_without_padding() {
    if (!sequence_.has_padding() || !(totals_[0].ih || totals_[1].ih)) return {layer_.x, layer_.x};
    if (!clean_x_.first)
      clean_x_ = {&Work::x, scratch((1 + overlapping_chunks()) * capacity_ * layer_.input),
                  layer_.input, overlapping_chunks() * capacity_ * layer_.input};
    Launch launch = launch_;
    for (int side = 0; side <= overlapping_chunks(); ++side)
      launch.work[side].x = moved(clean_x_, side);
    launch_by_line(session_.support.gather_operands, launch, launch.work[0].span.steps());
    return {launch.work[0].x, launch.work[overlapping_chunks()].x};
  }

  void take_gradients(const std::vector<Fed>& fed, bool add) {
    const Blas& blas = session_.blas;
    const std::array<Array, 2> x = inputs_without_padding();
    for (int side = 0; side < layer_.directions; ++side) {
      const Work& work = launch_.work[side];
      const Weights& total = totals_[side];
      const Matrix dz = lines(work.dz, gates_, work.span);
      if (layer_.dx)
        blas.multiply(lines(layer_.dx, layer_.input, work.span), dz, input_weights(side),
                      side > 0 || overlapping_chunks());
      if (total.ih)
        blas.multiply(dense(total.ih, gates_, layer_.input), dz.transposed(),
                      lines(x[side], layer_.input, work.span), add);
      if (total.hh)
        blas.multiply(dense(total.hh, gates_, layer_.output),
                      lines(work.dz, gates_, fed[side].span).transposed(), fed[side].h, add);
      if (total.hr) {
        blas.multiply(dense(total.hr, layer_.output, layer_.hidden),
                      lines(work.total_dh, layer_.output, work.span).transposed(),
                      lines(work.h, layer_.hidden, launch_.h_stride, work.span), add);
      }
    }
  }

  void finish() const {
    if (launch_.work[0].sums || launch_.work[1].sums) {
      const i64 columns = (layer_.direction[0].weights.peephole ? kSums : kGates) * layer_.hidden;
      session_.launch(
          session_.support.sum_gradients,
          {layer_.directions * ceil_div(columns, kSumColumns), kSumThreads, kSupportSharedBytes},
          &launch_);
    }
    for (int side = 0; side < layer_.directions; ++side) {
      for (const auto& [field, size] : matrices()) {
        const MaskedCopy conversion{totals_[side].*field, layer_.direction[side].gradients.*field,
                                    size};
        if (conversion.from.data == conversion.to.data) continue;
        session_.launch(session_.support.convert,
                        {ceil_div(size, 4 * kSupportThreads), kSupportThreads}, &conversion);
      }
    }
  }

  const bool recompute_;
  i64 chunk_steps_, chunks_, capacity_;
  std::vector<Window> windows_;
  Window clean_x_{};
  Array carry_{};
  Weights totals_[2]{};
};

}  // namespace

void Session::backward(const Layer& layer, int depth) { BackwardPass(*this, layer, depth).run(); }

}  // namespace lstm::cuda
