// A span of a wide layer's backward recurrence in one launch. Four consecutive blocks share their
// 64 columns of W_hh, and each takes a quarter of the gates, so that it receives no more than a
// forward block does. The four then swap partial sums, which are small.
#include "cuda/kernels/rows/backward_lines.cuh"
#include "cuda/kernels/rows/cells.cuh"
#include "cuda/kernels/tags.cuh"
#include "cuda/kernels/wide/product.cuh"

namespace lstm::cuda {

constexpr int kQuarters = 4, kPartials = 2 * kQuarters;
// The depth goes by unit, then gate.
using Gradients = Operands<kQuarters, kScaled>;
using Lines = BackwardLines<kQuad>;

struct Wire {
  Gradients::Wire dz;
  Quad partials[2][kBlocks][kPartials][kWarp];  // tagged, by their owner
};

// A tile's gradients of biases and peepholes so far, which would take too many registers.
struct TileSums {
  Quad quads[kUsedSums][kWarp];

  INLINE Lines::Sums own() const {
    Lines::Sums sums;
    UNROLL for (int i = 0; i < kUsedSums; ++i) sums.of[i] = quads[i][lane()];
    return sums;
  }
  INLINE void put(const Lines::Sums& sums) {
    UNROLL for (int i = 0; i < kUsedSums; ++i) quads[i][lane()] = sums.of[i];
  }
  INLINE void add(const Lines::Given& given, const Lines::Results& results) {
    Lines::Sums sums = own();
    sums.add(given, results);
    put(sums);
  }

  // The host gets one slot for all eight rows.
  INLINE void store(const Team& team) const {
    Lines::Sums sums = own();
    UNROLL for (int i = 0; i < kUsedSums * kQuad; ++i) {
      float& sum = sums.of[i / kQuad][i % kQuad];
      UNROLL for (int distance = kUnits / kQuad; distance < kWarp; distance *= 2) {
        sum += float_of(shuffle(bits_of(sum), lane() ^ distance));
      }
    }
    if (Team::row() == 0)
      sums.store(team.launch, team.side, team.group * kTiles + team.tile(), team.unit());
  }
};

struct Shared {
  Gradients dz;
  alignas(128) WideMatrix::Shared weights;
  CellParameters parameters;
  TileSums sums[kTiles];
};

// The block whose units are the rows of a warp's matrix.
INLINE u32 owner_of(u32 rank, u32 warp) { return rank - rank % kQuarters + warp % kQuarters; }

// A turn is one exchange and its product. The last step needs one only for dh0.
INLINE int turns_of(const Team& team) { return team.steps - !team.d.dh0; }

INLINE void run_products(const Team& team, Shared& shared) {
  const u32 quarter = team.rank % kQuarters, owner = owner_of(team.rank, team.warp);
  const WideMatrix matrix(team, shared.weights);
  Wire* const wires = team_wires<Wire>(team.launch);
  const int turns = turns_of(team), phases = team.phases();
  NO_UNROLL for (int turn = 0; turn < turns; ++turn) {
    NO_UNROLL for (int phase = 0; phase < phases; ++phase) {
      WideMatrix::Sums sums = {};
      matrix.multiply(sums, shared.dz, turn, phase);
      matrix.sync_group();  // so that any one sum from here says that the tile is free
      UNROLL for (int n = 0; n < kPhaseTiles; ++n) {
        Quad* const quads =
            wires[phase * kPhaseTiles + n].partials[turn & 1][owner][2 * quarter + matrix.half()];
        matrix.hand_over(sums[n], quads, [&](Pair* to, const Pair& pair) {
          using Message = Pack<u64, 1>;
          store_relaxed(reinterpret_cast<Message*>(to),
                        with_tags(reinterpret<Message>(pair), turn));
        });
      }
    }
  }
}

// Carries a lane's dz to the products, and their sum back.
class Feedback {
 public:
  INLINE Feedback(const Team& team, const StatePlace<kQuad>& state, Shared& shared)
      : team_(team),
        shared_(shared),
        wire_(own_wire<Wire>(team)),
        mask_(state.mask(team.d, team.launch.layer.keep_scale)) {}

  // dz may be of any size, so each row of each block's share gets a scale of its own.
  INLINE void send(int turn, const Quad (&dz)[kGates]) const {
    float peak = 0;
    if constexpr (kScaled) {
      UNROLL for (int i = 0; i < kGates * kQuad; ++i) {
        peak = raise_peak(peak, dz[i / kQuad][i % kQuad]);
      }
      peak = peak_of_lanes<kUnits / kQuad>(peak);
    }
    const Scale scale(peak);
    Octets* const outbox = Gradients::outbox(wire_.dz, team_, turn) + 2 * Team::quad();
    UNROLL for (int octet = 0; octet < 2; ++octet) {
      Words words;
      UNROLL for (int i = 0; i < 4; ++i) {
        const int v = 2 * octet + i / 2, gate = i % 2 * 2;
        words[i] = narrow_pair(dz[gate][v] * scale.up, dz[gate + 1][v] * scale.up);
      }
      store_for_release(&outbox[octet][Team::row()], words);
    }
    if (kScaled && Team::quad() == 0)
      store_for_release(Gradients::outgoing_factors(wire_.dz, team_, turn) + Team::row(),
                        scale.down);
    shared_.dz.exchange(wire_.dz, team_, turn);
  }

  INLINE Quad receive(int turn, bool cut) const {
    Quad dh = total(turn);
    UNROLL for (int v = 0; v < kQuad; ++v) dh[v] = cut ? 0 : dh[v] * mask_[v];
    return dh;
  }

 private:
  INLINE Quad total(int turn) const {
    const auto& inbox = wire_.partials[turn & 1][team_.rank];
    const u32 place = quad_place(Team::row(), Team::quad());
    Pack<u64, 2> partials[kPartials];
    for (;; poll_again()) {
      UNROLL for (int i = 0; i < kPartials; ++i) {
        load_relaxed(partials[i], reinterpret_cast<const Pack<u64, 2>*>(&inbox[i][place]));
      }
      if (remove_tags(partials, turn)) break;
    }
    Quad sum = reinterpret<Quad>(partials[0]);
    UNROLL for (int i = 1; i < kPartials; ++i) sum = sum + reinterpret<Quad>(partials[i]);
    return sum;
  }

  const Team& team_;
  Shared& shared_;
  Wire& wire_;
  const Quad mask_;
};

INLINE void run_steps(const Team& team, Shared& shared, TileSums& sums) {
  const Walk walk = team.walk();
  const StatePlace<kQuad> state{walk, team.unit()};
  Lines lines(team.launch, team.side, walk, team.unit(), kLead);
  const Feedback feedback(team, state, shared);
  Quad dh = state.read_from(team.d.dh_n), dc = state.read_from(team.d.dc_n);
  bool was_cut = false;
  // A row that has ended keeps its dh and dc. Its dz goes on, and means nothing.
  const auto receive = [&](int turn) {
    const Quad received = feedback.receive(turn, was_cut);
    if (!kRagged || walk.runs(turn)) dh = received;
  };

  NO_UNROLL for (int step = 0; step < team.steps; ++step) {
    lines.fetch(step);
    const Lines::Given given =
        lines.prepare(step, [&](int v) { return shared.parameters.cell(v); }, false);
    if (step > 0) receive(step - 1);
    Lines::Results results;
    reverse_cells(given, walk.runs(step), dh, dc, results.dz);
    if (step < turns_of(team)) feedback.send(step, results.dz);
    lines.store(step, given, results);
    if (walk.runs(step)) sums.add(given, results);
    was_cut = given.cut;
  }

  if (team.d.dh0 && team.steps > 0) receive(team.steps - 1);
  state.write_to(team.d.dh0, kKind == CellKind::kGru ? dh + dc : dh);
  state.write_to(team.d.dc0, dc);
  lines.finish();
}

INLINE void run_cells(const Team& team, Shared& shared) {
  if (team.tile() >= kTiles) return;
  TileSums& sums = shared.sums[team.tile()];
  sums.put({});
  if (team.tile() < team.tiles) run_steps(team, shared, sums);
  sums.store(team);
}

KERNEL(run, kThreads, Launch, launch) {
  Shared& shared = shared_memory<Shared, SHARED_BYTES>();
  const Team team(launch, true);
  shared.dz.open(team);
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
    Fragments::pack(packing, block, [&](int rank, int warp, int k) {
      const int unit = (rank % kQuarters * kPaddedHidden + k) / kGates;
      const int column = owner_of(rank, warp) * kUnits + first_matrix_row();
      const auto even = weight_pair(packing.hh, k % kGates, unit, column);
      const auto odd = weight_pair(packing.hh, k % kGates + 1, unit, column);
      return Patch{{{{even[0], odd[0]}}, {{even[1], odd[1]}}}};
    });
  });
}

}  // namespace lstm::cuda
