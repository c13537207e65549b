#include "cuda/pass.h"

namespace lstm::cuda {

Pass::Pass(Session& session, const Layer& layer, int depth)
    : session_(session),
      layer_(layer),
      sequence_(layer.sequence),
      recurrence_(session.recurrence(depth)),
      geometry_(recurrence_.geometry),
      gates_(4 * layer.hidden) {
  launch_.layer = layer;
  launch_.z_stride = gates_;
  launch_.dh_strides = {sequence_.batch * layer.directions * layer.hidden,
                        layer.directions * layer.hidden};
  launch_.fed_stride = layer.output;
  launch_.h_stride = layer.directions * layer.hidden;
  for (Work& work : launch_.work) work.span = {0, sequence_.steps};
}

Array Pass::scratch(i64 elements, Dtype dtype) {
  return buffers_.emplace_back(session_.allocate(elements, dtype)).array;
}

i64 Pass::first_line(Span span) const {
  return session_.host_offsets ? session_.host_offsets[span.begin] : span.begin * sequence_.batch;
}

Matrix Pass::lines(Array matrix, i64 columns, i64 stride, Span span) const {
  const i64 first = first_line(span);
  const i64 count = session_.host_offsets ? session_.host_offsets[span.end] - first
                                          : span.steps() * sequence_.batch;
  return {matrix + first * stride, count, columns, stride};
}

Span Pass::step_of(int side, i64 step, bool backward) const {
  const i64 t = launch_.work[side].span.at(step, layer_.direction[side].reverse != backward);
  return {t, t + 1};
}

Matrix Pass::input_weights(int side) const {
  return dense(layer_.direction[side].weights.ih, gates_, layer_.input);
}

Matrix Pass::recurrent_weights(int side) const {
  return dense(layer_.direction[side].weights.hh, gates_, layer_.output);
}

Matrix Pass::projection(int side) const {
  return dense(layer_.direction[side].weights.hr, layer_.output, layer_.hidden);
}

std::optional<Pass::Fed> Pass::find_fed(int side, Span span) const {
  const Direction& d = layer_.direction[side];
  if (sequence_.lengths || sequence_.resets || d.keep) return {};
  if (d.reverse ? span.end == sequence_.steps : span.begin == 0) {
    if (d.h0 && span.steps() == 1) return Fed{dense(d.h0, sequence_.batch, layer_.output), span};
    if (d.h0 || span.steps() == 1) return {};
    d.reverse ? --span.end : ++span.begin;
  }
  const int shift = d.reverse ? 1 : -1;
  return Fed{lines(d.y, layer_.output, layer_.y_stride(), {span.begin + shift, span.end + shift}),
             span};
}

std::vector<Pass::Fed> Pass::fed_for(Launch launch, i64 capacity) {
  std::vector<Fed> found;
  bool gather = false;
  for (int side = 0; side < layer_.directions; ++side) {
    Work& work = launch.work[side];
    const bool has_y = bool(launch.layer.direction[side].y);
    if (const auto fed =
            has_y || work.span.steps() == 1 ? find_fed(side, work.span) : std::nullopt) {
      found.push_back(*fed);
      continue;
    }
    if (!fed_) fed_ = scratch(layer_.directions * capacity * layer_.output);
    const Array own = fed_ + side * capacity * layer_.output;
    work.fed = own + (work.span.steps() == 1 ? 0 : -first_line(work.span) * layer_.output);
    found.push_back({dense(own, lines(own, 0, work.span).rows, layer_.output), work.span});
    gather = true;
  }
  if (gather) launch_by_line(session_.support.gather_operands, launch, launch.work[0].span.steps());
  return found;
}

void Pass::take_input_product(int side) const {
  const Work& work = launch_.work[side];
  session_.blas.multiply(lines(work.z, gates_, work.span), lines(layer_.x, layer_.input, work.span),
                         input_weights(side).transposed());
}

void Pass::add_recurrent_product(int side, const Fed& fed) const {
  session_.blas.multiply(lines(launch_.work[side].z, gates_, fed.span), fed.h,
                         recurrent_weights(side).transposed(), true);
}

void Pass::launch_by_line(CUfunction function, const Launch& launch, i64 steps) const {
  constexpr i64 kMostBlocks = 1 << 20;
  const i64 blocks = ceil_div(layer_.directions * steps * sequence_.batch, kSupportThreads / 32);
  session_.launch(function, {lesser(blocks, kMostBlocks), kSupportThreads}, &launch);
}

void Pass::launch_step(const Launch& launch) const {
  const i64 blocks = groups() * layer_.directions * geometry_.team_blocks;
  session_.launch(recurrence_.run, {blocks, geometry_.threads, geometry_.shared_bytes}, &launch);
}

// A projection is folded into the recurrent weights: W_hh (W_hr m) = (W_hh W_hr) m. The kernel then
// runs a plain LSTM on the unprojected output m, with one exchange in each step instead of two.
void Pass::pack_weights() {
  Preparation preparation{layer_.directions, geometry_.pack_blocks};
  for (int side = 0; side < layer_.directions; ++side) {
    const Weights& weights = layer_.direction[side].weights;
    Packing& packing = preparation.packings[side] = {weights.ih, weights.hh, weights.hr};
    if (layer_.projected()) {
      launch_.layer.direction[side].weights.hh = packing.hh = scratch(gates_ * layer_.hidden);
      session_.blas.multiply(dense(packing.hh, gates_, layer_.hidden), recurrent_weights(side),
                             projection(side));
    }
    launch_.work[side].fragments = packing.fragments =
        scratch(ceil_div(geometry_.fragment_bytes, 4), Dtype::kFloat32).data;
  }
  if (!geometry_.pack_blocks) return;
  session_.launch(recurrence_.prepare,
                  {layer_.directions * geometry_.pack_blocks, kPackThreads, kSupportSharedBytes},
                  &preparation);
}

void Pass::launch_resident(Launch launch) {
  // The caller handles a projection's h, which has another size than the kernel's.
  for (Direction& d : launch.layer.direction) {
    if (layer_.projected()) d.h0 = d.h_n = d.dh0 = d.dh_n = {};
  }
  const i64 teams = groups() * layer_.directions;
  const i64 at_once = geometry_.cooperative ? lesser(geometry_.teams_at_once, teams) : teams;
  if (geometry_.cooperative && !wire_)
    wire_ = scratch(at_once * geometry_.wire_bytes / sizeof(float), Dtype::kFloat32);
  launch.wire = wire_.data;
  for (; launch.first_team < teams; launch.first_team += at_once) {
    const i64 count = lesser(at_once, teams - launch.first_team);
    if (geometry_.cooperative) session_.zero(launch.wire, count * geometry_.wire_bytes);
    session_.launch(recurrence_.run,
                    {count * geometry_.team_blocks, geometry_.threads, geometry_.shared_bytes,
                     recurrence_.cluster(), geometry_.cooperative},
                    &launch);
  }
}

}  // namespace lstm::cuda
