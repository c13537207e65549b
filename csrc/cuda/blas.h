// Large GEMMs, on cuBLAS handles of our own. torch's settings do not reach those, and
// ours do not reach torch's.
#pragma once

#include <mutex>
#include <vector>

#include "cuda/device.h"
#include "cuda/matrix.h"

namespace lstm::cuda {

// cuBLAS for one GPU. Its functions are declared here because cublas_v2.h needs most of the
// toolkit.
class BlasLibrary {
 public:
  BlasLibrary(const Device& device, const std::string& path) : device_(device), library_(path) {}

 private:
  friend class Blas;

  // A handle, with the stream and workspace that it was last given.
  struct Handle {
    void* pointer = nullptr;
    CUstream stream = nullptr;
    void* workspace = nullptr;
    i64 workspace_bytes = 0;
  };
  using GemmFunction = int(void* handle, int transpose_a, int transpose_b, int64_t m, int64_t n,
                           int64_t k, const void* alpha, const void* a, int a_type,
                           int64_t a_stride, const void* b, int b_type, int64_t b_stride,
                           const void* beta, void* c, int c_type, int64_t c_stride,
                           int compute_type, int algorithm);
  using BatchedGemmFunction = int(void* handle, int transpose_a, int transpose_b, int64_t m,
                                  int64_t n, int64_t k, const void* alpha, const void* a,
                                  int a_type, int64_t a_stride, long long next_a, const void* b,
                                  int b_type, int64_t b_stride, long long next_b, const void* beta,
                                  void* c, int c_type, int64_t c_stride, long long next_c,
                                  int64_t count, int compute_type, int algorithm);

  // Handles stay for the life of the process. There are as many as have been in use at once.
  Handle take() const;
  void give_back(const Handle& handle) const;

  const Device& device_;
  Library library_;
#define BLAS_FUNCTION(name, symbol, ...) \
  std::add_pointer_t<__VA_ARGS__> const name = library_.find<__VA_ARGS__>(symbol)
  BLAS_FUNCTION(create, "cublasCreate_v2", int(void**));
  BLAS_FUNCTION(set_math_mode, "cublasSetMathMode", int(void*, int));
  BLAS_FUNCTION(set_stream, "cublasSetStream_v2", int(void*, CUstream));
  BLAS_FUNCTION(set_workspace, "cublasSetWorkspace_v2", int(void*, void*, size_t));
  BLAS_FUNCTION(gemm, "cublasGemmEx_64", GemmFunction);
  BLAS_FUNCTION(batched_gemm, "cublasGemmStridedBatchedEx_64", BatchedGemmFunction);
#undef BLAS_FUNCTION
  mutable std::mutex mutex_;
  mutable std::vector<Handle> idle_;
};

// c = a * b, or c += a * b.
struct Gemm {
  Matrix c, a, b;
  bool add = false;
};

// Borrows a handle for one pass.
class Blas {
 public:
  // Enough workspace for cuBLAS to run this GEMM with split-K. NVIDIA advises 32 MB for Hopper,
  // which a GEMM gets once that is small beside its operands.
  static i64 workspace_for(const Gemm& gemm);

  Blas(const BlasLibrary& library, CUstream stream, void* workspace, i64 workspace_bytes,
       bool exact);
  Blas(const Blas&) = delete;
  ~Blas() { library_.give_back(handle_); }

  // With a `second` of the same shapes, both run as one strided batch. None of its matrices may lie
  // at a lower address than the first's.
  void multiply(const Gemm& first, const Gemm* second = nullptr) const;

 private:
  const BlasLibrary& library_;
  BlasLibrary::Handle handle_;
  const bool exact_;
};

}  // namespace lstm::cuda
