// Compiled once for each instruction set, with INSTRUCTION_SET naming its namespace.
#include "scan/cpu/kernels.h"

#include "scan/cpu/worker.h"

namespace lstm::cpu::INSTRUCTION_SET {
namespace {

// An LSTM layer with the pass's rows and about its work, by which Schedule shares it out.
Layer layer_like(const scan::Code& code, const scan::Call& call) {
  constexpr i64 kCostOfColumn = 4;  // in multiply-adds
  const auto size = [&](const scan::GemmInstruction& gemm) {
    return i64(code.weights[gemm.weight].first) * code.weights[gemm.weight].second;
  };
  i64 in_loop = 0, outside = 0;
  for (const auto& gemm : code.before) outside += size(gemm);
  for (const auto& gemm : code.after) outside += size(gemm);
  for (const scan::Stage& stage : code.stages) {
    for (const auto& gemm : stage.gemms) in_loop += size(gemm);
    for (const auto& instruction : stage.instructions) in_loop += kCostOfColumn * instruction.width;
  }
  Layer layer{};
  layer.dtype = call.dtype;
  layer.sequence = call.sequence;
  layer.output = code.areas[scan::kFirstStateArea].width;
  layer.hidden = ceil_div(in_loop, kGates * layer.output);
  layer.input = outside / (kGates * layer.hidden);
  layer.directions = call.directions;
  for (int d = 0; d < call.directions; ++d) layer.direction[d].reverse = call.direction[d].reverse;
  return layer;
}

template <class Real>
const ScanWeights<Real>& stored(const scan::Code& code, const scan::Operands& operands,
                                const Usage& usage) {
  static const char kForm = 0;  // one for each instruction set
  WeightStore::Key key{&kForm};
  for (size_t k = 0; k < operands.weights.size(); ++k) key.at(k + 1) = operands.weights[k].data;
  return usage.store->get<ScanWeights<Real>>(key, [&] {
    const auto made = std::make_shared<ScanWeights<Real>>(code, operands, usage);
    made->pack(0, 1);
    return made;
  });
}

// Adds up the gradients of one direction's partitions.
template <class Real>
void combine(const scan::Code& code, const scan::Operands& operands,
             const std::unique_ptr<ScanWorker<Real>>* workers, const Schedule& schedule) {
  std::vector<Array> parts(schedule.partitions_per_direction);
  for (size_t k = 0; k < operands.weight_gradients.size(); ++k) {
    for (size_t p = 0; p < parts.size(); ++p) parts[p] = workers[p]->weight_gradients[k].sum();
    add_up<Real>(operands.weight_gradients[k], workers[0]->weight_gradients[k].size(), parts,
                 schedule.threads);
  }
  for (const scan::Binding& b : code.bindings) {
    if (b.kind != scan::Binding::kVectorGradient) continue;
    for (size_t p = 0; p < parts.size(); ++p) parts[p] = workers[p]->sums() + b.place.column;
    add_up<Real>(operands.vector_gradients[b.index] + b.start, b.width, parts, 1);
  }
}

template <class Real>
void run_pass(const scan::Code& code, const scan::Call& call, Processor processor) {
  const Layer layer = layer_like(code, call);
  const Schedule schedule(layer, processor, code.backward && !code.weights.empty());
  const Sequence& s = call.sequence;
  const Usage usage{call.weight_dtype, s.steps, s.tokens, call.store};
  std::optional<ScanWeights<Real>> own[2];
  std::optional<ScanJob<Real>> jobs[2];
  const ScanJob<Real>* by_direction[2];
  for (int d = 0; d < call.directions; ++d) {
    const scan::Operands& operands = call.direction[d];
    const ScanWeights<Real>& weights =
        call.store ? stored<Real>(code, operands, usage) : own[d].emplace(code, operands, usage);
    by_direction[d] = &jobs[d].emplace(ScanJob<Real>{code, call, usage, &weights});
    for (const scan::Tokens& output : operands.outputs) {
      prefer_huge_pages(output.values, s.tokens * output.width);
    }
  }
  const auto workers = make_workers<ScanWorker<Real>>(layer, schedule, by_direction);
  run_partitions(schedule, own, workers);
  for (int d = 0; code.backward && d < call.directions; ++d) {
    combine<Real>(code, call.direction[d], &workers[d * schedule.partitions_per_direction],
                  schedule);
  }
}

}  // namespace

extern const scan::CpuKernels kScanKernels = {
    [](const scan::Code& code, const scan::Call& call, Processor processor) {
      (call.dtype == Dtype::kFloat64 ? run_pass<double> : run_pass<float>)(code, call, processor);
    },
    [](Array to, Array from, i64 count, Processor processor) {
      const auto add = to.dtype == Dtype::kFloat64 ? add_up<double> : add_up<float>;
      add(to, count, {to, from}, processor.threads);
    },
};

}  // namespace lstm::cpu::INSTRUCTION_SET
