// Matrix products shared by a threads. The caller finishes each row of a tile while it is still
// hot.
#pragma once

#include "cpu/microkernel.h"
#include "cpu/target.h"
#include "cpu/thread_group.h"

namespace lstm::cpu::INSTRUCTION_SET {

// Each product calls epilogue(row, panel, sums) once for every row and panel.
template <class Real>
class Gemm {
 public:
  // No operand but the weights may have over `max_rows` rows or `max_columns` columns.
  Gemm(ThreadGroup& threads, const Usage& usage, Processor processor, i64 max_rows, i64 max_columns)
      : threads_(threads), vnni_(processor.vnni && kMayUseVnni), pairs_(pairs_pay(usage.dtype)) {
    if (!pairs_ && !usage.store) return;
    // Big enough for pairs of columns and for pairs of rows.
    const i64 bytes = (max_rows + 1) * (vectors_for<Real>(max_columns) / 2 + 2) * kVectorBytes;
    encoded_ = Scratch(bytes);
    row_scales_ = Scratch(max_rows * sizeof(RowScale));
    if (pairs_ && !usage.store) right_pairs_ = {ceil_div(max_rows, 2), max_columns};
  }

  // Rows first .. first + rows of `a`, times the weights. Alternating `descending` between steps
  // starts each one on the panels that are still in cache.
  template <class Epilogue>
  void multiply(const Matrix<Real>& a, i64 first, i64 rows, const PackedWeights<Real>& weights,
                bool descending, const Epilogue& epilogue) {
    const Panels<Real>& b = weights.panels();
    if (b.vectors == 0) return;
    instruction_ = Instruction(weights.encoding());
    if (instruction_ == Instruction::kBytes && vnni_) instruction_ = Instruction::kVnni;
    const MatrixView<Real> left = encode(a, first, rows, weights);
    const Tiles tiles(rows);
    const i64 count = b.count() * tiles.count;
    threads_.parallel_for(count, cost(rows, b), [&](i64 begin, i64 end) {
      const i64 first_panel = begin / tiles.count, last_panel = (end - 1) / tiles.count;
      for (i64 turn = first_panel; turn <= last_panel; ++turn) {
        const i64 panel = descending ? first_panel + last_panel - turn : turn;
        const i64 next = turn == last_panel ? panel : descending ? panel - 1 : panel + 1;
        const i64 last_tile = min(end - panel * tiles.count, tiles.count);
        for (i64 tile = max(begin - panel * tiles.count, 0); tile < last_tile; ++tile) {
          PanelRow<Real> sums[kTileRows];
          multiply_weights(left, tiles, tile, weights, panel, next, sums);
          run_epilogue(tiles, tile, panel, sums, epilogue);
        }
      }
    });
  }

  // a^T * b over their tokens first .. first + tokens. It goes row by row, the order of its result
  // in memory.
  template <class Epilogue>
  void multiply_transposed(const Matrix<Real>& a, i64 a_columns, const Matrix<Real>& b,
                           i64 b_columns, i64 first, i64 tokens, const Epilogue& epilogue) {
    MatrixView<Real> left{a.scalars(first), 1, a.stride()};
    Panels<Real> right{b[first], tokens, vectors_for<Real>(b_columns), b.vector_stride(),
                       kPanelVectors};
    instruction_ = pairs_ ? Instruction::kPairs : Instruction::kReal;
    if constexpr (kMayPair<Real>) {
      if (pairs_) {
        const i64 stride = vectors_for<Real>(a_columns) | 1;
        threads_.parallel_for(
            ceil_div(tokens, 2), 10 * tokens * (stride + right.vectors), [&](i64 begin, i64 end) {
              for (i64 pair = begin; pair < end; ++pair) {
                const i64 token = first + 2 * pair;
                const auto below = [&](auto& matrix) {
                  return 2 * pair + 1 < tokens ? matrix.array(token + 1) : Array{};
                };
                pair_rows(encoded() + pair * stride, a.array(token), below(a), a_columns);
                pair_rows(right_pairs_[pair], b.array(token), below(b), b_columns);
              }
            });
        left = {reinterpret_cast<Real*>(encoded()), 1, stride * kLanes<Real>};
        right = {right_pairs_[0], ceil_div(tokens, 2), right.vectors, right_pairs_.vector_stride(),
                 kPanelVectors};
      }
    }
    // As many panels at a time as stay in the second-level cache.
    const i64 band = max(1, kBandBytes / (right.k * kPanelVectors * kVectorBytes));
    const i64 panels = right.count();
    const Tiles tiles(a_columns);
    threads_.parallel_for(tiles.count, cost(a_columns, right), [&](i64 begin, i64 end) {
      for (i64 first_panel = 0; first_panel < panels; first_panel += band) {
        for (i64 tile = begin; tile < end; ++tile) {
          for (i64 panel = first_panel; panel < min(first_panel + band, panels); ++panel) {
            PanelRow<Real> sums[kTileRows];
            multiply_panel(left, tiles, tile, right, panel, right.data, {}, sums);
            run_epilogue(tiles, tile, panel, sums, epilogue);
          }
        }
      }
    });
  }

 private:
  static constexpr i64 kBandBytes = 384 << 10;

  // Rows reset into tiles of nearly equal height.
  struct Tiles {
    explicit Tiles(i64 rows)
        : count(ceil_div(rows, kTileRows)), height(rows / count), taller(rows % count) {}
    i64 first_row(i64 tile) const { return tile * height + min(tile, taller); }
    int rows(i64 tile) const { return height + (tile < taller); }

    i64 count, height, taller;
  };

  static i64 cost(i64 rows, const Panels<Real>& b) { return (rows + 1) * b.vectors * b.k; }
  Vector<Real>* encoded() const { return static_cast<Vector<Real>*>(encoded_.data()); }
  RowScale* row_scales() const { return static_cast<RowScale*>(row_scales_.data()); }

  // The rows in the encoding of the weights.
  MatrixView<Real> encode(const Matrix<Real>& a, i64 first, i64 rows,
                          const PackedWeights<Real>& weights) {
    if constexpr (std::is_same_v<Real, float>) {
      if (instruction_ != Instruction::kReal) {
        const i64 stride = vectors_for<Real>(weights.panels().k) | 1, count = weights.depth();
        threads_.parallel_for(rows, rows * count / 2, [&](i64 begin, i64 end) {
          for (i64 row = begin; row < end; ++row) {
            Floats* const to = encoded() + row * stride;
            const float* const from = a.scalars(first + row);
            if (instruction_ == Instruction::kPairs) {
              pair_neighbours(to, from, count);
            } else {
              row_scales()[row] = quantize_row(to, from, count, instruction_ == Instruction::kVnni);
            }
          }
        });
        return {reinterpret_cast<Real*>(encoded()), stride * kLanes<Real>, 1};
      }
    }
    return {a.scalars(first), a.stride(), 1};
  }

  // One tile by one panel of weights, while the tile's parallel_for of panel `next` comes into
  // cache.
  INLINE void multiply_weights(const MatrixView<Real>& a, const Tiles& tiles, i64 tile,
                               const PackedWeights<Real>& weights, i64 panel, i64 next,
                               PanelRow<Real>* sums) const {
    if (!weights.has_panels()) return multiply_strips(a, tiles, tile, weights, panel, sums);
    const Panels<Real>& b = weights.panels();
    const i64 part = max(0, b.width - (tiles.count - tile));
    Scaling scaling{};
    if (instruction_ >= Instruction::kBytes)
      scaling = {row_scales() + tiles.first_row(tile), weights.scales(panel)};
    multiply_panel(a, tiles, tile, b, panel, b.data + next * b.panel_stride + part * b.k, scaling,
                   sums);
  }

  INLINE void multiply_panel(const MatrixView<Real>& a, const Tiles& tiles, i64 tile,
                             const Panels<Real>& b, i64 panel, const Vector<Real>* upcoming,
                             Scaling scaling, PanelRow<Real>* sums) const {
    tile_function<Real>(tiles.rows(tile), b.vectors_in(panel), instruction_)(
        a.data + tiles.first_row(tile) * a.row_stride, a, b.data + panel * b.panel_stride, b,
        upcoming, scaling, sums);
  }

  __attribute__((noinline)) void multiply_strips(const MatrixView<Real>& a, const Tiles& tiles,
                                                 i64 tile, const PackedWeights<Real>& weights,
                                                 i64 panel, PanelRow<Real>* sums) const {
    const auto multiply = strip_function<Real>(tiles.rows(tile), instruction_, weights.dtype());
    for (int v = 0; v < weights.panels().vectors_in(panel); ++v) {
      multiply(a.data + tiles.first_row(tile) * a.row_stride, a.row_stride, weights.panels().k,
               weights.strip(panel, v), weights.dtype(), sums, v);
    }
  }

  template <class Epilogue>
  static INLINE void run_epilogue(const Tiles& tiles, i64 tile, i64 panel, PanelRow<Real>* sums,
                                  const Epilogue& epilogue) {
    const i64 first = tiles.first_row(tile), rows = tiles.rows(tile);
#pragma GCC unroll 1
    for (i64 row = 0; row < rows; ++row) epilogue(first + row, panel, sums[row]);
  }

  ThreadGroup& threads_;
  const bool vnni_, pairs_;
  Instruction instruction_ = Instruction::kReal;  // of the GEMM in progress
  Scratch encoded_, row_scales_;
  Matrix<Real> right_pairs_;
};

// A epilogue that writes, or adds, the product to the rows that destination(row) gives, unless
// null.
template <class Real, class Destination>
auto into(i64 columns, bool add, Destination destination) {
  return [=](i64 row, i64 panel, const PanelRow<Real>& sums) {
    const Array to = destination(row);
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const i64 at = (panel * kPanelVectors + v) * kLanes<Real>;
      if (at >= columns || !to) break;
      store<Real>(to, at, columns - at, add ? sums[v] + load<Real>(to, at, columns - at) : sums[v]);
    }
  };
}

// A epilogue that writes the product to scratch.
template <class Real>
auto into_rows(const Matrix<Real>& to, i64 columns) {
  return into<Real>(columns, false, [&to](i64 row) { return to.array(row); });
}

}  // namespace lstm::cpu::INSTRUCTION_SET
