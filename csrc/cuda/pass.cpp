#include "cuda/pass.h"

#include <utility>

namespace lstm::cuda {
namespace {

// A weight's derived forms, whose addresses tell them apart in a WeightStore.
const char kPadded = 0, kJoined = 0, kJoinedAndPadded = 0, kFolded = 0;

}  // namespace

Pass::Pass(Session& session, const Layer& layer, int depth)
    : session(session),
      queue(session.queue),
      layer(layer),
      sequence(layer.sequence),
      recurrence(depth ? session.target.later_layers : session.target.first_layer),
      geometry(recurrence.geometry),
      gates(kGates * layer.hidden),
      weight_rows(weight_blocks(layer.kind) * layer.hidden),
      folded(layer.projected() && geometry.resident && !geometry.projects) {
  session.arena.start_layer();
  launch.layer = layer;
  launch.z_stride = layer.directions * layer.gate_width();
  launch.h_stride = layer.directions * layer.hidden;
  for (Work& work : launch.work) work.span = {0, sequence.steps};
}

bool Pass::has_spare(i64 elements) const {
  return elements <= spare.columns && address_of(spare.first.data) % kAlignment == 0;
}

Array Pass::brief_scratch(i64 elements) {
  if (!has_spare(elements)) return scratch(elements, layer.dtype);
  const i64 taken = round_up(elements, Arena::kGrain);
  return std::exchange(spare, spare.some_columns(taken, spare.columns - taken)).first;
}

Span Pass::step_of(int side, i64 step, bool backward) const {
  const i64 t = launch.work[side].span.at(step, layer.direction[side].reverse != backward);
  return {t, t + 1};
}

Matrix Pass::lines(Array matrix, i64 columns, i64 stride, Span span) const {
  return {matrix + first_line(span) * stride, count_lines(span), columns, stride};
}

Source Pass::lines_of(Array tensor, const Strides& strides, i64 columns, Span span) const {
  if (sequence.offsets) return lines(tensor, columns, strides.row, span);
  Source source({tensor + span.begin * strides.step, count_lines(span), columns, strides.row});
  source.batch = sequence.batch;
  source.step_stride = strides.step;
  source.first_step = span.begin;
  return source;
}

std::optional<Matrix> Pass::matrix_of(Array tensor, const Strides& strides, i64 columns,
                                      Span span) const {
  Matrix matrix = lines_of(tensor, strides, columns, span).matrix;
  if (matrix.rows == 1) {
    matrix.stride = columns;
  } else if (!sequence.offsets && sequence.batch == 1) {
    matrix.stride = strides.step;
  } else if (!sequence.offsets && sequence.steps > 1 &&
             strides.step != sequence.batch * strides.row) {
    return {};
  }
  return matrix.stride >= columns ? std::optional(matrix) : std::nullopt;
}

// On unaligned rows cuBLAS falls back to kernels that take up to three times as long. With few
// lines it only streams the weights, which a copy would do twice more.
i64 Pass::width_for(i64 columns, i64 lines) const {
  constexpr i64 kLeastLines = 128;
  const bool pays =
      lines >= kLeastLines && queue.goes_to_cublas(lines, gates, columns, layer.dtype);
  return pays ? round_up(columns, kAlignment / size_of(layer.dtype)) : columns;
}

// The copy is read and written; in return x or dx is passed over once, and a call is saved.
bool Pass::joins_directions() const {
  if (layer.directions == 1 || layer.normalized()) return false;
  const i64 line_bytes = layer.input * size_of(layer.dtype);
  return layer.store || 2 * launch.z_stride * line_bytes <=
                            sequence.tokens * line_bytes + session.target.settings.call_bytes;
}

Matrix Pass::input_weights(Sides sides, i64 width) {
  const auto own = [&](int side) {
    return dense(layer.direction[side].weights.ih, weight_rows, layer.input);
  };
  const bool padded = width != layer.input;
  if (sides.count == 1 && !padded) return own(sides.first);
  const i64 rows = (sides.count - 1) * gates + weight_rows;
  const char* const form = sides.count == 1 ? &kPadded : padded ? &kJoinedAndPadded : &kJoined;
  const auto fill = [&](Array to) {
    const Matrix all = dense(to, rows, width);
    queue.copy(all.some_rows(0, weight_rows), own(sides.first));
    if (sides.count == 1) return;
    queue.copy(all.some_rows(weight_rows, gates - weight_rows), Matrix{});  // a GRU's fourth slot
    queue.copy(all.some_rows(gates, weight_rows), own(1));
  };
  if (!layer.store) {
    const Array copy = brief_scratch(rows * width);
    fill(copy);
    return dense(copy, rows, width);
  }
  const WeightStore::Key key{own(sides.first).first.data, form};
  return dense(session.derive(layer, key, rows * width, layer.dtype, fill), rows, width);
}

Matrix Pass::recurrent_weights(int side, i64 width) const {
  const Matrix own = dense(layer.direction[side].weights.hh, weight_rows, layer.output);
  if (width == layer.output) return own;
  const auto fill = [&](Array to) { queue.copy(dense(to, weight_rows, width), own); };
  const WeightStore::Key key{own.first.data, &kPadded};
  return dense(session.derive(layer, key, weight_rows * width, layer.dtype, fill), weight_rows,
               width);
}

Matrix Pass::projection(int side) const {
  return dense(layer.direction[side].weights.hr, layer.output, layer.hidden);
}

std::vector<Run> Pass::recurrent_runs() const {
  const i64 hidden = layer.hidden;
  if (layer.kind == CellKind::kLstm) return {{layer.gate_width() - gates, 0, gates}};
  return {{0, 0, 2 * hidden}, {3 * hidden, 2 * hidden, hidden}};
}

void Pass::gather(CUfunction function, const Launch& of, i64 first_step, i64 steps,
                  i64 width) const {
  constexpr i64 kMostBlocks = 1 << 20;
  if (queue.rehearsing()) return;
  const i64 blocks = ceil_div(layer.directions * steps * sequence.batch, kGatherThreads / 32);
  const Gathering gathering{of, first_step, steps, width};
  queue.launch(function, {min(blocks, kMostBlocks), kGatherThreads}, &gathering);
}

// A projection is folded into the recurrent weights: W_hh (W_hr m) = (W_hh W_hr) m. The kernel then
// runs a plain LSTM on the unprojected output m, with one exchange in each step instead of two.
void Pass::fold(int side, Array to) const {
  queue.multiply(
      {dense(to, gates, layer.hidden), recurrent_weights(side, layer.output), projection(side)});
}

void Pass::pack_weights() {
  const i64 folded_size = gates * layer.hidden;
  for (int side = 0; side < layer.directions; ++side) {
    Weights& weights = launch.layer.direction[side].weights;
    const void* const hh = weights.hh.data;
    if (folded) {
      weights.hh = session.derive(layer, {hh, &kFolded}, folded_size, layer.dtype,
                                  [&](Array to) { fold(side, to); });
    }
    if (!geometry.pack_blocks) continue;
    const auto fill = [&](Array to) {
      queue.pack(recurrence, {weights.ih, weights.hh, weights.hr, to.data},
                 folded ? folded_size * size_of(layer.dtype) : 0);
    };
    const i64 words = ceil_div(geometry.fragment_bytes, sizeof(float));
    launch.work[side].fragments =
        session.derive(layer, {hh, &recurrence}, words, Dtype::kFloat32, fill).data;
  }
}

// Waves share the wire, at the price of a launch to zero it again, only where it is large.
void Pass::open_wire() {
  constexpr i64 kSmallWire = 4 << 20;
  if (!geometry.cooperative) return;
  if (!launch.wire) {
    const bool small = teams() * geometry.wire_bytes <= kSmallWire;
    wired_teams_ = small ? teams() : min(geometry.teams_at_once, teams());
    launch.wire = scratch(ceil_div(wired_teams_ * geometry.wire_bytes, 8), Dtype::kFloat64).data;
  }
  queue.zero(launch.wire, round_up(wired_teams_ * geometry.wire_bytes, kAlignment));
}

void Pass::launch_resident() const {
  if (queue.rehearsing()) return;
  Launch wave = launch;
  // The caller handles a folded projection's h, which has another size than the kernel's.
  for (Direction& d : wave.layer.direction) {
    if (folded) d.h0 = d.h_n = d.dh0 = d.dh_n = {};
  }
  const i64 at_once = geometry.cooperative ? geometry.teams_at_once : teams();
  for (; wave.first_team < teams(); wave.first_team += at_once) {
    const i64 count = min(at_once, teams() - wave.first_team);
    if (wired_teams_ == teams()) {
      wave.wire = static_cast<char*>(launch.wire) + wave.first_team * geometry.wire_bytes;
    } else if (wave.first_team > 0) {
      queue.zero(wave.wire, round_up(count * geometry.wire_bytes, kAlignment));
    }
    queue.launch(recurrence.run,
                 {count * geometry.team_blocks, geometry.threads, geometry.shared_bytes,
                  recurrence.cluster(), geometry.cooperative},
                 &wave);
  }
}

void Pass::launch_step(const Launch& step) const {
  queue.launch(recurrence.run,
               {teams() * geometry.team_blocks, geometry.threads, geometry.shared_bytes}, &step);
}

StepProduct::StepProduct(Pass& pass, bool backward, i64 steps) : pass_(pass) {
  constexpr i64 kLeastStepsToPad = 8;
  const Layer& layer = pass.layer;
  const i64 batch = pass.sequence.batch, grain = kAlignment / size_of(layer.dtype);
  const bool pads = steps >= kLeastStepsToPad &&
                    pass.queue.goes_to_cublas(batch, pass.weight_rows, layer.output, layer.dtype);
  const i64 width = pads ? round_up(layer.output, grain) : layer.output;
  for (int side = 0; side < layer.directions; ++side) {
    weights_[side] = pass.recurrent_weights(side, width);
  }
  // cuBLAS steps from one direction to the other by a stride, so all follow the weights' order.
  const bool swapped = layer.directions == 2 && weights_[1].first.data < weights_[0].first.data;
  const i64 depth = backward ? pass.weight_rows : width;
  const i64 columns = backward ? width : pass.weight_rows;
  for (int index = 0; index < layer.directions; ++index) {
    const int side = swapped ? 1 - index : index;
    if (!backward) weights_[side] = weights_[side].transposed();
    factors_[side] = pass.scratch_matrix(batch, depth);
    results_[side] = dense(pass.scratch(batch * columns, wide(layer.dtype)), batch, columns);
    pass.launch.work[side].product = results_[side].first;
  }
  pass.launch.factor_stride = depth;
  pass.launch.product_stride = columns;
}

Multiplication StepProduct::of(int side, const Matrix& factor) const {
  return {results_[side].some_rows(0, factor.rows), factor, weights_[side]};
}

void StepProduct::take(int side, const Matrix& factor) const {
  pass_.queue.multiply(of(side, factor));
}

void StepProduct::take(i64 rows) const {
  if (pass_.layer.directions == 1) return take(0, factors_[0].some_rows(0, rows));
  pass_.queue.multiply(of(0, factors_[0].some_rows(0, rows)),
                       of(1, factors_[1].some_rows(0, rows)));
}

}  // namespace lstm::cuda
