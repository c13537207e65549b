// The cuBLAS functions that lstm_ext calls: column-major, with the real ones' argument checks.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "numbers.h"

namespace {

using namespace emulator;

enum Type { kFloat = 0, kDouble = 1, kHalf = 2, kBfloat = 14 };
constexpr int kCompute64 = 70, kComputeTf32 = 77, kInvalidValue = 7;

struct Handle {
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};
long long gemms, unaligned_gemms;

int size_of(int type) { return type == kDouble ? 8 : type == kFloat ? 4 : 2; }

double get(const void* data, int type, int64_t index) {
  if (type == kDouble) return static_cast<const double*>(data)[index];
  if (type == kFloat) return static_cast<const float*>(data)[index];
  const unsigned bits = static_cast<const uint16_t*>(data)[index];
  return type == kHalf ? from_half(bits) : float_of(bits << 16);
}

void put(void* data, int type, int64_t index, double value) {
  if (type == kDouble) {
    static_cast<double*>(data)[index] = value;
  } else if (type == kFloat) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = type == kHalf ? to_half(value) : to_bfloat(value);
  }
}

}  // namespace

extern "C" {

long long count_gemms() { return gemms; }

// Those that real cuBLAS would give to its slow kernels.
long long count_unaligned_gemms() { return unaligned_gemms; }

int cublasCreate_v2(Handle** handle) { return *handle = new Handle, 0; }
int cublasSetMathMode(Handle*, int) { return 0; }
int cublasSetStream_v2(Handle* handle, void*) { return *handle = {}, 0; }
int cublasSetWorkspace_v2(Handle* handle, void* workspace, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(workspace) % 256) return kInvalidValue;
  return *handle = {workspace, bytes}, 0;
}

int cublasGemmEx_64(Handle* handle, int transpose_a, int transpose_b, int64_t m, int64_t n,
                    int64_t k, const void* alpha, const void* a, int a_type, int64_t lda,
                    const void* b, int b_type, int64_t ldb, const void* beta, void* c, int c_type,
                    int64_t ldc, int compute, int) {
  if (lda < std::max<int64_t>(1, transpose_a ? k : m) ||
      ldb < std::max<int64_t>(1, transpose_b ? n : k) || ldc < m)
    return kInvalidValue;
  if (a_type != b_type || (c_type != a_type && c_type != kFloat) ||
      (compute == kCompute64) != (a_type == kDouble))
    return kInvalidValue;
  if (!handle->workspace) return kInvalidValue;
  std::fill_n(static_cast<char*>(handle->workspace), handle->workspace_bytes, -1);
  ++gemms;
  const auto bits = [](const void* data, int64_t stride, int type) {
    return reinterpret_cast<uintptr_t>(data) | stride * size_of(type);
  };
  unaligned_gemms += (bits(a, lda, a_type) | bits(b, ldb, b_type) | bits(c, ldc, c_type)) % 16 > 0;
  const bool tf32 = compute == kComputeTf32;
  const auto gather = [&](const void* data, int64_t count, int64_t stride, bool k_is_contiguous) {
    std::vector<double> values(count * k);
    for (int64_t i = 0; i < count * k; ++i) {
      const double value =
          get(data, a_type, k_is_contiguous ? i / k * stride + i % k : i % k * stride + i / k);
      values[i] = tf32 ? to_tf32(value) : value;
    }
    return values;
  };
  const std::vector<double> left = gather(a, m, lda, transpose_a),
                            right = gather(b, n, ldb, !transpose_b);
  const int scalar_type = compute == kCompute64 ? kDouble : kFloat;
  const double scale = get(alpha, scalar_type, 0), keep = get(beta, scalar_type, 0);
  for (int64_t column = 0; column < n; ++column) {
    for (int64_t row = 0; row < m; ++row) {
      double sum = 0;
      for (int64_t i = 0; i < k; ++i) sum += left[row * k + i] * right[column * k + i];
      const int64_t at = column * ldc + row;
      put(c, c_type, at, scale * sum + (keep ? keep * get(c, c_type, at) : 0));
    }
  }
  return 0;
}

int cublasGemmStridedBatchedEx_64(Handle* handle, int transpose_a, int transpose_b, int64_t m,
                                  int64_t n, int64_t k, const void* alpha, const char* a,
                                  int a_type, int64_t lda, long long next_a, const char* b,
                                  int b_type, int64_t ldb, long long next_b, const void* beta,
                                  char* c, int c_type, int64_t ldc, long long next_c, int64_t count,
                                  int compute, int algorithm) {
  if (next_a < 0 || next_b < 0 || next_c < ldc * (n - 1) + m) return kInvalidValue;
  gemms -= count - 1;
  for (int64_t i = 0; i < count; ++i) {
    const int status = cublasGemmEx_64(
        handle, transpose_a, transpose_b, m, n, k, alpha, a + i * next_a * size_of(a_type), a_type,
        lda, b + i * next_b * size_of(b_type), b_type, ldb, beta, c + i * next_c * size_of(c_type),
        c_type, ldc, compute, algorithm);
    if (status) return status;
  }
  return 0;
}

}  // extern "C"
