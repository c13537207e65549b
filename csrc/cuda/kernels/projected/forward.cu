// A projected layer's whole forward recurrence in one launch, with W_hh and W_hr both resident. A
// block has its units' rows of the one, and their columns of the other.
#include "cuda/kernels/projected/all_reduce.cuh"
#include "cuda/kernels/rows/cells.cuh"
#include "cuda/kernels/rows/forward_lines.cuh"

namespace lstm::cuda {

constexpr int kDepthWarps = DEPTH_WARPS;
using Widening = ResidentMatrix<kGates * kUnits, kPaddedOutput, kWarps, kDepthWarps, WIDENING_HELD>;
using Narrowing = ResidentMatrix<kPaddedOutput, kUnits, kWarps, 1, NARROWING_HELD>;
using Lines = ForwardLines<kWidth>;

struct Shared {
  Widening::Shared widening;
  Narrowing::Shared narrowing;
  ScaledTile<Widening::kChunks, Widening::kChunks> h;
  CellQuads sums[kDepthWarps];
  Tile<Narrowing::kChunks> unprojected;
};

// A worker's cells. Past a row's end they run on, and nobody stores what they give.
class Cells {
 public:
  INLINE Cells(const Team& team, const WorkerSeat& seat, const Walk& walk)
      : seat_(seat), keep_scale_(kDropout ? team.launch.layer.keep_scale : 1) {
    const bool cut = walk.steps && walk.track.is_reset(walk.sequence, walk.first);
    if (!cut) c_ = StatePlace<kWidth>{walk, team.unit(seat)}.read_from(team.d.c0);
    UNROLL for (int v = 0; v < kWidth; ++v) cell_[v] = cell_of(team.d, team.unit(seat) + v);
  }

  // Dropout's factor comes in here, where it cannot overflow 16 bits.
  INLINE Lines::Results update(Shared& shared, const Lines::Given& given) {
    Lines::Results results;
    UNROLL for (int v = 0; v < kWidth; ++v) {
      Quad sums = shared.sums[0].of(seat_, v);
      UNROLL for (int i = 1; i < kDepthWarps; ++i) sums = sums + shared.sums[i].of(seat_, v);
      UNROLL for (int gate = 0; gate < kGates; ++gate) {
        results.z[gate][v] = given.z[gate][v] + sums[gate] * keep_scale_;
      }
    }
    results.entering = c_;
    advance_cells<kWidth>(results, [&](int v) { return cell_[v]; });
    c_ = given.cut_after ? Values{} : results.c;
    if (seat_.is_taken())
      put_values(shared.unprojected.words, seat_.row(), seat_.unit(), results.h, Scale(1).up);
    return results;
  }

 private:
  const WorkerSeat& seat_;
  const float keep_scale_;
  UnitCell cell_[kWidth];
  Values c_{};
};

// An owner's quad of h.
class Output {
 public:
  INLINE Output(const Team& team, const Walk& walk, int column)
      : team_(team),
        walk_(walk),
        state_{walk, column},
        hops_(walk, 0),
        cuts_(walk, 0),
        y_(team.d.y, team.launch.layer.y_stride(), walk, column),
        mask_(state_.mask(team.d, 1)),
        h_(state_.read_from(team.d.h0)) {
    cuts_.fetch(walk, 0);
  }

  // What feeds the step. Steps must come in order.
  INLINE Quad fed(int step) {
    Quad fed;
    UNROLL for (int v = 0; v < 4; ++v) fed[v] = cuts_.is_cut() ? 0 : h_[v] * mask_[v];
    cuts_.fetch(walk_, step + 1);
    hop_ = hops_.to(walk_, step);
    return fed;
  }

  INLINE void store(int step, const Quad& sum) {
    if (!walk_.runs(step)) return;
    UNROLL for (int v = 0; v < 4; ++v) h_[v] = sum[v] * Scale(1).down;
    y_.move(hop_);
    y_.store(&h_);
  }

  INLINE void finish() const {
    const Launch& launch = team_.launch;
    state_.write_to(team_.d.h_n, h_);
    OutputColumns::zero(team_.d.y, launch.layer.y_stride(),
                        walk_.padding(launch.work[team_.side].span), state_.unit);
  }

 private:
  const Team& team_;
  const Walk& walk_;
  const StatePlace<4, kOutput> state_;
  Hops hops_;
  Cuts cuts_;
  OutputColumns y_;
  const Quad mask_;
  Quad h_;
  int hop_;
};

INLINE Square projection_weights(const Team& team, int output, int unit) {
  Square square;
  UNROLL for (int i = 0; i < 4; ++i) square.outputs[i] = projection_quad(team, output + i, unit);
  return square;
}

KERNEL(run, kThreads, Launch, launch) {
  Shared& shared = team_memory<Shared>();
  const Team team(launch, false);
  const WorkerSeat seat = worker_seat();
  shared.h.tile.zero_from(kPaddedOutput);
  shared.unprojected.zero_from(kUnits);
  const Widening widening(
      warp_index(), gate_weights<kOutput>(team.d.weights.hh, team, [](int gate) { return gate; }),
      shared.widening);
  const Narrowing narrowing(
      warp_index(), [&](int output, int unit) { return projection_weights(team, output, unit); },
      shared.narrowing);
  const Ownership owner(team);
  const AllReduce exchange(team, owner);
  const Walk walk = team.walk(seat.row(), seat.is_taken());
  const Walk owned_walk = team.walk(owner.row(), owner.owns());
  Lines lines(launch, team.side, walk, team.unit(seat), kPrefetchSteps);
  Cells cells(team, seat, walk);
  Output output(team, owned_walk, owner.column());

  NO_UNROLL for (int step = 0; step < team.steps; ++step) {
    exchange.send_whole(step, output.fed(step));
    exchange.receive_wholes(step, shared.h);
    sync_workers();
    widening.multiply(shared.h, [&](int slice, int row, int gate, const Quad& sums) {
      shared.sums[slice].quads[row][gate / kGates] = sums;
    });
    sync_workers();
    const Lines::Given given = lines.given();
    lines.store(step, given, cells.update(shared, given));
    sync_workers();
    narrowing.multiply(shared.unprojected, [&](int, int row, int column, const Quad& part) {
      exchange.send_part(step, row, column, part);
    });
    lines.fetch(step + 1);
    output.store(step, exchange.add_parts(step));
  }

  lines.finish();
  output.finish();
}

}  // namespace lstm::cuda
