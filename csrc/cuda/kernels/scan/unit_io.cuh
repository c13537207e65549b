// The I/O stage of a generated cell, for either pass. It loads a step's inputs, computes whatever
// does not depend on the states, and stores the results.
#pragma once

#include "cuda/kernels/persistent/producers.cuh"
#include "cuda/kernels/scan/units.cuh"

namespace lstm::cuda {

constexpr int kStagedQuads = room(ceil_div(Unit::kStaged, 4));
constexpr int kStoredQuads = room(ceil_div(Unit::kStored, 4));

template <int Width>
class UnitTokens {
 public:
  using Values = Pack<float, Width>;
  struct Inputs {
    Values staged[4 * kStagedQuads];
    bool reset;  // whether the states that the step hands on are zeroed
    int hop;     // tokens from the previous step, if packed
  };

  INLINE UnitTokens(const CtaGroup& group, const ThreadMap<Width>& map, const Walk& walk)
      : units_(group, walk, group.unit(map)),
        reader_(walk, kPrefetchSteps),
        resets_(walk, !kBackward),
        loads_(units_.row, walk, units_.first),
        stores_(units_.row, walk, units_.first) {
    fetch(0);
  }

  // Issues a step's loads. fetch() and store() must each be given the steps in order.
  INLINE void fetch(int step) {
    const Reader::Move move = reader_.to(units_.walk, step);
    hop_ = move.hop;
    loads_.fetch(move);
    resets_.fetch(units_.walk, step + !kBackward);
  }

  // The inputs of the step that was fetched last.
  INLINE Inputs prepare(int step, bool fetch_next) {
    Inputs inputs{{}, resets_.is_reset(), hop_};
    Values loaded[room(Unit::kLoaded)];
    loads_.unpack(loaded);
    if (fetch_next) fetch(step + 1);
    UNROLL for (int v = 0; v < Width; ++v) {
      Unit::prepare(v, units_.parameters, loaded, inputs.staged);
    }
    return inputs;
  }

  INLINE void store(int step, int hop, const Values* stored) {
    if (units_.walk.runs(step)) stores_.store(hop, stored);
  }

  INLINE void finish() const {
    zero_padding<Width, Unit::Stores, 4 * kStoredQuads>(units_.row, units_.walk, units_.first);
  }

 private:
  const Units<Width> units_;
  Reader reader_;
  ResetReader resets_;
  Streams<Width, Unit::Loads, true> loads_;
  Streams<Width, Unit::Stores, false> stores_;
  int hop_;
};

using Inputs = UnitTokens<kWidth>::Inputs;
struct Results {
  Values stored[4 * kStoredQuads];
  Values dz[kGates];  // in backward: the GEMM's operand
};

template <bool HasProducers = kHasProducers>
class IoStage;

template <>
class IoStage<false> {
 public:
  using Shared = Absent;
  static constexpr bool kPutsLate = kWidth < 4;  // as for the built-in cells

  INLINE IoStage(const CtaGroup& group, Shared&, const ConsumerMap& map, const Walk& walk)
      : tokens_(group, map, walk) {}

  // Forward asks for its inputs on the critical path, so it issues the next loads later.
  INLINE Inputs inputs(int step) { return tokens_.prepare(step, kBackward); }
  INLINE void put(int step, const Inputs& inputs, const Results& results) {
    if (!kBackward) tokens_.fetch(step + 1);
    tokens_.store(step, inputs.hop, results.stored);
  }
  INLINE void finish() const { tokens_.finish(); }
  static INLINE void produce(const CtaGroup&, Shared&) {}

 private:
  UnitTokens<kWidth> tokens_;
};

template <bool HasProducers>
class IoStage {
 public:
  using Shared = Staging<kStagedQuads, kStoredQuads>;
  static constexpr bool kPutsLate = false;

  INLINE IoStage(const CtaGroup&, Shared& shared, const ConsumerMap& map, const Walk&)
      : shared_(shared), map_(map) {}

  INLINE Inputs inputs(int step) const {
    Inputs inputs{{}, shared_.is_reset(step, map_)};
    read(shared_.inputs[step & 1], map_, inputs.staged);
    return inputs;
  }
  INLINE void put(int step, const Inputs&, const Results& results) const {
    write(shared_.results[step & 1], map_, results.stored);
  }
  // Backward has met the producers once already, before its first step.
  INLINE void finish() const {
    if (!kBackward) sync_handoff();
  }

  static INLINE void produce(const CtaGroup& group, Shared& shared) {
    using Tokens = UnitTokens<ProducerMap::kCells>;
    const ProducerMap map{producer_index()};
    const Walk walk = group.walk(map.row(), map.has_cells());
    Tokens tokens(group, map, walk);
    sync_group();
    const auto give = [&](int step) {
      const Tokens::Inputs inputs = tokens.prepare(step, true);
      write(shared.inputs[step & 1], map, inputs.staged);
      shared.put_reset(step, map, inputs.reset);
      return inputs.hop;
    };
    producer_loop(group.steps, give, [&](int step, int hop) {
      if (!walk.runs(step)) return;
      Tokens::Values stored[4 * kStoredQuads];
      read(shared.results[step & 1], map, stored);
      tokens.store(step, hop, stored);
    });
    tokens.finish();
  }

 private:
  template <int Quads, int Width>
  static INLINE void read(CellQuads (&from)[Quads], const ThreadMap<Width>& map,
                          Pack<float, Width>* to) {
    UNROLL for (int i = 0; i < Quads * Width; ++i) {
      const int q = i / Width, v = i % Width;
      const Quad quad = from[q].of(map, v);
      UNROLL for (int k = 0; k < 4; ++k) to[4 * q + k][v] = quad[k];
    }
  }
  template <int Quads, int Width>
  static INLINE void write(CellQuads (&to)[Quads], const ThreadMap<Width>& map,
                           const Pack<float, Width>* from) {
    UNROLL for (int i = 0; map.has_cells() && i < Quads * Width; ++i) {
      const int q = i / Width, v = i % Width;
      const Pack<float, Width>* const four = from + 4 * q;
      to[q].of(map, v) = {{four[0][v], four[1][v], four[2][v], four[3][v]}};
    }
  }

  Shared& shared_;
  const ConsumerMap& map_;
};

}  // namespace lstm::cuda
