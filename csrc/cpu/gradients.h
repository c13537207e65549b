// Parameter gradients, which each lane sums for its own rows, and their totals.
#pragma once

#include "cpu/gates.h"
#include "cpu/schedule.h"

namespace lstm::cpu::INSTRUCTION_SET {

// One lane's share of a weight gradient. The first lane works in the gradient itself if it can.
template <class Real>
class PartialGradient {
 public:
  PartialGradient(Array gradient, i64 rows, i64 columns, bool first_lane)
      : rows_(rows), columns_(columns), sum_(gradient) {
    if (gradient && !(first_lane && gradient.dtype == kDtypeOf<Real>)) {
      memory_ = Memory(rows * columns * sizeof(Real));
      sum_ = {memory_.data(), kDtypeOf<Real>};
    }
    prefer_huge_pages(gradient, rows * columns);
  }

  // Adds left^T * right over the lines first .. first + lines.
  void add(Multiplier<Real>& multiplier, const Matrix<Real>& left, const Matrix<Real>& right,
           i64 first, i64 lines) {
    if (!sum_ || lines == 0) return;
    multiplier.transposed(
        left, rows_, right, columns_, first, lines,
        into<Real>(columns_, started_, [sum = sum_.data, stride = columns_](i64 row) {
          return Array{static_cast<Real*>(sum) + row * stride, kDtypeOf<Real>};
        }));
    started_ = true;
  }

  void finish() const {
    if (!started_) zero_row(sum_, size());
  }
  Array sum() const { return sum_; }
  i64 size() const { return rows_ * columns_; }

 private:
  i64 rows_, columns_;
  Memory memory_;
  Array sum_;
  bool started_ = false;
};

// One lane's share of all of them.
template <class Real>
class LaneGradients {
 public:
  using V = Vector<Real>;

  LaneGradients(const Lane& lane, bool first_lane)
      : LaneGradients(lane, lane.layer, lane.direction.gradients, first_lane) {}

  // Gradients that are plain sums are kept for each slice of the crew, for one chunk at a time.
  V (*cell_sums(int slice) const)[kSums] { return reinterpret_cast<V(*)[kSums]>(by_slice_[slice]); }
  Gains<Real>* gain_sums(int slice) const {
    return reinterpret_cast<Gains<Real>*>(by_slice_[slice] + kSums * vectors_);
  }
  void close_chunk() const {
    for (int slice = 0; slice < slices_; ++slice) {
      const V* const gains = reinterpret_cast<V*>(gain_sums(slice));
      for (i64 v = 0; v < vectors_; ++v) {
        for (int sum = 0; sum < kSums; ++sum) sums[sum][v] += cell_sums(slice)[v][sum];
        for (int sum = 0; sum < gain_count_; ++sum) {
          sums[kSums + sum][v] += gains[v * gain_count_ + sum];
        }
      }
      by_slice_.zero(slice);
    }
  }

  void finish() const {
    for (const auto* gradient : {&ih, &hh, &hr}) gradient->finish();
  }

 private:
  const i64 vectors_;
  const int slices_, gain_count_;
  Matrix<Real> by_slice_;

 public:
  PartialGradient<Real> ih, hh, hr;
  Matrix<Real> sums;  // a row for each of the cell's sums, then for each member of Gains

 private:
  LaneGradients(const Lane& lane, const Layer& layer, const Weights& totals, bool first_lane)
      : vectors_(vectors_for<Real>(layer.hidden)),
        slices_(lane.row_slices()),
        gain_count_(layer.normalized() ? sizeof(Gains<Real>) / sizeof(V) : 0),
        by_slice_(slices_, (kSums + gain_count_) * vectors_ * kLanes<Real>),
        ih(totals.ih, weight_blocks(layer.kind) * layer.hidden, layer.input, first_lane),
        hh(totals.hh, weight_blocks(layer.kind) * layer.hidden, layer.output, first_lane),
        hr(totals.hr, layer.output, layer.hidden, first_lane),
        sums(kSums + gain_count_, layer.hidden) {
    for (int sum = 0; sum < kSums + gain_count_; ++sum) sums.zero(sum);
    for (int slice = 0; slice < slices_; ++slice) by_slice_.zero(slice);
  }
};

// total = part(0) + part(1) + ..., in that order, so that results repeat.
template <class Real>
void add_up(Array total, i64 size, const std::vector<Array>& parts, int threads) {
  if (!total || (parts.size() == 1 && parts[0].data == total.data)) return;
  constexpr i64 kBlock = 1 << 14;
  const i64 blocks = ceil_div(size, kBlock);
  const auto add_blocks = [&](int thread, int team) {
    const i64 end = min(size, blocks * (thread + 1) / team * kBlock);
    for (i64 at = blocks * thread / team * kBlock; at < end; at += kLanes<Real>) {
      Vector<Real> sum = load<Real>(parts[0], at, size - at);
      for (size_t index = 1; index < parts.size(); ++index)
        sum += load<Real>(parts[index], at, size - at);
      store<Real>(total, at, size - at, sum);
    }
  };
  run_team(blocks > 1 ? threads : 1, std::cref(add_blocks));
}

// Writes one direction's gradients.
template <class Real>
void combine_lanes(const Layer& layer, const Weights& totals,
                   const std::vector<const LaneGradients<Real>*>& lanes, int threads) {
  std::vector<Array> parts(lanes.size());
  const auto combine_matrix = [&](Array total,
                                  PartialGradient<Real> LaneGradients<Real>::* member) {
    for (size_t lane = 0; lane < lanes.size(); ++lane) parts[lane] = (lanes[lane]->*member).sum();
    add_up<Real>(total, (lanes[0]->*member).size(), parts, threads);
  };
  const auto combine_sum = [&](Array total, int block, int sum) {
    if (!total || block < 0) return;
    for (size_t lane = 0; lane < lanes.size(); ++lane) parts[lane] = lanes[lane]->sums.array(sum);
    add_up<Real>(total + block * layer.hidden, layer.hidden, parts, threads);
  };
  combine_matrix(totals.ih, &LaneGradients<Real>::ih);
  combine_matrix(totals.hh, &LaneGradients<Real>::hh);
  combine_matrix(totals.hr, &LaneGradients<Real>::hr);
  for (int gate = 0; gate < kGates; ++gate) {
    combine_sum(totals.bias_ih, input_block(layer.kind, gate), gate);
    combine_sum(totals.bias_hh, recurrent_block(layer.kind, gate), gate);
    if (gate < kPeepholes) combine_sum(totals.peephole, gate, kGates + gate);
    combine_sum(totals.ln_ih, gate, kSums + gate);
    combine_sum(totals.ln_hh, gate, kSums + kGates + gate);
  }
  combine_sum(totals.ln_c, 0, kSums + 2 * kGates);
  combine_sum(totals.ln_c_bias, 0, kSums + 2 * kGates + 1);
}

}  // namespace lstm::cpu::INSTRUCTION_SET
