// The CPU as a backend: picks one of the builds of kernels.cpp.
#pragma once

#include <string>

#include "backend.h"

namespace lstm::cpu {

// What a pass may use.
struct Processor {
  int threads;
  bool vnni;  // the instruction for int8 products
};

struct Kernels {
  void (*forward)(const Layer& layer, Processor processor);
  void (*backward)(const Layer& layer, Processor processor);
  void (*copy)(const MaskedCopy& copy);
};

// The builds that this processor can run, fastest first.
std::vector<std::string> instruction_sets();

class Target final : public lstm::Target, Backend {
 public:
  // `vnni` allows that instruction where the processor has it.
  Target(const std::string& instruction_set, int threads, bool vnni);
  i64 alignment() const override { return 1; }
  void run(StackPass pass, const Stack& stack, const Allocator&) const override {
    Target backend = *this;
    pass(stack, backend);
  }

  const std::string& instruction_set() const { return instruction_set_; }
  Processor processor() const { return processor_; }

  Buffer allocate(i64 elements, Dtype dtype) override;
  const i64* share(const std::vector<i64>& table) override { return table.data(); }
  void copy(const MaskedCopy& copy) override { kernels_->copy(copy); }
  void forward(const Layer& layer, int) override { kernels_->forward(layer, processor_); }
  void backward(const Layer& layer, int) override { kernels_->backward(layer, processor_); }

 private:
  std::string instruction_set_;
  const Kernels* kernels_;
  Processor processor_;
};

}  // namespace lstm::cpu
