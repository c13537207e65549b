// A layer's whole forward recurrence in one launch, with W_hh kept on the chip.
#include "cuda/kernels/persistent/all_gather.cuh"
#include "cuda/kernels/persistent/gemm.cuh"

// Each defines Arguments, Inputs, Results, IoStage and Cells.
#if GENERATED_BLOCKS
#include "cuda/kernels/scan/forward_cells.cuh"
#else
#include "cuda/kernels/persistent/forward_cells.cuh"
#endif

namespace lstm::cuda {

using Recurrent = PersistentMatrix<kGates * kUnits, kPaddedHidden, kWarps, kSplitK, HELD>;
using Gather = AllGather<Recurrent::kChunks>;

struct Shared {
  Recurrent::Shared weights;
  Gather::Shared exchange;
  GateSums sums;
  IoStage<>::Shared io;
  Quad h0_peaks[ceil_div(kRows, 4)];
};

// A bounded h has this scale for h0 alone. A GRU's keeps it, and stays within 1 or h0's peak.
INLINE Scale first_scale(float h0_peak) {
  return Scale(kBoundedH || kScalesEachStep ? h0_peak : larger(h0_peak, 1));
}

// Each warp reads whole rows of h0, and gives each a scale of its own.
INLINE void read_h0(const CtaGroup& group, const Gather& gather, Shared& shared) {
  NO_UNROLL for (int row = warp_index(); row < kRows; row += kWarps) {
    const Walk walk = group.walk(row);
    const bool has_h0 = group.d.h0 && walk.steps && !walk.track.is_reset(walk.sequence, walk.first);
    const auto for_each_quad = [&](const auto& visit) {
      UNROLL_BY_4 for (int k = 4 * lane_index(); k < kPaddedHidden; k += 4 * kWarp) {
        // A generated cell's operand need not be zero where its states are.
        visit(k, (kGeneratedBlocks ? walk.steps > 0 : has_h0) ? Cells::first_operand(group, walk, k)
                                                              : Quad{});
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
    const Scale scale = first_scale(peak);
    for_each_quad([&](int k, const Quad& h0) { gather.put_h0(row, k, h0, scale); });
  }
}

INLINE void consume(const CtaGroup& group, Shared& shared) {
  const auto block_of = [](int gate) { return block_of_gate(gate); };
  const Gather gather(group, shared.exchange);
  read_h0(group, gather, shared);
  const Recurrent recurrent(
      warp_index(), gate_weights<kHidden>(group.d.weights.hh, group, block_of), shared.weights);
  const ConsumerMap map = consumer_map();
  const Walk walk = group.walk(map.row(), map.has_cells());
  IoStage<> io(group, shared.io, map, walk);
  Cells cells(group, map, walk);
  const bool cell_warp = is_cell_warp();
  sync_consumers();
  cells.start(first_scale(shared.h0_peaks[map.row() / 4][map.row() % 4]));
  sync_group();

  for_each_step(group, [&](int step) {
    recurrent.multiply(gather.tile(step - 1),
                       [&](int slice, int row, int output, const Quad& sums) {
                         shared.sums.slices[slice].quads[row][output / kGates] = sums;
                       });
    sync_handoff();
    if (cell_warp) {
      const Inputs inputs = io.inputs(step);
      const Results results = cells.update(step, shared.sums, inputs);
      gather.send(step, map, cells.operand(step, inputs, results));
      io.put(step, inputs, results);
    }
    gather.receive(step);
  });
  cells.finish();
  io.finish();
}

SHARING_KERNEL(KERNEL_NAME, kThreads, BLOCKS_AT_ONCE, Arguments, launch) {
  Shared& shared = block_memory<Shared>();
  const CtaGroup group(launch, false);
  specialize_warps([&] { consume(group, shared); }, [&] { IoStage<>::produce(group, shared.io); });
}

}  // namespace lstm::cuda
