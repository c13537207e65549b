// Where a batch's steps lie, how long its rows are and where they reset. Strides, packing,
// lengths, resets and reverse are all expressed here, for every CPU and GPU kernel.
#pragma once

#include "portable.h"

namespace lstm {

// Steps are counted in 32 bits, which shortens the GPU's time loops. Tokens and rows are not.
using Time = int;
constexpr Time kMostSteps = 1 << 30;

// Of a caller's tensor, in elements. Its last axis is dense. Packed input has no step stride.
struct Strides {
  i64 step, row;
};

// Inputs, outputs and saved state are matrices with one token for each stored (step, batch row).
struct Sequence {
  i64 steps, batch, tokens;
  const i64* order;    // packed only, and null if it was sorted: each row's origin
  const i64* offsets;  // packed only: the first token of each step, then `tokens`
  const i64* lengths;  // null if every row is `steps` long; never null if packed
  const bool* resets;
  i64 reset_step_stride, reset_row_stride;

  INLINE i64 token(Time t, i64 row) const { return (offsets ? offsets[t] : t * batch) + row; }
  INLINE i64 element(const Strides& strides, Time t, i64 row) const {
    return offsets ? (offsets[t] + row) * strides.row : t * strides.step + row * strides.row;
  }
  // A row's index before packing sorted it. It is clamped because the host cannot check a table
  // that lies on the GPU, and the device-side check may run later.
  INLINE i64 origin(i64 row) const { return order ? max(0, min(order[row], batch - 1)) : row; }
  INLINE Time length(i64 row) const { return lengths ? max(0, min(lengths[row], steps)) : steps; }
  // Padding has tokens, which outputs fill with zeros. A packed batch has none.
  INLINE bool has_padding() const { return lengths && !offsets; }
};

// One batch row as one direction walks it. Outside its length a row keeps its state.
struct Track {
  i64 row;
  Time length;
  bool reverse;

  INLINE bool active(Time t) const { return t < length; }
  INLINE Time first() const { return reverse ? length - 1 : 0; }
  INLINE Time last() const { return reverse ? 0 : length - 1; }
  INLINE Time before(Time t) const { return reverse ? t + 1 : t - 1; }
  INLINE Time after(Time t) const { return reverse ? t - 1 : t + 1; }

  // Whether the state is zeroed on entering step t. resets[t] marks the boundary between t - 1 and
  // t, which the reverse direction crosses on entering t - 1.
  INLINE bool is_reset(const Sequence& sequence, Time t) const {
    const Time marked = reverse ? t + 1 : t;
    return sequence.resets && t >= 0 && marked < length &&
           sequence.resets[marked * sequence.reset_step_stride +
                           sequence.origin(row) * sequence.reset_row_stride];
  }
};

}  // namespace lstm
