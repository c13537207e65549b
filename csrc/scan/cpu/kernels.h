// What each build of kernels.cpp provides.
#pragma once

#include "cpu/target.h"
#include "scan/cpu/code.h"
#include "scan/executor.h"

namespace lstm::scan {

struct CpuKernels {
  void (*run)(const Code& code, const Call& call, cpu::Processor processor);
  // `to` is of the layer's dtype, and `from` of its wide one.
  void (*add)(Array to, Array from, i64 count, cpu::Processor processor);
};

}  // namespace lstm::scan
