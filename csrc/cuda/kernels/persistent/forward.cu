// A layer's whole forward recurrence in one launch, with W_hh kept on the chip.
#include "cuda/kernels/persistent/all_gather.cuh"
#include "cuda/kernels/persistent/forward_io.cuh"
#include "cuda/kernels/recurrence/cells.cuh"

namespace lstm::cuda {

constexpr int kSplitK = SPLIT_K;
using Recurrent = PersistentMatrix<kGates * kUnits, kPaddedHidden, kWarps, kSplitK, HELD>;
using Gather = AllGather<Recurrent::kChunks>;

struct Shared {
  Recurrent::Shared weights;
  Gather::Shared exchange;
  CellQuads sums[kSplitK];
  IoStage<>::Shared io;
  Quad h0_peaks[ceil_div(kRows, 4)];
};

// A bounded h has this scale for h0 alone. Any other keeps it, and stays within 1 or h0's peak.
INLINE Scale first_scale(float h0_peak) {
  return Scale(h_is_bounded(kKind) ? h0_peak : larger(h0_peak, 1));
}

// Each warp reads whole rows of h0, and gives each a scale of its own.
INLINE void read_h0(const CtaGroup& group, Tile<Recurrent::kChunks>& tile, Shared& shared) {
  NO_UNROLL for (int row = warp_index(); row < kRows; row += kWarps) {
    const Walk walk = group.walk(row);
    const bool has_h0 = group.d.h0 && walk.steps && !walk.track.is_reset(walk.sequence, walk.first);
    const auto for_each_quad = [&](const auto& visit) {
      UNROLL_BY_4 for (int k = 4 * lane_index(); k < kPaddedHidden; k += 4 * kWarp) {
        visit(k, has_h0 ? StateSlice<4>{walk, k}.masked_h0(group.d) : Quad{});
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

// A consumer's cells. Past a row's end they keep running, and their results are not stored.
class Cells {
 public:
  INLINE Cells(const CtaGroup& group, const ConsumerMap& map, const Walk& walk)
      : map_(map),
        unit_(group.unit(map)),
        keep_scale_(kDropout ? group.launch.layer.keep_scale : 1),
        mask_(StateSlice<kWidth>{walk, unit_}.mask(group.d, 1)) {
    const bool reset = walk.steps && walk.track.is_reset(walk.sequence, walk.first);
    if (!reset) c_ = StateSlice<kWidth>{walk, unit_}.read_from(group.d.c0);
    UNROLL for (int v = 0; v < kWidth; ++v) cell_[v] = cell_of(group.d, unit_ + v);
  }

  INLINE void start(const Shared& shared) {
    scale_ = first_scale(shared.h0_peaks[map_.row() / 4][map_.row() % 4]);
  }

  INLINE Results update(Shared& shared, const Inputs& inputs) {
    Results results;
    add_gemms(shared, inputs, results.z);
    results.c_prev = c_;
    advance_cells<kWidth>(results, [&](int v) { return cell_[v]; });
    UNROLL for (int v = 0; v < kWidth; ++v) c_[v] = inputs.reset_after ? 0 : results.c[v];
    if (h_is_bounded(kKind) || inputs.reset_after) scale_ = Scale(1);
    return results;
  }

  // h as the next GEMM takes it. Dropout's scale factor is applied after that GEMM, where it cannot
  // overflow 16 bits.
  INLINE Values operand(const Inputs& inputs, Values h) const {
    UNROLL for (int v = 0; v < kWidth; ++v) {
      const bool is_real = kPaddedHidden == kHidden || unit_ + v < kHidden;
      h[v] = is_real && !inputs.reset_after ? h[v] * (mask_[v] * scale_.up) : 0;
    }
    return h;
  }

 private:
  // A gate that a GEMM does not feed skips its result: those weights are zeros, which an infinite
  // operand would turn to NaN.
  INLINE void add_gemms(Shared& shared, const Inputs& inputs, Values (&z)[kGates]) const {
    const float factor = scale_.down * keep_scale_;
    UNROLL for (int v = 0; v < kWidth; ++v) {
      Quad sums = shared.sums[0].of(map_, v);
      UNROLL for (int i = 1; i < kSplitK; ++i) sums = sums + shared.sums[i].of(map_, v);
      UNROLL for (int gate = 0; gate < kGates; ++gate) {
        const float input = input_block(kKind, gate) < 0 ? 0 : inputs.z[gate][v];
        z[gate][v] = recurrent_block(kKind, gate) < 0 ? input : input + sums[gate] * factor;
      }
    }
  }

  const ConsumerMap& map_;
  const int unit_;
  const float keep_scale_;
  const Values mask_;
  UnitCell cell_[kWidth];
  Values c_{};
  Scale scale_{1};  // of the h that is being multiplied
};

INLINE void consume(const CtaGroup& group, Shared& shared) {
  const auto block_of = [](int gate) { return recurrent_block(kKind, gate); };
  const Gather gather(group, shared.exchange);
  read_h0(group, gather.tile(-1), shared);
  const Recurrent recurrent(
      warp_index(), gate_weights<kHidden>(group.d.weights.hh, group, block_of), shared.weights);
  const ConsumerMap map = consumer_map();
  const Walk walk = group.walk(map.row(), map.has_cells());
  IoStage<> io(group, shared.io, map, walk);
  Cells cells(group, map, walk);
  const bool cell_warp = is_cell_warp();
  sync_consumers();
  cells.start(shared);
  sync_group();

  for_each_step(group, [&](int step) {
    recurrent.multiply(gather.tile(step - 1),
                       [&](int slice, int row, int output, const Quad& sums) {
                         shared.sums[slice].quads[row][output / kGates] = sums;
                       });
    sync_handoff();
    if (cell_warp) {
      const Inputs inputs = io.inputs(step);
      const Results results = cells.update(shared, inputs);
      gather.send(step, map, cells.operand(inputs, results.h));
      io.put(step, inputs, results);
    }
    gather.receive(step);
  });
  io.finish();
}

SHARING_KERNEL(KERNEL_NAME, kThreads, BLOCKS_AT_ONCE, Launch, launch) {
  Shared& shared = block_memory<Shared>();
  const CtaGroup group(launch, false);
  specialize_warps([&] { consume(group, shared); }, [&] { IoStage<>::produce(group, shared.io); });
}

}  // namespace lstm::cuda
