// What the forward and backward passes of one layer share on the host.
#pragma once

#include "cuda/session.h"

namespace lstm::cuda {

// Neighbouring directions that one GEMM serves.
struct Directions {
  int first, count;
};

// A range of z's columns, and the rows of W_hh that feed them.
struct Run {
  i64 gate, block, size;
};

class Pass {
 public:
  Pass(Session& session, const Layer& layer, int layer_index);

  // Memory that lasts for this layer.
  Array scratch(i64 elements, Dtype dtype) const { return session.arena.take(elements, dtype); }
  Matrix scratch_matrix(i64 rows, i64 columns) const {
    return dense(scratch(rows * columns, layer.dtype), rows, columns);
  }

  // Memory for a GEMM's operands. It comes from `spare` if that has room.
  Array brief_scratch(i64 elements);
  bool has_spare(i64 elements) const;

  // Tokens.

  i64 first_token(Span span) const { return token_of(span.begin); }
  i64 count_tokens(Span span) const { return token_of(span.end) - token_of(span.begin); }
  Span step_of(int dir, i64 step, bool backward) const;
  // The tokens of a span, within a matrix that is indexed by the layer's tokens.
  Matrix tokens(Array matrix, i64 columns, i64 stride, Span span) const;
  // The address of token 0 in such a matrix, if `window` holds the span's tokens of it.
  Array origin_of(const Matrix& window, Span span) const {
    return window.first + -first_token(span) * window.stride;
  }
  // The tokens of a caller's tensor, for a copy, and as a matrix if its strides make it one.
  Source tokens_of(Array tensor, const Strides& strides, i64 columns, Span span) const;
  std::optional<Matrix> matrix_of(Array tensor, const Strides& strides, i64 columns,
                                  Span span) const;
  // Whether every step's h_prev is simply the previous step's y, or h0 as it is.
  bool is_plain() const {
    return !sequence.lengths && !sequence.resets && !layer.direction[0].keep;
  }

  // Weights, with `width` columns. They are copied if they must be padded, or directions joined.

  // The width to pad these columns to, for a GEMM of this many tokens.
  i64 width_for(i64 columns, i64 tokens) const;
  // Whether a copy of both directions' W_ih costs less than a GEMM for each.
  bool joins_directions() const;
  // The result's rows match the columns of z.
  Matrix input_weights(Directions dirs, i64 width);
  Matrix recurrent_weights(int dir, i64 width) const;
  Matrix projection(int dir) const;
  std::vector<Run> recurrent_runs() const;

  // Launches.

  void gather(CUfunction function, const Launch& of, i64 first_step, i64 steps,
              i64 width = 0) const;
  // Queues the packing, for a persistent kernel.
  void pack_weights();
  // Queues the zeroing of the exchange buffer, which must precede launch_persistent.
  void zero_exchange_buffer();
  void launch_persistent() const;
  // The same with a copy of `launch`, which may be the start of a longer kernel argument.
  void launch_persistent(Launch& wave) const;
  void launch_step(const Launch& step) const;
  i64 batch_slices() const { return ceil_div(sequence.batch, geometry.group_rows); }

  Session& session;
  Queue& queue;
  const Layer& layer;
  const Sequence& sequence;
  const Recurrence& recurrence;
  const Geometry& geometry;
  const i64 gates;        // 4 * hidden
  const i64 weight_rows;  // of W_ih and W_hh
  const bool folded;      // whether the kernel sees a projection only as part of W_hh
  Launch launch{};
  Matrix spare{};  // memory that brief_scratch may borrow, since it is written only later

 private:
  i64 token_of(i64 t) const {
    return session.host_offsets ? session.host_offsets[t] : t * sequence.batch;
  }
  void fold(int dir, Array to) const;
  i64 groups() const { return batch_slices() * layer.directions; }

  i64 buffered_groups_ = 0;  // CTA groups that have their own part of the exchange buffer
};

// The GEMM with W_hh that goes between two launches of a stepwise kernel.
class StepGemm {
 public:
  // Points the launch at its memory.
  StepGemm(Pass& pass, bool backward, i64 steps);

  // The buffer in which a kernel may leave the GEMM's left operand.
  const Matrix& gemm_in(int dir) const { return gemm_in_[dir]; }
  // Multiplies the first `rows` of every direction's operand buffer, in one call.
  void run(i64 rows) const;
  // Multiplies one direction's operand, wherever it lies.
  void run(int dir, const Matrix& gemm_in) const;

 private:
  Gemm of(int dir, const Matrix& gemm_in) const;

  const Pass& pass_;
  Matrix weights_[2], gemm_in_[2], gemm_out_[2];
};

}  // namespace lstm::cuda
