#include "cuda/pass.h"

#include <utility>

namespace lstm::cuda {
namespace {

// A weight's derived forms, whose addresses tell them apart in a WeightStore.
const char kPadded = 0, kJoined = 0, kJoinedAndPadded = 0, kFolded = 0, kFoldedExactly = 0;

}  // namespace

Pass::Pass(Session& session, const Layer& layer, int layer_index)
    : session(session),
      queue(session.queue),
      layer(layer),
      sequence(layer.sequence),
      recurrence(layer_index ? session.target.later_layers : session.target.first_layer),
      geometry(recurrence.geometry),
      gates(kGates * layer.hidden),
      weight_rows(weight_blocks(layer.kind) * layer.hidden),
      folded(layer.projected() && geometry.persistent && !geometry.projects) {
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

Span Pass::step_of(int dir, i64 step, bool backward) const {
  const i64 t = launch.work[dir].span.at(step, layer.direction[dir].reverse != backward);
  return {t, t + 1};
}

Matrix Pass::tokens(Array matrix, i64 columns, i64 stride, Span span) const {
  return {matrix + first_token(span) * stride, count_tokens(span), columns, stride};
}

Source Pass::tokens_of(Array tensor, const Strides& strides, i64 columns, Span span) const {
  if (sequence.offsets) return tokens(tensor, columns, strides.row, span);
  Source source({tensor + span.begin * strides.step, count_tokens(span), columns, strides.row});
  source.batch = sequence.batch;
  source.step_stride = strides.step;
  source.first_step = span.begin;
  return source;
}

std::optional<Matrix> Pass::matrix_of(Array tensor, const Strides& strides, i64 columns,
                                      Span span) const {
  Matrix matrix = tokens_of(tensor, strides, columns, span).matrix;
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
// tokens it only streams the weights, which a copy would do twice more.
i64 Pass::width_for(i64 columns, i64 tokens) const {
  constexpr i64 kLeastTokens = 128;
  const bool pays =
      tokens >= kLeastTokens && queue.goes_to_cublas(tokens, gates, columns, layer.dtype);
  return pays ? round_up(columns, kAlignment / size_of(layer.dtype)) : columns;
}

// Joining reads and writes the weights once. In return it saves a pass over x or dx, and a call.
bool Pass::joins_directions() const {
  if (layer.directions == 1 || layer.normalized()) return false;
  const i64 token_bytes = layer.input * size_of(layer.dtype);
  return layer.store || 2 * launch.z_stride * token_bytes <=
                            sequence.tokens * token_bytes + session.target.settings.call_bytes;
}

Matrix Pass::input_weights(Directions dirs, i64 width) {
  const auto own = [&](int dir) {
    return dense(layer.direction[dir].weights.ih, weight_rows, layer.input);
  };
  const bool padded = width != layer.input;
  if (dirs.count == 1 && !padded) return own(dirs.first);
  const i64 rows = (dirs.count - 1) * gates + weight_rows;
  const char* const form = dirs.count == 1 ? &kPadded : padded ? &kJoinedAndPadded : &kJoined;
  const auto fill = [&](Array to) {
    const Matrix all = dense(to, rows, width);
    queue.copy(all.some_rows(0, weight_rows), own(dirs.first));
    if (dirs.count == 1) return;
    queue.copy(all.some_rows(weight_rows, gates - weight_rows), Matrix{});  // gates without W_ih
    queue.copy(all.some_rows(gates, weight_rows), own(1));
  };
  if (!layer.store) {
    const Array copy = brief_scratch(rows * width);
    fill(copy);
    return dense(copy, rows, width);
  }
  const WeightStore::Key key{form, own(dirs.first).first.data,
                             own(dirs.first + dirs.count - 1).first.data};
  return dense(session.derive(layer, key, rows * width, layer.dtype, fill), rows, width);
}

Matrix Pass::recurrent_weights(int dir, i64 width) const {
  const Matrix own = dense(layer.direction[dir].weights.hh, weight_rows, layer.output);
  if (width == layer.output) return own;
  const auto fill = [&](Array to) { queue.copy(dense(to, weight_rows, width), own); };
  const WeightStore::Key key{&kPadded, own.first.data};
  return dense(session.derive(layer, key, weight_rows * width, layer.dtype, fill), weight_rows,
               width);
}

Matrix Pass::projection(int dir) const {
  return dense(layer.direction[dir].weights.hr, layer.output, layer.hidden);
}

std::vector<Run> Pass::recurrent_runs() const {
  const i64 hidden = layer.hidden, summed = summed_gates(layer.kind);
  std::vector<Run> runs{{layer.gate_width() - gates, 0, summed * hidden}};
  for (int gate = summed; gate < kGates; ++gate) {
    const int block = recurrent_block(layer.kind, gate);
    if (block >= 0) runs.push_back({gate * hidden, block * hidden, hidden});
  }
  return runs;
}

void Pass::gather(CUfunction function, const Launch& of, i64 first_step, i64 steps,
                  i64 width) const {
  constexpr i64 kMostBlocks = 1 << 20;
  if (queue.is_dry_run()) return;
  const i64 blocks = ceil_div(layer.directions * steps * sequence.batch, kGatherThreads / 32);
  const Gathering gathering{of, first_step, steps, width};
  queue.launch(function, {min(blocks, kMostBlocks), kGatherThreads}, &gathering);
}

// A projection is folded into the recurrent weights: W_hh (W_hr m) = (W_hh W_hr) m. The kernel then
// runs a plain LSTM on the unprojected output m, with one exchange in each step instead of two.
void Pass::fold(int dir, Array to) const {
  queue.multiply(
      {dense(to, gates, layer.hidden), recurrent_weights(dir, layer.output), projection(dir)});
}

void Pass::pack_weights() {
  const i64 folded_size = gates * layer.hidden;
  for (int dir = 0; dir < layer.directions; ++dir) {
    Weights& weights = launch.layer.direction[dir].weights;
    const auto key = [&](const void* form) {
      return WeightStore::key_of(form, layer.direction[dir].weights);
    };
    if (folded) {
      const char* const form = session.target.settings.exact ? &kFoldedExactly : &kFolded;
      weights.hh = session.derive(layer, key(form), folded_size, layer.dtype,
                                  [&](Array to) { fold(dir, to); });
    }
    if (!geometry.pack_blocks) continue;
    const auto fill = [&](Array to) {
      queue.pack(recurrence, {weights.ih, weights.hh, weights.hr, to.data},
                 folded ? folded_size * size_of(layer.dtype) : 0);
    };
    const i64 words = ceil_div(geometry.fragment_bytes, sizeof(float));
    launch.work[dir].fragments =
        session.derive(layer, key(&recurrence), words, Dtype::kFloat32, fill).data;
  }
}

// Every CTA group gets its own exchange buffer, unless that is large. Then waves share one, at the
// price of a launch to zero it again.
void Pass::zero_exchange_buffer() {
  constexpr i64 kSmallBuffer = 4 << 20;
  if (!geometry.cooperative) return;
  if (!launch.exchange_buffer) {
    const bool small = groups() * geometry.exchange_bytes <= kSmallBuffer;
    buffered_groups_ = small ? groups() : min(geometry.groups_at_once, groups());
    launch.exchange_buffer =
        scratch(ceil_div(buffered_groups_ * geometry.exchange_bytes, 8), Dtype::kFloat64).data;
  }
  queue.zero(launch.exchange_buffer,
             round_up(buffered_groups_ * geometry.exchange_bytes, kAlignment));
}

void Pass::launch_persistent() const {
  Launch wave = launch;
  launch_persistent(wave);
}

void Pass::launch_persistent(Launch& wave) const {
  if (queue.is_dry_run()) return;
  // The caller handles a folded projection's h, which has another size than the kernel's.
  for (Direction& d : wave.layer.direction) {
    if (folded) d.h0 = d.h_n = d.dh0 = d.dh_n = {};
  }
  const i64 at_once = geometry.cooperative ? geometry.groups_at_once : groups();
  for (; wave.first_group < groups(); wave.first_group += at_once) {
    const i64 count = min(at_once, groups() - wave.first_group);
    if (buffered_groups_ == groups()) {
      wave.exchange_buffer =
          static_cast<char*>(launch.exchange_buffer) + wave.first_group * geometry.exchange_bytes;
    } else if (wave.first_group > 0) {
      queue.zero(wave.exchange_buffer, round_up(count * geometry.exchange_bytes, kAlignment));
    }
    queue.launch(recurrence.run,
                 {count * geometry.group_blocks, geometry.threads, geometry.shared_bytes,
                  recurrence.cluster(), geometry.cooperative},
                 &wave);
    session.has_spent_gates |= layer.gates_are_spent;
  }
}

void Pass::launch_step(const Launch& step) const {
  queue.launch(recurrence.run,
               {groups() * geometry.group_blocks, geometry.threads, geometry.shared_bytes}, &step);
  session.has_spent_gates |= layer.gates_are_spent;
}

StepGemm::StepGemm(Pass& pass, bool backward, i64 steps) : pass_(pass) {
  constexpr i64 kLeastStepsToPad = 8;
  const Layer& layer = pass.layer;
  const i64 batch = pass.sequence.batch, grain = kAlignment / size_of(layer.dtype);
  const bool pads = steps >= kLeastStepsToPad &&
                    pass.queue.goes_to_cublas(batch, pass.weight_rows, layer.output, layer.dtype);
  const i64 width = pads ? round_up(layer.output, grain) : layer.output;
  for (int dir = 0; dir < layer.directions; ++dir) {
    weights_[dir] = pass.recurrent_weights(dir, width);
  }
  // cuBLAS steps from one direction to the other by a stride, so all follow the weights' order.
  const bool swapped = layer.directions == 2 && weights_[1].first.data < weights_[0].first.data;
  const i64 size_k = backward ? pass.weight_rows : width;
  const i64 columns = backward ? width : pass.weight_rows;
  for (int index = 0; index < layer.directions; ++index) {
    const int dir = swapped ? 1 - index : index;
    if (!backward) weights_[dir] = weights_[dir].transposed();
    gemm_in_[dir] = pass.scratch_matrix(batch, size_k);
    gemm_out_[dir] = dense(pass.scratch(batch * columns, wide(layer.dtype)), batch, columns);
    pass.launch.work[dir].gemm_out = gemm_out_[dir].first;
  }
  pass.launch.gemm_in_stride = size_k;
  pass.launch.gemm_out_stride = columns;
}

Gemm StepGemm::of(int dir, const Matrix& gemm_in) const {
  return {gemm_out_[dir].some_rows(0, gemm_in.rows), gemm_in, weights_[dir]};
}

void StepGemm::run(int dir, const Matrix& gemm_in) const { pass_.queue.multiply(of(dir, gemm_in)); }

void StepGemm::run(i64 rows) const {
  if (pass_.layer.directions == 1) return run(0, gemm_in_[0].some_rows(0, rows));
  pass_.queue.multiply(of(0, gemm_in_[0].some_rows(0, rows)),
                       of(1, gemm_in_[1].some_rows(0, rows)));
}

}  // namespace lstm::cuda
