// One forward step of a layer's directions: the gate products and the state update.
#include "cuda/kernels/stepwise/product.cuh"

namespace lstm::cuda {

static_assert(!kOwnProduct || kGates * kUnits == kPairOutputs);

struct Shared {
  Partials partials;
  const Scalar *h[kRows], *x[kRows];
};

// Leaves W_hh h, and W_ih x if it is fused, in the partials. Output 4u + gate is unit u's.
INLINE void multiply(const Launch& launch, const Sequence& sequence, const CellPlace& place, i64 t,
                     Shared& shared) {
  const Layer& layer = launch.layer;
  const Direction& d = layer.direction[place.side];
  if (thread_index() < kRows) {
    const i64 row = place.first_row + thread_index();
    const Track track{row, length_of(sequence, row), d.reverse};
    shared.h[thread_index()] = elements(layer.previous_h(d, sequence, track, t));
    shared.x[thread_index()] =
        track.active(t) ? elements(layer.x) + sequence.line(t, row) * kFusedInput : nullptr;
  }
  sync_block();

  const int unit = place.first_unit + lane_index() / 4;
  const auto weight_row = [&](const Array& weights, int gate, i64 width) {
    return unit < kHidden ? elements(weights) + (gate * kHidden + unit) * width : nullptr;
  };
  WarpSums sums;
  accumulate<kOutput>(
      sums,
      [&](int k, Slice(&to)[4]) {
        UNROLL for (int gate = 0; gate < kGates; ++gate) to[gate] =
            load_slice<kOutput>(weight_row(d.weights.hh, gate, kOutput), k);
      },
      [&](int row, int k) {
        Slice h = load_slice<kOutput>(shared.h[row], k);
        if (kDropout && shared.h[row]) {
          const bool* keep = d.keep + (place.first_row + row) * kOutput;
          UNROLL for (int i = 0; i < kDepthPerLane; ++i) {
            if (k + i < kOutput && !keep[k + i]) h[i] = 0;
          }
        }
        return h;
      });
  if (kDropout) sums.scale(layer.keep_scale);
  if constexpr (kFusedInput > 0) {
    accumulate<kFusedInput>(
        sums,
        [&](int k, Slice(&to)[4]) {
          UNROLL for (int gate = 0; gate < kGates; ++gate) to[gate] =
              load_slice<kFusedInput>(weight_row(d.weights.ih, gate, kFusedInput), k);
        },
        [&](int row, int k) { return load_slice<kFusedInput>(shared.x[row], k); });
  }
  sums.store(shared.partials);
  sync_block();
}

// The host passes the cell state from one launch to the next through c_n and c0.
KERNEL(run, kThreads, Launch, launch) {
  Shared& shared = shared_memory<Shared, SHARED_BYTES>();
  const Sequence sequence = sequence_of(launch);
  const CellPlace place(launch.layer);
  const Direction& d = launch.layer.direction[place.side];
  const Work& work = launch.work[place.side];
  const i64 t = work.span.at(launch.step, d.reverse);
  const int unit = place.unit;
  const UnitCell cell =
      make_cell([&](int index) { return cell_parameter(d.weights, index, unit); });
  if constexpr (kOwnProduct) multiply(launch, sequence, place, t, shared);

  for (int local = thread_index() / kUnits; local < kRows; local += CellPlace::kRowStep) {
    const i64 row = place.first_row + local, state = row * kHidden + unit;
    if (row >= sequence.batch || unit >= kHidden) return;
    const Track track{row, sequence.length(row), d.reverse};
    const i64 line = sequence.line(t, row);
    Real c = track.cut(sequence, t) ? 0 : read(d.c0, state);
    if (track.active(t)) {
      Real z[kGates];
      UNROLL for (int gate = 0; gate < kGates; ++gate) {
        const i64 at = (line * kGates + gate) * kHidden + unit;
        z[gate] = read(work.z, at) +
                  (kOwnProduct ? total(shared.partials, local, unit % kUnits * kGates + gate)
                               : read(work.product, (row * kGates + gate) * kHidden + unit));
        write(d.gates, at, z[gate]);
      }
      write(d.cells, line * kHidden + unit, c);
      const UnitCell::Step step = cell.forward(z, c);
      c = step.c;
      write(work.h, line * launch.h_stride + unit, step.h);
      if (!kProjected && t == track.last()) write(d.h_n, state, step.h);
    } else {
      if (!kPacked) write(work.h, line * launch.h_stride + unit, 0);
      if (!kProjected && track.length == 0) write(d.h_n, state, read(d.h0, state));
    }
    write(d.c_n, state, c);
  }
}

}  // namespace lstm::cuda
