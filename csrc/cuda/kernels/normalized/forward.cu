// One forward step of a layer-normalised layer's directions, after the host's GEMM with W_hh.
#include "cuda/kernels/normalized/row.cuh"
#include "cuda/kernels/stepwise/forward_cells.cuh"

namespace lstm::cuda {

KERNEL(KERNEL_NAME, kThreads, Launch, launch) {
  Means means(shared_memory<Means::Shared, SHARED_BYTES>());
  const ForwardCells cells(launch);
  Row row(cells);
  // W_ih x arrives in Real, in the memory where both GEMMs' results will be saved. A barrier of the
  // means lies between every thread's reading it and any thread's saving.
  Pending<Real> input[kGates];
  UNROLL for (int gate = 0; gate < kGates; ++gate) {
    const Array token = cells.work.z + cells.gate_offset(0);
    input[gate] = cells.fetch<Real>(token, gate * kHidden, cells.active);
  }
  Values c{}, h{};
  if (cells.track.active(cells.t)) {
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      row.gemms[kFromInput][gate] = cells.values_of(input[gate]);
      row.gemms[kFromState][gate] = cells.values_of(cells.gemm_out[gate]);
    }
    row.run(cells.parameters, cells.c_prev(), means);
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      if (!cells.active) continue;
      if (kSixteenBit)
        cells.store(cells.d.gates, cells.gate_offset(gate), cells.values_of(input[gate]));
      cells.store(cells.d.gates, cells.gate_offset(kGates + gate),
                  cells.values_of(cells.gemm_out[gate]));
    }
    UNROLL for (int v = 0; v < kWidth; ++v) {
      const UnitCell::Step step = row.step(v).step;
      c[v] = step.c;
      h[v] = step.h;
    }
  }
  cells.finish(c, h);
  cells.copy_x();
}

}  // namespace lstm::cuda
