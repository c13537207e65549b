// The GEMMs of a backward pass that need no recurrence: dx, the weights' gradients, and the gates
// where they are recomputed. They go by chunks of time, which are the spans of the launch.
#pragma once

#include "cuda/pass.h"

namespace lstm::cuda {

class Gradients {
 public:
  // A chunk has at most `capacity` tokens.
  Gradients(Pass& pass, i64 capacity, i64 chunks);

  // A direction's h_prev for the span's tokens. Null if no GEMM needs it.
  Matrix h_prev(int dir) const;

  // Queues the copies of x that the chunk needs.
  void open_chunk();
  // Computes the gates from x and h_prev, into Work::z.
  void recompute_gates() const;
  // Queues the chunk's GEMMs for dx and the weights' gradients.
  void run();

 private:
  bool wanted(Array Weights::* field) const;
  bool reads_x() const { return recompute_ || wanted(&Weights::ih); }
  bool pays_to_share_gemm() const;
  void lay_out_operands();
  void derive_weights();

  Span span(int dir) const { return pass_.launch.work[dir].span; }
  Matrix columns_of(const Matrix& window, int dir, i64 begin, i64 count) const;
  Matrix x(int dir) const;
  // A direction's h_prev and x, side by side.
  Matrix operands(int dir) const;
  Matrix gate_tokens(Array matrix, int dir, i64 columns) const;

  void run_shared_gemms();
  void run_separate_gemms(int dir);
  void compute_dx();
  // The sum over the chunks so far of dz^T operand. It goes straight to `gradient`, which has
  // `width` columns, if it can.
  Matrix total(const Matrix& dz, const Matrix& operand, Array gradient = {}, i64 width = 0);
  // After the last chunk, copies the first `width` columns of a total to where they belong.
  void deliver(const Matrix& total, Array gradient, i64 width) const;

  Pass& pass_;
  const Layer& layer_;
  const i64 capacity_, chunks_;
  const bool recompute_;
  // Whether the directions are at different steps, and so get their shares of dx at different
  // times.
  const bool staggered_;
  i64 x_width_, h_prev_width_;
  bool shares_gemm_;  // between W_ih and W_hh
  // [capacity, columns]. With a shared GEMM both are one matrix, whose columns are the first
  // direction's h_prev, x, a second x if staggered, and the second direction's h_prev.
  Matrix h_prev_window_{}, x_window_{};
  Matrix padded_dx_{};
  i64 h_prev_column_[2] = {}, x_column_[2] = {};
  int dx_directions_ = 1;  // the directions that one GEMM serves
  Matrix input_weights_[2] = {}, recurrent_weights_[2] = {}, both_weights_[2] = {};
  std::vector<Matrix> totals_;
  size_t next_total_ = 0;
  i64 chunk_ = -1;
};

}  // namespace lstm::cuda
