#include "cuda/blas.h"

#include <algorithm>

namespace lstm::cuda {
namespace {

// Values of cublasComputeType_t, cublasMath_t, cublasGemmAlgo_t and cudaDataType_t.
constexpr int kCompute32 = 68, kCompute64 = 70, kComputeTf32 = 77;
constexpr int kDisallowReducedPrecisionReduction = 16;
constexpr int kDefaultAlgorithm = -1;

int data_type(const Matrix& matrix) {
  constexpr int kByDtype[] = {0, 1, 2, 14};
  return kByDtype[static_cast<int>(matrix.first.dtype)];
}

i64 distance(const Matrix& from, const Matrix& to) {
  return (address_of(to.first.data) - address_of(from.first.data)) / size_of(from.first.dtype);
}

void check(int status, const char* advice = "") {
  if (status == 0) return;
  throw std::runtime_error("cuBLAS failed in lstm_ext with status " + std::to_string(status) +
                           advice);
}

}  // namespace

BlasLibrary::Handle BlasLibrary::take() const {
  Handle handle;
  const std::lock_guard lock(mutex_);
  if (!idle_.empty()) {
    handle = idle_.back();
    idle_.pop_back();
    return handle;
  }
  const Device::Setup setup(device_);
  check(create(&handle.pointer),
        ". It needs some free GPU memory to start. For a CUDA graph, run the model once, forward "
        "and backward, before capturing it.");
  check(set_math_mode(handle.pointer, kDisallowReducedPrecisionReduction));
  return handle;
}

void BlasLibrary::give_back(const Handle& handle) const {
  const std::lock_guard lock(mutex_);
  idle_.push_back(handle);
}

i64 Blas::workspace_for(const Gemm& gemm) {
  constexpr i64 kLeast = 1 << 20, kMost = 32 << 20, kLeastKOfSplit = 512;
  const auto& [c, a, b, add] = gemm;
  const i64 result = c.rows * c.columns * size_of(wide(c.first.dtype));
  const i64 operands = (a.rows + b.columns) * a.columns * size_of(a.first.dtype);
  const i64 splits = min(a.columns / kLeastKOfSplit, kMost / 4 / max(result, 1));
  return min(kMost, kLeast + max(operands / 8, splits > 1 ? splits * result : 0));
}

Blas::Blas(const BlasLibrary& library, CUstream stream, void* workspace, i64 workspace_bytes,
           bool exact)
    : library_(library), handle_(library.take()), exact_(exact) {
  if (handle_.stream != stream) {
    check(library.set_stream(handle_.pointer, stream));
    handle_ = {handle_.pointer, stream};  // that also dropped its workspace
  }
  if (handle_.workspace != workspace || handle_.workspace_bytes != workspace_bytes) {
    check(library.set_workspace(handle_.pointer, workspace, workspace_bytes));
    handle_ = {handle_.pointer, stream, workspace, workspace_bytes};
  }
}

void Blas::multiply(const Gemm& first, const Gemm* second) const {
  const auto& [c, a, b, add] = first;
  const Dtype dtype = a.first.dtype;
  const bool is_double = dtype == Dtype::kFloat64;
  const int compute = is_double                             ? kCompute64
                      : dtype == Dtype::kFloat32 && !exact_ ? kComputeTf32
                                                            : kCompute32;
  const double doubles[] = {1, add ? 1. : 0.};
  const float floats[] = {1, add ? 1.f : 0.f};
  const void* const alpha = is_double ? static_cast<const void*>(&doubles[0]) : &floats[0];
  const void* const beta = is_double ? static_cast<const void*>(&doubles[1]) : &floats[1];
  const i64 a_stride = max(a.stride, 1), b_stride = max(b.stride, 1);
  // cuBLAS is column-major, so it is asked for c^T = b^T * a^T.
  if (!second) {
    return check(library_.gemm(handle_.pointer, b.is_transposed, a.is_transposed, c.columns, c.rows,
                               a.columns, alpha, b.first.data, data_type(b), b_stride, a.first.data,
                               data_type(a), a_stride, beta, c.first.data, data_type(c), c.stride,
                               compute, kDefaultAlgorithm));
  }
  check(library_.batched_gemm(handle_.pointer, b.is_transposed, a.is_transposed, c.columns, c.rows,
                              a.columns, alpha, b.first.data, data_type(b), b_stride,
                              distance(b, second->b), a.first.data, data_type(a), a_stride,
                              distance(a, second->a), beta, c.first.data, data_type(c), c.stride,
                              distance(c, second->c), 2, compute, kDefaultAlgorithm));
}

}  // namespace lstm::cuda
