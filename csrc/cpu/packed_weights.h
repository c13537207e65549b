// The right-hand side of a matrix product, as panels of a few vectors of columns.
#pragma once

#include "cpu/bfloat16.h"
#include "cpu/int8.h"
#include "weight_store.h"

namespace lstm::cpu::INSTRUCTION_SET {

constexpr int kPanelVectors = 4;

// What each element of a product's operands holds.
enum class Encoding {
  kReal,
  kPairs,  // two bfloat16 values
  kBytes,  // four int8 codes
};

// What decides how a call's weights are packed.
struct Usage {
  Dtype dtype;
  i64 steps, tokens;
  WeightStore* store;  // null unless the packed weights outlive the call

  Encoding encoding(Array weights) const {
    if (store && store->int8) return Encoding::kBytes;
    return pairs_pay(dtype) ? Encoding::kPairs : Encoding::kReal;
  }
};

inline Usage usage_of(const Layer& layer) {
  return {layer.dtype, layer.sequence.steps, layer.sequence.tokens, layer.store};
}

constexpr int values_per_element(Encoding encoding) { return 1 << int(encoding); }

template <class Real>
struct Panels {
  const Vector<Real>* data;
  i64 k, vectors;
  i64 k_stride, panel_stride;
  int width = kPanelVectors;

  i64 count() const { return ceil_div(vectors, width); }
  int vectors_in(i64 panel) const { return min(vectors - panel * width, width); }
};

// How a weight matrix W enters a product.
enum class Form {
  kPlain,       // A * W
  kTransposed,  // A * W^T
  kGates,       // A * W^T, with every gate of one vector of units in each panel
};

// The rows of W that make one vector of columns of W^T.
struct Strip {
  const char* first;
  i64 rows, row_bytes;
};

// Weights can change between calls with no trace, so each call packs them again unless the layer
// has a store for them.
template <class Real>
class PackedWeights {
 public:
  using V = Vector<Real>;
  static constexpr int kWidth = kLanes<Real>;

  PackedWeights() = default;
  // `gates` is the number of blocks of rows in W, for Form::kGates.
  PackedWeights(const Usage& usage, Array weights, i64 rows, i64 columns, Form form, int gates = 1)
      : weights_(weights),
        rows_(rows),
        columns_(columns),
        form_(form),
        encoding_(usage.encoding(weights)) {
    const int width = form == Form::kGates ? gates : kPanelVectors;
    block_rows_ = form == Form::kGates ? rows / gates : rows;
    const i64 depth = ceil_div(this->depth(), values_per_element(encoding_));
    const i64 vectors = form == Form::kGates
                            ? width * vectors_for<Real>(block_rows_)
                            : vectors_for<Real>(form == Form::kPlain ? columns : rows);
    panels_ = {nullptr, depth, vectors, width, depth * width, width};
    if (stays_in_place(usage)) {
      if (form == Form::kPlain)
        panels_ = {static_cast<V*>(weights.data), depth, vectors, vectors, width};
      return;
    }
    memory_ = Scratch(panels_.count() * panels_.panel_stride * kVectorBytes, usage.store);
    panels_.data = static_cast<V*>(memory_.data());
    if (encoding_ == Encoding::kBytes)
      scales_ = Scratch(vectors * sizeof(ColumnScales), usage.store);
  }

  const Panels<Real>& panels() const { return panels_; }
  i64 depth() const { return form_ == Form::kPlain ? rows_ : columns_; }
  Encoding encoding() const { return encoding_; }
  Dtype dtype() const { return weights_.dtype; }
  // If not, the panels have no data, and a product reads the strips.
  bool has_panels() const { return panels_.data; }
  const ColumnScales* scales(i64 panel) const { return all_scales() + panel * panels_.width; }

  Strip strip(i64 panel, int v) const {
    const bool gates = form_ == Form::kGates;
    const i64 start = (gates ? panel : panel * kPanelVectors + v) * kWidth;
    const i64 row_bytes = encoding_ == Encoding::kBytes ? (code_words(columns_) + 1) * sizeof(float)
                                                        : columns_ * size_of(weights_.dtype);
    return {static_cast<char*>(weights_.data) + ((gates ? v * block_rows_ : 0) + start) * row_bytes,
            min(block_rows_ - start, kWidth), row_bytes};
  }

  bool needs_packing() const { return memory_.data(); }

  void pack(int part, int parts) const {
    const i64 count = needs_packing() ? panels_.count() : 0;
    for (i64 panel = count * part / parts; panel < count * (part + 1) / parts; ++panel) {
      V* const to = static_cast<V*>(memory_.data()) + panel * panels_.panel_stride;
      form_ == Form::kPlain ? copy_panel(to, panel) : transpose_panel(to, panel);
      if constexpr (std::is_same_v<Real, float>) {
        if (encoding_ == Encoding::kBytes) gather_scales(to, panel);
      }
    }
  }

 private:
  // Packing costs several passes over the weights, and more once they outgrow the core's cache. A
  // pass serves all the rows of a step.
  bool stays_in_place(const Usage& usage) const {
    constexpr i64 kFewTokens = 4, kMaxTokens = 32, kLargeWeights = 1 << 17;
    if (usage.store || usage.tokens > kMaxTokens) return false;
    if (form_ == Form::kPlain) {
      return usage.steps <= kFewTokens && weights_.dtype == kDtypeOf<Real> &&
             columns_ % kWidth == 0;
    }
    return usage.steps == 1 || usage.tokens <= kFewTokens || rows_ * columns_ >= kLargeWeights;
  }

  ColumnScales* all_scales() const { return static_cast<ColumnScales*>(scales_.data()); }

  void copy_panel(V* to, i64 panel) const {
    const i64 first = panel * kPanelVectors * kWidth;
    const i64 count = min(columns_ - first, kPanelVectors * kWidth);
    const auto row = [&](i64 k) { return k < rows_ ? weights_ + (k * columns_ + first) : Array{}; };
    for (i64 k = 0; k < panels_.k; ++k, to += kPanelVectors) {
      if (encoding_ == Encoding::kReal) read_row<Real>(to, row(k), count);
      if constexpr (kMayPair<Real>) {
        if (encoding_ == Encoding::kPairs) pair_rows(to, row(2 * k), row(2 * k + 1), count);
      }
    }
  }

  // Its loads jump about too much for the processor to foresee, so it asks for the next strip.
  void transpose_panel(V* to, i64 panel) const {
    const bool widens = encoding_ == Encoding::kReal && weights_.dtype != kDtypeOf<Real>;
    const i64 depth = panels_.k, width = panels_.width;
    for (int v = 0; v < panels_.vectors_in(panel); ++v) {
      const auto [first, rows, row_bytes] = strip(panel, v);
      const char* next_strip = (v + 1 < width ? strip(panel, v + 1) : strip(panel + 1, 0)).first;
      const auto transpose_block = [&, first = first, row_bytes = row_bytes](
                                       i64 k, i64 rows, i64 count,
                                       bool widens) __attribute__((always_inline)) {
        V block[kWidth];
        UNROLL for (int i = 0; i < kWidth; ++i) {
          const char* const row = first + i * row_bytes;
          const i64 bytes = count > kWidth ? kVectorBytes : row_bytes - k * sizeof(Real);
          block[i] = i >= rows ? V{}
                     : widens  ? load<Real>({const_cast<char*>(row), weights_.dtype}, k, count)
                               : load_bytes<V>(row + k * sizeof(Real), bytes);
          if (i * kVectorBytes % kCacheLine) continue;
          __builtin_prefetch(next_strip + i * kVectorBytes, 0, 2);
        }
        next_strip += kWidth * kVectorBytes >> widens;
        Simd<Real>::transpose(block);
        UNROLL for (int i = 0; i < kWidth; ++i) {
          if (i < count) to[(k + i) * width + v] = block[i];
        }
      };
      i64 k = 0;
      if (rows == kWidth && !widens) {
        for (; k + kWidth < depth; k += kWidth) transpose_block(k, kWidth, kWidth + 1, false);
      }
      for (; k < depth; k += kWidth) transpose_block(k, rows, depth - k, widens);
    }
  }

  void gather_scales(const Floats* packed, i64 panel) const {
    const float ones = ((Floats)(Words{} + 0x01010101))[0];
    for (int v = 0; v < panels_.vectors_in(panel); ++v) {
      const auto [first, rows, row_bytes] = strip(panel, v);
      Floats scales{}, sums{};
      for (i64 i = 0; i < rows; ++i) {
        scales[i] = reinterpret_cast<const float*>(first + i * row_bytes)[panels_.k];
      }
      for (i64 k = 0; k < panels_.k; ++k) {
        sums = add_byte_products(sums, ones, packed[k * panels_.width + v]);
      }
      all_scales()[panel * panels_.width + v] = {scales, (Words)sums};
    }
  }

  Array weights_{};
  i64 rows_ = 0, columns_ = 0, block_rows_ = 0;
  Form form_ = Form::kPlain;
  Encoding encoding_ = Encoding::kReal;
  Panels<Real> panels_{};
  Scratch memory_, scales_;
};

}  // namespace lstm::cpu::INSTRUCTION_SET
