// What generated code is written in: the element-wise operations, and one batch row's tensors.
#pragma once

#include "cuda/kernels/primitives/math.cuh"
#include "cuda/kernels/recurrence/problem.cuh"
#include "scan/cuda/arguments.h"
#include "scan/operations.h"

namespace lstm::cuda {

constexpr bool kBackward = BACKWARD;

struct Functions : Activations<Real> {
#define UNARY(name) \
  static INLINE Real name(Real x) { return LIBRARY_FUNCTION(name)(x); }
  // clang-format off
  UNARY(floor) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p)
  UNARY(sqrt) UNARY(erf) UNARY(sin) UNARY(cos) UNARY(atan)
  // clang-format on
#undef UNARY
      static INLINE Real round(Real x) {
    return LIBRARY_FUNCTION(rint)(x);
  }
  static INLINE Real pow(Real x, Real y) { return LIBRARY_FUNCTION(pow)(x, y); }
};

using Op = scan::Operations<Functions>;

// A row of Scalar or Real elements. Null reads as zeros, and ignores what is stored.
template <class T>
struct Elements {
  T* first;

  INLINE Real operator[](int column) const { return first ? widen(*in_global(first + column)) : 0; }
  INLINE void store(int column, Real value) const {
    if (first) *in_global(first + column) = narrow<T>(value);
  }
};

// The slots as one batch row of one direction sees them.
struct RowOperands {
  const ScanArguments& arguments;
  const Sequence& sequence;
  int dir;
  i64 row;

  INLINE const Slot& slot(int index) const {
    return arguments.slots[ScanArguments::slot_index(dir, index)];
  }
  template <class T>
  INLINE Elements<T> of_token(int index, Time t) const {
    return at<T>(index, sequence.element(slot(index).strides, t, row));
  }
  // A state, a row or a vector.
  template <class T>
  INLINE Elements<T> of_origin(int index) const {
    return at<T>(index, sequence.origin(row) * slot(index).strides.row);
  }
  // Scratch, whose rows are in the order of a step's tokens.
  template <class T>
  INLINE Elements<T> of_row(int index) const {
    return at<T>(index, row * slot(index).strides.row);
  }
  INLINE Real scalar(int index) const { return arguments.scalars[index]; }
  INLINE Real keep(int column, int width) const {
    const bool* const mask = arguments.layer.direction[dir].keep;
    if (!mask) return 1;
    const bool kept = *in_global(mask + sequence.origin(row) * width + column);
    return kept ? Real(arguments.layer.keep_scale) : 0;
  }

 private:
  template <class T>
  INLINE Elements<T> at(int index, i64 element) const {
    T* const data = static_cast<T*>(slot(index).data);
    return {data ? data + element : nullptr};
  }
};

}  // namespace lstm::cuda
