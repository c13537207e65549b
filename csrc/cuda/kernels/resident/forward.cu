// A layer's whole forward recurrence in one launch, with W_hh resident on the chip.
#include "cuda/kernels/resident/all_gather.cuh"
#include "cuda/kernels/resident/forward_port.cuh"

namespace lstm::cuda {

constexpr int kDepthWarps = DEPTH_WARPS;
using Recurrent = ResidentMatrix<kGates * kUnits, kPaddedHidden, kWarps, kDepthWarps, HELD>;
using Gather = AllGather<Recurrent::kChunks>;

struct Shared {
  Recurrent::Shared weights;
  Gather::Shared exchange;
  CellQuads sums[kDepthWarps];
  Port<>::Shared port;
  Quad h0_peaks[ceil_div(kRows, 4)];
};

// An LSTM's h is at most 1, except for h0. A GRU's is at most the larger of 1 and h0.
INLINE Scale first_scale(float h0_peak) {
  return Scale(kKind == CellKind::kGru ? larger(h0_peak, 1) : h0_peak);
}

// Each warp reads whole rows of h0, and gives each a scale of its own.
INLINE void read_h0(const Team& team, Tile<Recurrent::kChunks>& tile, Shared& shared) {
  NO_UNROLL for (int row = warp_index(); row < kRows; row += kWarps) {
    const Walk walk = team.walk(row);
    const bool given = team.d.h0 && walk.steps && !walk.track.is_reset(walk.sequence, walk.first);
    const auto for_each_quad = [&](const auto& visit) {
      UNROLL_BY_4 for (int k = 4 * lane_index(); k < kPaddedHidden; k += 4 * kWarp) {
        visit(k, given ? StatePlace<4>{walk, k}.fed_h0(team.d) : Quad{});
      }
    };
    float peak = 0;
    if constexpr (kScaled) {
      for_each_quad([&](int, const Quad& h0) {
        UNROLL for (int v = 0; v < 4; ++v) peak = raise_peak(peak, h0[v]);
      });
      peak = peak_of_lanes<kWarp>(peak);
    }
    if (lane_index() == 0) shared.h0_peaks[row / 4][row % 4] = peak;
    const float up = first_scale(peak).up;
    for_each_quad([&](int k, const Quad& h0) { put_values(tile.words, row, k, h0, up); });
  }
}

// A worker's cells. Past a row's end they run on, and nobody stores what they give.
class Cells {
 public:
  INLINE Cells(const Team& team, const WorkerSeat& seat, const Walk& walk)
      : seat_(seat),
        unit_(team.unit(seat)),
        keep_scale_(kDropout ? team.launch.layer.keep_scale : 1),
        mask_(StatePlace<kWidth>{walk, unit_}.mask(team.d, 1)) {
    const bool cut = walk.steps && walk.track.is_reset(walk.sequence, walk.first);
    if (!cut) c_ = StatePlace<kWidth>{walk, unit_}.read_from(team.d.c0);
    UNROLL for (int v = 0; v < kWidth; ++v) cell_[v] = cell_of(team.d, unit_ + v);
  }

  INLINE void start(const Shared& shared) {
    scale_ = first_scale(shared.h0_peaks[seat_.row() / 4][seat_.row() % 4]);
  }

  INLINE Results update(Shared& shared, const Given& given) {
    Results results;
    add_products(shared, given, results.z);
    results.entering = c_;
    UNROLL for (int v = 0; v < kWidth; ++v) {
      const auto& z = results.z;
      const UnitCell::Step step = cell_[v].forward({z[0][v], z[1][v], z[2][v], z[3][v]}, c_[v]);
      results.c[v] = step.c;
      results.h[v] = step.h;
      c_[v] = given.cut_after ? 0 : step.c;
    }
    if (kKind == CellKind::kLstm || given.cut_after) scale_ = Scale(1);
    return results;
  }

  // Dropout's factor is left to add_products, where it cannot overflow 16 bits.
  INLINE Values operand(const Given& given, Values h) const {
    UNROLL for (int v = 0; v < kWidth; ++v) {
      const bool is_real = kPaddedHidden == kHidden || unit_ + v < kHidden;
      h[v] = is_real && !given.cut_after ? h[v] * (mask_[v] * scale_.up) : 0;
    }
    return h;
  }

 private:
  // A gate that a product does not feed has zeros for weights, which an infinity would turn to NaN.
  INLINE void add_products(Shared& shared, const Given& given, Values (&z)[kGates]) const {
    const float factor = scale_.down * keep_scale_;
    UNROLL for (int v = 0; v < kWidth; ++v) {
      Quad sums = shared.sums[0].of(seat_, v);
      UNROLL for (int i = 1; i < kDepthWarps; ++i) sums = sums + shared.sums[i].of(seat_, v);
      UNROLL for (int gate = 0; gate < kGates; ++gate) {
        const float input = input_block(kKind, gate) < 0 ? 0 : given.z[gate][v];
        z[gate][v] = recurrent_block(kKind, gate) < 0 ? input : input + sums[gate] * factor;
      }
    }
  }

  const WorkerSeat& seat_;
  const int unit_;
  const float keep_scale_;
  const Values mask_;
  UnitCell cell_[kWidth];
  Values c_{};
  Scale scale_{1};  // of the h that is being multiplied
};

INLINE void work(const Team& team, Shared& shared) {
  const auto block_of = [](int gate) { return recurrent_block(kKind, gate); };
  const Gather gather(team, shared.exchange);
  read_h0(team, gather.tile(-1), shared);
  const Recurrent recurrent(warp_index(), gate_weights<kHidden>(team.d.weights.hh, team, block_of),
                            shared.weights);
  const WorkerSeat seat = worker_seat();
  const Walk walk = team.walk(seat.row(), seat.is_taken());
  Port<> port(team, shared.port, seat, walk);
  Cells cells(team, seat, walk);
  const bool seated = warp_is_seated();
  sync_workers();
  cells.start(shared);
  sync_team();

  for_each_step(team, [&](int step) {
    recurrent.multiply(gather.tile(step - 1),
                       [&](int slice, int row, int output, const Quad& sums) {
                         shared.sums[slice].quads[row][output / kGates] = sums;
                       });
    sync_roles();
    if (seated) {
      const Given given = port.given(step);
      const Results results = cells.update(shared, given);
      gather.send(step, seat, cells.operand(given, results.h));
      port.put(step, given, results);
    }
    gather.receive(step);
  });
  port.finish();
}

SHARING_KERNEL(run, kThreads, BLOCKS_AT_ONCE, Launch, launch) {
  Shared& shared = team_memory<Shared>();
  const Team team(launch, false);
  in_roles([&] { work(team, shared); }, [&] { Port<>::help(team, shared.port); });
}

}  // namespace lstm::cuda
