// Where a backward worker gets a step's Jacobian and leaves its dz: with the helpers, or from and
// in global memory if there are none.
#pragma once

#include "cuda/kernels/resident/helpers.cuh"
#include "cuda/kernels/rows/backward_lines.cuh"

namespace lstm::cuda {

using Given = BackwardLines<kWidth>::Given;
using Results = BackwardLines<kWidth>::Results;

// A seat's lines, with its cells and their sums in registers.
template <int Width>
class SeatLines {
 public:
  using Given = typename BackwardLines<Width>::Given;
  using Results = typename BackwardLines<Width>::Results;

  INLINE SeatLines(const Team& team, const Seat<Width>& seat, const Walk& walk)
      : team_(team),
        seat_(seat),
        walk_(walk),
        lines_(team.launch, team.side, walk, team.unit(seat), kPrefetchSteps) {
    lines_.fetch(0);
    UNROLL for (int v = 0; v < Width; ++v) cell_[v] = cell_of(team.d, team.unit(seat) + v);
  }

  // Helpers have the registers to start the next step's loads first.
  INLINE Given prepare(int step) {
    const Given given = lines_.prepare(step, [&](int v) { return cell_[v]; }, kHelped);
    if (!kHelped) lines_.fetch(step + 1);
    return given;
  }
  INLINE void store(int step, const Given& given, const Results& results) {
    lines_.store(step, given, results);
    if (walk_.runs(step)) sums_.add(given, results);
  }
  // Each row has a slot of sums.
  INLINE void finish() const {
    if (!seat_.is_taken()) return;
    sums_.store(team_.launch, team_.side, team_.group * kRows + seat_.row(), team_.unit(seat_));
    lines_.finish();
  }

 private:
  const Team& team_;
  const Seat<Width>& seat_;
  const Walk& walk_;
  BackwardLines<Width> lines_;
  UnitCell cell_[Width];
  typename BackwardLines<Width>::Sums sums_{};
};

template <bool Helped = kHelped>
class Port;

template <>
class Port<false> {
 public:
  using Shared = Absent;
  // Stores are best left until the product has been sent, unless their registers are needed.
  static constexpr bool kPutsLate = kWidth < 4;

  INLINE Port(const Team& team, Shared&, const WorkerSeat& seat, const Walk& walk)
      : lines_(team, seat, walk) {}

  INLINE Given given(int step) { return lines_.prepare(step); }
  INLINE void put(int step, const Given& given, const Results& results) {
    lines_.store(step, given, results);
  }
  INLINE void finish() const { lines_.finish(); }
  static INLINE void help(const Team&, Shared&) {}

 private:
  SeatLines<kWidth> lines_;
};

template <bool Helped>
class Port {
  using Lines = SeatLines<HelperSeat::kCells>;

 public:
  using Shared = Handover<2, 1>;  // dz's factors, and the rest of the Jacobian with dy and dc; dz
  static constexpr bool kPutsLate = false;

  INLINE Port(const Team&, Shared& shared, const WorkerSeat& seat, const Walk&)
      : shared_(shared), seat_(seat) {}

  INLINE Given given(int step) const {
    Given given{{}, {}, {}, shared_.is_reset(step, seat_)};
    UNROLL for (int v = 0; v < kWidth; ++v) {
      const Quad by = shared_.given[step & 1][0].of(seat_, v);
      const Quad rest = shared_.given[step & 1][1].of(seat_, v);
      given.jacobians[v] = {by[0], by[1], by[2], by[3], rest[0], rest[1]};
      given.dy[v] = rest[2];
      given.dc[v] = rest[3];
    }
    return given;
  }
  INLINE void put(int step, const Given&, const Results& results) const {
    if (seat_.is_taken()) shared_.results[step & 1][0].write(seat_, results.dz);
  }
  INLINE void finish() const {}

  static INLINE void help(const Team& team, Shared& shared) {
    const HelperSeat seat{helper_index()};
    const Walk walk = team.walk(seat.row(), seat.is_taken());
    Lines lines(team, seat, walk);
    sync_team();
    const auto give = [&](int step) {
      const Lines::Given given = lines.prepare(step);
      UNROLL for (int v = 0; seat.is_taken() && v < HelperSeat::kCells; ++v) {
        const UnitCell::Jacobian& j = given.jacobians[v];
        shared.given[step & 1][0].of(seat, v) = {{j.i_by_c, j.f_by_c, j.g_by_c, j.o_by_h}};
        shared.given[step & 1][1].of(seat,
                                     v) = {{j.c_by_h, j.previous_by_c, given.dy[v], given.dc[v]}};
      }
      shared.put_cut(step, seat, given.cut);
      return given;
    };
    relay(team.steps, give, [&](int step, const Lines::Given& given) {
      if (!walk.runs(step)) return;
      Lines::Results results;
      shared.results[step & 1][0].read(seat, results.dz);
      lines.store(step, given, results);
    });
    lines.finish();
  }

 private:
  Shared& shared_;
  const WorkerSeat& seat_;
};

}  // namespace lstm::cuda
