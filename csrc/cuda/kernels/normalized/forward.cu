// One forward step of a layer-normalised layer's directions, after the host's product with W_hh.
#include "cuda/kernels/normalized/row.cuh"
#include "cuda/kernels/stepwise/forward_cells.cuh"

namespace lstm::cuda {

KERNEL(run, kThreads, Launch, launch) {
  Means means(shared_memory<Means::Shared, SHARED_BYTES>());
  const ForwardCells cells(launch);
  Row row(cells);
  Values c{}, h{};
  if (cells.track.active(cells.t)) {
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      row.products[kFromInput][gate] = cells.values_of(cells.input[gate]);
      row.products[kFromState][gate] = cells.values_of(cells.product[gate]);
      if (!cells.active) continue;
      cells.store(cells.d.gates, cells.gate_offset(kGates + gate), row.products[kFromState][gate]);
    }
    row.run(cells.parameters, cells.entering(), means);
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
