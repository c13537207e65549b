// A projected layer's whole forward recurrence in one launch, with W_hh and W_hr both kept on the
// chip. A block has its units' rows of W_hh, and their columns of W_hr.
#include "cuda/kernels/projected/all_reduce.cuh"
#include "cuda/kernels/recurrence/cells.cuh"
#include "cuda/kernels/recurrence/forward_tokens.cuh"

namespace lstm::cuda {

constexpr int kSplitK = SPLIT_K;
using Widening = PersistentMatrix<kGates * kUnits, kPaddedOutput, kWarps, kSplitK, WIDENING_HELD>;
using Narrowing = PersistentMatrix<kPaddedOutput, kUnits, kWarps, 1, NARROWING_HELD>;
using Tokens = ForwardTokens<kWidth>;

struct Shared {
  Widening::Shared widening;
  Narrowing::Shared narrowing;
  ScaledTile<Widening::kChunks, Widening::kChunks> h;
  CellQuads sums[kSplitK];
  Tile<Narrowing::kChunks> unprojected;
};

// A thread's cells. Past a row's end they keep running, and their results are not stored.
class Cells {
 public:
  INLINE Cells(const CtaGroup& group, const ConsumerMap& map, const Walk& walk)
      : map_(map), keep_scale_(kDropout ? group.launch.layer.keep_scale : 1) {
    const bool reset = walk.steps && walk.track.is_reset(walk.sequence, walk.first);
    if (!reset) c_ = StateSlice<kWidth>{walk, group.unit(map)}.read_from(group.d.c0);
    UNROLL for (int v = 0; v < kWidth; ++v) cell_[v] = cell_of(group.d, group.unit(map) + v);
  }

  // Dropout's scale factor is applied here, where it cannot overflow 16 bits.
  INLINE Tokens::Results update(Shared& shared, const Tokens::Inputs& inputs) {
    Tokens::Results results;
    UNROLL for (int v = 0; v < kWidth; ++v) {
      Quad sums = shared.sums[0].of(map_, v);
      UNROLL for (int i = 1; i < kSplitK; ++i) sums = sums + shared.sums[i].of(map_, v);
      UNROLL for (int gate = 0; gate < kGates; ++gate) {
        results.z[gate][v] = inputs.z[gate][v] + sums[gate] * keep_scale_;
      }
    }
    results.c_prev = c_;
    advance_cells<kWidth>(results, [&](int v) { return cell_[v]; });
    c_ = inputs.reset_after ? Values{} : results.c;
    if (map_.has_cells())
      put_values(shared.unprojected.words, map_.row(), map_.unit(), results.h, Scale(1).up);
    return results;
  }

 private:
  const ConsumerMap& map_;
  const float keep_scale_;
  UnitCell cell_[kWidth];
  Values c_{};
};

// An owner's quad of h.
class Output {
 public:
  INLINE Output(const CtaGroup& group, const Walk& walk, int column)
      : group_(group),
        walk_(walk),
        state_{walk, column},
        hops_(walk, 0),
        resets_(walk, 0),
        y_(group.d.y, group.launch.layer.y_stride(), walk, column),
        mask_(state_.mask(group.d, 1)),
        h_(state_.read_from(group.d.h0)) {
    resets_.fetch(walk, 0);
  }

  // The step's h_prev, with resets and dropout's zeros. Steps must come in order.
  INLINE Quad h_prev(int step) {
    Quad h_prev;
    UNROLL for (int v = 0; v < 4; ++v) h_prev[v] = resets_.is_reset() ? 0 : h_[v] * mask_[v];
    resets_.fetch(walk_, step + 1);
    hop_ = hops_.to(walk_, step);
    return h_prev;
  }

  INLINE void store(int step, const Quad& sum) {
    if (!walk_.runs(step)) return;
    UNROLL for (int v = 0; v < 4; ++v) h_[v] = sum[v] * Scale(1).down;
    y_.move(hop_);
    y_.store(&h_);
  }

  INLINE void finish() const {
    const Launch& launch = group_.launch;
    state_.write_to(group_.d.h_n, h_);
    OutputColumns::zero(group_.d.y, launch.layer.y_stride(),
                        walk_.padding(launch.work[group_.dir].span), state_.unit);
  }

 private:
  const CtaGroup& group_;
  const Walk& walk_;
  const StateSlice<4, kOutput> state_;
  Hops hops_;
  ResetReader resets_;
  OutputColumns y_;
  const Quad mask_;
  Quad h_;
  int hop_;
};

INLINE Square projection_weights(const CtaGroup& group, int output, int unit) {
  Square square;
  UNROLL for (int i = 0; i < 4; ++i) square.outputs[i] = projection_quad(group, output + i, unit);
  return square;
}

KERNEL(KERNEL_NAME, kThreads, Launch, launch) {
  Shared& shared = block_memory<Shared>();
  const CtaGroup group(launch, false);
  const ConsumerMap map = consumer_map();
  shared.h.tile.zero_from(kPaddedOutput);
  shared.unprojected.zero_from(kUnits);
  const Widening widening(
      warp_index(), gate_weights<kOutput>(group.d.weights.hh, group, [](int gate) { return gate; }),
      shared.widening);
  const Narrowing narrowing(
      warp_index(), [&](int output, int unit) { return projection_weights(group, output, unit); },
      shared.narrowing);
  const Ownership owner(group);
  const AllReduce exchange(group, owner);
  const Walk walk = group.walk(map.row(), map.has_cells());
  const Walk owned_walk = group.walk(owner.row(), owner.owns());
  Tokens tokens(launch, group.dir, walk, group.unit(map), kPrefetchSteps);
  Cells cells(group, map, walk);
  Output output(group, owned_walk, owner.column());

  NO_UNROLL for (int step = 0; step < group.steps; ++step) {
    exchange.send_whole(step, output.h_prev(step));
    exchange.receive_wholes(step, shared.h);
    sync_consumers();
    widening.multiply(shared.h, [&](int slice, int row, int gate, const Quad& sums) {
      shared.sums[slice].quads[row][gate / kGates] = sums;
    });
    sync_consumers();
    const Tokens::Inputs inputs = tokens.inputs();
    tokens.store(step, inputs, cells.update(shared, inputs));
    sync_consumers();
    narrowing.multiply(shared.unprojected, [&](int, int row, int column, const Quad& part) {
      exchange.send_part(step, row, column, part);
    });
    tokens.fetch(step + 1);
    output.store(step, exchange.add_parts(step));
  }

  tokens.finish();
  output.finish();
}

}  // namespace lstm::cuda
