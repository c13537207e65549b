#include "cuda/gradients.h"

namespace lstm::cuda {

Gradients::Gradients(Pass& pass, i64 capacity, i64 chunks)
    : pass_(pass),
      layer_(pass.layer),
      capacity_(capacity),
      chunks_(chunks),
      recompute_(!layer_.direction[0].gates),
      staggered_(chunks > 1 && layer_.directions == 2),
      x_width_(pass.width_for(layer_.input, capacity)),
      h_prev_width_(pass.width_for(layer_.output, capacity)),
      shares_gemm_(pays_to_share_gemm()) {
  lay_out_operands();
  derive_weights();
}

bool Gradients::wanted(Array Weights::* field) const {
  return layer_.direction[0].gradients.*field || layer_.direction[1].gradients.*field;
}

// One GEMM for both weights saves a call, and a pass over dz, which is what bounds a narrow one.
// It costs a copy of x and one of the result, unless padding takes those anyway.
bool Gradients::pays_to_share_gemm() const {
  constexpr i64 kWidestBoundByMemory = 256;
  const i64 input = layer_.input, output = layer_.output, gates = pass_.gates;
  const bool has_both = recompute_ || (wanted(&Weights::ih) && wanted(&Weights::hh));
  if (!has_both || layer_.normalized() ||
      !pass_.queue.goes_to_cublas(gates, max(input, output), capacity_, layer_.dtype)) {
    return false;
  }
  const i64 copied_x = x_width_ == input ? capacity_ * input : 0;
  const i64 copied_columns =
      (x_width_ == input ? input : 0) + (h_prev_width_ == output ? output : 0);
  const i64 cost = 2 * (copied_x + layer_.directions * gates * copied_columns);
  // Recomputing the gates in two GEMMs also reads and writes them once more.
  const i64 passes = (min(input, output) <= kWidestBoundByMemory) + 2 * recompute_;
  const i64 call = pass_.session.target.settings.call_bytes / size_of(layer_.dtype);
  return cost <= layer_.directions * (call + passes * capacity_ * gates);
}

void Gradients::lay_out_operands() {
  const i64 xs = staggered_ ? 2 : 1;
  if (shares_gemm_) {
    const i64 grain = kAlignment / size_of(layer_.dtype);
    x_width_ = round_up(x_width_, grain);
    h_prev_width_ = round_up(h_prev_width_, grain);
    h_prev_window_ = x_window_ =
        pass_.scratch_matrix(capacity_, layer_.directions * h_prev_width_ + xs * x_width_);
    x_column_[0] = h_prev_width_;
    x_column_[1] = h_prev_width_ + (xs - 1) * x_width_;
    h_prev_column_[1] = x_column_[1] + x_width_;
    return;
  }
  if (recompute_ || wanted(&Weights::hh)) {
    h_prev_window_ = pass_.scratch_matrix(capacity_, layer_.directions * h_prev_width_);
    h_prev_column_[1] = h_prev_width_;
  }
  // The padding's dz is zero, but zero times a NaN in its x is not.
  const bool must_copy = pass_.sequence.has_padding() ||
                         !pass_.matrix_of(layer_.x, layer_.x_strides, layer_.input, span(0));
  const bool padded = x_width_ != layer_.input;
  if (reads_x() ? !padded && !must_copy : !padded || !layer_.dx) return;
  // dx is computed last, so until then its memory is free. Small GEMMs all run at once, though.
  const bool uses_dx = layer_.dx && chunks_ == 1 && !padded &&
                       pass_.queue.goes_to_cublas(capacity_, x_width_, pass_.gates, layer_.dtype);
  x_window_ = uses_dx ? dense(layer_.dx, capacity_, x_width_)
                      : pass_.scratch_matrix(capacity_, xs * x_width_);
  x_column_[1] = (xs - 1) * x_width_;
}

void Gradients::derive_weights() {
  // Zero weights, for a gate that one GEMM does not feed, would turn an infinite x into NaN.
  const bool stacks = recompute_ && shares_gemm_ && sums_gemms(layer_.kind);
  const bool apart = recompute_ && !stacks;
  dx_directions_ = !staggered_ && !recompute_ && pass_.joins_directions() ? 2 : 1;
  for (int dir = 0; dir < layer_.directions; ++dir) {
    const Weights& weights = layer_.direction[dir].weights;
    if (stacks) {
      const Matrix& both = both_weights_[dir] =
          pass_.scratch_matrix(pass_.gates, h_prev_width_ + x_width_);
      const i64 first = min(h_prev_column_[dir], x_column_[dir]);
      input_weights_[dir] = both.some_columns(x_column_[dir] - first, x_width_);
      pass_.queue.copy(input_weights_[dir], dense(weights.ih, pass_.gates, layer_.input));
      pass_.queue.copy(both.some_columns(h_prev_column_[dir] - first, h_prev_width_),
                       dense(weights.hh, pass_.gates, layer_.output));
    } else if ((layer_.dx || apart) && dir % dx_directions_ == 0) {
      // A shared GEMM's x is padded whatever its size, which is no reason to pad dx.
      const i64 width = apart ? x_width_ : pass_.width_for(layer_.input, capacity_);
      input_weights_[dir] = pass_.input_weights({dir, dx_directions_}, width);
    }
    if (apart) recurrent_weights_[dir] = pass_.recurrent_weights(dir, h_prev_width_);
  }
}

Matrix Gradients::columns_of(const Matrix& window, int dir, i64 begin, i64 count) const {
  return window.some_columns(begin, count).some_rows(0, pass_.count_tokens(span(dir)));
}

Matrix Gradients::h_prev(int dir) const {
  return columns_of(h_prev_window_, dir, h_prev_column_[dir], h_prev_width_);
}

Matrix Gradients::x(int dir) const {
  return x_window_.first ? columns_of(x_window_, dir, x_column_[dir], x_width_)
                         : *pass_.matrix_of(layer_.x, layer_.x_strides, layer_.input, span(dir));
}

Matrix Gradients::operands(int dir) const {
  return columns_of(x_window_, dir, min(h_prev_column_[dir], x_column_[dir]),
                    h_prev_width_ + x_width_);
}

Matrix Gradients::gate_tokens(Array matrix, int dir, i64 columns) const {
  return pass_.tokens(matrix, columns, pass_.launch.z_stride, span(dir));
}

void Gradients::open_chunk() {
  next_total_ = 0;
  if (++chunk_ == 0 && staggered_) {
    pass_.queue.copy(dense(layer_.dx, pass_.sequence.tokens, layer_.input), Matrix{});
  }
  if (!x_window_.first || !reads_x()) return;
  for (int dir = 0; dir < (staggered_ ? 2 : 1); ++dir) {
    Source source = pass_.tokens_of(layer_.x, layer_.x_strides, layer_.input, span(dir));
    if (pass_.sequence.has_padding()) source.lengths = pass_.sequence.lengths;
    pass_.queue.copy(x(dir), source);
  }
}

void Gradients::recompute_gates() const {
  Queue& queue = pass_.queue;
  for (int dir = 0; dir < layer_.directions; ++dir) {
    const Work& work = pass_.launch.work[dir];
    const Matrix z = gate_tokens(work.z, dir, layer_.gate_width());
    if (both_weights_[dir].first) {
      queue.multiply({z, operands(dir), both_weights_[dir].transposed()});
      continue;
    }
    queue.multiply(
        {z.some_columns(0, pass_.weight_rows), x(dir), input_weights_[dir].transposed()});
    for (const Run& run : pass_.recurrent_runs()) {
      const bool add = run.gate < pass_.weight_rows;
      queue.multiply({z.some_columns(run.gate, run.size), h_prev(dir),
                      recurrent_weights_[dir].some_rows(run.block, run.size).transposed(), add});
    }
  }
}

void Gradients::run() {
  if (shares_gemm_ && (wanted(&Weights::ih) || wanted(&Weights::hh))) run_shared_gemms();
  for (int dir = 0; dir < layer_.directions; ++dir) {
    if (!shares_gemm_) run_separate_gemms(dir);
    const Work& work = pass_.launch.work[dir];
    if (const Array hr = layer_.direction[dir].gradients.hr) {
      const Matrix dh = pass_.tokens(work.total_dh, layer_.output, layer_.output, work.span);
      const Matrix h = pass_.tokens(work.h, layer_.hidden, pass_.launch.h_stride, work.span);
      deliver(total(dh, h, hr, layer_.hidden), hr, layer_.hidden);
    }
  }
  if (layer_.dx) compute_dx();
}

// One GEMM for both directions also multiplies each one's dz by the other's h, which is wasted.
// That is worth it while it takes less time than a call to cuBLAS.
void Gradients::run_shared_gemms() {
  constexpr i64 kOperationsPerByte = 200;
  const i64 gates = pass_.gates, wasted = 2 * 2 * capacity_ * gates * h_prev_width_;
  const bool at_once = layer_.directions == 2 && !staggered_ &&
                       wasted <= kOperationsPerByte * pass_.session.target.settings.call_bytes;
  const auto dz = [&](int dir, i64 columns) {
    return gate_tokens(pass_.launch.work[dir].dz, dir, columns);
  };
  const Matrix both =
      at_once ? total(dz(0, 2 * gates), columns_of(x_window_, 0, 0, x_window_.columns)) : Matrix{};
  for (int dir = 0; dir < layer_.directions; ++dir) {
    const Weights& gradients = layer_.direction[dir].gradients;
    const Matrix own =
        at_once ? both.some_rows(dir * gates, gates) : total(dz(dir, gates), operands(dir));
    const i64 first = at_once ? 0 : min(h_prev_column_[dir], x_column_[dir]);
    deliver(own.some_rows(0, pass_.weight_rows).some_columns(x_column_[dir] - first, x_width_),
            gradients.ih, layer_.input);
    for (const Run& run : pass_.recurrent_runs()) {
      deliver(own.some_rows(run.gate, run.size)
                  .some_columns(h_prev_column_[dir] - first, h_prev_width_),
              gradients.hh + run.block * layer_.output, layer_.output);
    }
  }
}

void Gradients::run_separate_gemms(int dir) {
  const Weights& gradients = layer_.direction[dir].gradients;
  const Work& work = pass_.launch.work[dir];
  if (gradients.ih) {
    const Matrix dz = gate_tokens(work.dz, dir, pass_.weight_rows);
    deliver(total(dz, x(dir), gradients.ih, layer_.input), gradients.ih, layer_.input);
  }
  if (!gradients.hh) return;
  const Matrix dz = gate_tokens(work.dz, dir, layer_.gate_width());
  for (const Run& run : pass_.recurrent_runs()) {
    const Array hh = gradients.hh + run.block * layer_.output;
    deliver(total(dz.some_columns(run.gate, run.size), h_prev(dir), hh, layer_.output), hh,
            layer_.output);
  }
}

// A padded dx takes the place of the padded x, unless the next chunk's x would have to wait for it.
void Gradients::compute_dx() {
  const bool padded = input_weights_[0].columns != layer_.input && !staggered_;
  if (padded && chunk_ == 0) {
    padded_dx_ = chunks_ == 1 ? x(0) : pass_.scratch_matrix(capacity_, x_width_);
  }
  const auto dx = [&](int dir) {
    return pass_.tokens(layer_.dx, layer_.input, layer_.input, span(dir));
  };
  for (int dir = 0; dir < layer_.directions; dir += dx_directions_) {
    const Matrix to = padded ? columns_of(padded_dx_, dir, 0, x_width_) : dx(dir);
    const Matrix weights = input_weights_[dir].some_columns(0, to.columns);
    pass_.queue.multiply({to, gate_tokens(pass_.launch.work[dir].dz, dir, weights.rows), weights,
                          dir > 0 || staggered_});
  }
  if (padded) pass_.queue.copy(dx(0), columns_of(padded_dx_, 0, 0, layer_.input));
}

Matrix Gradients::total(const Matrix& dz, const Matrix& operand, Array gradient, i64 width) {
  if (chunk_ == 0) {
    // Sixteen bits would lose too much in a sum over chunks.
    const Dtype dtype = chunks_ > 1 ? wide(layer_.dtype) : layer_.dtype;
    const bool direct = gradient && width == operand.columns && dtype == layer_.dtype;
    totals_.push_back(dense(direct ? gradient : pass_.scratch(dz.columns * operand.columns, dtype),
                            dz.columns, operand.columns));
  }
  pass_.queue.multiply({totals_[next_total_], dz.transposed(), operand, chunk_ > 0});
  return totals_[next_total_++];
}

void Gradients::deliver(const Matrix& total, Array gradient, i64 width) const {
  if (chunk_ + 1 < chunks_ || total.first.data == gradient.data) return;
  pass_.queue.copy(dense(gradient, total.rows, width), total.some_columns(0, width));
}

}  // namespace lstm::cuda
