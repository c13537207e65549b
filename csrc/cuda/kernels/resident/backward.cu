// A span of a layer's backward recurrence in one launch, with W_hh resident on the chip. A block
// multiplies its own gate gradients by its own rows of W_hh, which moves fewer bytes than
// gathering every block's.
#include "cuda/kernels/resident/product.cuh"
#include "cuda/kernels/resident/reduce_scatter.cuh"

namespace lstm::cuda {

// The depth goes by unit, then gate.
using Recurrent = ResidentMatrix<kPaddedHidden, kGates * kUnits, DEPTH_WARPS, HELD>;
using Scatter = ReduceScatter<DEPTH_WARPS>;

struct Shared {
  Recurrent::Shared weights;
  Scatter::Shared exchange;
  Recurrent::ScaledOperand dz[2];
  TeamShared team;
  Values dh[kPhases][kCellThreads], dc[kPhases][kCellThreads];
  bool was_cut[kPhases][kCellThreads];
};

// The work of the threads that own cells.
class Cells {
 public:
  // All of a turn that does not depend on dh.
  struct Prepared {
    UnitCell::Jacobian jacobians[kWidth];
    Values dy;
    bool cut;
  };
  struct Results {
    Values dz[kGates], h;
  };

  INLINE Cells(const Launch& launch, const Member& me, Shared& shared)
      : launch_(launch),
        me_(me),
        shared_(shared),
        gates_(me, me.work.z, launch.z_stride),
        gate_gradients_(me, me.work.dz, launch.z_stride),
        cells_(me, me.d.cells),
        h_(me, me.work.h, launch.h_stride),
        h_gradients_(me, me.work.dh, launch.h_stride) {}

  INLINE void start() {
    NO_UNROLL for (int phase = 0; phase < kPhases; ++phase) {
      shared_.dh[phase][thread_index()] = me_.read_state(me_.d.dh_n, phase);
      shared_.dc[phase][thread_index()] = me_.read_state(me_.d.dc_n, phase);
    }
    fetch({0, 0});
  }

  INLINE Prepared prepare(Turn turn) {
    Prepared prepared;
    UNROLL for (int v = 0; v < kWidth; ++v) {
      const float z[kGates] = {z_[0][v], z_[1][v], z_[2][v], z_[3][v]};
      prepared.jacobians[v] = me_.cell(v).linearize(z, c_[0][v]);
      prepared.dy[v] = dy_[0][v];
    }
    prepared.cut = cut_;
    fetch(turn.next());
    return prepared;
  }

  // Leaves dz in shared memory too, for the product.
  INLINE Results step(Turn turn, const Prepared& prepared, const Scatter& scatter) {
    const bool active = me_.runs(me_.track(turn.phase), turn.step);
    const Values dh = carried(turn, scatter);
    Values dc = shared_.dc[turn.phase][thread_index()];
    Results results;
    float operand[kWidth * kGates];
    UNROLL for (int v = 0; v < kWidth; ++v) {
      float dz[kGates] = {};
      if (active && me_.is_real(v))
        me_.cell(v).backward(prepared.jacobians[v], dh[v] + prepared.dy[v], dc[v], dz, sums_[v]);
      if (prepared.cut) dc[v] = 0;
      UNROLL for (int gate = 0; gate < kGates; ++gate) operand[v * kGates + gate] =
          results.dz[gate][v] = dz[gate];
      results.h[v] = active ? prepared.jacobians[v].h : 0;
    }
    shared_.dz[turn.parity()].put(me_.local_row(), me_.local_unit() * kGates, operand);
    shared_.dc[turn.phase][thread_index()] = dc;
    if (kRagged) shared_.dh[turn.phase][thread_index()] = dh;
    if (kResets) shared_.was_cut[turn.phase][thread_index()] = prepared.cut;
    return results;
  }

  INLINE void store(Turn turn, const Results& results) const {
    const Track track = me_.track(turn.phase);
    if (!me_.runs(track, turn.step) && !me_.is_padding(track)) return;
    gate_gradients_.store(me_.line(track, turn.step), results.dz);
    if (kProjected) h_.store(me_.line(track, turn.step), &results.h);
  }

  INLINE void leave(Turn turn, const Scatter& scatter) const {
    me_.write_state(me_.d.dh0, turn.phase, carried(turn, scatter));
    me_.write_state(me_.d.dc0, turn.phase, shared_.dc[turn.phase][thread_index()]);
  }

  INLINE void finish() const {
    UNROLL for (int v = 0; v < kWidth; ++v) {
      store_sums(launch_, me_.work, me_.group * kRows + me_.local_row(), me_.unit() + v, sums_[v]);
    }
  }

 private:
  // What the turn before sent back, or the dh that the row has held while inactive.
  INLINE Values carried(Turn turn, const Scatter& scatter) const {
    const Turn before = turn.before();
    if (turn.step == 0 || (kRagged && !me_.runs(me_.track(turn.phase), before.step))) {
      return shared_.dh[turn.phase][thread_index()];
    }
    if (kResets && shared_.was_cut[turn.phase][thread_index()]) return {};
    Values dh = scatter.total(before, me_);
    UNROLL for (int v = 0; kDropout && v < kWidth; ++v) {
      dh[v] *= me_.keeps(turn.phase, v) ? float(launch_.layer.keep_scale) : 0;
    }
    return dh;
  }

  INLINE void fetch(Turn turn) {
    const Track track = me_.track(turn.phase);
    const bool active = me_.runs(track, turn.step);
    cut_ = active && track.cut(me_.sequence, me_.time(turn.step));
    if (active) {
      const i64 line = me_.line(track, turn.step);
      gates_.fetch(z_, line);
      cells_.fetch(c_, line);
      if (h_gradients_) h_gradients_.fetch(dy_, line);
    }
    if (me_.runs(track, turn.step + kPrefetchSteps)) {
      const i64 line = me_.line(track, turn.step + kPrefetchSteps);
      gates_.prefetch(line);
      cells_.prefetch(line);
      if (h_gradients_) h_gradients_.prefetch(line);
    }
  }

  const Launch& launch_;
  const Member& me_;
  Shared& shared_;
  const GateColumns gates_, gate_gradients_;
  const Columns<Scalar> cells_;
  const Columns<Scalar> h_, h_gradients_;
  // The next turn's, in flight.
  GateColumns::Line z_ = {};
  Columns<Scalar>::Line c_ = {};
  Columns<Scalar>::Line dy_ = {};
  bool cut_ = false;
  float sums_[kWidth][kSums] = {};
};

KERNEL(run, kThreads, Launch, launch) {
  Shared& shared = shared_memory<Shared, SHARED_BYTES>();
  const Member me(launch, shared.team, true);
  Scatter scatter(launch, shared.exchange);
  Cells cells(launch, me, shared);
  me.fill_shared();
  zero_shared(shared.dz);  // nobody writes the depth's padding
  const Recurrent recurrent(
      static_cast<const Words*>(me.work.fragments) + packed_warp(me) * Recurrent::kWarpWords,
      packed_scales<Recurrent::kWarpWords>(me.work.fragments)[packed_warp(me)], shared.weights);
  sync_team_start();
  if (me.owns_cells()) cells.start();

  // Where phases take turns, the stores' latency is hidden and their registers are better freed.
  constexpr bool kStoreLast = kPhases == 1 && kWidth < 4;
  Turn turn{0, 0};
  NO_UNROLL for (; turn.step < me.steps; turn = turn.next()) {
    const Cells::Prepared prepared = me.owns_cells() ? cells.prepare(turn) : Cells::Prepared{};
    if (kPhases == 1 && turn.step > 0) scatter.request(turn.before(), me);
    if (turn.step > 0) scatter.receive(turn.before(), me);
    const Cells::Results results =
        me.owns_cells() ? cells.step(turn, prepared, scatter) : Cells::Results{};
    if (!kStoreLast && me.owns_cells()) cells.store(turn, results);
    sync_block();
    if (kPhases > 1) scatter.request(turn.next().before(), me);
    recurrent.multiply(shared.dz[turn.parity()],
                       [&](int slice, int row, int unit, const Pack<float, 4>& dh) {
                         scatter.send(turn, me, slice, row, unit, dh);
                       });
    if (kStoreLast && me.owns_cells()) cells.store(turn, results);
  }

  NO_UNROLL for (; turn.step == me.steps; turn = turn.next()) {
    scatter.request(turn.before(), me);
    if (turn.step > 0) scatter.receive(turn.before(), me);
    if (me.owns_cells()) cells.leave(turn, scatter);
    sync_block();
  }
  if (me.owns_cells()) cells.finish();
  sync_team_end();
}

INLINE void pack_weights(const Packing& packing, int block) {
  const PackPlace place{block};
  const Array& weights = packing.hh;
  Recurrent::pack(
      place.warp,
      [&](int output, int k) {
        return place.weight<kHidden>(weights, k % kGates, k / kGates, output);
      },
      static_cast<Words*>(packing.fragments) + block * Recurrent::kWarpWords,
      packed_scales<Recurrent::kWarpWords>(packing.fragments) + block);
}

KERNEL(prepare, kPackThreads, Preparation, preparation) {
  prepare_with(preparation,
               [](const Packing& packing, int block) { pack_weights(packing, block); });
}

}  // namespace lstm::cuda
