// The CPU as a backend of step programs, and its Python classes.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "scan/cpu/kernels.h"
#include "scan/layer_call.h"

namespace lstm::cpu {
namespace avx512 {
extern const scan::CpuKernels kScanKernels;
}
namespace avx2 {
extern const scan::CpuKernels kScanKernels;
}
namespace baseline {
extern const scan::CpuKernels kScanKernels;
}
}  // namespace lstm::cpu

namespace lstm::scan {
namespace {

namespace py = pybind11;

const CpuKernels& kernels_for(const cpu::Target& target) {
#ifdef __x86_64__
  if (target.instruction_set() == "avx512") return cpu::avx512::kScanKernels;
  if (target.instruction_set() == "avx2") return cpu::avx2::kScanKernels;
#endif
  return cpu::baseline::kScanKernels;
}

struct CpuExecutor final : Executor {
  CpuExecutor(std::shared_ptr<Code> code, const cpu::Target& target)
      : code(std::move(code)), target(target), kernels(kernels_for(target)) {}

  i64 alignment() const override { return 1; }
  void run(const Call& call, const Allocator&) const override {
    kernels.run(*code, call, target.processor());
  }

  const std::shared_ptr<const Code> code;
  const cpu::Target target;
  const CpuKernels& kernels;
};

// Runs one pass of a stack whose cells are the executors' programs.
class LayerTarget final : public Target {
 public:
  LayerTarget(const CpuExecutor& first, const CpuExecutor& later) : executors_{first, later} {}

  i64 alignment() const override { return 1; }
  void run(StackPass pass, const Stack& stack, const Allocator&) const override {
    Layers layers(executors_);
    pass(stack, layers);
  }

 private:
  struct Layers final : Backend {
    explicit Layers(const CpuExecutor* executors) : executors(executors), cpu(executors->target) {}

    Buffer allocate(i64 elements, Dtype dtype) override { return cpu.allocate(elements, dtype); }
    const i64* share(const std::vector<i64>& table) override { return cpu.share(table); }
    void copy(const MaskedCopy& copy) override { cpu.copy(copy); }

    void forward(const Layer& layer, int depth) override {
      for (int index = 0; index < layer.directions; ++index) {
        const Direction& d = layer.direction[index];
        if (d.h0 && d.h0_copy) copy({d.h0, d.h0_copy, layer.sequence.batch * layer.output});
      }
      executors[depth > 0].run(call_of(layer, false, {}), {});
    }

    void backward(const Layer& layer, int depth) override {
      const i64 size = layer.sequence.tokens * layer.input;
      const bool adds = layer.dx && layer.directions == 2;
      const Buffer second_dx = adds ? allocate(size, wide(layer.dtype)) : Buffer{};
      executors[depth > 0].run(call_of(layer, true, second_dx.array), {});
      if (adds) executors->kernels.add(layer.dx, second_dx.array, size, cpu.processor());
    }

    const CpuExecutor* executors;
    cpu::Target cpu;
  };

  const CpuExecutor executors_[2];  // of the first layer, and of the others
};

// The Python side has named tuples with the fields of these structs, in the same order.
template <class T>
T field(py::handle record, int index) {
  return record[py::int_(index)].cast<T>();
}

template <class Read>
auto each(py::handle records, const Read& read) {
  std::vector<decltype(read(records))> all;
  for (const py::handle record : records) all.push_back(read(record));
  return all;
}

Place place_of(py::handle r) { return {field<int>(r, 0), field<int>(r, 1), field<bool>(r, 2)}; }

Instruction instruction_of(py::handle r) {
  const auto place = [&](int index) { return place_of(r[py::int_(index)]); };
  return {Opcode(field<int>(r, 0)),
          field<int>(r, 1),
          field<int>(r, 2),
          field<int>(r, 3),
          place(4),
          place(5),
          place(6),
          place(7)};
}

GemmInstruction gemm_of(py::handle r) {
  return {field<int>(r, 0), field<int>(r, 1), field<int>(r, 2)};
}

std::shared_ptr<Code> code_of(py::handle source) {
  const auto code = std::make_shared<Code>();
  code->backward = source.attr("backward").cast<bool>();
  code->states = source.attr("states").cast<int>();
  code->weights = source.attr("weights").cast<decltype(code->weights)>();
  code->tables = source.attr("tables").cast<decltype(code->tables)>();
  code->areas = each(source.attr("areas"),
                     [](py::handle r) { return Area{Scope(field<int>(r, 0)), field<int>(r, 1)}; });
  code->bindings = each(source.attr("bindings"), [](py::handle r) {
    return Binding{
        Binding::Kind(field<int>(r, 0)), field<int>(r, 1),   field<int>(r, 2), field<int>(r, 3),
        place_of(r[py::int_(4)]),        field<double>(r, 5)};
  });
  code->stages = each(source.attr("stages"), [](py::handle r) {
    return Stage{each(r[py::int_(0)], gemm_of), each(r[py::int_(1)], instruction_of)};
  });
  code->loads = each(source.attr("loads"), instruction_of);
  code->before = each(source.attr("before"), gemm_of);
  code->after = each(source.attr("after"), gemm_of);
  code->stores = each(source.attr("stores"), instruction_of);
  code->weight_gradients = each(source.attr("weight_gradients"), gemm_of);
  return code;
}

}  // namespace

void bind_cpu(py::module_& module) {
  module.def("scan_opcodes", [] {
#define LSTM_SCAN_NAME(name, ...) #name,
    return std::vector<std::string>{LSTM_SCAN_OPERATIONS(LSTM_SCAN_NAME)
                                        LSTM_SCAN_OTHER_OPCODES(LSTM_SCAN_NAME)};
#undef LSTM_SCAN_NAME
  });
  py::class_<Code, std::shared_ptr<Code>>(module, "ScanCode").def(py::init(&code_of));
  py::class_<CpuExecutor, Executor>(module, "CpuScanExecutor")
      .def(py::init<std::shared_ptr<Code>, const cpu::Target&>());
  py::class_<LayerTarget, Target>(module, "CpuScanTarget")
      .def(py::init<const CpuExecutor&, const CpuExecutor&>());
}

}  // namespace lstm::scan
