// A layer's whole forward recurrence in one launch, with W_hh resident on the chip.
#include "cuda/kernels/resident/all_gather.cuh"
#include "cuda/kernels/resident/fused_input.cuh"

namespace lstm::cuda {

constexpr int kDepthWarps = DEPTH_WARPS;
using Recurrent = ResidentMatrix<kGates * kUnits, kPaddedHidden, kDepthWarps, HELD>;
using Input = FusedInput<kFusedInput, INPUT_HELD>;
using Gather = AllGather<Recurrent::kChunks>;
constexpr int kWarpWords = Recurrent::kWarpWords + Input::kWarpWords;
// Only a cluster has no barrier between one turn's update and the next turn's product.
constexpr int kSumBuffers = kExchange == Exchange::kCluster ? 2 : 1;

struct Shared {
  Recurrent::Shared weights;
  Gather::Shared exchange;
  GateSums sums[kSumBuffers][kDepthWarps];
  Input::Shared input;
  TeamShared team;
  Values c[kPhases][kCellThreads];
  float h0_peak[kPhases][kRows];
};

// The work of the threads that own cells.
class Cells {
 public:
  INLINE Cells(const Launch& launch, const Member& me, Shared& shared)
      : launch_(launch),
        me_(me),
        shared_(shared),
        products_(me, me.work.z, launch.z_stride),
        gates_(me, me.d.gates, launch.z_stride),
        cells_(me, me.d.cells),
        h_(me, me.work.h, launch.h_stride) {}

  // h0, unlike any later h, may be of any size, so each of its rows gets a scale of its own.
  INLINE void measure_h0() const {
    for (int i = warp_index(); kScaled && i < kPhases * kRows; i += kWarps) {
      const i64 row = me_.row(i / kRows, i % kRows);
      float peak = 0;
      for (int k = lane_index(); me_.d.h0 && row < me_.sequence.batch && k < kHidden; k += kWarp) {
        peak = raise_peak(peak, read(me_.d.h0, row * kHidden + k));
      }
      peak = peak_of_lanes<kWarp>(peak);
      if (lane_index() == 0) shared_.h0_peak[i / kRows][i % kRows] = peak;
    }
  }

  INLINE void start(const Gather& gather) {
    NO_UNROLL for (int phase = 0; phase < kPhases; ++phase) {
      shared_.c[phase][thread_index()] = me_.read_state(me_.d.c0, phase);
      const Values h0 = me_.read_state(me_.d.h0, phase);
      if (me_.track(phase).length == 0) me_.write_state(me_.d.h_n, phase, h0);
      gather.send({0, phase}, me_, as_operand({0, phase}, h0));
    }
    fetch({0, 0});
  }

  INLINE void step(Turn turn, const Input& input, const Gather& gather) {
    const Track track = me_.track(turn.phase);
    const bool active = me_.runs(track, turn.step);
    Values z[kGates], entering = shared_.c[turn.phase][thread_index()], c, h;
    add_products(turn, input, z);
    UNROLL for (int v = 0; v < kWidth; ++v) {
      if (cut_) entering[v] = 0;
      const float unit_z[kGates] = {z[0][v], z[1][v], z[2][v], z[3][v]};
      const UnitCell::Step result = me_.cell(v).forward(unit_z, entering[v]);
      c[v] = result.c;
      h[v] = active && me_.is_real(v) ? result.h : 0;
    }
    send({turn.step + 1, turn.phase}, track, h, gather);
    fetch(turn.next());
    if (active) {
      shared_.c[turn.phase][thread_index()] = c;
      store(turn, track, z, entering, h);
    } else if (me_.is_padding(track)) {
      h_.store(me_.line(track, turn.step), &h);
    }
  }

  INLINE void finish() const {
    NO_UNROLL for (int phase = 0; phase < kPhases; ++phase)
        me_.write_state(me_.d.c_n, phase, shared_.c[phase][thread_index()]);
  }

 private:
  INLINE bool is_first(Turn turn) const {
    return kRagged ? me_.time(turn.step) == me_.track(turn.phase).first() : turn.step == 0;
  }
  INLINE Scale scale_of(Turn turn) const {
    return Scale(kScaled && is_first(turn) ? shared_.h0_peak[turn.phase][me_.local_row()] : 1);
  }

  // Dropout's factor is left to add_products, where it cannot overflow 16 bits.
  INLINE Values as_operand(Turn turn, Values h) const {
    const float up = scale_of(turn).up;
    UNROLL for (int v = 0; v < kWidth; ++v) h[v] *= me_.keeps(turn.phase, v) ? up : 0;
    return h;
  }

  INLINE void send(Turn turn, const Track& track, Values h, const Gather& gather) const {
    if (turn.step == me_.steps) return;
    if (kRagged && is_first(turn)) h = me_.read_state(me_.d.h0, turn.phase);
    gather.send(turn, me_, as_operand(turn, h));
  }

  INLINE void add_products(Turn turn, const Input& input, Values (&z)[kGates]) const {
    const float factor = scale_of(turn).down * (kDropout ? float(launch_.layer.keep_scale) : 1);
    const auto& slices = shared_.sums[turn.parity() % kSumBuffers];
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      Values recurrent = slices[0].of(me_, gate);
      UNROLL for (int slice = 1; slice < kDepthWarps; ++slice) recurrent =
          recurrent + slices[slice].of(me_, gate);
      const Values fused = input.product(me_, turn, gate);
      UNROLL for (int v = 0; v < kWidth; ++v) {
        z[gate][v] = (kFusedInput ? fused[v] : z_[gate][v]) + (cut_ ? 0 : recurrent[v]) * factor;
      }
    }
  }

  INLINE void fetch(Turn turn) {
    const Track track = me_.track(turn.phase);
    const bool active = me_.runs(track, turn.step);
    cut_ = active && track.cut(me_.sequence, me_.time(turn.step));
    if (kFusedInput) return;
    if (active) products_.fetch(z_, me_.line(track, turn.step));
    if (me_.runs(track, turn.step + kPrefetchSteps))
      products_.prefetch(me_.line(track, turn.step + kPrefetchSteps));
  }

  INLINE void store(Turn turn, const Track& track, const Values (&z)[kGates],
                    const Values& entering, const Values& h) const {
    const i64 line = me_.line(track, turn.step);
    h_.store(line, &h);
    if (cells_) cells_.store(line, &entering);
    if (gates_) gates_.store(line, z);
    if (kRagged ? me_.time(turn.step) == track.last() : turn.step + 1 == me_.steps)
      me_.write_state(me_.d.h_n, turn.phase, h);
  }

  const Launch& launch_;
  const Member& me_;
  Shared& shared_;
  const GateColumns products_, gates_;
  const Columns<Scalar> cells_;
  const Columns<Scalar> h_;
  GateColumns::Line z_ = {};
  bool cut_ = false;
};

KERNEL(run, kThreads, Launch, launch) {
  Shared& shared = shared_memory<Shared, SHARED_BYTES>();
  const Member me(launch, shared.team, false);
  const Words* const weights =
      static_cast<const Words*>(me.work.fragments) + packed_warp(me) * kWarpWords;
  const float* const scales = packed_scales<kWarpWords>(me.work.fragments) + 2 * packed_warp(me);
  Gather gather(launch, shared.exchange);
  Cells cells(launch, me, shared);
  me.fill_shared();
  cells.measure_h0();
  const Recurrent recurrent(weights, scales[0], shared.weights);
  Input input(launch, weights + Recurrent::kWarpWords, scales + 1, shared.input);
  sync_team_start();
  input.start(me);
  if (me.owns_cells()) cells.start(gather);

  // With more phases, the next turn's h was sent longer ago and can be asked for sooner.
  if (kPhases > 1) gather.request({0, 0});
  NO_UNROLL for (Turn turn{0, 0}; turn.step < me.steps; turn = turn.next()) {
    input.advance(me, turn);
    if (kPhases == 1) gather.request(turn);
    const Recurrent::Operand& h = gather.receive(turn);
    if (kPhases > 2) gather.request(turn.next());
    recurrent.multiply(h, [&](int slice, int row, int output, const Pack<float, 4>& sums) {
      shared.sums[turn.parity() % kSumBuffers][slice].rows[row][output / 4] = sums;
    });
    if (kPhases == 2) gather.request(turn.next());
    sync_block();
    if (me.owns_cells()) cells.step(turn, input, gather);
  }

  if (me.owns_cells()) cells.finish();
  sync_team_end();
}

INLINE void pack_weights(const Packing& packing, int block) {
  const PackPlace place{block};
  const Array& weights = packing.hh;
  Words* const to = static_cast<Words*>(packing.fragments) + block * kWarpWords;
  float* const scales = packed_scales<kWarpWords>(packing.fragments) + 2 * block;
  Recurrent::pack(
      place.warp,
      [&](int output, int k) {
        return place.weight<kHidden>(weights, output / kUnits, output % kUnits, k);
      },
      to, scales);
  sync_block();
  Input::pack(packing.ih, place, to + Recurrent::kWarpWords, scales + 1);
}

KERNEL(prepare, kPackThreads, Preparation, preparation) {
  prepare_with(preparation,
               [](const Packing& packing, int block) { pack_weights(packing, block); });
}

}  // namespace lstm::cuda
