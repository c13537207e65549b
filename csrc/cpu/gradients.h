// Parameter gradients, which each partition sums for its own rows, and their totals.
#pragma once

#include "cpu/gates.h"
#include "cpu/gradient_gemm.h"
#include "cpu/partition.h"

namespace lstm::cpu::INSTRUCTION_SET {

// One partition's part of a weight's gradient. The first partition sums into the gradient itself,
// if that has the dtype of the arithmetic.
template <class Real>
class PartialGradient {
 public:
  PartialGradient(Array gradient, i64 rows, i64 columns, bool first_partition)
      : rows_(rows), columns_(columns), sum_(gradient) {
    if (gradient && !(first_partition && gradient.dtype == kDtypeOf<Real>)) {
      memory_ = Scratch(rows * columns * sizeof(Real));
      sum_ = {memory_.data(), kDtypeOf<Real>};
    }
    prefer_huge_pages(gradient, rows * columns);
  }

  // Adds dz^T x.
  void add(GradientGemm<Real>& gemm, Rows<Real> dz, Rows<Real> x, i64 tokens) {
    if (!sum_ || tokens == 0) return;
    gemm.multiply(dz, rows_, x, columns_, tokens, static_cast<Real*>(sum_.data), started_);
    started_ = true;
  }

  void finish() const {
    if (!started_) zero_row(sum_, size());
  }
  Array sum() const { return sum_; }
  i64 size() const { return rows_ * columns_; }

 private:
  i64 rows_, columns_;
  Scratch memory_;
  Array sum_;
  bool started_ = false;
};

// One partition's part of every parameter's gradient.
template <class Real>
class PartitionGradients {
 public:
  using V = Vector<Real>;

  PartitionGradients(const Partition& partition, bool first_partition)
      : PartitionGradients(partition, partition.layer, partition.direction.gradients,
                           first_partition) {}

  // The gradients of biases, peepholes and gains are summed over one chunk by each slice of the
  // thread group. close_chunk adds those to `sums`, which keeps the rounding error down.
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
  PartitionGradients(const Partition& partition, const Layer& layer, const Weights& totals,
                     bool first_partition)
      : vectors_(vectors_for<Real>(layer.hidden)),
        slices_(partition.row_slices()),
        gain_count_(layer.normalized() ? sizeof(Gains<Real>) / sizeof(V) : 0),
        by_slice_(slices_, (kSums + gain_count_) * vectors_ * kLanes<Real>),
        ih(totals.ih, weight_blocks(layer.kind) * layer.hidden, layer.input, first_partition),
        hh(totals.hh, weight_blocks(layer.kind) * layer.hidden, layer.output, first_partition),
        hr(totals.hr, layer.output, layer.hidden, first_partition),
        sums(kSums + gain_count_, layer.hidden) {
    for (int sum = 0; sum < kSums + gain_count_; ++sum) sums.zero(sum);
    for (int slice = 0; slice < slices_; ++slice) by_slice_.zero(slice);
  }
};

// total = parts[0] + parts[1] + ..., in that order, so that results repeat.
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
void combine_partitions(const Layer& layer, const Weights& totals,
                        const std::vector<const PartitionGradients<Real>*>& partitions,
                        int threads) {
  std::vector<Array> parts(partitions.size());
  const auto combine_matrix = [&](Array total,
                                  PartialGradient<Real> PartitionGradients<Real>::* member) {
    for (size_t partition = 0; partition < partitions.size(); ++partition)
      parts[partition] = (partitions[partition]->*member).sum();
    add_up<Real>(total, (partitions[0]->*member).size(), parts, threads);
  };
  const auto combine_sum = [&](Array total, int block, int sum) {
    if (!total || block < 0) return;
    for (size_t partition = 0; partition < partitions.size(); ++partition)
      parts[partition] = partitions[partition]->sums.array(sum);
    add_up<Real>(total + block * layer.hidden, layer.hidden, parts, threads);
  };
  combine_matrix(totals.ih, &PartitionGradients<Real>::ih);
  combine_matrix(totals.hh, &PartitionGradients<Real>::hh);
  combine_matrix(totals.hr, &PartitionGradients<Real>::hr);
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
