// Splits a layer over threads: by direction, then by batch rows, then within each step.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "cpu/crew.h"
#include "cpu/operand.h"
#include "cpu/target.h"
#include "cpu/threads.h"

namespace lstm::cpu::INSTRUCTION_SET {

// A chunk holds the steps whose input products and weight gradients are taken together.
constexpr i64 kChunkLines = 256;

struct Schedule {
  int lanes_per_direction, crew_size, threads;
  bool vnni;

  Schedule(const Layer& layer, Processor processor, bool private_gradients) : vnni(processor.vnni) {
    const Sequence& s = layer.sequence;
    const i64 rows =
        ceil_div(weight_blocks(layer.kind) * layer.hidden, values_per_element(encoding_of(layer)));
    const i64 weights = rows * (layer.input + layer.output);
    const auto bytes = [&](i64 elements) { return elements * size_of(wide(layer.dtype)); };
    const i64 cost = (s.tokens + 1) * layer.directions * weights / kLanes<float>;
    // A second core also doubles the cache, which pays in the smallest call.
    const bool fills_cache = 4 * bytes(weights) > 3 * kCoreCacheBytes;
    threads = min(processor.threads, max(1 + fills_cache, cost / kLeastThreadCost));
    if (threads > 1 && teams_start_slowly()) {
      threads = max(1, min(threads, cost / kLeastNewThreadCost));
    }
    const int per_direction = max(1, threads / layer.directions);
    // A lane streams all the weights of a step for its own rows, which takes enough rows to pay
    // unless they stay in the core's cache. Its private gradients may be no larger than its share
    // of the gates.
    const bool cached = bytes(s.steps == 1 ? weights : rows * layer.output) <= kCoreCacheBytes;
    i64 most = s.batch / (cached ? 1 : s.steps == 1 ? kTileRows : 2 * kTileRows);
    if (private_gradients) most = min(most, s.tokens / (layer.input + layer.output));
    lanes_per_direction = max(1, min(per_direction, most));
    while (per_direction / lanes_per_direction * lanes_per_direction * 8 < per_direction * 7) {
      --lanes_per_direction;
    }
    crew_size = per_direction / lanes_per_direction;
    threads = min(threads, layer.directions * lanes_per_direction * crew_size);
  }

 private:
  static constexpr i64 kCoreCacheBytes = 1 << 20;
  static constexpr i64 kLeastThreadCost = 8 * Crew::kLeastSliceCost, kLeastNewThreadCost = 1 << 19;
};

// One line of a chunk: a step of the row that is at `slot` in its group.
struct Line {
  i64 t, slot;
};

// The rows of one direction that one crew runs from start to end.
class Lane {
 public:
  Lane(const Layer& layer, const Schedule& schedule, int index)
      : layer(layer),
        side(index / schedule.lanes_per_direction),
        direction(layer.direction[side]),
        crew(schedule.crew_size) {
    const int count = schedule.lanes_per_direction;
    const Sequence& s = layer.sequence;
    // Packed rows are sorted, so they are dealt in turn; others stay beside their neighbours.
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
    group_size = ceil_div(tracks_.size(), ceil_div(tracks_.size(), kChunkLines));
    chunk_size = group_size * min(s.steps, kChunkLines / group_size);
    lines.reserve(chunk_size);
  }

  // Sets `group` and `rows` to each group of rows in turn.
  template <class Visit>
  void for_each_group(const Visit& visit) {
    for (i64 first = 0; first < i64(tracks_.size()); first += group_size) {
      group = tracks_.data() + first;
      rows = min(group_size, tracks_.size() - first);
      visit();
    }
  }

  // Fills `lines` with each chunk of the group in turn.
  template <class Visit>
  void for_each_chunk(bool descending, const Visit& visit) {
    const i64 steps = group[0].length;
    for (i64 done = 0; done < steps;) {
      lines.clear();
      for (; done < steps; ++done) {
        const i64 t = descending ? steps - 1 - done : done;
        const i64 active = std::partition_point(group, group + rows,
                                                [&](auto& track) { return track.active(t); }) -
                           group;
        if (i64(lines.size()) + active > chunk_size) break;
        for (i64 slot = 0; slot < active; ++slot) lines.push_back({t, slot});
      }
      visit(i64(lines.size()));
    }
  }

  // Calls visit(t, first line, active rows) for each step of the chunk.
  template <class Visit>
  void for_each_step(const Visit& visit) const {
    for (size_t first = 0, end = 0; first < lines.size(); first = end) {
      while (end < lines.size() && lines[end].t == lines[first].t) ++end;
      visit(lines[first].t, i64(first), i64(end - first));
    }
  }

  // Shares a loop over rows that each cost about `width` scalar instructions.
  template <class Visit>
  void for_each(i64 count, i64 width, const Visit& visit) {
    crew.share(count, count * width / kLanes<float>, [&](i64 begin, i64 end) {
      for (i64 index = begin; index < end; ++index) visit(index);
    });
  }

  // The most slices that a loop over the rows of a step can have.
  int row_slices() const { return min(crew.size(), group_size); }

  // Where a line of the chunk lies in the layer's tensors.
  i64 line(i64 index) const {
    return layer.sequence.token(lines[index].t, group[lines[index].slot].row);
  }
  i64 element(const Strides& strides, i64 index) const {
    return layer.sequence.element(strides, lines[index].t, group[lines[index].slot].row);
  }
  // Where a slot's row lies in the states.
  i64 origin(i64 slot) const { return layer.sequence.origin(group[slot].row); }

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
  const int side;
  const Direction& direction;
  Crew crew;
  i64 group_size, chunk_size;
  const Track* group = nullptr;
  i64 rows = 0;
  std::vector<Line> lines;

 private:
  std::vector<Track> tracks_;
};

// One worker for each lane. They allocate here because no exception may leave a parallel region.
template <class Worker, class Weights>
std::vector<std::unique_ptr<Worker>> hire(const Layer& layer, const Schedule& schedule,
                                          const Weights* const (&weights)[2]) {
  std::vector<std::unique_ptr<Worker>> workers;
  for (int index = 0; index < layer.directions * schedule.lanes_per_direction; ++index) {
    workers.push_back(std::make_unique<Worker>(layer, schedule, index,
                                               *weights[index / schedule.lanes_per_direction]));
  }
  return workers;
}

// Packs the weights, then runs every worker with its crew.
template <class Weights, class Worker>
void run_lanes(const Schedule& schedule, const std::optional<Weights> (&unpacked)[2],
               const std::vector<std::unique_ptr<Worker>>& workers) {
  const auto work = [&](int thread, int team) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (const auto& weights : unpacked) {
      if (weights) weights->pack(thread, team);
    }
    if (team > 1 && unpacked[0]) {
#pragma omp barrier
    }
    const int lanes = workers.size();
    if (thread >= lanes) return workers[thread % lanes]->lane.crew.serve(thread / lanes);
    for (int index = thread; index < lanes; index += team) {
      workers[index]->run();
      workers[index]->lane.crew.dismiss();
    }
  };
  run_team(schedule.threads, std::cref(work));
}

}  // namespace lstm::cpu::INSTRUCTION_SET
