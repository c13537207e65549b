// The small kernels around a recurrence. They take every size at run time.
#include "cell.h"
#include "cuda/kernels/scalar.cuh"

namespace lstm::cuda {

// Gives each (direction, step of the span, row) to one warp.
template <class Visit>
INLINE void for_each_line(const Launch& launch, i64 first_step, i64 steps, const Visit& visit) {
  constexpr int kWarps = kSupportThreads / kWarp;
  const Layer& layer = launch.layer;
  const i64 batch = layer.sequence.batch, count = layer.directions * steps * batch;
  for (i64 item = i64(block_index()) * kWarps + warp_index(); item < count;
       item += block_count() * kWarps) {
    const int side = item % layer.directions;
    const i64 row = item / layer.directions % batch, step = item / layer.directions / batch;
    const Direction& d = layer.direction[side];
    const Work& work = launch.work[side];
    visit(d, work, Track{row, layer.sequence.length(row), d.reverse},
          work.span.at(first_step + step, !d.reverse));
  }
}

template <class Value>
INLINE void fill_row(const Array& to, i64 width, const Value& value) {
  constexpr int kInFlight = 4;
  for (i64 first = lane_index(); first < width; first += kInFlight * kWarp) {
    Real values[kInFlight];
    UNROLL for (int i = 0; i < kInFlight; ++i) values[i] =
        first + i * kWarp < width ? value(first + i * kWarp) : 0;
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarp < width) write(to, first + i * kWarp, values[i]);
    }
  }
}

// Fills `fed` and `x`, where given, for the span.
KERNEL(gather_operands, kSupportThreads, Launch, launch) {
  const Layer& layer = launch.layer;
  const Sequence& sequence = layer.sequence;
  for_each_line(launch, 0, launch.work[0].span.steps(),
                [&](auto& d, auto& work, const Track& track, i64 t) {
                  if (sequence.offsets && !track.active(t)) return;
                  const i64 line = sequence.line(t, track.row);
                  if (work.fed) {
                    const Array h = layer.previous_h(d, sequence, track, t);
                    fill_row(work.fed + (work.span.steps() == 1 ? track.row : line) * layer.output,
                             layer.output, [&](i64 i) {
                               return d.keep ? read(h, i) * (d.keep[track.row * layer.output + i]
                                                                 ? Real(layer.keep_scale)
                                                                 : 0)
                                             : read(h, i);
                             });
                  }
                  if (work.x) {
                    fill_row(work.x + line * layer.input, layer.input, [&](i64 i) {
                      return track.active(t) ? read(layer.x, line * layer.input + i) : 0;
                    });
                  }
                });
}

// The remaining kernels down to sum_gradients serve projections, whose h the cells never see.

KERNEL(gather_last_h, kSupportThreads, Launch, launch) {
  const Layer& layer = launch.layer;
  for_each_line(launch, 0, 1, [&](auto& d, auto&, const Track& track, i64) {
    const Array h = track.length
                        ? d.y + layer.sequence.line(track.last(), track.row) * layer.y_stride()
                        : d.h0 + track.row * layer.output;
    fill_row(d.h_n + track.row * layer.output, layer.output, [&](i64 i) { return read(h, i); });
  });
}

INLINE Real carried_through_product(const Layer& layer, const Direction& d, const Work& work,
                                    const Track& track, i64 t, i64 unit) {
  return carried_dh(layer, layer.sequence, d, work.span, track, t, unit, [&](i64 next) {
    return read(work.product, layer.sequence.line(next, track.row) * layer.output + unit);
  });
}

INLINE void gather_dh(const Launch& launch, i64 first_step, i64 steps) {
  const Layer& layer = launch.layer;
  for_each_line(launch, first_step, steps, [&](auto& d, auto& work, const Track& track, i64 t) {
    if (layer.sequence.offsets && !track.active(t)) return;
    const i64 line = layer.sequence.line(t, track.row);
    fill_row(work.total_dh + line * layer.output, layer.output, [&](i64 i) {
      return track.active(t) ? read(d.dy, line * layer.y_stride() + i) +
                                   carried_through_product(layer, d, work, track, t, i)
                             : 0;
    });
  });
}

KERNEL(gather_span_dh, kSupportThreads, Launch, launch) {
  gather_dh(launch, 0, launch.work[0].span.steps());
}

KERNEL(gather_step_dh, kSupportThreads, Launch, launch) { gather_dh(launch, launch.step, 1); }

KERNEL(gather_entering_dh, kSupportThreads, Launch, launch) {
  const Layer& layer = launch.layer;
  for_each_line(launch, 0, 1, [&](auto& d, auto& work, const Track& track, i64) {
    fill_row(d.dh0 + track.row * layer.output, layer.output, [&](i64 i) {
      return carried_through_product(layer, d, work, track, work.span.exit(track), i);
    });
  });
}

// Adds up the slots of `sums` in a fixed order: the gradients of biases and peepholes.
KERNEL(sum_gradients, kSumThreads, Launch, launch) {
  constexpr int kSlices = kSumThreads / kSumColumns;
  auto& partials = shared_memory<Real[kSlices][kSumColumns]>();
  const Layer& layer = launch.layer;
  const int side = block_index() % layer.directions, slice = thread_index() / kSumColumns;
  const int local = thread_index() % kSumColumns;
  const Weights& gradients = layer.direction[side].gradients;
  const i64 column = block_index() / layer.directions * kSumColumns + local,
            biases = kGates * layer.hidden;
  const bool wanted =
      column < (gradients.peephole ? kSums * layer.hidden : biases) && launch.work[side].sums;
  Real sum = 0;
  for (i64 slot = slice; wanted && slot < launch.slots; slot += kSlices) {
    sum +=
        *in_global(elements<Real>(launch.work[side].sums) + slot * kSums * layer.hidden + column);
  }
  partials[slice][local] = sum;
  sync_block();
  if (slice > 0 || !wanted) return;
  for (int other = 1; other < kSlices; ++other) sum += partials[other][local];
  if (column < biases) {
    write(gradients.bias_ih, column, sum);
    write(gradients.bias_hh, column, sum);
  } else {
    write(gradients.peephole, column - biases, sum);
  }
}

KERNEL(convert, kSupportThreads, MaskedCopy, conversion) {
  for (i64 i = i64(block_index()) * kSupportThreads + thread_index(); i < conversion.count;
       i += block_count() * kSupportThreads) {
    write(conversion.to, i,
          read(conversion.from, i) *
              (conversion.keep ? conversion.keep[i] * Real(conversion.scale) : 1));
  }
}

// Never launched: the host asks how many clusters of it would fit.
KERNEL(probe_occupancy, kSupportThreads, int, unused) {}

KERNEL(write_table, kSupportThreads, TablePiece, piece) {
  for (int i = thread_index(); i < piece.count; i += kSupportThreads)
    piece.destination[i] = piece.above_base[i];
}

}  // namespace lstm::cuda
