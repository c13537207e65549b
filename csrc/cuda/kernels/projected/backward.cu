// A span of a projected layer's backward recurrence in one launch, with W_hh and W_hr both kept on
// the chip. A block has the same parts of them as in forward, transposed.
#include "cuda/kernels/persistent/backward_io.cuh"
#include "cuda/kernels/persistent/gate_gradients.cuh"
#include "cuda/kernels/projected/all_reduce.cuh"
#include "cuda/kernels/recurrence/cells.cuh"

namespace lstm::cuda {

constexpr int kSplitK = SPLIT_K;
using Widening = PersistentMatrix<kUnits, kPaddedOutput, kWarps, kSplitK, WIDENING_HELD>;
using Narrowing = PersistentMatrix<kPaddedOutput, kGates * kUnits, kWarps, 1, NARROWING_HELD>;

struct Shared {
  Widening::Shared widening;
  Narrowing::Shared narrowing;
  ScaledTile<Widening::kChunks, Widening::kChunks> dh;
  Quad sums[kSplitK][kRows][round_up(kUnits, kPairOutputs) / 4 + 1];
  ScaledTile<Narrowing::kChunks, kScaleChunks> dz;

  // The gradient of a consumer's unprojected h.
  INLINE Values total(const ConsumerMap& map) const {
    Values total{};
    UNROLL for (int i = 0; i < kSplitK; ++i) {
      total = total + reinterpret_cast<const Values*>(sums[i][map.row()])[map.unit() / kWidth];
    }
    return total;
  }
};

// An owner's quad of dh. Past its row's end it keeps what it has.
class OutputGradient {
 public:
  INLINE OutputGradient(const CtaGroup& group, const Walk& walk, int column)
      : d_(group.d),
        work_(group.launch.work[group.dir]),
        walk_(walk),
        state_{walk, column},
        reader_(walk, kPrefetchSteps),
        resets_(walk, 0),
        dy_(work_.dh, group.launch.dh_strides, walk, column),
        totals_(work_.total_dh, kOutput, walk, column),
        mask_(state_.mask(d_, group.launch.layer.keep_scale)),
        dh_(state_.read_from(d_.dh_n)) {}

  // fetch(), total() and carry() must each be given the steps in order.
  INLINE void fetch(int step) {
    const Reader::Move move = reader_.to(walk_, step);
    hop_ = move.hop;
    dy_.fetch(loaded_, move);
  }

  // Adds the dy that was fetched last, and stores the sum for W_hr's gradient.
  INLINE Quad total(int step) {
    Quad total;
    UNROLL for (int v = 0; v < 4; ++v) total[v] = dh_[v] + loaded_[0][v];
    totals_.move(hop_);
    if (walk_.runs(step)) totals_.store(&total);
    resets_.fetch(walk_, step);
    return total;
  }

  INLINE void carry(int step, const Quad& gemm_out) {
    if (!walk_.runs(step)) return;
    UNROLL for (int v = 0; v < 4; ++v) dh_[v] = resets_.is_reset() ? 0 : gemm_out[v] * mask_[v];
  }

  INLINE void finish() const {
    state_.write_to(d_.dh0, dh_);
    OutputColumns::zero(work_.total_dh, kOutput, walk_.padding(work_.span), state_.unit);
  }

 private:
  const Direction& d_;
  const Work& work_;
  const Walk& walk_;
  const StateSlice<4, kOutput> state_;
  Reader reader_;
  ResetReader resets_;
  OutputColumns dy_, totals_;
  const Quad mask_;
  Quad dh_;
  OutputColumns::Loaded loaded_ = {};
  int hop_;
};

INLINE Square transposed_projection(const CtaGroup& group, int unit, int k) {
  Square square;
  UNROLL for (int j = 0; j < 4; ++j) {
    const Quad row = projection_quad(group, k + j, unit);
    UNROLL for (int i = 0; i < 4; ++i) square.outputs[i][j] = row[i];
  }
  return square;
}

KERNEL(KERNEL_NAME, kThreads, Launch, launch) {
  Shared& shared = block_memory<Shared>();
  const CtaGroup group(launch, true);
  const ConsumerMap map = consumer_map();
  shared.dh.tile.zero_from(kPaddedOutput);
  shared.dz.zero_from(kGates * kUnits);
  const Widening widening(
      warp_index(), [&](int unit, int k) { return transposed_projection(group, unit, k); },
      shared.widening);
  const Narrowing narrowing(
      warp_index(),
      [&](int column, int k) { return transposed_weights<kOutput>(group, column, k); },
      shared.narrowing);
  const Ownership owner(group);
  const AllReduce exchange(group, owner);
  const Walk walk = group.walk(map.row(), map.has_cells());
  const Walk owned_walk = group.walk(owner.row(), owner.owns());
  const StateSlice<kWidth> state{walk, group.unit(map)};
  ThreadTokens<kWidth> tokens(group, map, walk);
  OutputGradient dh(group, owned_walk, owner.column());
  Values dc = state.read_from(group.d.dc_n);
  dh.fetch(0);

  NO_UNROLL for (int step = 0; step < group.steps; ++step) {
    exchange.send_whole(step, dh.total(step));
    const Inputs inputs = tokens.prepare(step);
    exchange.receive_wholes(step, shared.dh);
    sync_consumers();
    widening.multiply(shared.dh, [&](int slice, int row, int unit, const Quad& sums) {
      shared.sums[slice][row][unit / 4] = sums;
    });
    sync_consumers();
    Results results;
    reverse_cells(inputs, walk.runs(step), shared.total(map), dc, results.dz);
    put_operand(shared.dz, map, results);
    tokens.store(step, inputs, results);
    sync_consumers();
    narrowing.multiply(shared.dz, [&](int, int row, int column, const Quad& part) {
      exchange.send_part(step, row, column, part);
    });
    dh.fetch(step + 1);
    dh.carry(step, exchange.add_parts(step));
  }

  state.write_to(group.d.dc0, dc);
  tokens.finish();
  dh.finish();
}

}  // namespace lstm::cuda
