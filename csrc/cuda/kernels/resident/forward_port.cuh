// Where a forward worker gets a step's inputs and leaves its results: with the helpers, or in
// global memory if there are none.
#pragma once

#include "cuda/kernels/resident/fused_input.cuh"
#include "cuda/kernels/rows/forward_lines.cuh"

namespace lstm::cuda {

using Given = ForwardLines<kWidth>::Given;
using Results = ForwardLines<kWidth>::Results;

template <bool Helped = kHelped>
class Port;

template <>
class Port<false> {
 public:
  using Shared = Absent;

  INLINE Port(const Team& team, Shared&, const WorkerSeat& seat, const Walk& walk)
      : lines_(team.launch, team.side, walk, team.unit(seat), kPrefetchSteps) {}

  INLINE Given given(int) const { return lines_.given(); }
  INLINE void put(int step, const Given& given, const Results& results) {
    lines_.fetch(step + 1);
    lines_.store(step, given, results);
  }
  INLINE void finish() const { lines_.finish(); }
  static INLINE void help(const Team&, Shared&) {}

 private:
  ForwardLines<kWidth> lines_;
};

template <bool Helped>
class Port {
  using Input = FusedInput<kFusedInput, INPUT_HELD>;
  using Lines = ForwardLines<HelperSeat::kCells>;

 public:
  struct Shared {
    Handover<1, 2> handover;  // W_ih x; then z, and (entering c, c, h)
    Input::Shared input;
  };

  INLINE Port(const Team& team, Shared& shared, const WorkerSeat& seat, const Walk&)
      : handover_(shared.handover), seat_(seat), saves_gates_(team.d.gates) {}

  INLINE Given given(int step) const {
    Given given{{}, handover_.is_reset(step, seat_)};
    handover_.given[step & 1][0].read(seat_, given.z);
    return given;
  }
  INLINE void put(int step, const Given&, const Results& results) const {
    if (!seat_.is_taken()) return;
    if (saves_gates_) handover_.results[step & 1][0].write(seat_, results.z);
    handover_.results[step & 1][1].write(seat_,
                                         {results.entering, results.c, results.h, results.h});
  }
  INLINE void finish() const { sync_roles(); }

  static INLINE void help(const Team& team, Shared& shared) {
    const HelperSeat seat{helper_index()};
    const Walk walk = team.walk(seat.row(), seat.is_taken());
    Lines lines(team.launch, team.side, walk, team.unit(seat), kPrefetchSteps);
    Input input(team, shared.input);
    sync_team();
    const auto give = [&](int step) {
      input.multiply(step, shared.handover.given[step & 1][0]);
      const Lines::Given given = lines.given();
      if (!kFusedInput && seat.is_taken()) shared.handover.given[step & 1][0].write(seat, given.z);
      shared.handover.put_cut(step, seat, given.cut_after);
      lines.fetch(step + 1);
      return given;
    };
    relay(team.steps, give, [&](int step, const Lines::Given& given) {
      if (!walk.runs(step)) return;
      Lines::Results results;
      Lines::Values states[4];
      shared.handover.results[step & 1][1].read(seat, states);
      results.entering = states[0], results.c = states[1], results.h = states[2];
      if (team.d.gates) shared.handover.results[step & 1][0].read(seat, results.z);
      lines.store(step, given, results);
    });
    lines.finish();
  }

 private:
  Handover<1, 2>& handover_;
  const WorkerSeat& seat_;
  const bool saves_gates_;
};

}  // namespace lstm::cuda
