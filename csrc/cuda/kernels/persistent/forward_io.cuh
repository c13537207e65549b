// The forward I/O stage, which gives a consumer each step's inputs and takes its results. With
// producer warps these pass through shared memory. Without, the consumer accesses global memory.
#pragma once

#include "cuda/kernels/persistent/fused_input.cuh"
#include "cuda/kernels/recurrence/forward_tokens.cuh"

namespace lstm::cuda {

using Inputs = ForwardTokens<kWidth>::Inputs;
using Results = ForwardTokens<kWidth>::Results;

template <bool HasProducers = kHasProducers>
class IoStage;

template <>
class IoStage<false> {
 public:
  using Shared = Absent;

  INLINE IoStage(const CtaGroup& group, Shared&, const ConsumerMap& map, const Walk& walk)
      : tokens_(group.launch, group.dir, walk, group.unit(map), kPrefetchSteps) {}

  INLINE Inputs inputs(int) const { return tokens_.inputs(); }
  INLINE void put(int step, const Inputs& inputs, const Results& results) {
    tokens_.fetch(step + 1);
    tokens_.store(step, inputs, results);
  }
  INLINE void finish() const { tokens_.finish(); }
  static INLINE void produce(const CtaGroup&, Shared&) {}

 private:
  ForwardTokens<kWidth> tokens_;
};

template <bool HasProducers>
class IoStage {
  using Input = FusedInput<kFusedInput, INPUT_HELD>;
  using Tokens = ForwardTokens<ProducerMap::kCells>;

 public:
  struct Shared {
    Staging<1, 2> staging;  // inputs: W_ih x; results: z, then (c_prev, c, h)
    Input::Shared input;
  };

  INLINE IoStage(const CtaGroup& group, Shared& shared, const ConsumerMap& map, const Walk&)
      : staging_(shared.staging), map_(map), saves_gates_(group.d.gates) {}

  INLINE Inputs inputs(int step) const {
    Inputs inputs{{}, staging_.is_reset(step, map_)};
    staging_.inputs[step & 1][0].read(map_, inputs.z);
    return inputs;
  }
  INLINE void put(int step, const Inputs&, const Results& results) const {
    if (!map_.has_cells()) return;
    if (saves_gates_) staging_.results[step & 1][0].write(map_, results.z);
    staging_.results[step & 1][1].write(map_, {results.c_prev, results.c, results.h, results.h});
  }
  INLINE void finish() const { sync_handoff(); }

  static INLINE void produce(const CtaGroup& group, Shared& shared) {
    const ProducerMap map{producer_index()};
    const Walk walk = group.walk(map.row(), map.has_cells());
    Tokens tokens(group.launch, group.dir, walk, group.unit(map), kPrefetchSteps);
    Input input(group, shared.input);
    sync_group();
    const auto give = [&](int step) {
      input.multiply(step, shared.staging.inputs[step & 1][0]);
      const Tokens::Inputs inputs = tokens.inputs();
      if (!kFusedInput && map.has_cells()) shared.staging.inputs[step & 1][0].write(map, inputs.z);
      shared.staging.put_reset(step, map, inputs.reset_after);
      tokens.fetch(step + 1);
      return inputs;
    };
    producer_loop(group.steps, give, [&](int step, const Tokens::Inputs& inputs) {
      if (!walk.runs(step)) return;
      Tokens::Results results;
      Tokens::Values states[4];
      shared.staging.results[step & 1][1].read(map, states);
      results.c_prev = states[0], results.c = states[1], results.h = states[2];
      if (group.d.gates) shared.staging.results[step & 1][0].read(map, results.z);
      tokens.store(step, inputs, results);
    });
    tokens.finish();
  }

 private:
  Staging<1, 2>& staging_;
  const ConsumerMap& map_;
  const bool saves_gates_;
};

}  // namespace lstm::cuda
