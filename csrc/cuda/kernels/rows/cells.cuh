// A step of a few cells of one row, between what their lines give and what they store.
#pragma once

#include "cuda/kernels/rows/walk.cuh"

namespace lstm::cuda {

// From the z and the entering c in `results` to its c and h. cell(v) gives a unit's UnitCell.
template <int Width, class Results, class CellOf>
INLINE void advance_cells(Results& results, const CellOf& cell) {
  UNROLL for (int v = 0; v < Width; ++v) {
    const auto& z = results.z;
    const auto step = cell(v).forward({z[0][v], z[1][v], z[2][v], z[3][v]}, results.entering[v]);
    results.c[v] = step.c;
    results.h[v] = step.h;
  }
}

// Writes dz, and moves dc one step back unless the row has ended.
template <int Width, class Given>
INLINE void reverse_cells(const Given& given, bool runs, const Pack<float, Width>& dh,
                          Pack<float, Width>& dc, Pack<float, Width> (&dz)[kGates]) {
  const UnitCell cell = make_cell([](int) { return 0.f; });  // the Jacobians hold its parameters
  UNROLL for (int v = 0; v < Width; ++v) {
    float unit_dz[kGates], moved = kStates ? dc[v] + given.dc[v] : dc[v];
    cell.backward(given.jacobians[v], dh[v] + given.dy[v], moved, unit_dz);
    if (!kRagged || runs) dc[v] = given.cut ? 0 : moved;
    UNROLL for (int gate = 0; gate < kGates; ++gate) dz[gate][v] = unit_dz[gate];
  }
}

}  // namespace lstm::cuda
