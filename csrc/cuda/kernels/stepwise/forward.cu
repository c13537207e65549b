// One forward step of a layer's directions: the gates' GEMMs and the state update.
#include "cuda/kernels/stepwise/forward_cells.cuh"
#include "cuda/kernels/stepwise/gemm.cuh"

namespace lstm::cuda {

static_assert(!kOwnGemm || kUnits == 8 * kGroups);

// Rows of x or h for a lane, null for zeros, with any dropout masks.
struct LaneRows {
  const Scalar* row[kTiles];
  const bool* keep[kTiles];
};

// Accumulates the rows times this block's rows of a weight. Output 4u + gate is unit u's. A gate
// that the weight does not feed gets another gate's result, which the caller discards.
template <int K, bool Masked, class BlockOf>
INLINE void add_gemm(const ThreadMap& at, const Array& matrix, const BlockOf& block_of,
                     const LaneRows& rows, WarpSums& sums) {
  struct Stage {
    Words weights[kGroups][4], rows[kTiles];
    Pack<bool, kSliceK> keep[Masked ? kTiles : 1];
  };
  const auto load = [&](int k) {
    Stage stage{};
    UNROLL for (int i = 0; i < kGates * kGroups; ++i) {
      const int unit = min(at.first_unit + i / kGates * 8 + lane_index() / 4, kHidden - 1);
      const i64 row = max(0, block_of(i % kGates)) * kHidden + unit;
      stage.weights[i / kGates][i % kGates] = load_slice<K>(elements(matrix) + row * K, k);
    }
    UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      stage.rows[tile] = load_slice<K>(rows.row[tile], k);
      if (Masked && rows.row[tile]) {
        stage.keep[tile] = load_pack<kSliceK, K>(rows.keep[tile], k);
      }
    }
    return stage;
  };
  stream_k<K>(load, [&](Stage stage) {
    UNROLL for (int tile = 0; Masked && tile < kTiles; ++tile) {
      Slice slice = reinterpret<Slice>(stage.rows[tile]);
      UNROLL for (int k = 0; k < kSliceK; ++k) slice[k] = stage.keep[tile][k] ? slice[k] : 0;
      stage.rows[tile] = reinterpret<Words>(slice);
    }
    sums.add(stage.weights, stage.rows);
  });
}

INLINE void add_recurrent_gemm(const ThreadMap& at, WarpSums& sums) {
  if (!at.d.h0 && at.launch.step == 0) return;
  LaneRows h;
  UNROLL for (int tile = 0; tile < kTiles; ++tile) {
    const Track track = at.track_of(8 * tile + lane_index() / 4);
    h.row[tile] = elements(at.launch.layer.previous_h(at.d, at.sequence, track, at.t));
    if (kDropout && h.row[tile]) h.keep[tile] = at.d.keep + at.sequence.origin(track.row) * kOutput;
  }
  add_gemm<kOutput, kDropout>(
      at, at.d.weights.hh, [](int gate) { return recurrent_block(kKind, gate); }, h, sums);
  sums.for_each([&](auto& sum, int gate) {
    if (kDropout) sum *= Real(at.launch.layer.keep_scale);
    if (recurrent_block(kKind, gate) < 0) sum = 0;
  });
}

template <int Input>
INLINE void add_input_gemm(const ThreadMap& at, WarpSums& sums) {
  const Layer& layer = at.launch.layer;
  LaneRows x;
  UNROLL for (int tile = 0; tile < kTiles; ++tile) {
    const Track track = at.track_of(8 * tile + lane_index() / 4);
    x.row[tile] = track.active(at.t)
                      ? elements(layer.x) + at.sequence.element(layer.x_strides, at.t, track.row)
                      : nullptr;
  }
  // Gates that W_ih does not feed are saved across its GEMM.
  Real kept[sums_gemms(kKind) ? 1 : 8 * kTiles * kGroups];
  int count = 0;
  sums.for_each([&](auto& sum, int gate) {
    if (input_block(kKind, gate) < 0) kept[count++] = sum;
  });
  add_gemm<Input, false>(
      at, at.d.weights.ih, [](int gate) { return input_block(kKind, gate); }, x, sums);
  count = 0;
  sums.for_each([&](auto& sum, int gate) {
    if (input_block(kKind, gate) < 0) sum = kept[count++];
  });
}

// W_hh h, and W_ih x if it is fused, for this thread's cells.
INLINE void multiply(const ThreadMap& at, Partials& shared, Values (&z)[kGates]) {
  WarpSums sums(shared.exchange[warp_index()]);
  // Packed rows are sorted, so a block whose first row has ended has nothing to do.
  if (!kPacked || at.track_of(0).active(at.t)) {
    add_recurrent_gemm(at, sums);
    if constexpr (kFusedInput > 0) add_input_gemm<kFusedInput>(at, sums);
  }
  shared.put(sums);
  UNROLL for (int v = 0; v < kWidth; ++v) {
    if (!at.exists) continue;
    const auto gates = shared.total<kGates>(at.local_row(), (at.local_unit() + v) * kGates);
    UNROLL for (int gate = 0; gate < kGates; ++gate) z[gate][v] = gates[gate];
  }
}

// The same, where the host has run the GEMMs.
INLINE void multiply(const ForwardCells& cells, NoPartials&, Values (&z)[kGates]) {
  UNROLL for (int gate = 0; gate < kGates; ++gate) z[gate] = cells.values_of(cells.gemm_out[gate]);
}

SHARING_KERNEL(KERNEL_NAME, kThreads, kSharingBlocks, Launch, launch) {
  const ForwardCells cells(launch);
  Values z[kGates], c, h;
  multiply(cells, shared_memory<GemmShared, SHARED_BYTES>(), z);
  if (!cells.exists) return;

  UNROLL for (int v = 0; v < kWidth; ++v) {
    Real unit_z[kGates];
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      unit_z[gate] = z[gate][v] += cells.input[gate][v];
    }
    const UnitCell::Step step = cells.parameters.cell(v).forward(unit_z, cells.c_prev()[v]);
    c[v] = step.c;
    h[v] = step.h;
  }
  UNROLL for (int gate = 0; gate < kGates; ++gate) {
    if (cells.active) cells.store(cells.d.gates, cells.gate_offset(gate), z[gate]);
  }
  cells.finish(c, h);
  cells.copy_x();
}

}  // namespace lstm::cuda
