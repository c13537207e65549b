// A span of a projected layer's backward recurrence in one launch, with W_hh and W_hr both
// resident. A block has the same parts of them as in forward, and takes them the other way.
#include "cuda/kernels/projected/all_reduce.cuh"
#include "cuda/kernels/resident/gate_gradients.cuh"
#include "cuda/kernels/rows/cells.cuh"

namespace lstm::cuda {

constexpr int kDepthWarps = DEPTH_WARPS;
using Widening = ResidentMatrix<kUnits, kPaddedOutput, kWarps, kDepthWarps, WIDENING_HELD>;
using Narrowing = ResidentMatrix<kPaddedOutput, kGates * kUnits, kWarps, 1, NARROWING_HELD>;

struct Shared {
  Widening::Shared widening;
  Narrowing::Shared narrowing;
  ScaledTile<Widening::kChunks, Widening::kChunks> dh;
  Quad sums[kDepthWarps][kRows][round_up(kUnits, kPairOutputs) / 4 + 1];
  ScaledTile<Narrowing::kChunks, kGroupChunks> dz;

  // The gradient of a worker's unprojected h.
  INLINE Values total(const WorkerSeat& seat) const {
    Values total{};
    UNROLL for (int i = 0; i < kDepthWarps; ++i) {
      total = total + reinterpret_cast<const Values*>(sums[i][seat.row()])[seat.unit() / kWidth];
    }
    return total;
  }
};

// An owner's quad of dh. Past its row's end it keeps what it has.
class OutputGradient {
 public:
  INLINE OutputGradient(const Team& team, const Walk& walk, int column)
      : d_(team.d),
        work_(team.launch.work[team.side]),
        walk_(walk),
        state_{walk, column},
        reader_(walk, kPrefetchSteps),
        cuts_(walk, 0),
        dy_(work_.dh, team.launch.dh_strides, walk, column),
        totals_(work_.total_dh, kOutput, walk, column),
        mask_(state_.mask(d_, team.launch.layer.keep_scale)),
        dh_(state_.read_from(d_.dh_n)) {}

  // Steps must come in order, here and below.
  INLINE void fetch(int step) {
    const Reader::Move move = reader_.to(walk_, step);
    hop_ = move.hop;
    dy_.fetch(loaded_, move);
  }

  // With dy, which was fetched last.
  INLINE Quad total(int step) {
    Quad total;
    UNROLL for (int v = 0; v < 4; ++v) total[v] = dh_[v] + loaded_[0][v];
    totals_.move(hop_);
    if (walk_.runs(step)) totals_.store(&total);
    cuts_.fetch(walk_, step);
    return total;
  }

  INLINE void carry(int step, const Quad& product) {
    if (!walk_.runs(step)) return;
    UNROLL for (int v = 0; v < 4; ++v) dh_[v] = cuts_.is_cut() ? 0 : product[v] * mask_[v];
  }

  INLINE void finish() const {
    state_.write_to(d_.dh0, dh_);
    OutputColumns::zero(work_.total_dh, kOutput, walk_.padding(work_.span), state_.unit);
  }

 private:
  const Direction& d_;
  const Work& work_;
  const Walk& walk_;
  const StatePlace<4, kOutput> state_;
  Reader reader_;
  Cuts cuts_;
  OutputColumns dy_, totals_;
  const Quad mask_;
  Quad dh_;
  OutputColumns::Line loaded_ = {};
  int hop_;
};

INLINE Square transposed_projection(const Team& team, int unit, int k) {
  Square square;
  UNROLL for (int j = 0; j < 4; ++j) {
    const Quad row = projection_quad(team, k + j, unit);
    UNROLL for (int i = 0; i < 4; ++i) square.outputs[i][j] = row[i];
  }
  return square;
}

KERNEL(run, kThreads, Launch, launch) {
  Shared& shared = team_memory<Shared>();
  const Team team(launch, true);
  const WorkerSeat seat = worker_seat();
  shared.dh.tile.zero_from(kPaddedOutput);
  shared.dz.zero_from(kGates * kUnits);
  const Widening widening(
      warp_index(), [&](int unit, int k) { return transposed_projection(team, unit, k); },
      shared.widening);
  const Narrowing narrowing(
      warp_index(), [&](int column, int k) { return transposed_weights<kOutput>(team, column, k); },
      shared.narrowing);
  const Ownership owner(team);
  const AllReduce exchange(team, owner);
  const Walk walk = team.walk(seat.row(), seat.is_taken());
  const Walk owned_walk = team.walk(owner.row(), owner.owns());
  const StatePlace<kWidth> state{walk, team.unit(seat)};
  SeatLines<kWidth> lines(team, seat, walk);
  OutputGradient dh(team, owned_walk, owner.column());
  Values dc = state.read_from(team.d.dc_n);
  dh.fetch(0);

  NO_UNROLL for (int step = 0; step < team.steps; ++step) {
    exchange.send_whole(step, dh.total(step));
    const Given given = lines.prepare(step);
    exchange.receive_wholes(step, shared.dh);
    sync_workers();
    widening.multiply(shared.dh, [&](int slice, int row, int unit, const Quad& sums) {
      shared.sums[slice][row][unit / 4] = sums;
    });
    sync_workers();
    Results results;
    reverse_cells(given, walk.runs(step), shared.total(seat), dc, results.dz);
    put_operand(shared.dz, seat, results);
    lines.store(step, given, results);
    sync_workers();
    narrowing.multiply(shared.dz, [&](int, int row, int column, const Quad& part) {
      exchange.send_part(step, row, column, part);
    });
    dh.fetch(step + 1);
    dh.carry(step, exchange.add_parts(step));
  }

  state.write_to(team.d.dc0, dc);
  lines.finish();
  dh.finish();
}

}  // namespace lstm::cuda
