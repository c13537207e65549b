// The batch rows of one direction that one thread group runs from the first step to the last.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "cpu/schedule.h"

namespace lstm::cpu::INSTRUCTION_SET {

// One step of one batch row.
struct Token {
  i64 t;
  i64 slot;   // the row's place in its block
  i64 index;  // Sequence::token
};

// Rows go in blocks, each through the whole sequence, and a block's steps go in chunks.
class Partition {
 public:
  Partition(const Layer& layer, const Schedule& schedule, int index)
      : layer(layer),
        direction_index(index / schedule.partitions_per_direction),
        direction(layer.direction[direction_index]),
        threads(schedule.group_threads) {
    const int count = schedule.partitions_per_direction;
    const Sequence& s = layer.sequence;
    // Packed rows are sorted by length, so partitions take them in turn to get equal work.
    const i64 part = index % count;
    const i64 end = s.offsets ? s.batch : s.batch * (part + 1) / count;
    for (i64 row = s.offsets ? part : s.batch * part / count; row < end;
         row += s.offsets ? count : 1) {
      tracks_.push_back({row, s.length(row), direction.reverse});
    }
    // Longest first, so that the active rows of a step are always the first slots.
    if (s.has_padding()) {
      std::stable_sort(tracks_.begin(), tracks_.end(),
                       [](auto& a, auto& b) { return a.length > b.length; });
    }
    block_rows = ceil_div(tracks_.size(), ceil_div(tracks_.size(), schedule.chunk_tokens));
    chunk_size = block_rows * min(s.steps, schedule.chunk_tokens / block_rows);
    tokens.reserve(chunk_size);
  }

  // Sets `block` and `rows` to each block of rows in turn.
  template <class Visit>
  void for_each_row_block(const Visit& visit) {
    for (i64 first = 0; first < i64(tracks_.size()); first += block_rows) {
      block = tracks_.data() + first;
      rows = min(block_rows, tracks_.size() - first);
      visit();
    }
  }

  // Fills `tokens` with each chunk of the block in turn.
  template <class Visit>
  void for_each_chunk(bool descending, const Visit& visit) {
    const i64 steps = block[0].length;
    for (i64 done = 0; done < steps;) {
      tokens.clear();
      for (; done < steps; ++done) {
        const i64 t = descending ? steps - 1 - done : done;
        const i64 active = std::partition_point(block, block + rows,
                                                [&](auto& track) { return track.active(t); }) -
                           block;
        if (i64(tokens.size()) + active > chunk_size) break;
        for (i64 slot = 0; slot < active; ++slot)
          tokens.push_back({t, slot, layer.sequence.token(t, block[slot].row)});
      }
      visit(i64(tokens.size()));
    }
  }

  // Calls visit(t, first token, active rows) for each step of the chunk.
  template <class Visit>
  void for_each_step(const Visit& visit) const {
    for (size_t first = 0, end = 0; first < tokens.size(); first = end) {
      while (end < tokens.size() && tokens[end].t == tokens[first].t) ++end;
      visit(tokens[first].t, i64(first), i64(end - first));
    }
  }

  // A parallel loop over rows that each cost about `width` scalar instructions.
  template <class Visit>
  void for_each(i64 count, i64 width, const Visit& visit) {
    threads.parallel_for(count, count * width / kLanes<float>, [&](i64 begin, i64 end) {
      for (i64 index = begin; index < end; ++index) visit(index);
    });
  }

  // The most slices that a loop over the rows of a step can have.
  int row_slices() const { return min(threads.size(), block_rows); }

  // Where a token of the chunk lies in the layer's tensors.
  i64 token(i64 index) const { return tokens[index].index; }
  i64 element(const Strides& strides, i64 index) const {
    return layer.sequence.element(strides, tokens[index].t, block[tokens[index].slot].row);
  }
  // Where a slot's row lies in the states.
  i64 origin(i64 slot) const { return layer.sequence.origin(block[slot].row); }

  void zero_padding(Array matrix, i64 stride, i64 width) const {
    if (!matrix || !layer.sequence.has_padding()) return;
    for (const Track& track : tracks_) {
      for (i64 t = track.length; t < layer.sequence.steps; ++t) {
        zero_row(matrix + layer.sequence.token(t, track.row) * stride, width);
      }
    }
  }

  // Recurrent dropout on one row of h or of its gradient.
  template <class Real>
  void drop(Real* h, i64 slot) const {
    if (!direction.keep) return;
    const auto* keep =
        reinterpret_cast<const unsigned char*>(direction.keep) + origin(slot) * layer.output;
    const Real scale = layer.keep_scale;
    for (i64 i = 0, count = layer.output; i < count; ++i) h[i] *= keep[i] * scale;
  }

  const Layer& layer;
  const int direction_index;
  const Direction& direction;
  ThreadGroup threads;
  i64 block_rows, chunk_size;
  const Track* block = nullptr;
  i64 rows = 0;
  std::vector<Token> tokens;

 private:
  std::vector<Track> tracks_;
};

// One worker for each partition. They allocate here because no exception may leave a parallel
// region.
template <class Worker, class Weights>
std::vector<std::unique_ptr<Worker>> make_workers(const Layer& layer, const Schedule& schedule,
                                                  const Weights* const (&weights)[2]) {
  std::vector<std::unique_ptr<Worker>> workers;
  for (int index = 0; index < layer.directions * schedule.partitions_per_direction; ++index) {
    workers.push_back(std::make_unique<Worker>(
        layer, schedule, index, *weights[index / schedule.partitions_per_direction]));
  }
  return workers;
}

// Packs the weights, then runs every worker with its thread group.
template <class Weights, class Worker>
void run_partitions(const Schedule& schedule, const std::optional<Weights> (&unpacked)[2],
                    const std::vector<std::unique_ptr<Worker>>& workers) {
  Barrier packed;
  const auto work = [&](int thread, int team) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (const auto& weights : unpacked) {
      if (weights) weights->pack(thread, team);
    }
    if (team > 1 && unpacked[0]) packed.arrive_and_wait(team);
    const int partitions = workers.size();
    if (thread >= partitions)
      return workers[thread % partitions]->partition.threads.serve(thread / partitions);
    for (int index = thread; index < partitions; index += team) {
      workers[index]->run();
      workers[index]->partition.threads.dismiss();
    }
  };
  run_team(schedule.threads, std::cref(work));
}

}  // namespace lstm::cpu::INSTRUCTION_SET
