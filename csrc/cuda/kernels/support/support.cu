// The small kernels around a recurrence. They take every size at run time.
#include "cuda/kernels/support/aux_ops.cuh"
#include "cuda/kernels/support/small_gemm.cuh"

namespace lstm::cuda {

KERNEL(lstm_ext_prepare, kAuxThreads, Preparation, preparation) {
  prepare_with(preparation, [](const Packing&, int) {});
}

KERNEL(lstm_ext_small_gemm, kAuxThreads, SmallGemms, gemms) {
  i64 block = block_index();
  const int index = find_job(gemms, block);
  if (index < gemms.count) return do_small_gemm(gemms.list[index], block);
  do_aux_op(gemms.aux_ops, block);
}

// Gives each (direction, step, row) to one warp.
template <class Visit>
INLINE void for_each_token(const Gathering& gathering, const Visit& visit) {
  constexpr int kWarps = kGatherThreads / kWarp;
  const Layer& layer = gathering.launch.layer;
  const i64 batch = layer.sequence.batch, count = layer.directions * gathering.steps * batch;
  for (i64 item = i64(block_index()) * kWarps + warp_index(); item < count;
       item += block_count() * kWarps) {
    const int dir = item % layer.directions;
    const i64 row = item / layer.directions % batch, step = item / layer.directions / batch;
    const Direction& d = layer.direction[dir];
    const Work& work = gathering.launch.work[dir];
    visit(d, work, Track{row, layer.sequence.length(row), d.reverse},
          work.span.at(gathering.first_step + step, !d.reverse));
  }
}

template <class Value>
INLINE void fill_row(const Array& to, i64 width, const Value& value) {
  constexpr int kInFlight = 4;
  for (i64 first = lane_index(); to && first < width; first += kInFlight * kWarp) {
    Real values[kInFlight];
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      values[i] = first + i * kWarp < width ? value(first + i * kWarp) : 0;
    }
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarp < width) write(to, first + i * kWarp, values[i]);
    }
  }
}

// What recurrent dropout multiplies element `at` of the states by.
INLINE Real kept(const Layer& layer, const Direction& d, i64 at) {
  return !d.keep ? 1 : d.keep[at] ? Real(layer.keep_scale) : 0;
}

// Fills Work::h_prev from y and h0.
KERNEL(lstm_ext_gather_h_prev, kGatherThreads, Gathering, gathering) {
  const Layer& layer = gathering.launch.layer;
  const Sequence& sequence = layer.sequence;
  for_each_token(gathering, [&](auto& d, auto& work, const Track& track, i64 t) {
    if (sequence.offsets && !track.active(t)) return;
    const Array h = layer.previous_h(d, sequence, track, t);
    const i64 state = sequence.origin(track.row) * layer.output;
    fill_row(work.h_prev + sequence.token(t, track.row) * gathering.launch.h_prev_stride,
             gathering.width,
             [&](i64 i) { return i < layer.output ? read(h, i) * kept(layer, d, state + i) : 0; });
  });
}

// The next two serve projected layers whose recurrence kernel sees h only before the projection.

KERNEL(lstm_ext_gather_last_h, kGatherThreads, Gathering, gathering) {
  const Layer& layer = gathering.launch.layer;
  for_each_token(gathering, [&](auto& d, auto&, const Track& track, i64) {
    const i64 state = layer.sequence.origin(track.row) * layer.output;
    const Array h = track.length
                        ? d.y + layer.sequence.token(track.last(), track.row) * layer.y_stride()
                        : d.h0 + state;
    fill_row(d.h_n + state, layer.output, [&](i64 i) { return read(h, i); });
  });
}

// Fills total_dh with dy plus the next step's recurrent gradient, and dh0 at a row's first step.
KERNEL(lstm_ext_gather_dh, kGatherThreads, Gathering, gathering) {
  const Launch& launch = gathering.launch;
  const Layer& layer = launch.layer;
  const Sequence& sequence = layer.sequence;
  for_each_token(gathering, [&](auto& d, auto& work, const Track& track, i64 t) {
    const i64 next = track.after(t), state = sequence.origin(track.row) * layer.output;
    const bool continues = work.span.covers(track, next);
    const Array from =
        !continues ? d.dh_n + state
        : track.is_reset(sequence, next)
            ? Array{}
            : work.gemm_out + sequence.token(next, track.row) * launch.gemm_out_stride;
    const auto carried = [&](i64 i) {
      return read(from, i) * (continues ? kept(layer, d, state + i) : 1);
    };
    if (t == work.span.exit(track)) fill_row(d.dh0 + state, layer.output, carried);
    if (t < work.span.begin || t >= work.span.end || (sequence.offsets && !track.active(t))) return;
    const Array dy = d.dy + sequence.element(layer.dy_strides, t, track.row);
    fill_row(work.total_dh + sequence.token(t, track.row) * layer.output, layer.output,
             [&](i64 i) { return track.active(t) ? read(dy, i) + carried(i) : 0; });
  });
}

// Never launched: the host asks how many clusters of it would fit.
KERNEL(lstm_ext_probe_occupancy, kGatherThreads, int, unused) {}

}  // namespace lstm::cuda
