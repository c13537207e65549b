// Views of device memory, as the host's copies and GEMMs take them.
#pragma once

#include <cstdint>

#include "layer.h"

namespace lstm::cuda {

// Vector access, and cuBLAS's fast kernels, need rows to start at multiples of this many bytes.
constexpr i64 kAlignment = 16;

inline i64 address_of(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

// Row-major.
struct Matrix {
  Array first;
  i64 rows, columns, stride;
  bool is_transposed = false;

  Matrix transposed() const { return {first, columns, rows, stride, !is_transposed}; }
  // These two must not be used on a transposed matrix.
  Matrix some_rows(i64 begin, i64 count) const {
    return {first + begin * stride, count, columns, stride};
  }
  Matrix some_columns(i64 begin, i64 count) const { return {first + begin, rows, count, stride}; }
};

inline Matrix dense(Array first, i64 rows, i64 columns) { return {first, rows, columns, columns}; }

// What a copy reads: a matrix, or tokens that come `batch` to a step, with a stride between steps.
struct Source {
  Source(const Matrix& matrix) : matrix(matrix), batch(max(1, matrix.rows)) {}

  Matrix matrix;  // null for zeros
  i64 batch, step_stride = 0;
  const i64* lengths = nullptr;  // if given, the padding is read as zeros
  Time first_step = 0;
  const bool* mask = nullptr;
  double scale = 1;
};

// A superset of the bytes that a job reads or writes.
class Extent {
 public:
  Extent() = default;
  Extent(const void* first, i64 bytes)
      : begin_(address_of(first)), end_(begin_ + bytes), row_(bytes), stride_(bytes) {}
  Extent(const Matrix& matrix) {
    const Matrix m = matrix.is_transposed ? matrix.transposed() : matrix;
    if (!m.first || !m.rows) return;
    begin_ = address_of(m.first.data);
    row_ = m.columns * size_of(m.first.dtype);
    stride_ = m.stride * size_of(m.first.dtype);
    end_ = begin_ + (m.rows - 1) * stride_ + row_;
  }

  bool overlaps(const Extent& other) const {
    if (!begin_ || !other.begin_ || end_ <= other.begin_ || other.end_ <= begin_) return false;
    if (stride_ != other.stride_ || stride_ == 0) return true;
    // Different columns of one matrix interleave without meeting.
    const i64 offset = ((other.begin_ - begin_) % stride_ + stride_) % stride_;
    return offset < row_ || offset + other.row_ > stride_;
  }

 private:
  i64 begin_ = 0, end_ = 0, row_ = 0, stride_ = 0;
};

}  // namespace lstm::cuda
