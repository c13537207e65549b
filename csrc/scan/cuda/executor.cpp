// A GPU as a backend of step programs, and its Python classes.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "scan/cuda/schedule.h"
#include "scan/layer_call.h"

namespace lstm::scan {
namespace {

namespace py = pybind11;

using SharedSchedule = std::shared_ptr<CudaSchedule>;

class CudaExecutor final : public Executor {
 public:
  CudaExecutor(const cuda::Target& target, SharedSchedule schedule)
      : target_(target), schedule_(std::move(schedule)) {}

  i64 alignment() const override { return target_.alignment(); }
  void run(const Call& call, const Allocator& allocator) const override {
    target_.run([&](cuda::Session& session) { run_on_gpu(*schedule_, call, session, 0); },
                allocator);
  }

 private:
  const cuda::Target target_;
  const SharedSchedule schedule_;
};

// Runs one pass of a stack whose cells are step programs.
class CudaLayerTarget final : public Target {
 public:
  CudaLayerTarget(const cuda::Target& target, SharedSchedule first, SharedSchedule later)
      : target_(target), schedules_{std::move(first), std::move(later)} {}

  i64 alignment() const override { return target_.alignment(); }
  void run(StackPass pass, const Stack& stack, const Allocator& allocator) const override {
    target_.run(
        [&](cuda::Session& session) {
          Layers layers(session, schedules_);
          pass(stack, layers);
        },
        allocator);
  }

 private:
  struct Layers final : Backend {
    Layers(cuda::Session& session, const SharedSchedule* schedules)
        : session(session), schedules(schedules) {}

    Buffer allocate(i64 elements, Dtype dtype) override {
      return session.allocate(elements, dtype);
    }
    const i64* share(const std::vector<i64>& table) override { return session.share(table); }
    void copy(const MaskedCopy& copy) override { session.copy(copy); }

    void forward(const Layer& layer, int depth) override {
      for (int index = 0; index < layer.directions; ++index) {
        const Direction& d = layer.direction[index];
        if (d.h0 && d.h0_copy) copy({d.h0, d.h0_copy, layer.sequence.batch * layer.output});
      }
      run_on_gpu(*schedules[depth > 0], call_of(layer, false, {}), session, depth);
    }

    // The second direction's GEMM adds to dx, since it is given the first's.
    void backward(const Layer& layer, int depth) override {
      run_on_gpu(*schedules[depth > 0], call_of(layer, true, layer.dx), session, depth);
    }

    cuda::Session& session;
    const SharedSchedule* schedules;
  };

  const cuda::Target target_;
  const SharedSchedule schedules_[2];  // of the first layer, and of the others
};

// Reads the Python side's named tuples, which have the fields of the structs in the same order.
template <class T>
void read(py::handle from, T& to) {
  to = from.cast<T>();
}
template <class T>
void read(py::handle from, std::vector<T>& to);

template <class... Fields>
void read_fields(py::handle from, Fields&... fields);

void read(py::handle from, CudaSchedule::Kind& to) { to = CudaSchedule::Kind(from.cast<int>()); }
void read(py::handle from, CudaSchedule::Slot& to) {
  read_fields(from, to.kind, to.index, to.width, to.wide, to.required);
}
void read(py::handle from, CudaSchedule::Columns& to) {
  read_fields(from, to.slot, to.start, to.width);
}
void read(py::handle from, CudaSchedule::Gemm& to) {
  read_fields(from, to.result, to.operand, to.weight, to.transposed);
}
void read(py::handle from, CudaSchedule::WeightGradient& to) {
  read_fields(from, to.weight, to.result_gradient, to.operand);
}
void read(py::handle from, CudaSchedule::Sum& to) {
  read_fields(from, to.vector, to.terms, to.is_scalar);
}
void read(py::handle from, CudaSchedule::Copy& to) { read_fields(from, to.to, to.from); }

template <class T>
void read(py::handle from, std::vector<T>& to) {
  for (const py::handle item : from) read(item, to.emplace_back());
}

template <class... Fields>
void read_fields(py::handle from, Fields&... fields) {
  int index = 0;
  (read(py::object(from[py::int_(index++)]), fields), ...);
}

SharedSchedule schedule_of(py::handle layout) {
  const auto to = std::make_shared<CudaSchedule>();
#define READ(field) read(py::object(layout.attr(#field)), to->field)
  READ(units), READ(weights), READ(slots), READ(copies), READ(before), READ(after), READ(stages);
  READ(weight_gradients), READ(sums), READ(persistent_weight), READ(backward);
#undef READ
  return to;
}

}  // namespace

void bind_cuda(py::module_& module) {
  py::class_<CudaSchedule, SharedSchedule>(module, "CudaSchedule").def(py::init(&schedule_of));
  py::class_<CudaExecutor, Executor>(module, "CudaScanExecutor")
      .def(py::init<const cuda::Target&, SharedSchedule>());
  py::class_<CudaLayerTarget, Target>(module, "CudaScanTarget")
      .def(py::init<const cuda::Target&, SharedSchedule, SharedSchedule>());
}

}  // namespace lstm::scan
