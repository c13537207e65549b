// The weights of a GEMM, packed into panels of a few vectors of columns.
#pragma once

#include <numeric>

#include "cpu/bfloat16.h"
#include "cpu/int8.h"
#include "weight_store.h"

namespace lstm::cpu::INSTRUCTION_SET {

// The microkernel's register tile: the rows, and the vectors of columns, which make one panel.
#if defined(__AVX512F__)
constexpr int kTileRows = 6, kPanelVectors = 4;
#elif defined(__AVX2__)
constexpr int kTileRows = 6, kPanelVectors = 2;
#elif defined(__aarch64__)
constexpr int kTileRows = 5, kPanelVectors = 4;
#else
constexpr int kTileRows = 4, kPanelVectors = 2;
#endif

// What each element of a GEMM's operands holds.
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
    if (store && store->is_int8(weights.data)) return Encoding::kBytes;
    return multiplies_pairs(dtype) ? Encoding::kPairs : Encoding::kReal;
  }
};

inline Usage usage_of(const Layer& layer) {
  return {layer.dtype, layer.sequence.steps, layer.sequence.tokens, layer.store};
}

constexpr int values_per_element(Encoding encoding) { return 1 << int(encoding); }

// The right operand of a GEMM. Strides are in vectors.
template <class Real>
struct Panels {
  const Vector<Real>* data;
  i64 k, vectors;
  i64 k_stride, panel_stride;

  i64 count() const { return ceil_div(vectors, kPanelVectors); }
  // Row 0 of a vector of columns.
  const Vector<Real>* column(i64 v) const {
    return data + v / kPanelVectors * panel_stride + v % kPanelVectors;
  }
};

// How a weight matrix W enters a GEMM.
enum class Form {
  kPlain,       // A * W
  kTransposed,  // A * W^T
  kGates,       // A * W^T, with the gates of each vector of units side by side in the result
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
        gates_(gates),
        encoding_(usage.encoding(weights)) {
    const i64 k = ceil_div(this->k(), values_per_element(encoding_));
    const i64 vectors =
        form == Form::kPlain ? vectors_for<Real>(columns) : gates * vectors_for<Real>(rows / gates);
    panels_ = {nullptr, k, vectors, kPanelVectors, k * kPanelVectors};
    if (stays_in_place(usage)) {
      if (form == Form::kPlain) {
        panels_ = {static_cast<V*>(weights.data), k, vectors, vectors, kPanelVectors};
      }
      return;
    }
    memory_ = Scratch(panels_.count() * panels_.panel_stride * kVectorBytes, usage.store);
    panels_.data = static_cast<V*>(memory_.data());
    if (encoding_ == Encoding::kBytes) {
      scales_ = Scratch(vectors * sizeof(ColumnScales), usage.store);
    }
  }

  const Panels<Real>& panels() const { return panels_; }
  // The GEMM's K in values. Panels::k counts elements, which may hold several.
  i64 k() const { return form_ == Form::kPlain ? rows_ : columns_; }
  int gates() const { return gates_; }
  Encoding encoding() const { return encoding_; }
  Dtype dtype() const { return weights_.dtype; }
  // Without panels, a GEMM reads the strips of W where they lie.
  bool has_panels() const { return panels_.data; }
  ColumnScales* scales() const { return static_cast<ColumnScales*>(scales_.data()); }

  Strip strip(i64 v) const {
    const i64 block_rows = rows_ / gates_, start = v / gates_ * kWidth;
    const i64 row_bytes = encoding_ == Encoding::kBytes ? (code_words(columns_) + 1) * sizeof(float)
                                                        : columns_ * size_of(weights_.dtype);
    return {static_cast<char*>(weights_.data) + (v % gates_ * block_rows + start) * row_bytes,
            min(block_rows - start, kWidth), row_bytes};
  }

  // Each of `parts` threads calls this once.
  void pack(int part, int parts) const {
    if (!memory_.data()) return;
    const i64 begin = panels_.count() * part / parts * kPanelVectors;
    const i64 end = min(panels_.count() * (part + 1) / parts * kPanelVectors, panels_.vectors);
    if (form_ == Form::kPlain) return copy_columns(begin, end);
    for (i64 v = begin; v < end; ++v) {
      transpose_strip(v);
      if (encoding_ == Encoding::kBytes) gather_scales(v);
    }
  }

 private:
  // Packing costs several passes over the weights, and more once they outgrow the core's cache. So
  // a call that makes only a few passes itself does without.
  bool stays_in_place(const Usage& usage) const {
    constexpr i64 kFewTokens = 4, kMaxTokens = 32, kLargeWeights = 1 << 17;
    if (usage.store || usage.tokens > kMaxTokens) return false;
    if (form_ == Form::kPlain) {
      return usage.steps <= kFewTokens && weights_.dtype == kDtypeOf<Real> &&
             columns_ % kWidth == 0;
    }
    return usage.steps == 1 || usage.tokens <= kFewTokens || rows_ * columns_ >= kLargeWeights;
  }

  V* packed(i64 v) const { return const_cast<V*>(panels_.column(v)); }

  // It takes a few rows at a time, so that both reads and writes go through whole runs of memory.
  void copy_columns(i64 begin, i64 end) const {
    constexpr i64 kRows = 8;
    for (i64 first = 0; first < panels_.k; first += kRows) {
      for (i64 v = begin; v < end; ++v) {
        const i64 column = v * kWidth, count = min(columns_ - column, kWidth);
        const i64 last = min(first + kRows, panels_.k), stride = columns_;
        const Array weights = weights_;
        V* const to = packed(v);
        if constexpr (kMayPair<Real>) {
          if (encoding_ == Encoding::kPairs) {
            const auto row = [&](i64 k) {
              return k < rows_ ? weights + (k * stride + column) : Array{};
            };
            for (i64 k = first; k < last; ++k)
              pair_rows(to + k * kPanelVectors, row(2 * k), row(2 * k + 1), count);
            continue;
          }
        }
        with_access<Real>(weights.dtype, count, [&](auto access) LAMBDA_INLINE {
          for (i64 k = first; k < last; ++k)
            to[k * kPanelVectors] = access.load(weights, k * stride + column, count);
        });
      }
    }
  }

  // The loads jump between rows too much for the hardware prefetcher, so this prefetches the next
  // strip itself.
  void transpose_strip(i64 v) const {
    const bool widens = encoding_ == Encoding::kReal && weights_.dtype != kDtypeOf<Real>;
    const Strip from = strip(v);
    const char* next_strip = strip(v + 1).first;
    V* const to = packed(v);
    const auto transpose_block = [&](i64 k, i64 rows, i64 count, bool widens) LAMBDA_INLINE {
      V block[kWidth];
      UNROLL for (int i = 0; i < kWidth; ++i) {
        const char* const row = from.first + i * from.row_bytes;
        const i64 bytes = count > kWidth ? kVectorBytes : from.row_bytes - k * sizeof(Real);
        block[i] = i >= rows ? V{}
                   : widens  ? load<Real>({const_cast<char*>(row), weights_.dtype}, k, count)
                             : load_bytes<V>(row + k * sizeof(Real), bytes);
        if (i * kVectorBytes % kCacheLine) continue;
        __builtin_prefetch(next_strip + i * kVectorBytes, 0, 2);
      }
      next_strip += kWidth * kVectorBytes >> widens;
      Simd<Real>::transpose(block);
      UNROLL for (int i = 0; i < kWidth; ++i) {
        if (i < count) to[(k + i) * kPanelVectors] = block[i];
      }
    };
    const i64 end = panels_.k;
    i64 k = 0;
    if (from.rows == kWidth && !widens) {
      for (; k + kWidth < end; k += kWidth) transpose_block(k, kWidth, kWidth + 1, false);
    }
    for (; k < end; k += kWidth) transpose_block(k, from.rows, end - k, widens);
  }

  void gather_scales(i64 v) const {
    const Strip from = strip(v);
    ColumnScales found{};
    for (i64 i = 0; i < from.rows; ++i) {
      const auto* const codes = reinterpret_cast<const int8_t*>(from.first + i * from.row_bytes);
      found.scales[i] = reinterpret_cast<const float*>(codes)[panels_.k];
      found.code_sums[i] = std::accumulate(codes, codes + columns_, 0);
    }
    scales()[v] = found;
  }

  Array weights_{};
  i64 rows_ = 0, columns_ = 0;
  Form form_ = Form::kPlain;
  int gates_ = 1;
  Encoding encoding_ = Encoding::kReal;
  Panels<Real> panels_{};
  Scratch memory_, scales_;
};

}  // namespace lstm::cpu::INSTRUCTION_SET
