// Matrix products shared by a crew. The caller finishes each row of a tile while it is still hot.
#pragma once

#include "cpu/crew.h"
#include "cpu/tile.h"

namespace lstm::cpu::INSTRUCTION_SET {

// Each product calls finish(row, panel, sums) once for every row and panel.
template <class Real>
class Multiplier {
 public:
  // Operands will have at most `lines` lines.
  Multiplier(Crew& crew, const Layer& layer, i64 lines, bool vnni)
      : crew_(crew), product_(Product(encoding_of(layer))) {
    if (product_ == Product::kReal) return;
    if (product_ == Product::kBytes && vnni && kMayUseVnni) product_ = Product::kVnni;
    // Big enough for pairs of columns and for pairs of lines.
    const i64 width = max(kGates * layer.hidden, layer.input);
    encoded_ = Memory((lines + 1) * (vectors_for<Real>(width) / 2 + 2) * kVectorBytes);
    if (product_ == Product::kPairs) {
      right_pairs_ = {ceil_div(lines, 2), max(layer.hidden, layer.input)};
    } else {
      row_scales_ = Memory(lines * sizeof(RowScale));
    }
  }

  // Rows first .. first + rows of `a`, times the weights. Alternating `backwards` between steps
  // starts each one on the panels that are still in cache.
  template <class Finish>
  void by_weights(const Matrix<Real>& a, i64 first, i64 rows, const PackedWeights<Real>& weights,
                  bool backwards, const Finish& finish) {
    const Panels<Real>& b = weights.panels();
    if (b.vectors == 0) return;
    const Left<Real> left = encode(a, first, rows, weights);
    const Tiles tiles(rows);
    const i64 count = b.count() * tiles.count;
    crew_.share(count, cost(rows, b), [&](i64 begin, i64 end) {
      const i64 first_panel = begin / tiles.count, last_panel = (end - 1) / tiles.count;
      for (i64 turn = first_panel; turn <= last_panel; ++turn) {
        const i64 panel = backwards ? first_panel + last_panel - turn : turn;
        const i64 next = turn == last_panel ? panel : backwards ? panel - 1 : panel + 1;
        const i64 last_tile = min(end - panel * tiles.count, tiles.count);
        for (i64 tile = max(begin - panel * tiles.count, 0); tile < last_tile; ++tile) {
          PanelRow<Real> sums[kTileRows];
          multiply(left, tiles, tile, weights, panel, next, sums);
          finish_tile(tiles, tile, panel, sums, finish);
        }
      }
    });
  }

  // a^T * b over their lines first .. first + lines. It goes row by row, the order of its result in
  // memory.
  template <class Finish>
  void transposed(const Matrix<Real>& a, i64 a_columns, const Matrix<Real>& b, i64 b_columns,
                  i64 first, i64 lines, const Finish& finish) {
    Left<Real> left{a.scalars(first), 1, a.stride()};
    Panels<Real> right{b[first], lines, vectors_for<Real>(b_columns), b.vector_stride(),
                       kPanelVectors};
    if constexpr (kMayPair<Real>) {
      if (product_ == Product::kPairs) {
        const i64 stride = vectors_for<Real>(a_columns) | 1;
        crew_.share(ceil_div(lines, 2), 10 * lines * (stride + right.vectors),
                    [&](i64 begin, i64 end) {
                      for (i64 pair = begin; pair < end; ++pair) {
                        const i64 line = first + 2 * pair;
                        const auto below = [&](auto& matrix) {
                          return 2 * pair + 1 < lines ? matrix.array(line + 1) : Array{};
                        };
                        pair_rows(encoded() + pair * stride, a.array(line), below(a), a_columns);
                        pair_rows(right_pairs_[pair], b.array(line), below(b), b_columns);
                      }
                    });
        left = {reinterpret_cast<Real*>(encoded()), 1, stride * kLanes<Real>};
        right = {right_pairs_[0], ceil_div(lines, 2), right.vectors, right_pairs_.vector_stride(),
                 kPanelVectors};
      }
    }
    // As many panels at a time as stay in the second-level cache.
    const i64 band = max(1, kBandBytes / (right.depth * kPanelVectors * kVectorBytes));
    const i64 panels = right.count();
    const Tiles tiles(a_columns);
    crew_.share(tiles.count, cost(a_columns, right), [&](i64 begin, i64 end) {
      for (i64 first_panel = 0; first_panel < panels; first_panel += band) {
        for (i64 tile = begin; tile < end; ++tile) {
          for (i64 panel = first_panel; panel < min(first_panel + band, panels); ++panel) {
            PanelRow<Real> sums[kTileRows];
            multiply_panel(left, tiles, tile, right, panel, right.data, {}, sums);
            finish_tile(tiles, tile, panel, sums, finish);
          }
        }
      }
    });
  }

 private:
  static constexpr i64 kBandBytes = 384 << 10;

  // Rows cut into tiles of nearly equal height.
  struct Tiles {
    explicit Tiles(i64 rows)
        : count(ceil_div(rows, kTileRows)), height(rows / count), taller(rows % count) {}
    i64 first_row(i64 tile) const { return tile * height + min(tile, taller); }
    int rows(i64 tile) const { return height + (tile < taller); }

    i64 count, height, taller;
  };

  static i64 cost(i64 rows, const Panels<Real>& b) { return (rows + 1) * b.vectors * b.depth; }
  Vector<Real>* encoded() const { return static_cast<Vector<Real>*>(encoded_.data()); }
  RowScale* row_scales() const { return static_cast<RowScale*>(row_scales_.data()); }

  // The rows in the encoding of the weights.
  Left<Real> encode(const Matrix<Real>& a, i64 first, i64 rows,
                    const PackedWeights<Real>& weights) {
    if constexpr (std::is_same_v<Real, float>) {
      if (product_ != Product::kReal) {
        const i64 stride = vectors_for<Real>(weights.panels().depth) | 1, count = weights.depth();
        crew_.share(rows, rows * count / 2, [&](i64 begin, i64 end) {
          for (i64 row = begin; row < end; ++row) {
            Floats* const to = encoded() + row * stride;
            const float* const from = a.scalars(first + row);
            if (product_ == Product::kPairs) {
              pair_neighbours(to, from, count);
            } else {
              row_scales()[row] = quantize_row(to, from, count, product_ == Product::kVnni);
            }
          }
        });
        return {reinterpret_cast<Real*>(encoded()), stride * kLanes<Real>, 1};
      }
    }
    return {a.scalars(first), a.stride(), 1};
  }

  // One tile by one panel of weights, while the tile's share of panel `next` comes into cache.
  INLINE void multiply(const Left<Real>& a, const Tiles& tiles, i64 tile,
                       const PackedWeights<Real>& weights, i64 panel, i64 next,
                       PanelRow<Real>* sums) const {
    if (!weights.has_panels()) return multiply_strips(a, tiles, tile, weights, panel, sums);
    const Panels<Real>& b = weights.panels();
    const i64 part = max(0, b.width - (tiles.count - tile));
    Scaling scaling{};
    if (product_ >= Product::kBytes)
      scaling = {row_scales() + tiles.first_row(tile), weights.scales(panel)};
    multiply_panel(a, tiles, tile, b, panel, b.data + next * b.panel_stride + part * b.depth,
                   scaling, sums);
  }

  INLINE void multiply_panel(const Left<Real>& a, const Tiles& tiles, i64 tile,
                             const Panels<Real>& b, i64 panel, const Vector<Real>* upcoming,
                             Scaling scaling, PanelRow<Real>* sums) const {
    tile_function<Real>(tiles.rows(tile), b.vectors_in(panel), product_)(
        a.data + tiles.first_row(tile) * a.row_stride, a, b.data + panel * b.panel_stride, b,
        upcoming, scaling, sums);
  }

  __attribute__((noinline)) void multiply_strips(const Left<Real>& a, const Tiles& tiles, i64 tile,
                                                 const PackedWeights<Real>& weights, i64 panel,
                                                 PanelRow<Real>* sums) const {
    const auto multiply = strip_function<Real>(tiles.rows(tile), product_, weights.dtype());
    for (int v = 0; v < weights.panels().vectors_in(panel); ++v) {
      multiply(a.data + tiles.first_row(tile) * a.row_stride, a.row_stride, weights.panels().depth,
               weights.strip(panel, v), weights.dtype(), sums, v);
    }
  }

  template <class Finish>
  static INLINE void finish_tile(const Tiles& tiles, i64 tile, i64 panel, PanelRow<Real>* sums,
                                 const Finish& finish) {
    const i64 first = tiles.first_row(tile), rows = tiles.rows(tile);
#pragma GCC unroll 1
    for (i64 row = 0; row < rows; ++row) finish(first + row, panel, sums[row]);
  }

  Crew& crew_;
  Product product_;
  Memory encoded_, row_scales_;
  Matrix<Real> right_pairs_;
};

// A finish that writes, or adds, the product to the rows that destination(row) gives, unless null.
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

// A finish that writes the product to scratch.
template <class Real>
auto into_rows(const Matrix<Real>& to, i64 columns) {
  return into<Real>(columns, false, [&to](i64 row) { return to.array(row); });
}

}  // namespace lstm::cpu::INSTRUCTION_SET
