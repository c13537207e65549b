// The products of a backward pass that need no recurrence: dx, the weights' gradients, and the
// gates where they are recomputed. They go by chunks of time, which are the spans of the launch.
#pragma once

#include "cuda/pass.h"

namespace lstm::cuda {

class Gradients {
 public:
  // A chunk has at most `capacity` lines.
  Gradients(Pass& pass, i64 capacity, i64 chunks);

  // The span's lines of the h that fed a direction. Null if no product needs them.
  Matrix fed(int side) const;

  // Queues the copies of x that the chunk needs.
  void open_chunk();
  // From x and fed, into Work::z.
  void recompute_gates() const;
  void take();

 private:
  bool wanted(Array Weights::* field) const;
  bool reads_x() const { return recompute_ || wanted(&Weights::ih); }
  bool pays_to_share_product() const;
  void lay_out_operands();
  void derive_weights();

  Span span(int side) const { return pass_.launch.work[side].span; }
  Matrix columns_of(const Matrix& window, int side, i64 begin, i64 count) const;
  Matrix x(int side) const;
  // A direction's fed and x, side by side.
  Matrix operands(int side) const;
  Matrix gate_lines(Array matrix, int side, i64 columns) const;

  void take_shared_products();
  void take_separate_products(int side);
  void take_dx();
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
  i64 x_width_, fed_width_;
  bool shares_product_;  // between W_ih and W_hh
  // [capacity, columns]. With a shared product both are one matrix: fed, x, any staggered x, fed.
  Matrix fed_window_{}, x_window_{};
  Matrix padded_dx_{};
  i64 fed_column_[2] = {}, x_column_[2] = {};
  int dx_sides_ = 1;  // that one product serves
  Matrix input_weights_[2] = {}, recurrent_weights_[2] = {}, both_weights_[2] = {};
  std::vector<Matrix> totals_;
  size_t next_total_ = 0;
  i64 chunk_ = -1;
};

}  // namespace lstm::cuda
