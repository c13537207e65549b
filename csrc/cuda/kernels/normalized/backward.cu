// One backward step of a layer-normalised layer's directions, after the host's GEMM with W_hh.
#include "cuda/kernels/normalized/row.cuh"
#include "cuda/kernels/stepwise/backward_cells.cuh"

namespace lstm::cuda {

// Replaces the gradients of normalized values by those of the values themselves.
template <int Sets, int Parts>
INLINE void unnormalize(const ThreadMap& at, Means& means, Values (&d)[Sets][Parts],
                        const Values (&normalized)[Sets][Parts],
                        const Moments<Real> (&moments)[Sets]) {
  Real mean[2 * Sets] = {};
  UNROLL for (int i = 0; i < Sets * Parts * kWidth; ++i) {
    const int set = i / kWidth / Parts, part = i / kWidth % Parts, v = i % kWidth;
    if (!at.is_real(v)) continue;
    mean[2 * set] += d[set][part][v];
    mean[2 * set + 1] += d[set][part][v] * normalized[set][part][v];
  }
  means.take(mean, Parts * kHidden);
  UNROLL for (int i = 0; i < Sets * Parts * kWidth; ++i) {
    const int set = i / kWidth / Parts, part = i / kWidth % Parts, v = i % kWidth;
    d[set][part][v] = moments[set].gradient(d[set][part][v], normalized[set][part][v],
                                            mean[2 * set], mean[2 * set + 1]);
  }
}

// Each row has its own slot of Work::sums. This adds term(i, v) to Count of its sums.
template <int Count, class Term>
INLINE void add_to_sums(const ThreadMap& at, int first, const Term& term) {
  if (!at.exists || !at.work.sums) return;
  const auto offset = [&](int i) { return (at.track.row * kNormalizedSums + first + i) * kHidden; };
  Pending<Real> before[Count];
  UNROLL for (int i = 0; i < Count; ++i) {
    before[i] = at.fetch<Real>(at.work.sums, offset(i), at.launch.add_sums);
  }
  UNROLL for (int i = 0; i < Count; ++i) {
    Values sums;
    UNROLL for (int v = 0; v < kWidth; ++v) sums[v] = before[i][v] + term(i, v);
    store_pack<kHidden>(elements<Real>(at.work.sums) + offset(i), at.unit, sums);
  }
}

INLINE void step_back(const BackwardCells& cells, Row& row, Means& means,
                      Values (&dz)[kSources][kGates], Values& dc, Values& h) {
  row.run(cells.parameters, cells.values_of(cells.c_prev), means);
  Values dh, d_shifted, d_cell[1][1];
  UNROLL for (int v = 0; v < kWidth; ++v) {
    dh[v] = cells.dh(v, cells.gemm_out[v]);
    d_shifted[v] = row.step(v).shifted_gradient(dh[v]);
    d_cell[0][0][v] = d_shifted[v] * row.cell_gain[v];
  }
  static_assert(kCellShiftSums == kCellGainSums + 1);
  add_to_sums<2>(cells, kCellGainSums, [&](int i, int v) {
    return i == 0 ? d_shifted[v] * row.cell[0][0][v] : d_shifted[v];
  });
  unnormalize(cells, means, d_cell, row.cell, row.cell_moments);

  Real sums[kWidth][kSums] = {}, d_gates[kWidth][kGates];
  UNROLL for (int v = 0; v < kWidth; ++v) {
    const UnitCell cell = cells.parameters.cell(v);
    const UnitCell::Jacobian jacobian = row.step(v).linearize(cell, cells.c_prev[v]);
    dc[v] = cells.dc(v) + d_cell[0][0][v];
    cell.backward(jacobian, dh[v], dc[v], d_gates[v], sums[v]);
    h[v] = jacobian.h;
    UNROLL for (int i = 0; i < kSources * kGates; ++i) {
      dz[i / kGates][i % kGates][v] = d_gates[v][i % kGates] * row.gain[i / kGates][i % kGates][v];
    }
  }
  add_to_sums<kUsedSums>(cells, 0, [&](int i, int v) { return sums[v][i]; });
  static_assert(kRecurrentGainSums == kInputGainSums + kGates);
  add_to_sums<kSources * kGates>(cells, kInputGainSums, [&](int i, int v) {
    return d_gates[v][i % kGates] * row.gemms[i / kGates][i % kGates][v];
  });
  unnormalize(cells, means, dz, row.gemms, row.gemm_moments);
}

KERNEL(KERNEL_NAME, kThreads, Launch, launch) {
  Means means(shared_memory<Means::Shared, SHARED_BYTES>());
  const BackwardCells cells(launch);
  Row row(cells);
  Pending<> recurrent[kGates];
  UNROLL for (int gate = 0; gate < kGates; ++gate) {
    recurrent[gate] = cells.fetch(cells.work.z, cells.gate_offset(kGates + gate), cells.active);
  }
  cells.leave(cells.values_of(cells.gemm_out));

  Values dz[kSources][kGates] = {}, dc{}, h{};
  if (cells.in_span && cells.track.active(cells.t)) {
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      row.gemms[kFromInput][gate] = cells.values_of(cells.z[gate]);
      row.gemms[kFromState][gate] = cells.values_of(recurrent[gate]);
    }
    step_back(cells, row, means, dz, dc, h);
    // Normalising zeros magnifies this gradient, which might overflow 16 bits. It is not needed.
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      if (cells.h_prev_is_zero()) dz[kFromState][gate] = {};
    }
  } else if (!launch.add_sums) {
    add_to_sums<kNormalizedSums>(cells, 0, [](int, int) { return 0; });
  }
  cells.store_gates(0, dz[kFromInput]);
  cells.store_gates(kGates, dz[kFromState]);
  cells.finish(dz[kFromState], dc, h);
}

}  // namespace lstm::cuda
