// A span of a layer's backward recurrence in one launch, with W_hh kept on the chip. A block
// multiplies its own gate gradients by its own rows of W_hh, which moves fewer bytes than gathering
// every block's would.
#include "cuda/kernels/persistent/gate_gradients.cuh"
#include "cuda/kernels/persistent/reduce_scatter.cuh"
#include "cuda/kernels/recurrence/cells.cuh"

namespace lstm::cuda {

// K is ordered by unit, then gate.
using Recurrent = PersistentMatrix<kPaddedHidden, kGates * kUnits, kWarps, SPLIT_K, HELD>;
using Scatter = ReduceScatter<SPLIT_K>;

static_assert(Recurrent::kWarpChunks % kScaleChunks == 0);
using Operand = ScaledTile<Recurrent::kChunks, kScaleChunks>;

struct Shared {
  Recurrent::Shared weights;
  Scatter::Shared exchange;
  Operand dz[kSharedSlots];
  IoStage<>::Shared io;
};

// A consumer's cells. Past a row's end they keep their state, and their dz is not stored.
class Cells {
 public:
  INLINE Cells(const CtaGroup& group, const ConsumerMap& map, const Walk& walk)
      : d_(group.d),
        walk_(walk),
        state_{walk, group.unit(map)},
        mask_(state_.mask(d_, group.launch.layer.keep_scale)),
        dh_(state_.read_from(d_.dh_n)),
        dc_(state_.read_from(d_.dc_n)) {}

  INLINE Results update(int step, const Inputs& inputs) {
    Results results;
    reverse_cells(inputs, walk_.runs(step), dh_, dc_, results.dz);
    reset_ = inputs.reset;
    return results;
  }

  INLINE void carry(int step, const Values& gemm_out) {
    UNROLL for (int v = 0; v < kWidth; ++v) {
      if (runs(step)) dh_[v] = reset_ ? 0 : gemm_out[v] * mask_[v];
    }
  }

  INLINE void finish() const {
    state_.write_to(d_.dh0, has_cell_state(kKind) ? dh_ : dh_ + dc_);
    state_.write_to(d_.dc0, has_cell_state(kKind) ? dc_ : Values{});
  }

 private:
  INLINE bool runs(int step) const { return !kRagged || walk_.runs(step); }

  const Direction& d_;
  const Walk& walk_;
  const StateSlice<kWidth> state_;
  const Values mask_;
  Values dh_, dc_;
  bool reset_ = false;
};

INLINE void consume(const CtaGroup& group, Shared& shared) {
  const Scatter scatter(group, shared.exchange);
  for (Operand& dz : shared.dz) dz.zero_from(kGates * kUnits);
  const Recurrent recurrent(
      warp_index(),
      [&](int output, int k) { return transposed_weights<kHidden>(group, output, k); },
      shared.weights);
  const ConsumerMap map = consumer_map();
  const Walk walk = group.walk(map.row(), map.has_cells());
  IoStage<> io(group, shared.io, map, walk);
  Cells cells(group, map, walk);
  const bool cell_warp = is_cell_warp();
  sync_group();
  sync_handoff();

  Inputs inputs = io.inputs(0);
  for_each_step(group, [&](int step) {
    Operand& dz = shared.dz[shared_slot_of(step)];
    Results results;
    if (cell_warp) {
      results = cells.update(step, inputs);
      if (!IoStage<>::kPutsLate) io.put(step, inputs, results);
      put_operand(dz, map, results);
    }
    sync_handoff();
    recurrent.multiply(dz, [&](int slice, int row, int unit, const Quad& dh) {
      scatter.send(step, slice, row, unit, dh);
    });
    if (cell_warp) {
      if (IoStage<>::kPutsLate) io.put(step, inputs, results);
      inputs = io.inputs(step + 1);
    }
    scatter.receive(step, cell_warp);
    if (cell_warp) cells.carry(step, scatter.total(step, map));
  });
  cells.finish();
  io.finish();
}

SHARING_KERNEL(KERNEL_NAME, kThreads, BLOCKS_AT_ONCE, Launch, launch) {
  Shared& shared = block_memory<Shared>();
  const CtaGroup group(launch, true);
  specialize_warps([&] { consume(group, shared); }, [&] { IoStage<>::produce(group, shared.io); });
}

}  // namespace lstm::cuda
