// The innermost loops of every GEMM: a tile of the result, summed over K in registers.
#pragma once

#include <array>

#include "cpu/packed_weights.h"

namespace lstm::cpu::INSTRUCTION_SET {

// The instruction that multiplies and adds. The first three are in the order of Encoding.
enum class Instruction { kReal, kPairs, kBytes, kDot };

template <class Real>
constexpr bool is_built(Instruction instruction) {
  if (instruction == Instruction::kPairs) return kMayPair<Real>;
  return instruction == Instruction::kReal ||
         (std::is_same_v<Real, float> && (instruction == Instruction::kBytes || kMayUseDot));
}

// The elements of a row of A that go with one row of B.
constexpr int elements_per_k(Instruction instruction) {
  return instruction == Instruction::kBytes && kSplitsSigns ? 2 : 1;
}

// AVX2's int8 sequence broadcasts two values for each row, so it takes fewer rows and more columns.
constexpr int tile_rows(Instruction instruction) {
  return kVectorBytes == 32 && instruction == Instruction::kBytes ? kTileRows / 2 : kTileRows;
}

constexpr int kMaxTileVectors = 8;

// A short tile spans several panels. That gives it enough sums to hide the latency of each, and
// several streams of weights, which memory serves faster than one.
constexpr int tile_vectors(int rows) {
  return min(kTileRows / rows * kPanelVectors, kMaxTileVectors);
}

// `signs` serves Instruction::kBytes alone.
template <Instruction Kind, class V>
INLINE V multiply_add(V sum, V a, V signs, const V* b) {
  if constexpr (Kind == Instruction::kReal) return sum + a * load_bytes<V>(b, sizeof(V));
  if constexpr (Kind == Instruction::kPairs) return add_pair_products(sum, a, *b);
  if constexpr (Kind == Instruction::kBytes) return add_byte_products(sum, a, signs, *b);
  if constexpr (Kind == Instruction::kDot) return add_dot_products(sum, a, *b);
}

// Floating-point sums restart after this much of K, which keeps the rounding error down. A cache
// block is a multiple of it, so that blocking changes no bit.
constexpr i64 kSumBlock = 256;

// C = A B or C += A B, on `count` tiles of one shape. Strides and steps are in each pointer's
// units.
template <class Real>
struct TileRun {
  const Real* a;
  i64 a_row_stride, a_k_stride;
  const Vector<Real>* b;
  i64 b_k_stride, b_panel_stride;
  Real* c;
  i64 c_row_stride;
  i64 k;
  bool accumulate;
  i64 count, a_step, b_step, c_step;  // from each tile to the next
  const char* prefetch = nullptr;     // memory that a later run needs, fetched as this one goes
  i64 prefetch_step = 0;              // for each step along K
  const RowScale* row_scales = nullptr;
  const ColumnScales* column_scales = nullptr;
};

template <class Real, int Height, int Vectors, Instruction Kind>
void multiply_tiles(const TileRun<Real>& given) {
  using V = Vector<Real>;
  constexpr bool kInteger = Kind >= Instruction::kBytes, kShort = 2 * Height <= kTileRows;
  // The longer side of the tile is the outer loop, so that only the shorter stays in registers.
  constexpr bool kByRows = Height >= Vectors || Height == 1 || Kind == Instruction::kBytes;
  TileRun<Real> run = given;
  i64 row_offsets[Height] = {};
  UNROLL for (int row = 1; row < Height; ++row) {
    row_offsets[row] = row * run.a_row_stride;
    asm("" : "+r"(row_offsets[row]));  // or clang adds the stride again for each row of each k
  }
  for (; run.count > 0;
       --run.count, run.a += run.a_step, run.b += run.b_step, run.c += run.c_step) {
    const Real* a = run.a;
    const V* b = run.b;
    const auto b_at = [&](int v) LAMBDA_INLINE {
      return b + v / kPanelVectors * run.b_panel_stride + v % kPanelVectors;
    };
    i64 left = run.k;
    do {
      const bool accumulate = run.accumulate || left < run.k;
      const i64 block = kInteger ? left : min(left, kSumBlock);
      left -= block;
      V sums[Height][Vectors] = {};
      for (i64 k = block; k > 0; --k, a += run.a_k_stride, b += run.b_k_stride) {
        if constexpr (!kShort) {
          __builtin_prefetch(run.prefetch, 0, 2);
          run.prefetch += run.prefetch_step;
        } else if constexpr (kVectorBytes == kCacheLine) {
          // A short tile of such wide vectors outruns the hardware prefetcher.
          UNROLL for (int v = 0; v < Vectors; ++v) __builtin_prefetch(b_at(v) + 16);
        }
        const auto element = [&](int row, int i)
                                 LAMBDA_INLINE { return broadcast(a[row_offsets[row] + i]); };
        constexpr int kLast = elements_per_k(Kind) - 1;
        if constexpr (kByRows) {
          UNROLL for (int row = 0; row < Height; ++row) {
            // Once for the row, since clang would load them again after each volatile asm.
            const V first = element(row, 0), last = element(row, kLast);
            UNROLL for (int v = 0; v < Vectors; ++v) {
              sums[row][v] = multiply_add<Kind>(sums[row][v], first, last, b_at(v));
            }
          }
        } else {
          UNROLL for (int v = 0; v < Vectors; ++v) {
            const V weights = in_register(load_bytes<V>(b_at(v), sizeof(V)));
            UNROLL for (int row = 0; row < Height; ++row) {
              sums[row][v] =
                  multiply_add<Kind>(sums[row][v], element(row, 0), element(row, kLast), &weights);
            }
          }
        }
      }
      if constexpr (kInteger) {
        UNROLL for (int row = 0; row < Height; ++row) {
          UNROLL for (int v = 0; v < Vectors; ++v) {
            sums[row][v] = run.column_scales[v].real(sums[row][v], run.row_scales[row]);
          }
        }
        run.row_scales += Height;
      }
      const auto write = [&](bool add) LAMBDA_INLINE {
        UNROLL for (int row = 0; row < Height; ++row) {
          UNROLL for (int v = 0; v < Vectors; ++v) {
            Real* const to = run.c + row * run.c_row_stride + v * kLanes<Real>;
            store_bytes(to, add ? load_bytes<V>(to, sizeof(V)) + sums[row][v] : sums[row][v],
                        sizeof(V));
          }
        }
      };
      accumulate ? write(true) : write(false);
    } while (left > 0);
  }
}

template <class Real, Instruction Kind, int Index>
constexpr auto tile_entry() {
  constexpr int kHeight = Index / kMaxTileVectors + 1, kVectors = Index % kMaxTileVectors + 1;
  void (*function)(const TileRun<Real>&) = nullptr;
  if constexpr (is_built<Real>(Kind) && kHeight <= tile_rows(Kind) &&
                kVectors <= tile_vectors(kHeight)) {
    function = multiply_tiles<Real, kHeight, kVectors, Kind>;
  }
  return function;
}

template <class Real, Instruction Kind, int... Index>
constexpr auto tile_table(std::integer_sequence<int, Index...>) {
  return std::array{tile_entry<Real, Kind, Index>()...};
}

template <class Real>
INLINE void run_tiles(Instruction instruction, int rows, int vectors, const TileRun<Real>& run) {
  constexpr std::make_integer_sequence<int, kTileRows * kMaxTileVectors> kShapes;
  static constexpr std::array kTables{
      tile_table<Real, Instruction::kReal>(kShapes), tile_table<Real, Instruction::kPairs>(kShapes),
      tile_table<Real, Instruction::kBytes>(kShapes), tile_table<Real, Instruction::kDot>(kShapes)};
  kTables[int(instruction)][(rows - 1) * kMaxTileVectors + vectors - 1](run);
}

}  // namespace lstm::cpu::INSTRUCTION_SET
