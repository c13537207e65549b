// A GPU as a backend.
#pragma once

#include "backend.h"
#include "cuda/blas.h"
#include "cuda/launch.h"
#include "cuda/program.h"

namespace lstm::cuda {

// What one pass runs on. The Python objects behind the pointers outlive it.
struct Target final : lstm::Target {
  static constexpr i64 kAlignment = 16;

  Target(const Support* support, const BlasLibrary* blas, const Recurrence* first_layer,
         const Recurrence* later_layers, uintptr_t blas_handle, bool exact, i64 chunk_bytes)
      : support(support),
        blas(blas),
        first_layer(first_layer),
        later_layers(later_layers),
        blas_handle(blas_handle),
        exact(exact),
        chunk_bytes(chunk_bytes) {}
  i64 alignment() const override { return kAlignment; }
  void run(StackPass pass, const Stack& stack, const Allocator& allocator) const override;

  const Support* support;
  const BlasLibrary* blas;
  const Recurrence *first_layer, *later_layers;
  uintptr_t blas_handle;
  bool exact;
  i64 chunk_bytes;  // of recomputed gates
};

class Session final : public Backend {
 public:
  Session(const Target& target, const Allocator& allocator);

  Buffer allocate(i64 elements, Dtype dtype) override { return allocator_(elements, dtype); }
  const i64* share(const std::vector<i64>& table) override;
  void copy(const MaskedCopy& job) override {
    launch(support.convert, {ceil_div(job.count, 4 * kSupportThreads), kSupportThreads}, &job);
  }
  void forward(const Layer& layer, int depth) override;
  void backward(const Layer& layer, int depth) override;

  void launch(CUfunction function, const Shape& shape, const void* argument) const {
    support.device.launch(function, shape, blas.stream(), argument);
  }
  void zero(void* memory, i64 bytes) const { support.device.zero(memory, bytes, blas.stream()); }
  const Recurrence& recurrence(int depth) const {
    return depth ? *target.later_layers : *target.first_layer;
  }

  const Target& target;
  const Support& support;
  const Blas blas;
  const i64* host_offsets = nullptr;  // of packed input

 private:
  Allocator allocator_;
  Buffer table_;
};

}  // namespace lstm::cuda
