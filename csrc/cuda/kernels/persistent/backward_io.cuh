// The backward I/O stage, which gives a consumer each step's Jacobian and takes its dz. With
// producer warps these pass through shared memory. Without, the consumer accesses global memory.
#pragma once

#include "cuda/kernels/persistent/producers.cuh"
#include "cuda/kernels/recurrence/backward_tokens.cuh"

namespace lstm::cuda {

using Inputs = BackwardTokens<kWidth>::Inputs;
using Results = BackwardTokens<kWidth>::Results;

// A thread's loads and stores, with its cells' parameters and their gradient sums in registers.
template <int Width>
class ThreadTokens {
 public:
  using Inputs = typename BackwardTokens<Width>::Inputs;
  using Results = typename BackwardTokens<Width>::Results;

  INLINE ThreadTokens(const CtaGroup& group, const ThreadMap<Width>& map, const Walk& walk)
      : group_(group),
        map_(map),
        walk_(walk),
        tokens_(group.launch, group.dir, walk, group.unit(map), kPrefetchSteps) {
    tokens_.fetch(0);
    UNROLL for (int v = 0; v < Width; ++v) cell_[v] = cell_of(group.d, group.unit(map) + v);
  }

  // Producers have the registers to issue the next step's loads before this step's arithmetic.
  INLINE Inputs prepare(int step) {
    const Inputs inputs = tokens_.prepare(step, [&](int v) { return cell_[v]; }, kHasProducers);
    if (!kHasProducers) tokens_.fetch(step + 1);
    return inputs;
  }
  INLINE void store(int step, const Inputs& inputs, const Results& results) {
    tokens_.store(step, inputs, results);
    if (walk_.runs(step)) sums_.add(inputs, results);
  }
  // Each row has a slot of sums.
  INLINE void finish() const {
    if (!map_.has_cells()) return;
    sums_.store(group_.launch, group_.dir, group_.batch_slice * kRows + map_.row(),
                group_.unit(map_));
    tokens_.finish();
  }

 private:
  const CtaGroup& group_;
  const ThreadMap<Width>& map_;
  const Walk& walk_;
  BackwardTokens<Width> tokens_;
  UnitCell cell_[Width];
  typename BackwardTokens<Width>::Sums sums_{};
};

template <bool HasProducers = kHasProducers>
class IoStage;

template <>
class IoStage<false> {
 public:
  using Shared = Absent;
  // Stores are best delayed until the GEMM's result has been sent, unless registers are short.
  static constexpr bool kPutsLate = kWidth < 4;

  INLINE IoStage(const CtaGroup& group, Shared&, const ConsumerMap& map, const Walk& walk)
      : tokens_(group, map, walk) {}

  INLINE Inputs inputs(int step) { return tokens_.prepare(step); }
  INLINE void put(int step, const Inputs& inputs, const Results& results) {
    tokens_.store(step, inputs, results);
  }
  INLINE void finish() const { tokens_.finish(); }
  static INLINE void produce(const CtaGroup&, Shared&) {}

 private:
  ThreadTokens<kWidth> tokens_;
};

template <bool HasProducers>
class IoStage {
  using Tokens = ThreadTokens<ProducerMap::kCells>;

 public:
  // Inputs: dz's four factors, then the rest of the Jacobian with dy and dc. Results: dz.
  using Shared = Staging<2, 1>;
  static constexpr bool kPutsLate = false;

  INLINE IoStage(const CtaGroup&, Shared& shared, const ConsumerMap& map, const Walk&)
      : shared_(shared), map_(map) {}

  INLINE Inputs inputs(int step) const {
    Inputs inputs{{}, {}, {}, shared_.is_reset(step, map_)};
    UNROLL for (int v = 0; v < kWidth; ++v) {
      const Quad by = shared_.inputs[step & 1][0].of(map_, v);
      const Quad rest = shared_.inputs[step & 1][1].of(map_, v);
      inputs.jacobians[v] = {by[0], by[1], by[2], by[3], rest[0], rest[1]};
      inputs.dy[v] = rest[2];
      inputs.dc[v] = rest[3];
    }
    return inputs;
  }
  INLINE void put(int step, const Inputs&, const Results& results) const {
    if (map_.has_cells()) shared_.results[step & 1][0].write(map_, results.dz);
  }
  INLINE void finish() const {}

  static INLINE void produce(const CtaGroup& group, Shared& shared) {
    const ProducerMap map{producer_index()};
    const Walk walk = group.walk(map.row(), map.has_cells());
    Tokens tokens(group, map, walk);
    sync_group();
    const auto give = [&](int step) {
      const Tokens::Inputs inputs = tokens.prepare(step);
      UNROLL for (int v = 0; map.has_cells() && v < ProducerMap::kCells; ++v) {
        const UnitCell::Jacobian& j = inputs.jacobians[v];
        shared.inputs[step & 1][0].of(map, v) = {{j.i_by_c, j.f_by_c, j.g_by_c, j.o_by_h}};
        shared.inputs[step & 1][1].of(
            map, v) = {{j.c_by_h, j.previous_by_c, inputs.dy[v], inputs.dc[v]}};
      }
      shared.put_reset(step, map, inputs.reset);
      return inputs;
    };
    producer_loop(group.steps, give, [&](int step, const Tokens::Inputs& inputs) {
      if (!walk.runs(step)) return;
      Tokens::Results results;
      shared.results[step & 1][0].read(map, results.dz);
      tokens.store(step, inputs, results);
    });
    tokens.finish();
  }

 private:
  Shared& shared_;
  const ConsumerMap& map_;
};

}  // namespace lstm::cuda
