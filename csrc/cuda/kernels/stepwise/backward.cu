// One backward step of a layer's directions: the product that carries dh, then the gate gradients.
// One more launch after the span's last step gives the gradient of the entering h.
#include "cuda/kernels/stepwise/product.cuh"

namespace lstm::cuda {

static_assert(kUnits == kPairOutputs && !(kOwnProduct && kProjected));

struct Shared {
  Partials partials;
  const Scalar* dz[kRows];
};

INLINE i64 step_of(const Launch& launch, const Span& span, const Track& track) {
  return launch.step < span.steps() ? span.at(launch.step, !track.reverse) : span.exit(track);
}

// Leaves the next step's dz times W_hh in the partials.
INLINE void multiply(const Launch& launch, const Sequence& sequence, const CellPlace& place,
                     Shared& shared) {
  const Direction& d = launch.layer.direction[place.side];
  const Work& work = launch.work[place.side];
  constexpr int kDepth = kGates * kHidden;
  if (thread_index() < kRows) {
    const i64 row = place.first_row + thread_index();
    const Track track{row, length_of(sequence, row), d.reverse};
    const i64 next = track.after(step_of(launch, work.span, track));
    shared.dz[thread_index()] = work.span.covers(track, next)
                                    ? elements(work.dz) + sequence.line(next, row) * kDepth
                                    : nullptr;
  }
  sync_block();

  WarpSums sums;
  accumulate<kDepth>(
      sums,
      [&](int k, Slice(&to)[4]) {
        UNROLL for (int i = 0; i < kDepthPerLane; ++i) {
          Pack<Scalar, 4> units{};
          if (k + i < kDepth) {
            units = load_pack<4, kHidden>(elements(d.weights.hh) + i64(k + i) * kHidden,
                                          place.first_unit + lane_index() / 4 * 4);
          }
          UNROLL for (int output = 0; output < 4; ++output) to[output][i] = units[output];
        }
      },
      [&](int row, int k) { return load_slice<kDepth>(shared.dz[row], k); });
  sums.store(shared.partials);
  sync_block();
}

// The host passes dc from one launch to the next through dc0 and dc_n.
KERNEL(run, kThreads, Launch, launch) {
  Shared& shared = shared_memory<Shared, SHARED_BYTES>();
  const Sequence sequence = sequence_of(launch);
  const CellPlace place(launch.layer);
  const Direction& d = launch.layer.direction[place.side];
  const Work& work = launch.work[place.side];
  const int unit = place.unit;
  const bool leaving = launch.step == work.span.steps();
  const UnitCell cell =
      make_cell([&](int index) { return cell_parameter(d.weights, index, unit); });
  if constexpr (kOwnProduct) {
    if (launch.step > 0) multiply(launch, sequence, place, shared);
  }

  Real sums[kSums] = {};
  for (int local = thread_index() / kUnits; local < kRows; local += CellPlace::kRowStep) {
    const i64 row = place.first_row + local, state = row * kHidden + unit;
    if (row >= sequence.batch || unit >= kHidden) break;
    const Track track{row, sequence.length(row), d.reverse};
    const i64 t = step_of(launch, work.span, track);
    const auto carried = [&] {
      return carried_dh(launch.layer, sequence, d, work.span, track, t, unit, [&](i64 next) {
        return kOwnProduct ? total(shared.partials, local, unit % kUnits)
                           : read(work.product, sequence.line(next, row) * kHidden + unit);
      });
    };
    if (leaving) {
      write(d.dh0, state, carried());
      continue;
    }
    const i64 line = sequence.line(t, row);
    Real dc = read(d.dc_n, state), dz[kGates] = {}, h = 0;
    if (track.active(t)) {
      Real z[kGates];
      UNROLL for (int gate = 0; gate < kGates; ++gate) z[gate] =
          read(work.z, (line * kGates + gate) * kHidden + unit);
      const UnitCell::Jacobian jacobian = cell.linearize(z, read(d.cells, line * kHidden + unit));
      const Real dh = read(work.dh, line * launch.h_stride + unit) + (kProjected ? 0 : carried());
      cell.backward(jacobian, dh, dc, dz, sums);
      h = jacobian.h;
      if (track.cut(sequence, t)) dc = 0;
    }
    write(d.dc0, state, dc);
    if (kPacked && !track.active(t)) continue;
    UNROLL for (int gate = 0; gate < kGates; ++gate)
        write(work.dz, (line * kGates + gate) * kHidden + unit, dz[gate]);
    if (kProjected) write(work.h, line * launch.h_stride + unit, h);
  }
  if (!leaving) {
    store_sums(launch, work,
               place.first_row / kRows * CellPlace::kRowStep + thread_index() / kUnits, unit, sums);
  }
}

}  // namespace lstm::cuda
