// The GEMM of a weight's gradient, dz^T x, whose K runs over tokens.
#pragma once

#include "cpu/microkernel.h"
#include "cpu/thread_group.h"
#include "system.h"

namespace lstm::cpu::INSTRUCTION_SET {

// The operands are packed first, since along K each jumps a whole row of its matrix.
template <class Real>
class GradientGemm {
 public:
  // `max_columns` bounds the width of x.
  GradientGemm(ThreadGroup& threads, Dtype dtype, i64 max_tokens, i64 max_columns)
      : threads_(threads),
        pairs_(multiplies_pairs(dtype)),
        panels_(round_up(vectors_for<Real>(max_columns), kPanelVectors) * max_tokens *
                kVectorBytes),
        tiles_(threads.size(), kGroupTiles * tile_stride(max_tokens)) {}

  // out = dz^T x, or out += it. `out` is dense, with `rows` x `columns` elements.
  void multiply(Rows<Real> dz, i64 rows, Rows<Real> x, i64 columns, i64 tokens, Real* out,
                bool accumulate) {
    const i64 k = pairs_ ? ceil_div(tokens, 2) : tokens, vectors = vectors_for<Real>(columns);
    const Panels<Real> b{static_cast<V*>(panels_.data()), k, vectors, kPanelVectors,
                         k * kPanelVectors};
    threads_.parallel_for(k, 4 * tokens * vectors, [&](i64 begin, i64 end) {
      pack_panels(b, x, columns, tokens, begin, end);
    });
    threads_.parallel_slices(
        ceil_div(rows, kTileRows), rows * vectors * (k + 1), [&](int slice, i64 begin, i64 end) {
          const Job job{dz, b, tokens, out, columns, accumulate, tiles_.scalars(slice)};
          // A band is as many panels as stay in the L2 cache while all the tiles of dz pass over
          // them.
          const i64 bands = ceil_div(
              b.count(), max(1, system::cpu().l2_bytes / 2 / (b.panel_stride * kVectorBytes)));
          for (i64 band = 0; band < bands; ++band) {
            for (i64 tile = begin; tile < end; tile += kGroupTiles) {
              multiply_group(job, tile * kTileRows,
                             min(min(tile + kGroupTiles, end) * kTileRows, rows),
                             b.count() * band / bands, b.count() * (band + 1) / bands);
            }
          }
        });
  }

 private:
  using V = Vector<Real>;
  static constexpr i64 kPanelColumns = kPanelVectors * kLanes<Real>;
  static constexpr i64 kGroupTiles = 8;  // packed together, so as to use whole cache lines of dz

  struct Job {
    Rows<Real> dz;
    Panels<Real> x;
    i64 tokens;
    Real* out;
    i64 columns;
    bool accumulate;
    Real* tiles;
  };

  // Rows [top, bottom) and panels [begin, end) of the result.
  void multiply_group(const Job& job, i64 top, i64 bottom, i64 begin, i64 end) const {
    // Packing dz pays only if each tile is then used for several panels.
    const bool packs = pairs_ || end - begin > 4;
    if (packs) pack_tiles(job.tiles, job.dz, top, bottom - top, job.tokens);
    TileRun<Real> run{};
    run.a_row_stride = 1, run.a_k_stride = packs ? kTileRows : job.dz.stride * kLanes<Real>;
    run.b = job.x.data + begin * job.x.panel_stride;
    run.b_k_stride = job.x.k_stride, run.b_step = job.x.panel_stride;
    run.c_row_stride = job.columns, run.c_step = kPanelColumns;
    run.k = job.x.k, run.accumulate = job.accumulate;
    const i64 first = begin * kPanelColumns, width = min(job.columns, end * kPanelColumns) - first;
    for (i64 row = top; row < bottom; row += kTileRows) {
      run.a = packs ? job.tiles + (row - top) / kTileRows * tile_stride(run.k)
                    : job.dz.scalars(0) + row;
      run.c = job.out + row * job.columns + first;
      run.prefetch = reinterpret_cast<const char*>(run.a);  // nothing is worth fetching
      multiply_rows(run, min(bottom - row, kTileRows), width);
    }
  }

  // The padding keeps the tiles of a group out of each other's cache sets.
  static i64 tile_stride(i64 k) { return k * kTileRows + kCacheLine / sizeof(Real); }

  // Row k of a pair of operands holds tokens 2k and 2k + 1.
  static void pair_tokens(Floats* to, Rows<Real> from, i64 k, i64 tokens, i64 first, i64 count) {
    pair_rows(to, from.array(2 * k) + first,
              2 * k + 1 < tokens ? from.array(2 * k + 1) + first : Array{}, count);
  }

  void pack_panels(Panels<Real> b, Rows<Real> x, i64 columns, i64 tokens, i64 begin,
                   i64 end) const {
    for (i64 v = 0; v < b.vectors; ++v) {
      V* const to = const_cast<V*>(b.column(v));
      if constexpr (kMayPair<Real>) {
        if (pairs_) {
          const i64 first = v * kLanes<Real>, count = min(columns - first, kLanes<Real>);
          for (i64 k = begin; k < end; ++k)
            pair_tokens(to + k * kPanelVectors, x, k, tokens, first, count);
          continue;
        }
      }
      for (i64 k = begin; k < end; ++k) to[k * kPanelVectors] = x[k][v];
    }
  }

  // Columns [first, first + count) of dz, as tiles in which each k has kTileRows adjacent values.
  void pack_tiles(Real* tiles, Rows<Real> dz, i64 first, i64 count, i64 tokens) const {
    const i64 k_size = pairs_ ? ceil_div(tokens, 2) : tokens, stride = tile_stride(k_size);
    for (i64 k = 0; k < k_size; ++k) {
      const Real* from = dz.scalars(k) + first;
      [[maybe_unused]] V paired[vectors_for<Real>(kGroupTiles * kTileRows)];
      if constexpr (kMayPair<Real>) {
        if (pairs_) {
          pair_tokens(paired, dz, k, tokens, first, count);
          from = reinterpret_cast<const Real*>(paired);
        }
      }
      Real* to = tiles + k * kTileRows;
      i64 left = count;
      for (; left >= kTileRows; left -= kTileRows, from += kTileRows, to += stride) {
        std::memcpy(to, from, kTileRows * sizeof(Real));
      }
      UNROLL for (int i = 0; i < kTileRows - 1; ++i) {
        if (i < left) to[i] = from[i];
      }
    }
  }

  // One tile of rows, across `width` columns.
  void multiply_rows(TileRun<Real> run, int height, i64 width) const {
    const Instruction instruction = pairs_ ? Instruction::kPairs : Instruction::kReal;
    run.count = width / kPanelColumns;
    run_tiles(instruction, height, kPanelVectors, run);
    const i64 rest = width % kPanelColumns;
    if (rest == 0) return;
    // The microkernel writes whole vectors, so the last columns go through a tile of scratch.
    V sums[kTileRows][kPanelVectors];
    Real* const out = run.c + (width - rest);
    const i64 out_stride = std::exchange(run.c_row_stride, kPanelColumns);
    const bool accumulate = std::exchange(run.accumulate, false);
    run.b += std::exchange(run.count, 1) * run.b_step;
    run.c = reinterpret_cast<Real*>(sums);
    run_tiles(instruction, height, vectors_for<Real>(rest), run);
    for (int row = 0; row < height; ++row) {
      const Array to{out + row * out_stride, kDtypeOf<Real>};
      for (i64 at = 0; at < rest; at += kLanes<Real>) {
        const V sum = sums[row][at / kLanes<Real>];
        store<Real>(to, at, rest - at, accumulate ? load<Real>(to, at, rest - at) + sum : sum);
      }
    }
  }

  ThreadGroup& threads_;
  const bool pairs_;
  Scratch panels_;
  Matrix<Real> tiles_;  // a row for each slice of the thread group
};

}  // namespace lstm::cpu::INSTRUCTION_SET
