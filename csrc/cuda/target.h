// What one pass runs on. The Python objects behind the pointers outlive it.
#pragma once

#include "backend.h"
#include "cuda/blas.h"
#include "cuda/program.h"

namespace lstm::cuda {

// Mirrors Settings in lstm_ext/backends/cuda/device.py.
struct Settings {
  bool exact;
  int sm_count;
  i64 chunk_bytes, call_bytes, own_gemm_cycles;
  bool trial;
};

class Session;

struct Target final : lstm::Target {
  Target(const Support* support, const BlasLibrary* blas, const Recurrence* first_layer,
         const Recurrence* later_layers, CUstream stream, const Settings& settings)
      : support(*support),
        blas(blas),
        first_layer(*first_layer),
        later_layers(*later_layers),
        stream(stream),
        settings(settings) {}

  i64 alignment() const override { return kAlignment; }
  void run(StackPass pass, const Stack& stack, const Allocator& allocator) const override;
  // Calls `pass` twice: for the dry run, and with the memory that this asked for.
  void run(const std::function<void(Session&)>& pass, const Allocator& allocator) const;

  const Support& support;
  const BlasLibrary* const blas;  // null where cuBLAS lacks the dtype
  const Recurrence &first_layer, &later_layers;
  const CUstream stream;
  const Settings settings;
};

}  // namespace lstm::cuda
