// GEMMs of a scratch matrix by packed weights, split over a thread group.
#pragma once

#include "cpu/strip_kernel.h"
#include "cpu/target.h"
#include "cpu/thread_group.h"
#include "system.h"

namespace lstm::cpu::INSTRUCTION_SET {

template <class Real>
class Gemm {
 public:
  // No left operand may have over `max_rows` rows or `max_columns` columns.
  Gemm(ThreadGroup& threads, const Usage& usage, Processor processor, i64 max_rows, i64 max_columns)
      : threads_(threads), has_dot_(processor.vnni && kMayUseDot) {
    if (!usage.store && !multiplies_pairs(usage.dtype)) return;
    // An encoded value takes at most two bytes.
    encoded_ = Scratch(max_rows * row_stride<float>(2 * code_words(max_columns)) * kVectorBytes);
    row_scales_ = Scratch(max_rows * sizeof(RowScale));
  }

  // out = a * weights, or out += it. Steps should alternate `descending`, so that each starts on
  // the weights that are still in cache.
  void multiply(Rows<Real> a, i64 rows, const PackedWeights<Real>& weights, Rows<Real> out,
                bool descending = false, bool accumulate = false) {
    const i64 vectors = weights.panels().vectors;
    if (vectors == 0) return;
    const Job job = prepare(a, rows, weights, out, descending, accumulate);
    // Threads split the columns, so that each keeps its own weights in cache, unless they are few.
    const i64 panels = weights.panels().count(), tiles = ceil_div(rows, kTileRows);
    if (panels < 2 * threads_.size() && tiles > panels) {
      return threads_.parallel_for(rows, cost(rows, weights), [&](i64 begin, i64 end) {
        multiply_block(job, begin, end, 0, vectors);
      });
    }
    threads_.parallel_for(ceil_div(vectors, 2), cost(rows, weights), [&](i64 begin, i64 end) {
      multiply_block(job, 0, rows, 2 * begin, min(2 * end, vectors));
    });
  }

  // out = a * weights, for Form::kGates. Each thread takes a range of the vectors of units, and
  // then calls done(begin, end) on it while the results are in its own cache.
  template <class Done>
  void multiply_gates(Rows<Real> a, i64 rows, const PackedWeights<Real>& weights, Rows<Real> out,
                      bool descending, const Done& done) {
    const Job job = prepare(a, rows, weights, out, descending, false);
    const i64 gates = weights.gates(), units = weights.panels().vectors / gates;
    constexpr int kBundle = Bundle<Real>::kSize;
    threads_.parallel_for(ceil_div(units, kBundle), cost(rows, weights), [&](i64 first, i64 last) {
      const i64 begin = first * kBundle, end = min(last * kBundle, units);
      multiply_block(job, 0, rows, begin * gates, end * gates);
      done(begin, end);
    });
  }

 private:
  struct Job {
    Rows<Real> a;  // in the encoding of the weights
    const PackedWeights<Real>& weights;
    Rows<Real> out;
    Instruction instruction;
    bool descending, accumulate;
  };

  // Rows cut into tiles of nearly equal height. The first `taller` have one row more.
  struct Tiles {
    Tiles(int rows, int max_height)
        : count((rows + max_height - 1) / max_height), height(rows / count), taller(rows % count) {}

    int count, height, taller;
  };

  static i64 cost(i64 rows, const PackedWeights<Real>& weights) {
    return (rows + 1) * weights.panels().vectors * weights.panels().k;
  }
  RowScale* row_scales() const { return static_cast<RowScale*>(row_scales_.data()); }

  Job prepare(Rows<Real> a, i64 rows, const PackedWeights<Real>& weights, Rows<Real> out,
              bool descending, bool accumulate) {
    Instruction instruction = Instruction(weights.encoding());
    if (instruction == Instruction::kBytes && has_dot_) instruction = Instruction::kDot;
    if constexpr (std::is_same_v<Real, float>) {
      if (instruction != Instruction::kReal) a = encode(a, rows, weights, instruction);
    }
    return {a, weights, out, instruction, descending, accumulate};
  }

  Rows<float> encode(Rows<float> a, i64 rows, const PackedWeights<float>& weights,
                     Instruction instruction) {
    const i64 elements = weights.panels().k * elements_per_k(instruction), count = weights.k();
    const Rows<float> to{static_cast<Floats*>(encoded_.data()), row_stride<float>(elements)};
    threads_.parallel_for(rows, rows * count / 2, [&](i64 begin, i64 end) {
      for (i64 row = begin; row < end; ++row) {
        if (instruction == Instruction::kPairs) {
          pair_neighbours(to[row], a.scalars(row), count);
        } else {
          row_scales()[row] =
              quantize_row(to[row], a.scalars(row), count, instruction == Instruction::kDot);
        }
      }
    });
    return to;
  }

  // How much of K to take at a time, so that those columns of A stay in the L2 cache while the
  // panels pass through it.
  static i64 k_block(const Job& job, i64 rows, const Tiles& tiles) {
    const i64 k = job.weights.panels().k;
    if (k <= kSumBlock || tiles.count == 1 || job.instruction >= Instruction::kBytes) return k;
    const i64 bytes_per_k = rows * sizeof(Real) + 2 * kPanelVectors * kVectorBytes;
    return max(1, system::cpu().l2_bytes / 2 / (bytes_per_k * kSumBlock)) * kSumBlock;
  }

  // Rows [first_row, end_row) and vectors [begin, end) of the result.
  void multiply_block(const Job& job, i64 first_row, i64 end_row, i64 begin, i64 end) const {
    if (!job.weights.has_panels()) return multiply_strips(job, first_row, end_row, begin, end);
    const Panels<Real>& b = job.weights.panels();
    const Tiles tiles(end_row - first_row, tile_rows(job.instruction));
    const int span = tile_vectors(tiles.height + (tiles.taller > 0));
    // Columns go in pieces of `span` vectors that start on a panel. Piece -1 is what comes before.
    const i64 origin = round_up(begin, kPanelVectors), first_piece = begin < origin ? -1 : 0;
    const i64 last_piece = ceil_div(end - origin + span, span) - 2;
    const i64 block = k_block(job, end_row - first_row, tiles);
    const i64 a_stride = job.a.stride * kLanes<Real>, c_stride = job.out.stride * kLanes<Real>;
    TileRun<Real> run{};
    run.a_row_stride = a_stride, run.a_k_stride = elements_per_k(job.instruction);
    run.b_k_stride = b.k_stride, run.b_panel_stride = b.panel_stride;
    run.c_row_stride = c_stride;
    run.prefetch_step = min(kCacheLine, ceil_div(kPanelVectors * kVectorBytes, tiles.count));
    const auto first_vector = [&](i64 piece) { return max(begin, origin + piece * span); };
    const i64 start = job.descending ? last_piece : first_piece, step = job.descending ? -1 : 1;
    i64 k = 0;
    do {
      run.k = min(block, b.k - k);
      run.accumulate = job.accumulate || k > 0;
      // Other cores wrote part of A, and its cache lines would come from them one by one.
      for (i64 row = first_row; threads_.size() > 1 && row < end_row; ++row) {
        prefetch(job.a.scalars(row) + k, run.k * run.a_k_stride * sizeof(Real));
      }
      for (i64 piece = start, left = last_piece - first_piece; left >= 0; piece += step, --left) {
        const i64 v = first_vector(piece), vectors = min(end, origin + (piece + 1) * span) - v;
        run.b = b.column(v) + k * b.k_stride;
        const auto* next = left > 0 ? b.column(first_vector(piece + step)) + k * b.k_stride
                           : k + block < b.k
                               ? b.column(first_vector(start)) + (k + block) * b.k_stride
                               : run.b;
        run.prefetch = reinterpret_cast<const char*>(next);
        const auto run_rows = [&](i64 row, int height, int count) {
          if (count == 0) return;
          run.a = job.a.scalars(row) + k, run.a_step = height * a_stride;
          run.c = job.out.scalars(row) + v * kLanes<Real>, run.c_step = height * c_stride;
          run.count = count;
          if (job.instruction >= Instruction::kBytes) {
            run.row_scales = row_scales() + row, run.column_scales = job.weights.scales() + v;
          }
          run_tiles(job.instruction, height, vectors, run);
          run.prefetch += count * run.k * run.prefetch_step;
        };
        run_rows(first_row, tiles.height + 1, tiles.taller);
        run_rows(first_row + tiles.taller * (tiles.height + 1), tiles.height,
                 tiles.count - tiles.taller);
      }
    } while ((k += block) < b.k);
  }

  static void multiply_strips(const Job& job, i64 first_row, i64 end_row, i64 begin, i64 end) {
    const PackedWeights<Real>& weights = job.weights;
    const Tiles tiles(end_row - first_row, kStripRows);
    // Each tile prefetches its share of the next strip, a little in each turn of its inner loop.
    const i64 share = kLanes<Real> * weights.strip(0).row_bytes / tiles.count;
    const i64 turns = weights.panels().k / kStripGroup;
    const i64 step = min(kCacheLine, ceil_div(share, max(turns, 1)));
    for (i64 turn = begin; turn < end; ++turn) {
      const i64 v = job.descending ? begin + end - 1 - turn : turn;
      const Strip strip = weights.strip(v);
      const char* const next = weights.strip(turn + 1 == end  ? v
                                             : job.descending ? v - 1
                                                              : v + 1)
                                   .first;
      for (i64 tile = 0, row = first_row; tile < tiles.count; ++tile) {
        const int height = tiles.height + (tile < tiles.taller);
        strip_function<Real>(height, job.instruction, weights.dtype())(
            job.a.scalars(row), job.a.stride * kLanes<Real>, weights.panels().k, strip,
            weights.dtype(), {job.out[row] + v, job.out.stride}, job.accumulate,
            next + tile * share, step);
        row += height;
      }
    }
  }

  ThreadGroup& threads_;
  const bool has_dot_;
  Scratch encoded_, row_scales_;
};

}  // namespace lstm::cpu::INSTRUCTION_SET
