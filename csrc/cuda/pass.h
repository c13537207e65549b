// What the forward and backward passes of one layer share on the host.
#pragma once

#include <optional>

#include "cuda/session.h"

namespace lstm::cuda {

class Pass {
 protected:
  Pass(Session& session, const Layer& layer, int depth);

  // Memory that lasts for this pass.
  Array scratch(i64 elements, Dtype dtype);
  Array scratch(i64 elements) { return scratch(elements, layer_.dtype); }

  // The lines of a span, within a matrix that is indexed by the layer's lines.
  Matrix lines(Array matrix, i64 columns, i64 stride, Span span) const;
  Matrix lines(Array matrix, i64 columns, Span span) const {
    return lines(matrix, columns, columns, span);
  }
  i64 first_line(Span span) const;
  Span step_of(int side, i64 step, bool backward) const;

  Matrix input_weights(int side) const;
  Matrix recurrent_weights(int side) const;
  Matrix projection(int side) const;

  // The h that fed the steps of `span`, which may have lost a first step that only zeros fed.
  struct Fed {
    Matrix h;
    Span span;
  };
  // Finds it in y or h0 if it lies there as a matrix, and otherwise gathers it into `fed`.
  std::optional<Fed> find_fed(int side, Span span) const;
  std::vector<Fed> fed_for(Launch launch, i64 capacity);

  // These two build z: the first writes the span's W_ih x, and the second adds W_hh h.
  void take_input_product(int side) const;
  void add_recurrent_product(int side, const Fed& fed) const;

  // A support kernel with one warp for each of `steps` steps of each row.
  void launch_by_line(CUfunction function, const Launch& launch, i64 steps) const;
  void launch_step(const Launch& launch) const;
  void pack_weights();
  void launch_resident(Launch launch);
  i64 groups() const { return ceil_div(sequence_.batch, geometry_.team_rows); }

  Session& session_;
  const Layer& layer_;
  const Sequence& sequence_;
  const Recurrence& recurrence_;
  const Geometry& geometry_;
  const i64 gates_;  // 4 * hidden
  Launch launch_{};

 private:
  std::vector<Buffer> buffers_;
  Array fed_{}, wire_{};
};

}  // namespace lstm::cuda
