// A wide layer's whole forward recurrence in one launch. A block's matrix is the rows of W_hh that
// feed its own units, one gate to a warp.
#include "cuda/kernels/rows/cells.cuh"
#include "cuda/kernels/rows/forward_lines.cuh"
#include "cuda/kernels/wide/product.cuh"

namespace lstm::cuda {

using Hiddens = Operands<1, false>;
using Lines = ForwardLines<kQuad>;

struct Shared {
  Hiddens h;
  alignas(128) WideMatrix::Shared weights;
  Quad sums[kTiles][2][kGates][kWarp];
  CellParameters parameters;
  u64 done[kPhases];
};

// A turn is one exchange and its product. A first step that only zeros feed has none.
INLINE int turn_of(const Team& team, int step) { return step - !team.d.h0; }

INLINE void run_products(const Team& team, Shared& shared) {
  const WideMatrix matrix(team, shared.weights);
  const int turns = turn_of(team, team.steps), phases = team.phases();
  NO_UNROLL for (int turn = 0; turn < turns; ++turn) {
    NO_UNROLL for (int phase = 0; phase < phases; ++phase) {
      WideMatrix::Sums sums = {};
      matrix.multiply(sums, shared.h, turn, phase);
      UNROLL for (int n = 0; n < kPhaseTiles; ++n) {
        Quad* const quads = shared.sums[phase * kPhaseTiles + n][matrix.half()][team.warp % kGates];
        matrix.hand_over(sums[n], quads, [](Pair* to, const Pair& pair) { *to = pair; });
      }
      local_barrier_arrive(shared.done + phase);
    }
  }
}

// Carries a lane's h to the products, and their sums back.
class Feedback {
 public:
  INLINE Feedback(const Team& team, const StatePlace<kQuad>& state, Shared& shared)
      : team_(team),
        shared_(shared),
        wire_(own_wire<Hiddens::Wire>(team)),
        mask_(state.mask(team.d, 1)),
        h0_peak_(kScaled && team.d.h0 ? peak_of_h0(state.walk) : 1) {}

  // `step` is the one that h feeds.
  INLINE void send(int step, Quad h, bool cut) const {
    const float up = scale(step).up;
    UNROLL for (int v = 0; v < kQuad; ++v) h[v] =
        cut || !team_.is_real(v) ? 0 : h[v] * mask_[v] * up;
    Words& octet =
        Hiddens::outbox(wire_, team_, turn_of(team_, step))[Team::quad() / 2][Team::row()];
    store_for_release(reinterpret_cast<Pack<u32, 2>*>(&octet) + Team::quad() % 2,
                      {{narrow_pair(h[0], h[1]), narrow_pair(h[2], h[3])}});
    shared_.h.exchange(wire_, team_, turn_of(team_, step));
  }

  // Dropout's factor comes in here, where it cannot overflow 16 bits.
  INLINE void add_products(int step, Quad (&z)[kGates]) const {
    const float factor = scale(step).down * (kDropout ? float(team_.launch.layer.keep_scale) : 1);
    const u32 place = quad_place(Team::row(), Team::quad());
    const auto& halves = shared_.sums[team_.tile()];
    u64* const done = shared_.done + team_.tile() / kPhaseTiles;
    local_barrier_wait(done, turn_of(team_, step) & 1);
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      if (recurrent_block(kKind, gate) < 0) continue;
      const Quad sum = halves[0][gate][place] + halves[1][gate][place];
      UNROLL for (int v = 0; v < kQuad; ++v) z[gate][v] += sum[v] * factor;
    }
  }

 private:
  // After a step an LSTM's h is at most 1. A GRU's may still be as large as its h0.
  INLINE Scale scale(int step) const { return Scale(step == 0 || kGru ? h0_peak_ : 1); }

  // h0 may be of any size, so each row gets a scale of its own, on which all blocks agree.
  INLINE float peak_of_h0(const Walk& walk) const {
    float peak = kGru;
    if (walk.exists()) {
      const Scalar* const h0 =
          elements(team_.d.h0) + walk.sequence.origin(walk.track.row) * kHidden;
      UNROLL_BY_4 for (int unit = Team::quad() * kQuad; unit < kHidden; unit += kUnits) {
        const auto values = load_pack<kQuad, kHidden>(h0, unit);
        UNROLL for (int v = 0; v < kQuad; ++v) peak = raise_peak(peak, widen(values[v]));
      }
    }
    return peak_of_lanes<kUnits / kQuad>(peak);
  }

  static constexpr bool kGru = kKind == CellKind::kGru;
  const Team& team_;
  Shared& shared_;
  Hiddens::Wire& wire_;
  const Quad mask_;
  const float h0_peak_;
};

INLINE void run_cells(const Team& team, Shared& shared) {
  if (team.tile() >= team.tiles) return;
  const Walk walk = team.walk();
  const StatePlace<kQuad> state{walk, team.unit()};
  Lines lines(team.launch, team.side, walk, team.unit(), kLead);
  const Feedback feedback(team, state, shared);
  const bool starts_cut = walk.runs(0) && walk.track.is_reset(walk.sequence, walk.first);
  Lines::Results cells;
  cells.entering = starts_cut ? Quad{} : state.read_from(team.d.c0);
  if (team.d.h0 && team.steps > 0) feedback.send(0, state.read_from(team.d.h0), starts_cut);

  NO_UNROLL for (int step = 0; step < team.steps; ++step) {
    const Lines::Given given = lines.given();
    UNROLL for (int gate = 0; gate < kGates; ++gate) cells.z[gate] = given.z[gate];
    if (turn_of(team, step) >= 0) feedback.add_products(step, cells.z);
    advance_cells<kQuad>(cells, [&](int v) { return shared.parameters.cell(v); });
    if (step + 1 < team.steps) feedback.send(step + 1, cells.h, given.cut_after);
    lines.store(step, given, cells);
    lines.fetch(step + 1);
    cells.entering = given.cut_after ? Quad{} : cells.c;
  }

  lines.finish();
}

KERNEL(run, kThreads, Launch, launch) {
  Shared& shared = shared_memory<Shared, SHARED_BYTES>();
  const Team team(launch, false);
  shared.h.open(team);
  if (thread_index() < kPhases) local_barrier_init(shared.done + thread_index(), kProductThreads);
  shared.parameters.fill(team);
  fence_proxy();
  sync_block();
  if (team.multiplies()) {
    set_registers<kProductRegisters>();
    run_products(team, shared);
  } else {
    set_registers<kCellRegisters>();
    run_cells(team, shared);
  }
}

KERNEL(prepare, kPackThreads, Preparation, preparation) {
  prepare_with(preparation, [](const Packing& packing, int block) {
    Fragments::pack(packing, block, [&](int rank, int gate, int k) {
      const int unit = rank * kUnits + first_matrix_row();
      return Patch{
          {weight_pair(packing.hh, gate, unit, k), weight_pair(packing.hh, gate, unit + 1, k)}};
    });
  });
}

}  // namespace lstm::cuda
