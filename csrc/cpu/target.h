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
};

// The builds that this processor can run, fastest first.
std::vector<std::string> instruction_sets();

class Target final : public Backend {
 public:
  static constexpr i64 kAlignment = 1;

  // `vnni` allows that instruction where the processor has it.
  Target(const std::string& instruction_set, int threads, bool vnni = true);
  Target open(const Allocator&) const { return *this; }

  Buffer allocate(i64 elements, Dtype dtype) override;
  const i64* share(const std::vector<i64>& table) override { return table.data(); }
  void forward(const Layer& layer, int) override { kernels_->forward(layer, processor_); }
  void backward(const Layer& layer, int) override { kernels_->backward(layer, processor_); }

 private:
  const Kernels* kernels_;
  Processor processor_;
};

}  // namespace lstm::cpu
