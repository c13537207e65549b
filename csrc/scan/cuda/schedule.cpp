#include "scan/cuda/schedule.h"

#include <algorithm>

#include "cuda/pass.h"
#include "scan/cuda/arguments.h"

namespace lstm::scan {
namespace {

using cuda::dense, cuda::Matrix, cuda::ScanArguments, cuda::Span;
using Kind = CudaSchedule::Kind;
using Columns = CudaSchedule::Columns;

// As much of a layer as the launches and the persistent kernels read.
Layer layer_of(const CudaSchedule& schedule, const Call& call) {
  Layer layer{call.weight_dtype, call.sequence, 0, schedule.units, schedule.units, call.directions};
  layer.keep_scale = call.keep_scale;
  for (int dir = 0; dir < call.directions; ++dir) {
    const Operands& operands = call.direction[dir];
    Direction& d = layer.direction[dir];
    d.reverse = operands.reverse;
    d.keep = operands.keep;
    if (schedule.persistent_weight >= 0)
      d.weights.hh = operands.weights[schedule.persistent_weight];
  }
  return layer;
}

template <class T>
T item_or_null(const std::vector<T>& items, size_t index) {
  return index < items.size() ? items[index] : T{};
}

class ScanPass : cuda::Pass {
 public:
  ScanPass(const CudaSchedule& schedule, const Call& call, const Layer& layer,
           cuda::Session& session, int depth)
      : Pass(session, layer, depth), schedule_(schedule), call_(call) {
    if (depth == 0 && sequence.order && !schedule.backward) {
      void* const inverse = scratch(sequence.batch, Dtype::kFloat64).data;
      queue.check_permutation(sequence.order, static_cast<i64*>(inverse), sequence.batch);
    }
    for (int dir = 0; dir < call.directions; ++dir) {
      for (const auto& slot : schedule.slots) slots_[dir].push_back(find(dir, slot));
    }
  }

  void run() {
    for (int dir = 0; dir < call_.directions; ++dir) run_before(dir);
    zero_exchange_buffer();
    ScanArguments arguments = kernel_arguments();
    geometry.persistent ? launch_persistent(arguments) : run_steps(arguments);
    for (int dir = 0; dir < call_.directions; ++dir) run_after(dir);
  }

 private:
  Span all_steps() const { return {0, sequence.steps}; }

  Tokens find(int dir, const CudaSchedule::Slot& slot) const {
    const Operands& o = call_.direction[dir];
    const Dtype dtype = slot.wide ? wide(layer.dtype) : layer.dtype;
    const auto checked = [&](const Tokens& given) {
      if (given.values && given.values.dtype != dtype) {
        throw std::logic_error("a tensor has another dtype than its kernel was generated for");
      }
      return given;
    };
    const auto by_row = [&](const std::vector<Array>& arrays, i64 stride) {
      return checked({item_or_null(arrays, slot.index), {0, stride}});
    };
    // cuBLAS is fastest on aligned rows. A persistent kernel needs them aligned as in a dense
    // matrix.
    const i64 stride = round_up(slot.width, cuda::kAlignment / size_of(dtype));
    switch (slot.kind) {
      case Kind::kState:
        return by_row(o.states, slot.width);
      case Kind::kLastState:
        return by_row(o.last_states, slot.width);
      case Kind::kRow:
        return by_row(o.rows, slot.width);
      case Kind::kVector:
        return by_row(o.vectors, 0);
      case Kind::kInput:
        return checked(item_or_null(o.inputs, slot.index));
      case Kind::kBatch:
        return {scratch(sequence.batch * stride, dtype), {0, stride}};
      case Kind::kOutput:
        if (const Tokens given = item_or_null(o.outputs, slot.index);
            given.values || !slot.required) {
          return checked(given);
        }
        break;
      case Kind::kTokens:
        break;
    }
    return {scratch(sequence.tokens * stride, dtype), {sequence.batch * stride, stride}};
  }

  ScanArguments kernel_arguments() const {
    ScanArguments arguments{launch};
    for (int dir = 0; dir < call_.directions; ++dir) {
      cuda::Slot* to = arguments.slots + ScanArguments::slot_index(dir, 0);
      for (const Tokens& slot : slots_[dir]) *to++ = {slot.values.data, slot.strides};
    }
    // Any beyond these are in no kernel.
    std::copy_n(call_.scalars.begin(), min(call_.scalars.size(), ScanArguments::kScalars),
                arguments.scalars);
    return arguments;
  }

  // The span's tokens, in scratch or in an output.
  Matrix matrix(int dir, const Columns& columns, Span span) const {
    const Tokens& slot = slots_[dir][columns.slot];
    const Array first = slot.values + columns.start;
    if (schedule_.slots[columns.slot].kind == Kind::kBatch) {
      return {first, count_tokens(span), columns.width, slot.strides.row};
    }
    return matrix_of(first, slot.strides, columns.width, span).value();
  }

  // All tokens, with the padding as zeros.
  cuda::Source source(int dir, const Columns& columns) const {
    const Tokens& slot = slots_[dir][columns.slot];
    cuda::Source from =
        tokens_of(slot.values + columns.start, slot.strides, columns.width, all_steps());
    if (sequence.has_padding()) from.lengths = sequence.lengths;
    return from;
  }

  // All tokens as a GEMM's operand. An input is copied if it has another dtype or layout, or if the
  // GEMM sums over tokens, where a NaN in the padding would spread.
  Matrix operand(int dir, const Columns& columns, bool sums_tokens) const {
    if (schedule_.slots[columns.slot].kind != Kind::kInput)
      return matrix(dir, columns, all_steps());
    const Tokens& slot = slots_[dir][columns.slot];
    if (slot.values && slot.values.dtype == layer.dtype &&
        !(sums_tokens && sequence.has_padding())) {
      const Array first = slot.values + columns.start;
      if (const auto as_it_is = matrix_of(first, slot.strides, columns.width, all_steps())) {
        return *as_it_is;
      }
    }
    const Matrix copy = scratch_matrix(sequence.tokens, columns.width);
    queue.copy(copy, source(dir, columns));
    return copy;
  }

  Matrix weight_shaped(Array values, int weight) const {
    return dense(values, schedule_.weights[weight].first, schedule_.weights[weight].second);
  }

  Matrix weight(int dir, const CudaSchedule::Gemm& gemm) const {
    const Matrix stored = weight_shaped(call_.direction[dir].weights[gemm.weight], gemm.weight);
    return gemm.transposed ? stored.transposed() : stored;
  }

  void run_before(int dir) const {
    for (const auto& [to, from] : schedule_.copies) {
      if (slots_[dir][to.slot].values) queue.copy(matrix(dir, to, all_steps()), source(dir, from));
    }
    for (const auto& gemm : schedule_.before) {
      queue.multiply_input({matrix(dir, gemm.result, all_steps()),
                            operand(dir, gemm.operand, false), weight(dir, gemm)});
    }
  }

  // Stage 0 of a step shares its launch with the last stage of the step before. Without GEMMs the
  // kernel runs every step itself.
  void run_steps(ScanArguments& arguments) const {
    const int stages = schedule_.stages.size();
    for (; stages > 0 && arguments.step < sequence.steps; ++arguments.step) {
      for (arguments.stage = 0; arguments.stage < stages; ++arguments.stage) {
        launch_step(arguments);
        for (int dir = 0; dir < call_.directions; ++dir) {
          const Span step = step_of(dir, arguments.step, schedule_.backward);
          for (const auto& gemm : schedule_.stages[arguments.stage]) {
            queue.multiply({matrix(dir, gemm.result, step), matrix(dir, gemm.operand, step),
                            weight(dir, gemm)});
          }
        }
      }
    }
    arguments.stage = 0;
    launch_step(arguments);
  }

  void run_after(int dir) const {
    const Operands& o = call_.direction[dir];
    for (const auto& gemm : schedule_.after) {
      const Array to = slots_[dir][gemm.result.slot].values;
      if (!to) continue;
      const bool adds = dir > 0 && to.data == slots_[0][gemm.result.slot].values.data;
      queue.multiply({matrix(dir, gemm.result, all_steps()), operand(dir, gemm.operand, false),
                      weight(dir, gemm), adds});
    }
    for (int index = 0; index < int(o.weight_gradients.size()); ++index) {
      if (o.weight_gradients[index]) weight_gradient(dir, index);
    }
    for (const auto& sum : schedule_.sums) {
      if (const Array to = item_or_null(o.vector_gradients, sum.vector)) add_up(dir, sum, to);
    }
  }

  void add_up(int dir, const CudaSchedule::Sum& sum, Array to) const {
    const auto& [slot, start, width] = sum.terms;
    const Tokens& terms = slots_[dir][slot];
    const Array columns = sum.is_scalar ? scratch(width, terms.values.dtype) : to;
    queue.sum({terms.values + start, sequence.batch, width, terms.strides.row}, columns);
    if (sum.is_scalar) queue.sum(dense(columns, width, 1), to);
  }

  void weight_gradient(int dir, int index) const {
    const Matrix to = weight_shaped(call_.direction[dir].weight_gradients[index], index);
    for (const auto& job : schedule_.weight_gradients) {
      if (job.weight != index) continue;
      const Matrix left = operand(dir, job.result_gradient, true);
      return queue.multiply({to, left.transposed(), operand(dir, job.operand, true)});
    }
    queue.copy(to, Matrix{});  // no gradient reaches its GEMM
  }

  const CudaSchedule& schedule_;
  const Call& call_;
  std::vector<Tokens> slots_[2];
};

}  // namespace

void run_on_gpu(const CudaSchedule& schedule, const Call& call, cuda::Session& session, int depth) {
  const Layer layer = layer_of(schedule, call);
  ScanPass(schedule, call, layer, session, depth).run();
}

}  // namespace lstm::scan
