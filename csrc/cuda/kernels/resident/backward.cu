// A span of a layer's backward recurrence in one launch, with W_hh resident on the chip. A block
// multiplies its own gate gradients by its own rows of W_hh, which moves fewer bytes than
// gathering every block's.
#include "cuda/kernels/resident/gate_gradients.cuh"
#include "cuda/kernels/resident/reduce_scatter.cuh"

namespace lstm::cuda {

// The depth goes by unit, then gate.
using Recurrent = ResidentMatrix<kPaddedHidden, kGates * kUnits, kWarps, DEPTH_WARPS, HELD>;
using Scatter = ReduceScatter<DEPTH_WARPS>;

static_assert(Recurrent::kWarpChunks % kGroupChunks == 0);
using Operand = ScaledTile<Recurrent::kChunks, kGroupChunks>;

struct Shared {
  Recurrent::Shared weights;
  Scatter::Shared exchange;
  Operand dz[kSharedSlots];
  Port<>::Shared port;
};

// A worker's cells. Past a row's end they keep their state, and nobody stores what they give.
class Cells {
 public:
  INLINE Cells(const Team& team, const WorkerSeat& seat, const Walk& walk)
      : d_(team.d),
        walk_(walk),
        state_{walk, team.unit(seat)},
        mask_(state_.mask(d_, team.launch.layer.keep_scale)),
        dh_(state_.read_from(d_.dh_n)),
        dc_(state_.read_from(d_.dc_n)) {}

  INLINE Results update(int step, const Given& given) {
    Results results;
    UNROLL for (int v = 0; v < kWidth; ++v) {
      float dz[kGates], dc = kStates ? dc_[v] + given.dc[v] : dc_[v];
      make_cell([](int) { return 0; }).backward(given.jacobians[v], dh_[v] + given.dy[v], dc, dz);
      if (runs(step)) dc_[v] = given.cut ? 0 : dc;
      UNROLL for (int gate = 0; gate < kGates; ++gate) results.dz[gate][v] = dz[gate];
    }
    cut_ = given.cut;
    return results;
  }

  INLINE void carry(int step, const Values& product) {
    UNROLL for (int v = 0; v < kWidth; ++v) {
      if (runs(step)) dh_[v] = cut_ ? 0 : product[v] * mask_[v];
    }
  }

  INLINE void finish() const {
    constexpr bool kOneState = kKind == CellKind::kGru;
    state_.write_to(d_.dh0, kOneState ? dh_ + dc_ : dh_);
    state_.write_to(d_.dc0, kOneState ? Values{} : dc_);
  }

 private:
  INLINE bool runs(int step) const { return !kRagged || walk_.runs(step); }

  const Direction& d_;
  const Walk& walk_;
  const StatePlace<kWidth> state_;
  const Values mask_;
  Values dh_, dc_;
  bool cut_ = false;
};

INLINE void work(const Team& team, Shared& shared) {
  const Scatter scatter(team, shared.exchange);
  for (Operand& dz : shared.dz) dz.zero_from(kGates * kUnits);
  const Recurrent recurrent(
      warp_index(), [&](int output, int k) { return transposed_weights<kHidden>(team, output, k); },
      shared.weights);
  const WorkerSeat seat = worker_seat();
  const Walk walk = team.walk(seat.row(), seat.is_taken());
  Port<> port(team, shared.port, seat, walk);
  Cells cells(team, seat, walk);
  const bool seated = warp_is_seated();
  sync_team();
  sync_roles();

  Given given = port.given(0);
  for_each_step(team, [&](int step) {
    Operand& dz = shared.dz[shared_slot_of(step)];
    Results results;
    if (seated) {
      results = cells.update(step, given);
      if (!Port<>::kPutsLate) port.put(step, given, results);
      put_operand(dz, seat, results);
    }
    sync_roles();
    recurrent.multiply(dz, [&](int slice, int row, int unit, const Quad& dh) {
      scatter.send(step, slice, row, unit, dh);
    });
    if (seated) {
      if (Port<>::kPutsLate) port.put(step, given, results);
      given = port.given(step + 1);
    }
    scatter.receive(step, seated);
    if (seated) cells.carry(step, scatter.total(step, seat));
  });
  cells.finish();
  port.finish();
}

SHARING_KERNEL(run, kThreads, BLOCKS_AT_ONCE, Launch, launch) {
  Shared& shared = team_memory<Shared>();
  const Team team(launch, true);
  in_roles([&] { work(team, shared); }, [&] { Port<>::help(team, shared.port); });
}

}  // namespace lstm::cuda
