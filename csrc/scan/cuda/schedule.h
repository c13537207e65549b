// The host's part of one pass of a step program: the memory, and the GEMMs around the kernel.
// It mirrors lstm_ext/scanning/backends/cuda/layout.py.
#pragma once

#include "cuda/session.h"
#include "scan/executor.h"

namespace lstm::scan {

struct CudaSchedule {
  // The last two are scratch, with a row for each token or for each batch row.
  enum class Kind { kState, kLastState, kRow, kVector, kInput, kOutput, kTokens, kBatch };

  struct Slot {
    Kind kind;
    int index;  // among the call's operands of that kind
    i64 width;
    bool wide;      // of the arithmetic's dtype, and otherwise of the weights'
    bool required;  // an output that a GEMM reads, which gets scratch if the call has none
  };
  struct Columns {
    int slot;
    i64 start, width;
  };
  struct Gemm {
    Columns result, operand;
    int weight;
    bool transposed;
  };
  struct WeightGradient {
    int weight;
    Columns result_gradient, operand;
  };
  struct Sum {
    int vector;
    Columns terms;
    bool is_scalar;  // then the columns are added up too, and not only the rows
  };
  struct Copy {
    Columns to, from;
  };

  i64 units;  // of a persistent kernel
  std::vector<std::pair<i64, i64>> weights;
  std::vector<Slot> slots;
  std::vector<Copy> copies;
  std::vector<Gemm> before, after;
  std::vector<std::vector<Gemm>> stages;  // what goes before each stage of a step but the first
  std::vector<WeightGradient> weight_gradients;
  std::vector<Sum> sums;
  int persistent_weight;  // or negative
  bool backward;
};

// `depth` picks the target's kernel, as for a layer.
void run_on_gpu(const CudaSchedule& schedule, const Call& call, cuda::Session& session, int depth);

}  // namespace lstm::scan
