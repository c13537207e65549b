// One forward step of a layer's directions: the gate products and the state update.
#include "cuda/kernels/stepwise/forward_cells.cuh"
#include "cuda/kernels/stepwise/product.cuh"

namespace lstm::cuda {

static_assert(!kOwnProduct || kUnits == 8 * kGroups);

// Rows of x or h for a lane, null for zeros, with any dropout masks.
struct LaneRows {
  const Scalar* row[kTiles];
  const bool* keep[kTiles];
};

// Adds the rows times this block's rows of a weight. Output 4u + gate is unit u's, and a gate
// that the weight does not feed gets some other gate's product.
template <int Depth, bool Masked, class BlockOf>
INLINE void add_product(const Place& at, const Array& matrix, const BlockOf& block_of,
                        const LaneRows& rows, WarpSums& sums) {
  struct Stage {
    Words weights[kGroups][4], rows[kTiles];
    Pack<bool, kSliceDepth> keep[Masked ? kTiles : 1];
  };
  const auto load = [&](int k) {
    Stage stage{};
    UNROLL for (int i = 0; i < kGates * kGroups; ++i) {
      const int unit = min(at.first_unit + i / kGates * 8 + lane_index() / 4, kHidden - 1);
      const i64 row = max(0, block_of(i % kGates)) * kHidden + unit;
      stage.weights[i / kGates][i % kGates] = load_slice<Depth>(elements(matrix) + row * Depth, k);
    }
    UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      stage.rows[tile] = load_slice<Depth>(rows.row[tile], k);
      if (Masked && rows.row[tile]) {
        stage.keep[tile] = load_pack<kSliceDepth, Depth>(rows.keep[tile], k);
      }
    }
    return stage;
  };
  stream_depth<Depth>(load, [&](Stage stage) {
    UNROLL for (int tile = 0; Masked && tile < kTiles; ++tile) {
      Slice slice = reinterpret<Slice>(stage.rows[tile]);
      UNROLL for (int k = 0; k < kSliceDepth; ++k) slice[k] = stage.keep[tile][k] ? slice[k] : 0;
      stage.rows[tile] = reinterpret<Words>(slice);
    }
    sums.add(stage.weights, stage.rows);
  });
}

INLINE void add_recurrent_product(const Place& at, WarpSums& sums) {
  if (!at.d.h0 && at.launch.step == 0) return;
  LaneRows h;
  UNROLL for (int tile = 0; tile < kTiles; ++tile) {
    const Track track = at.track_of(8 * tile + lane_index() / 4);
    h.row[tile] = elements(at.launch.layer.previous_h(at.d, at.sequence, track, at.t));
    if (kDropout && h.row[tile]) h.keep[tile] = at.d.keep + at.sequence.origin(track.row) * kOutput;
  }
  add_product<kOutput, kDropout>(
      at, at.d.weights.hh, [](int gate) { return recurrent_block(kKind, gate); }, h, sums);
  sums.for_each([&](auto& sum, int gate) {
    if (kDropout) sum *= Real(at.launch.layer.keep_scale);
    if (recurrent_block(kKind, gate) < 0) sum = 0;
  });
}

template <int Input>
INLINE void add_input_product(const Place& at, WarpSums& sums) {
  const Layer& layer = at.launch.layer;
  LaneRows x;
  UNROLL for (int tile = 0; tile < kTiles; ++tile) {
    const Track track = at.track_of(8 * tile + lane_index() / 4);
    x.row[tile] = track.active(at.t)
                      ? elements(layer.x) + at.sequence.element(layer.x_strides, at.t, track.row)
                      : nullptr;
  }
  // A GRU's last gate keeps what it has.
  Real kept[kIsGru ? 8 * kTiles * kGroups : 1];
  int count = 0;
  sums.for_each([&](auto& sum, int gate) {
    if (input_block(kKind, gate) < 0) kept[count++] = sum;
  });
  add_product<Input, false>(
      at, at.d.weights.ih, [](int gate) { return input_block(kKind, gate); }, x, sums);
  count = 0;
  sums.for_each([&](auto& sum, int gate) {
    if (input_block(kKind, gate) < 0) sum = kept[count++];
  });
}

// W_hh h, and W_ih x if it is fused, for this thread's cells.
INLINE void multiply(const Place& at, Partials& shared, Values (&z)[kGates]) {
  WarpSums sums(shared.exchange[warp_index()]);
  // Packed rows are sorted, so a block whose first row has ended has nothing to do.
  if (!kPacked || at.track_of(0).active(at.t)) {
    add_recurrent_product(at, sums);
    if constexpr (kFusedInput > 0) add_input_product<kFusedInput>(at, sums);
  }
  shared.put(sums);
  UNROLL for (int v = 0; v < kWidth; ++v) {
    if (!at.exists) continue;
    const auto gates = shared.total<kGates>(at.local_row(), (at.local_unit() + v) * kGates);
    UNROLL for (int gate = 0; gate < kGates; ++gate) z[gate][v] = gates[gate];
  }
}

// The host has taken it.
INLINE void multiply(const ForwardCells& cells, NoPartials&, Values (&z)[kGates]) {
  UNROLL for (int gate = 0; gate < kGates; ++gate) z[gate] = cells.values_of(cells.product[gate]);
}

SHARING_KERNEL(run, kThreads, kSharingBlocks, Launch, launch) {
  const ForwardCells cells(launch);
  Values z[kGates], c, h;
  multiply(cells, shared_memory<ProductShared, SHARED_BYTES>(), z);
  if (!cells.exists) return;

  UNROLL for (int v = 0; v < kWidth; ++v) {
    Real unit_z[kGates];
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      unit_z[gate] = z[gate][v] += cells.input[gate][v];
    }
    const UnitCell::Step step = cells.parameters.cell(v).forward(unit_z, cells.entering()[v]);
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
