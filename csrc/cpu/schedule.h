// Splits a layer over threads: by direction, then by batch rows, then within each step.
#pragma once

#include "cpu/packed_weights.h"
#include "cpu/target.h"
#include "cpu/thread_group.h"
#include "cpu/threads.h"
#include "system.h"

namespace lstm::cpu::INSTRUCTION_SET {

struct Schedule {
  int partitions_per_direction, group_threads, threads;
  i64 chunk_tokens;  // a chunk's input GEMM and weight gradients are each one GEMM
  Processor processor;

  // With `private_gradients`, each partition sums weight gradients of its own.
  Schedule(const Layer& layer, Processor processor, bool private_gradients) : processor(processor) {
    const Weights& w = layer.direction[0].weights;
    const i64 input_bytes = packed_bytes(layer, w.ih, layer.input);
    const i64 recurrent_bytes = packed_bytes(layer, w.hh, layer.output);
    // Each chunk makes a pass over the weights, but a short one keeps its own rows in cache.
    chunk_tokens = input_bytes + recurrent_bytes > 4 * system::cpu().l2_bytes ? 256 : 128;
    threads = useful_threads(layer, input_bytes, recurrent_bytes);
    const int per_direction = max(1, threads / layer.directions);
    const i64 most = max_partitions(layer, input_bytes, recurrent_bytes, private_gradients);
    int& partitions = partitions_per_direction = max(1, min(per_direction, most));
    // Partitions have equal numbers of threads. No more than an eighth may be left over.
    while (per_direction / partitions * partitions * 8 < per_direction * 7) --partitions;
    group_threads = per_direction / partitions;
    threads = min(threads, layer.directions * partitions * group_threads);
  }

 private:
  // The vector multiply-adds that repay waking a thread, and starting one.
  static constexpr i64 kMinThreadCost = 1 << 17, kMinNewThreadCost = 1 << 19;
  // Weights of this size make a step so short that sharing it between threads gains little.
  static constexpr i64 kSmallWeights = 1 << 20;

  static i64 packed_bytes(const Layer& layer, Array weights, i64 columns) {
    const i64 values = weight_blocks(layer.kind) * layer.hidden * columns;
    return values * size_of(wide(layer.dtype)) /
           values_per_element(usage_of(layer).encoding(weights));
  }

  int useful_threads(const Layer& layer, i64 input_bytes, i64 recurrent_bytes) const {
    const Sequence& s = layer.sequence;
    // One row of a narrow layer has only its input GEMM to share.
    const bool steps_are_serial = s.batch * layer.directions == 1 &&
                                  recurrent_bytes / kVectorBytes < ThreadGroup::kMinSliceCost;
    const i64 bytes = input_bytes + (steps_are_serial ? 0 : recurrent_bytes);
    const i64 cost = (s.tokens + 1) * layer.directions * bytes / kVectorBytes;
    // A second core also doubles the cache, which pays even in a call of one token.
    const bool fills_cache = 4 * bytes > 3 * max(system::cpu().l2_bytes, kSmallWeights);
    const i64 count = teams_start_slowly() ? cost / kMinNewThreadCost
                                           : max(1 + fills_cache, cost / kMinThreadCost);
    return max(1, min(processor.threads, count));
  }

  static i64 max_partitions(const Layer& layer, i64 input_bytes, i64 recurrent_bytes,
                            bool private_gradients) {
    const Sequence& s = layer.sequence;
    // Every partition reads all the weights in each step. Unless they stay in its core's cache, it
    // needs enough rows to hide that, and the more the wider its vectors are.
    const i64 step_bytes = recurrent_bytes + (s.steps == 1 ? input_bytes : 0);
    const i64 min_rows = step_bytes <= system::cpu().l2_bytes ? 1
                         : step_bytes <= kSmallWeights
                             ? 2
                             : max(3, 3 * kVectorBytes / 32) * (s.steps == 1 ? 1 : 2);
    if (!private_gradients) return s.batch / min_rows;
    // Private gradients must be small, or no larger than the partition's share of the saved gates.
    const bool small = input_bytes + recurrent_bytes <= 2 * kSmallWeights;
    const i64 min_tokens = min(layer.input + layer.output, small ? 128 : s.tokens + 1);
    return min(s.batch / min_rows, s.tokens / min_tokens);
  }
};

}  // namespace lstm::cpu::INSTRUCTION_SET
