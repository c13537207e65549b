// What the forward and backward passes of one layer share on the host.
#pragma once

#include "cuda/session.h"

namespace lstm::cuda {

// Neighbouring directions that one product serves.
struct Sides {
  int first, count;
};

// Neighbouring columns of z, and the rows of W_hh that feed them.
struct Run {
  i64 gate, block, size;
};

class Pass {
 public:
  Pass(Session& session, const Layer& layer, int depth);

  // Memory that lasts for this layer.
  Array scratch(i64 elements, Dtype dtype) const { return session.arena.take(elements, dtype); }
  Matrix scratch_matrix(i64 rows, i64 columns) const {
    return dense(scratch(rows * columns, layer.dtype), rows, columns);
  }

  // For operands of a product. It comes from `spare` if that has room.
  Array brief_scratch(i64 elements);
  bool has_spare(i64 elements) const;

  // Lines.

  i64 first_line(Span span) const { return line_of(span.begin); }
  i64 count_lines(Span span) const { return line_of(span.end) - line_of(span.begin); }
  Span step_of(int side, i64 step, bool backward) const;
  // The lines of a span, within a matrix that is indexed by the layer's lines.
  Matrix lines(Array matrix, i64 columns, i64 stride, Span span) const;
  // What such a matrix would start at, if `window` held the span's lines of it.
  Array origin_of(const Matrix& window, Span span) const {
    return window.first + -first_line(span) * window.stride;
  }
  // The lines of a caller's tensor, for a copy, and as a matrix if its strides make it one.
  Source lines_of(Array tensor, const Strides& strides, i64 columns, Span span) const;
  std::optional<Matrix> matrix_of(Array tensor, const Strides& strides, i64 columns,
                                  Span span) const;
  // Whether every row simply follows its own last step, or h0 as it lies.
  bool is_plain() const {
    return !sequence.lengths && !sequence.resets && !layer.direction[0].keep;
  }

  // Weights, with `width` columns. They are copied if that, or the directions, take it.

  // A product of this many lines with weights of these columns should pad them to this width.
  i64 width_for(i64 columns, i64 lines) const;
  // Whether a copy of both directions' W_ih costs less than a product for each.
  bool joins_directions() const;
  // Its rows match the columns of z.
  Matrix input_weights(Sides sides, i64 width);
  Matrix recurrent_weights(int side, i64 width) const;
  Matrix projection(int side) const;
  std::vector<Run> recurrent_runs() const;

  // Launches.

  void gather(CUfunction function, const Launch& of, i64 first_step, i64 steps,
              i64 width = 0) const;
  // Queues the packing, for a resident kernel.
  void pack_weights();
  // Queues the zeroing that launch_resident needs before it.
  void open_wire();
  void launch_resident() const;
  void launch_step(const Launch& step) const;
  i64 groups() const { return ceil_div(sequence.batch, geometry.team_rows); }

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
  Matrix spare{};  // one row of memory that will be written only after those products

 private:
  i64 line_of(i64 t) const {
    return session.host_offsets ? session.host_offsets[t] : t * sequence.batch;
  }
  void fold(int side, Array to) const;
  i64 teams() const { return groups() * layer.directions; }

  i64 wired_teams_ = 0;  // that have a part of the wire to themselves
};

// The product with W_hh that goes between two launches of a stepwise kernel.
class StepProduct {
 public:
  // Points the launch at its memory.
  StepProduct(Pass& pass, bool backward, i64 steps);

  // Where a kernel may leave the left factor.
  const Matrix& factor(int side) const { return factors_[side]; }
  // Of the factors' first rows, in one call.
  void take(i64 rows) const;
  // Of one direction's factor, wherever it lies.
  void take(int side, const Matrix& factor) const;

 private:
  Multiplication of(int side, const Matrix& factor) const;

  const Pass& pass_;
  Matrix weights_[2], factors_[2], results_[2];
};

}  // namespace lstm::cuda
