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

  Schedule(const Layer& layer, Processor processor, bool private_gradients) : processor(processor) {
    const Sequence& s = layer.sequence;
    const i64 rows =
        ceil_div(weight_blocks(layer.kind) * layer.hidden,
                 values_per_element(usage_of(layer).encoding(layer.direction[0].weights.hh)));
    const i64 weights = rows * (layer.input + layer.output);
    const auto bytes = [&](i64 elements) { return elements * size_of(wide(layer.dtype)); };
    const i64 cost = (s.tokens + 1) * layer.directions * weights / kLanes<float>;
    // Each chunk makes a pass over the weights, but a short one keeps its own rows in cache.
    chunk_tokens = bytes(weights) > 4 * system::cpu().l2_bytes ? 256 : 128;
    // A second core also doubles the cache, which pays in the smallest call.
    const bool fills_cache = 4 * bytes(weights) > 3 * system::cpu().l2_bytes;
    threads = min(processor.threads, max(1 + fills_cache, cost / kMinThreadCost));
    if (threads > 1 && teams_start_slowly()) {
      threads = max(1, min(threads, cost / kMinNewThreadCost));
    }
    const int per_direction = max(1, threads / layer.directions);
    // A partition streams all the weights of a step for its own rows, which takes enough rows to
    // pay unless they stay in the core's cache. Its private gradients may be no larger than its
    // share of the gates.
    const bool cached =
        bytes(s.steps == 1 ? weights : rows * layer.output) <= system::cpu().l2_bytes;
    i64 most = s.batch / (cached ? 1 : s.steps == 1 ? kTileRows : 2 * kTileRows);
    if (private_gradients) most = min(most, s.tokens / (layer.input + layer.output));
    partitions_per_direction = max(1, min(per_direction, most));
    while (per_direction / partitions_per_direction * partitions_per_direction * 8 <
           per_direction * 7) {
      --partitions_per_direction;
    }
    group_threads = per_direction / partitions_per_direction;
    threads = min(threads, layer.directions * partitions_per_direction * group_threads);
  }

 private:
  static constexpr i64 kMinThreadCost = 8 * ThreadGroup::kMinSliceCost, kMinNewThreadCost = 1 << 19;
};

}  // namespace lstm::cpu::INSTRUCTION_SET
