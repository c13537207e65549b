// The state update of Width cells of one row, in both passes.
#pragma once

#include "cuda/kernels/recurrence/walk.cuh"

namespace lstm::cuda {

// Computes results.c and results.h from results.z and results.c_prev. cell(v) gives unit v's
// UnitCell.
template <int Width, class Results, class CellOf>
INLINE void advance_cells(Results& results, const CellOf& cell) {
  UNROLL for (int v = 0; v < Width; ++v) {
    const auto& z = results.z;
    const auto step = cell(v).forward({z[0][v], z[1][v], z[2][v], z[3][v]}, results.c_prev[v]);
    results.c[v] = step.c;
    results.h[v] = step.h;
  }
}

// Writes dz, and moves dc one step back unless the row has ended.
template <int Width, class Inputs>
INLINE void reverse_cells(const Inputs& inputs, bool runs, const Pack<float, Width>& dh,
                          Pack<float, Width>& dc, Pack<float, Width> (&dz)[kGates]) {
  const UnitCell cell = make_cell([](int) { return 0.f; });  // the Jacobians hold its parameters
  UNROLL for (int v = 0; v < Width; ++v) {
    float unit_dz[kGates], moved = kStates ? dc[v] + inputs.dc[v] : dc[v];
    cell.backward(inputs.jacobians[v], dh[v] + inputs.dy[v], moved, unit_dz);
    if (!kRagged || runs) dc[v] = inputs.reset ? 0 : moved;
    UNROLL for (int gate = 0; gate < kGates; ++gate) dz[gate][v] = unit_dz[gate];
  }
}

}  // namespace lstm::cuda
