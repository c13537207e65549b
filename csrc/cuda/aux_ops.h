// Auxiliary operations and small GEMMs, which share a launch and run in any order within it.
#pragma once

#include "layer.h"

namespace lstm::cuda {

constexpr int kAuxThreads = 512, kAuxWarps = kAuxThreads / 32;

// Copies a matrix, converts it to the tensors' dtype, and pads its rows with zeros to `width`.
struct MatrixCopy {
  static constexpr int kWarpTokens = 4;  // in flight at once

  Array from;  // null for zeros
  void* to;
  i64 tokens, batch;  // token t * batch + row is read by `from_strides`
  int columns, width;
  Strides from_strides;
  i64 to_stride;
  const i64* lengths;  // if given, a row's steps from first_step + t = length on are zeros
  const bool* mask;    // [tokens, columns]; if given, elements are zeroed or multiplied by `scale`
  double scale;
  Time first_step;
  int lane_columns;  // 1, or 16 bytes of them

  INLINE i64 segments() const { return ceil_div(width, 32 * lane_columns); }
  INLINE i64 warps() const { return ceil_div(tokens, kWarpTokens) * segments(); }
};

// Adds up the rows of a wide-typed matrix in a fixed order.
struct Sum {
  static constexpr int kBlockColumns = 16;

  Array from, to[2];
  i64 rows, columns, stride;
};

struct Zero {
  static constexpr int kBlockBytes = 4 * 16 * kAuxThreads;

  void* to;
  i64 bytes;  // a multiple of 16
};

// Stops the device unless `order` holds each of 0 .. count - 1 once.
struct PermutationCheck {
  const i64* order;
  i64* inverse;  // scratch
  i64 count;
};

struct AuxOp {
  enum class Kind { kCopy, kSum, kZero, kCheck } kind;
  int blocks;
  union {
    MatrixCopy copy;
    Sum sum;
    Zero zero;
    PermutationCheck check;
  };
};

struct AuxOps {
  static constexpr int kCapacity = 16;
  i64 count;
  AuxOp list[kCapacity];
};

// c = a * b or c += a * b, on CUDA cores. It spares the host a call to cuBLAS.
struct SmallGemm {
  static constexpr int kTileRows = 8, kTileColumns = 32, kRoundBytes = 64;

  Array c;
  const void *a, *b;
  i64 rows, columns, size_k;
  i64 c_stride, a_stride, b_stride;
  bool a_transposed, b_transposed, add;
  int split_k;  // warps that share a tile
  int blocks;

  INLINE i64 row_tiles() const { return ceil_div(rows, kTileRows); }
  INLINE i64 tiles() const { return row_tiles() * ceil_div(columns, kTileColumns); }
};

struct SmallGemms {
  static constexpr int kCapacity = 8;
  i64 count;
  SmallGemm list[kCapacity];
  AuxOps aux_ops;
};

// A host table is passed as kernel arguments, which neither waits for the stream nor breaks a
// graph.
struct TablePiece {
  static constexpr int kCapacity = 500;
  i64* destination;
  i64 count, base;
  int above_base[kCapacity];
};

}  // namespace lstm::cuda
