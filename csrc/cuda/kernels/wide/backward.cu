// A span of a wide layer's backward recurrence in one launch. Four consecutive blocks share their
// 64 columns of W_hh and split K four ways, so that each receives no more than a forward block
// does. The four then swap partial sums, which are small.
#include "cuda/kernels/primitives/tags.cuh"
#include "cuda/kernels/recurrence/backward_tokens.cuh"
#include "cuda/kernels/recurrence/cells.cuh"
#include "cuda/kernels/wide/gemm.cuh"

namespace lstm::cuda {

constexpr int kQuarters = 4, kPartials = 2 * kQuarters;
// K is ordered by unit, then gate.
using Gradients = Operands<kQuarters, kScaled>;
using Tokens = BackwardTokens<kQuad>;

struct ExchangeBuffer {
  Gradients::ExchangeBuffer dz;
  Quad partials[2][kBlocks][kPartials][kWarp];  // tagged, and indexed by the block that sums them
};

// A tile's running gradients of biases and peepholes, in shared memory to save registers.
struct TileSums {
  Quad quads[kUsedSums][kWarp];

  INLINE Tokens::Sums own() const {
    Tokens::Sums sums;
    UNROLL for (int i = 0; i < kUsedSums; ++i) sums.of[i] = quads[i][lane()];
    return sums;
  }
  INLINE void put(const Tokens::Sums& sums) {
    UNROLL for (int i = 0; i < kUsedSums; ++i) quads[i][lane()] = sums.of[i];
  }
  INLINE void add(const Tokens::Inputs& inputs, const Tokens::Results& results) {
    Tokens::Sums sums = own();
    sums.add(inputs, results);
    put(sums);
  }

  // Reduces over the tile's eight rows, which share one slot of Work::sums.
  INLINE void store(const CtaGroup& group) const {
    Tokens::Sums sums = own();
    UNROLL for (int i = 0; i < kUsedSums * kQuad; ++i) {
      float& sum = sums.of[i / kQuad][i % kQuad];
      UNROLL for (int distance = kUnits / kQuad; distance < kWarp; distance *= 2) {
        sum += float_of(shuffle(bits_of(sum), lane() ^ distance));
      }
    }
    if (CtaGroup::row() == 0)
      sums.store(group.launch, group.dir, group.batch_slice * kTiles + group.tile(), group.unit());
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

// A turn is one exchange and its GEMM. The last step needs one only if dh0 is wanted.
INLINE int turns_of(const CtaGroup& group) { return group.steps - !group.d.dh0; }

INLINE void run_gemms(const CtaGroup& group, Shared& shared) {
  const u32 quarter = group.rank % kQuarters, owner = owner_of(group.rank, group.warp);
  const WideMatrix matrix(group, shared.weights);
  ExchangeBuffer* const buffers = group_buffers<ExchangeBuffer>(group.launch);
  const int turns = turns_of(group), phases = group.phases();
  NO_UNROLL for (int turn = 0; turn < turns; ++turn) {
    NO_UNROLL for (int phase = 0; phase < phases; ++phase) {
      WideMatrix::Sums sums = {};
      matrix.multiply(sums, shared.dz, turn, phase);
      matrix.sync_warpgroup();  // so that any one partial sum proves the operand has been read
      UNROLL for (int n = 0; n < kPhaseTiles; ++n) {
        Quad* const quads =
            buffers[phase * kPhaseTiles + n].partials[turn & 1][owner][2 * quarter + matrix.half()];
        matrix.store_sums(sums[n], quads, [&](Pair* to, const Pair& pair) {
          using Message = Pack<u64, 1>;
          store_relaxed(reinterpret_cast<Message*>(to),
                        with_tags(reinterpret<Message>(pair), turn));
        });
      }
    }
  }
}

// Sends a lane's dz to the GEMM warps of the CTA group, and receives its dh from them.
class Feedback {
 public:
  INLINE Feedback(const CtaGroup& group, const StateSlice<kQuad>& state, Shared& shared)
      : group_(group),
        shared_(shared),
        buffer_(own_buffer<ExchangeBuffer>(group)),
        mask_(state.mask(group.d, group.launch.layer.keep_scale)) {}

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
    Octets* const outbox = Gradients::outbox(buffer_.dz, group_, turn) + 2 * CtaGroup::quad();
    UNROLL for (int octet = 0; octet < 2; ++octet) {
      Words words;
      UNROLL for (int i = 0; i < 4; ++i) {
        const int v = 2 * octet + i / 2, gate = i % 2 * 2;
        words[i] = narrow_pair(dz[gate][v] * scale.up, dz[gate + 1][v] * scale.up);
      }
      store_for_release(&outbox[octet][CtaGroup::row()], words);
    }
    if (kScaled && CtaGroup::quad() == 0)
      store_for_release(Gradients::outgoing_factors(buffer_.dz, group_, turn) + CtaGroup::row(),
                        scale.down);
    shared_.dz.exchange(buffer_.dz, group_, turn);
  }

  INLINE Quad receive(int turn, bool reset) const {
    Quad dh = total(turn);
    UNROLL for (int v = 0; v < kQuad; ++v) dh[v] = reset ? 0 : dh[v] * mask_[v];
    return dh;
  }

 private:
  INLINE Quad total(int turn) const {
    const auto& inbox = buffer_.partials[turn & 1][group_.rank];
    const u32 place = quad_place(CtaGroup::row(), CtaGroup::quad());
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

  const CtaGroup& group_;
  Shared& shared_;
  ExchangeBuffer& buffer_;
  const Quad mask_;
};

INLINE void run_steps(const CtaGroup& group, Shared& shared, TileSums& sums) {
  const Walk walk = group.walk();
  const StateSlice<kQuad> state{walk, group.unit()};
  Tokens tokens(group.launch, group.dir, walk, group.unit(), kLead);
  const Feedback feedback(group, state, shared);
  Quad dh = state.read_from(group.d.dh_n), dc = state.read_from(group.d.dc_n);
  bool was_reset = false;
  // A row that has ended keeps its dh and dc. It still sends a dz, whose result is ignored.
  const auto receive = [&](int turn) {
    const Quad received = feedback.receive(turn, was_reset);
    if (!kRagged || walk.runs(turn)) dh = received;
  };

  NO_UNROLL for (int step = 0; step < group.steps; ++step) {
    tokens.fetch(step);
    const Tokens::Inputs inputs =
        tokens.prepare(step, [&](int v) { return shared.parameters.cell(v); }, false);
    if (step > 0) receive(step - 1);
    Tokens::Results results;
    reverse_cells(inputs, walk.runs(step), dh, dc, results.dz);
    if (step < turns_of(group)) feedback.send(step, results.dz);
    tokens.store(step, inputs, results);
    if (walk.runs(step)) sums.add(inputs, results);
    was_reset = inputs.reset;
  }

  if (group.d.dh0 && group.steps > 0) receive(group.steps - 1);
  state.write_to(group.d.dh0, has_cell_state(kKind) ? dh : dh + dc);
  state.write_to(group.d.dc0, dc);
  tokens.finish();
}

INLINE void run_cells(const CtaGroup& group, Shared& shared) {
  if (group.tile() >= kTiles) return;
  TileSums& sums = shared.sums[group.tile()];
  sums.put({});
  if (group.tile() < group.tiles) run_steps(group, shared, sums);
  sums.store(group);
}

KERNEL(KERNEL_NAME, kThreads, Launch, launch) {
  Shared& shared = shared_memory<Shared, SHARED_BYTES>();
  const CtaGroup group(launch, true);
  shared.dz.open(group);
  shared.parameters.fill(group);
  fence_proxy();
  sync_block();
  if (group.multiplies()) {
    set_registers<kGemmRegisters>();
    run_gemms(group, shared);
  } else {
    set_registers<kCellRegisters>();
    run_cells(group, shared);
  }
}

KERNEL(lstm_ext_pack_weights, kPackThreads, Preparation, preparation) {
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
