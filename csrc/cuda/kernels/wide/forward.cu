// A wide layer's whole forward recurrence in one launch. A block's matrix is the rows of W_hh that
// feed its own units, one gate to a warp.
#include "cuda/kernels/recurrence/cells.cuh"
#include "cuda/kernels/recurrence/forward_tokens.cuh"
#include "cuda/kernels/wide/gemm.cuh"

namespace lstm::cuda {

using Hiddens = Operands<1, false>;
using Tokens = ForwardTokens<kQuad>;

struct Shared {
  Hiddens h;
  alignas(128) WideMatrix::Shared weights;
  Quad sums[kTiles][2][kGates][kWarp];
  CellParameters parameters;
  u64 done[kPhases];
};

// A turn is one exchange and its GEMM. Without h0, the first step needs none.
INLINE int turn_of(const CtaGroup& group, int step) { return step - !group.d.h0; }

INLINE void run_gemms(const CtaGroup& group, Shared& shared) {
  const WideMatrix matrix(group, shared.weights);
  const int turns = turn_of(group, group.steps), phases = group.phases();
  NO_UNROLL for (int turn = 0; turn < turns; ++turn) {
    NO_UNROLL for (int phase = 0; phase < phases; ++phase) {
      WideMatrix::Sums sums = {};
      matrix.multiply(sums, shared.h, turn, phase);
      UNROLL for (int n = 0; n < kPhaseTiles; ++n) {
        Quad* const quads =
            shared.sums[phase * kPhaseTiles + n][matrix.half()][group.warp % kGates];
        matrix.store_sums(sums[n], quads, [](Pair* to, const Pair& pair) { *to = pair; });
      }
      local_barrier_arrive(shared.done + phase);
    }
  }
}

// Sends a lane's h to the GEMM warps of the CTA group, and receives W_hh h from them.
class Feedback {
 public:
  INLINE Feedback(const CtaGroup& group, const StateSlice<kQuad>& state, Shared& shared)
      : group_(group),
        shared_(shared),
        buffer_(own_buffer<Hiddens::ExchangeBuffer>(group)),
        mask_(state.mask(group.d, 1)),
        h0_peak_(kScaled && group.d.h0 ? peak_of_h0(state.walk) : 1) {}

  // h is the h_prev of `step`.
  INLINE void send(int step, Quad h, bool reset) const {
    const float up = scale(step).up;
    UNROLL for (int v = 0; v < kQuad; ++v) h[v] =
        reset || !group_.is_real(v) ? 0 : h[v] * mask_[v] * up;
    Words& octet = Hiddens::outbox(buffer_, group_,
                                   turn_of(group_, step))[CtaGroup::quad() / 2][CtaGroup::row()];
    store_for_release(reinterpret_cast<Pack<u32, 2>*>(&octet) + CtaGroup::quad() % 2,
                      {{narrow_pair(h[0], h[1]), narrow_pair(h[2], h[3])}});
    shared_.h.exchange(buffer_, group_, turn_of(group_, step));
  }

  // Dropout's scale factor is applied here, where it cannot overflow 16 bits.
  INLINE void add_gemms(int step, Quad (&z)[kGates]) const {
    const float factor = scale(step).down * (kDropout ? float(group_.launch.layer.keep_scale) : 1);
    const u32 place = quad_place(CtaGroup::row(), CtaGroup::quad());
    const auto& halves = shared_.sums[group_.tile()];
    u64* const done = shared_.done + group_.tile() / kPhaseTiles;
    local_barrier_wait(done, turn_of(group_, step) & 1);
    UNROLL for (int gate = 0; gate < kGates; ++gate) {
      if (recurrent_block(kKind, gate) < 0) continue;
      const Quad sum = halves[0][gate][place] + halves[1][gate][place];
      UNROLL for (int v = 0; v < kQuad; ++v) z[gate][v] += sum[v] * factor;
    }
  }

 private:
  // After a step a bounded h is at most 1. Any other may still be as large as its h0.
  INLINE Scale scale(int step) const {
    return Scale(step == 0 || !h_is_bounded(kKind) ? h0_peak_ : 1);
  }

  // h0 may be of any size, so each row gets a scale of its own, on which all blocks agree.
  INLINE float peak_of_h0(const Walk& walk) const {
    float peak = h_is_bounded(kKind) ? 0 : 1;
    if (walk.exists()) {
      const Scalar* const h0 =
          elements(group_.d.h0) + walk.sequence.origin(walk.track.row) * kHidden;
      UNROLL_BY_4 for (int unit = CtaGroup::quad() * kQuad; unit < kHidden; unit += kUnits) {
        const auto values = load_pack<kQuad, kHidden>(h0, unit);
        UNROLL for (int v = 0; v < kQuad; ++v) peak = raise_peak(peak, widen(values[v]));
      }
    }
    return peak_of_lanes<kUnits / kQuad>(peak);
  }

  const CtaGroup& group_;
  Shared& shared_;
  Hiddens::ExchangeBuffer& buffer_;
  const Quad mask_;
  const float h0_peak_;
};

INLINE void run_cells(const CtaGroup& group, Shared& shared) {
  if (group.tile() >= group.tiles) return;
  const Walk walk = group.walk();
  const StateSlice<kQuad> state{walk, group.unit()};
  Tokens tokens(group.launch, group.dir, walk, group.unit(), kLead);
  const Feedback feedback(group, state, shared);
  const bool starts_reset = walk.runs(0) && walk.track.is_reset(walk.sequence, walk.first);
  Tokens::Results cells;
  cells.c_prev = starts_reset ? Quad{} : state.read_from(group.d.c0);
  if (group.d.h0 && group.steps > 0) feedback.send(0, state.read_from(group.d.h0), starts_reset);

  NO_UNROLL for (int step = 0; step < group.steps; ++step) {
    const Tokens::Inputs inputs = tokens.inputs();
    UNROLL for (int gate = 0; gate < kGates; ++gate) cells.z[gate] = inputs.z[gate];
    if (turn_of(group, step) >= 0) feedback.add_gemms(step, cells.z);
    advance_cells<kQuad>(cells, [&](int v) { return shared.parameters.cell(v); });
    if (step + 1 < group.steps) feedback.send(step + 1, cells.h, inputs.reset_after);
    tokens.store(step, inputs, cells);
    tokens.fetch(step + 1);
    cells.c_prev = inputs.reset_after ? Quad{} : cells.c;
  }

  tokens.finish();
}

KERNEL(KERNEL_NAME, kThreads, Launch, launch) {
  Shared& shared = shared_memory<Shared, SHARED_BYTES>();
  const CtaGroup group(launch, false);
  shared.h.open(group);
  if (thread_index() < kPhases) local_barrier_init(shared.done + thread_index(), kGemmThreads);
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
    Fragments::pack(packing, block, [&](int rank, int gate, int k) {
      const int unit = rank * kUnits + first_matrix_row();
      return Patch{
          {weight_pair(packing.hh, gate, unit, k), weight_pair(packing.hh, gate, unit + 1, k)}};
    });
  });
}

}  // namespace lstm::cuda
