// One partition's loop over steps. Forward and backward differ only in their code and direction.
#pragma once

#include "cpu/gemm.h"
#include "cpu/gradients.h"
#include "scan/cpu/interpreter.h"

namespace lstm::cpu::INSTRUCTION_SET {

// One direction's weights, packed for the GEMMs that the pass has.
template <class Real>
struct ScanWeights {
  ScanWeights(const scan::Code& code, const scan::Operands& operands, const Usage& usage)
      : packed(code.weights.size()) {
    const auto prepare = [&](const scan::GemmInstruction& gemm) {
      const auto [rows, columns] = code.weights[gemm.weight];
      packed[gemm.weight] = {usage, operands.weights[gemm.weight], rows, columns,
                             code.backward ? Form::kPlain : Form::kTransposed};
    };
    for (const auto& gemm : code.before) prepare(gemm);
    for (const auto& stage : code.stages) {
      for (const auto& gemm : stage.gemms) prepare(gemm);
    }
    for (size_t k = 0; k < code.after.size(); ++k) {
      if (operands.outputs[code.stores[k].index].values) prepare(code.after[k]);
    }
  }

  void pack(int part, int parts) const {
    for (const PackedWeights<Real>& weights : packed) weights.pack(part, parts);
  }

  std::vector<PackedWeights<Real>> packed;
};

// What all the workers of a pass share.
template <class Real>
struct ScanJob {
  const scan::Code& code;
  const scan::Call& call;
  Usage usage;
  const ScanWeights<Real>* weights;
};

template <class Real>
class ScanWorker {
 public:
  ScanWorker(const Layer& layer, const Schedule& schedule, int index, const ScanJob<Real>& job)
      : partition(layer, schedule, index),
        code_(job.code),
        call_(job.call),
        operands_(call_.direction[partition.direction_index]),
        weights_(*job.weights),
        slices_(partition.threads.size()),
        tile_rows_(tile_rows()),
        gemm_(partition.threads, job.usage, schedule.processor, partition.chunk_size,
              widest_gemm()),
        gradient_gemm_(partition.threads, job.usage.dtype,
                       code_.backward ? partition.chunk_size : 0, widest_gemm()),
        tiles_(slices_ * (code_.areas.size() + kCacheLine / sizeof(Tile<Real>))) {
    areas_.reserve(code_.areas.size());
    for (const scan::Area& area : code_.areas) allocate(area);
    const bool is_first = index % schedule.partitions_per_direction == 0;
    for (size_t k = 0; k < operands_.weight_gradients.size(); ++k) {
      const auto [rows, columns] = code_.weights[k];
      weight_gradients.emplace_back(operands_.weight_gradients[k], rows, columns, is_first);
    }
  }

  void run() {
    bind_shared();
    for (const scan::Tokens& output : operands_.outputs) zero_padding(output);
    partition.for_each_row_block([&] {
      for (i64 slot = 0; slot < partition.rows; ++slot) open_row(slot);
      partition.for_each_chunk(operands_.reverse != code_.backward, [&](i64 tokens) {
        interpret(code_.loads, 0, tokens);
        for (const auto& gemm : code_.before) multiply(gemm, 0, tokens, false);
        partition.for_each_step([&](i64 t, i64 first, i64 rows) {
          if (!code_.backward) reset(t, rows);
          for (const scan::Stage& stage : code_.stages) {
            for (const auto& gemm : stage.gemms) multiply(gemm, first, rows, t % 2);
            interpret(stage.instructions, first, rows);
          }
          if (code_.backward) reset(t, rows);
        });
        if (code_.backward) close_chunk(tokens);
      });
      for (i64 slot = 0; slot < partition.rows; ++slot) close_row(slot);
    });
    for (const auto& gradient : weight_gradients) gradient.finish();
  }

  // The sums of this partition, in the columns of the area of sums.
  Array sums() const { return areas_[scan::kSumsArea].array(slices_); }

  Partition partition;
  std::vector<PartialGradient<Real>> weight_gradients;

 private:
  using Scope = scan::Scope;
  using Binding = scan::Binding;

  i64 tile_rows() const {
    constexpr i64 kTileBytes = 16 << 10;
    const i64 row_bytes = (code_.areas[scan::kTileArea].width + 1) * sizeof(Real);
    return min(max(1, kTileBytes / row_bytes), partition.chunk_size);
  }

  i64 widest_gemm() const {
    i64 widest = 0;
    for (const auto& shape : code_.weights) widest = max(widest, max(shape.first, shape.second));
    return widest;
  }

  // Each row has a spare vector, and padding is zeroed so that no lane computes on subnormals.
  void allocate(const scan::Area& area) {
    const i64 by_scope[] = {slices_ * tile_rows_, slices_ + 1, 1, partition.block_rows,
                            partition.chunk_size};
    const i64 rows = by_scope[int(area.scope)];
    const Matrix<Real>& matrix = areas_.emplace_back(rows, area.width + kLanes<Real>);
    const i64 first = area.scope == Scope::kToken ? area.width / kLanes<Real> : 0;
    for (i64 row = 0; row < rows; ++row) {
      std::fill(matrix[row] + first, matrix[row + 1], Vector<Real>{});
    }
  }

  Real* at(const scan::Place& place, i64 row) const {
    return areas_[place.area].scalars(row) + place.column;
  }
  void read(const Binding& binding, i64 row, Array from) const {
    read_row<Real>(reinterpret_cast<Vector<Real>*>(at(binding.place, row)), from, binding.width);
  }

  void bind_shared() const {
    for (const Binding& b : code_.bindings) {
      if (b.kind == Binding::kVector) read(b, 0, operands_.vectors[b.index]);
      if (b.kind == Binding::kScalar) *at(b.place, 0) = call_.scalars[b.index];
      if (b.kind == Binding::kConstant) *at(b.place, 0) = b.constant;
    }
  }

  void zero_padding(const scan::Tokens& output) const {
    partition.zero_padding(output.values, output.strides.row, output.width);
  }

  const Matrix<Real>& state(int k) const { return areas_[scan::kFirstStateArea + k]; }
  i64 state_width(int k) const { return code_.areas[scan::kFirstStateArea + k].width; }

  void open_row(i64 slot) const {
    const i64 row = partition.origin(slot);
    for (int k = 0; k < code_.states; ++k) {
      read_row<Real>(state(k)[slot], operands_.states[k] + row * state_width(k), state_width(k));
    }
    for (const Binding& b : code_.bindings) {
      if (b.kind == Binding::kRow) read(b, slot, operands_.rows[b.index] + row * b.width);
      for (i64 column = 0; b.kind == Binding::kKeep && column < b.width; ++column) {
        const bool* const keep = operands_.keep;
        at(b.place, slot)[column] = keep ? keep[row * b.width + column] * call_.keep_scale : 1;
      }
    }
  }

  void close_row(i64 slot) const {
    for (int k = 0; k < code_.states; ++k) {
      const Array to = operands_.last_states[k] + partition.origin(slot) * state_width(k);
      write_row<Real>(to, state(k)[slot], state_width(k));
    }
  }

  void reset(i64 t, i64 rows) const {
    for (i64 slot = 0; call_.sequence.resets && slot < rows; ++slot) {
      if (!partition.block[slot].is_reset(call_.sequence, t)) continue;
      for (int k = 0; k < code_.states; ++k) state(k).zero(slot);
    }
  }

  // The row of an area at which a step starts, given its first token in the chunk.
  i64 first_row(int area, i64 first) const {
    return code_.areas[area].scope == Scope::kToken ? first : 0;
  }

  void multiply(const scan::GemmInstruction& gemm, i64 first, i64 rows, bool descending) {
    gemm_.multiply(areas_[gemm.from].from(first_row(gemm.from, first)), rows,
                   weights_.packed[gemm.weight], areas_[gemm.to], descending);
  }

  void interpret(const std::vector<scan::Instruction>& instructions, i64 first, i64 rows) {
    if (instructions.empty()) return;
    const auto run_slice = [&](int slice, i64 begin, i64 end) {
      Tile<Real>* const tile = tiles_.data() + slice * (tiles_.size() / slices_);
      for (i64 row = begin; row < end; row += tile_rows_) {
        const i64 by_scope[] = {slice * tile_rows_, slice, 0, row, first + row};
        for (size_t area = 0; area < areas_.size(); ++area) {
          const Scope scope = code_.areas[area].scope;
          const bool has_rows = scope != Scope::kSums && scope != Scope::kShared;
          tile[area] = {areas_[area].scalars(by_scope[int(scope)]),
                        has_rows * areas_[area].stride * kLanes<Real>};
        }
        Interpreter<Real>(code_, operands_, partition, tile, first + row,
                          min(tile_rows_, end - row))
            .run(instructions);
      }
    };
    if (slices_ == 1) return run_slice(0, 0, rows);
    i64 columns = 0;
    for (const scan::Instruction& instruction : instructions) columns += instruction.width;
    partition.threads.parallel_slices(rows, 3 * rows * columns / kLanes<Real>, run_slice);
  }

  void close_chunk(i64 tokens) {
    for (size_t k = 0; k < code_.after.size(); ++k) {
      if (operands_.outputs[code_.stores[k].index].values)
        multiply(code_.after[k], 0, tokens, false);
    }
    interpret(code_.stores, 0, tokens);
    for (const auto& gemm : code_.weight_gradients) {
      weight_gradients[gemm.weight].add(gradient_gemm_, areas_[gemm.from], areas_[gemm.to], tokens);
    }
    // Summing by chunks keeps the rounding error of a long sequence down.
    const Matrix<Real>& sums = areas_[scan::kSumsArea];
    for (int slice = 0; slice < slices_; ++slice) {
      for (i64 v = 0; v < sums.stride; ++v) sums[slices_][v] += sums[slice][v];
      sums.zero(slice);
    }
  }

  const scan::Code& code_;
  const scan::Call& call_;
  const scan::Operands& operands_;
  const ScanWeights<Real>& weights_;
  const i64 slices_, tile_rows_;
  Gemm<Real> gemm_;
  GradientGemm<Real> gradient_gemm_;
  std::vector<Matrix<Real>> areas_;
  std::vector<Tile<Real>> tiles_;  // for each slice, where its tile lies in each area
};

}  // namespace lstm::cpu::INSTRUCTION_SET
