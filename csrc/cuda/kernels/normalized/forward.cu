// One forward step of a layer-normalised layer's directions, after the host's product with W_hh.
#include "cuda/kernels/normalized/row.cuh"
#include "cuda/kernels/stepwise/forward_cells.cuh"

namespace lstm::cuda {

KERNEL(run, kThreads, Launch, launch) {
  Means means(shared_memory<Means::Shared, SHARED_BYTES>());
  const ForwardCells cells(launch);
  Row row(cells);
  // W_ih x comes wide, in the place of both saved products. A barrier of the means lies between
  // every thread's reading it and any thread's saving.
  Pending<Real> input[kGates];
  UNROLL for (int gate = 0; gate < kGates; ++gate) {
    const Array line = cells.work.z + cells.gate_offset(0);
    input[gate] = cells.fetch<Real>(line, gate * kHidden, cells.active);
  }
  Values c{}, h{};
  if (cells.track.active(cells.t)) {
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      row.products[kFromInput][gate] = cells.values_of(input[gate]);
      row.products[kFromState][gate] = cells.values_of(cells.product[gate]);
    }
    row.run(cells.parameters, cells.entering(), means);
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      if (!cells.active) continue;
      if (kSixteenBit)
        cells.store(cells.d.gates, cells.gate_offset(gate), cells.values_of(input[gate]));
      cells.store(cells.d.gates, cells.gate_offset(kGates + gate),
                  cells.values_of(cells.product[gate]));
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
