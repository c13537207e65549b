// A span of a layer's backward recurrence in one launch, with W_hh kept on the chip. A block
// multiplies its own gate gradients by its own rows of W_hh, which moves fewer bytes than gathering
// every block's would.
#include "cuda/kernels/persistent/gate_gradients.cuh"
#include "cuda/kernels/persistent/reduce_scatter.cuh"

// Each defines Arguments, Inputs, Results, IoStage and Cells.
#if GENERATED_BLOCKS
#include "cuda/kernels/scan/backward_cells.cuh"
#else
#include "cuda/kernels/persistent/backward_cells.cuh"
#endif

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

SHARING_KERNEL(KERNEL_NAME, kThreads, BLOCKS_AT_ONCE, Arguments, launch) {
  Shared& shared = block_memory<Shared>();
  const CtaGroup group(launch, true);
  specialize_warps([&] { consume(group, shared); }, [&] { IoStage<>::produce(group, shared.io); });
}

}  // namespace lstm::cuda
