// A CUDA driver and a cuBLAS that count their calls and do nothing else. They describe an H100.
#include <malloc.h>

#include <algorithm>

namespace {

long long calls, jobs;  // a job is a launch, a memset or a GEMM
bool watching;
size_t peak;

size_t bytes_in_use() {
  const auto info = mallinfo2();
  return info.uordblks + info.hblkhd;
}

int call() { return ++calls, 0; }

// Whatever memory a job uses has been allocated by now.
int job() {
  if (watching) peak = std::max(peak, bytes_in_use());
  return ++jobs, call();
}

}  // namespace

extern "C" {

long long count_calls() { return calls; }
long long count_jobs() { return jobs; }
size_t watch_memory(bool on) { return watching = on, peak = bytes_in_use(); }
size_t peak_memory() { return peak; }

#define CALL(name) \
  int name() { return call(); }
#define JOB(name) \
  int name() { return job(); }
#define ANSWER(name, Type, value, ...) \
  int name(__VA_ARGS__ __VA_OPT__(, ) Type* result) { return *result = value, call(); }

CALL(cuInit)
CALL(cuGetErrorString)
CALL(cuDeviceGetName)
CALL(cuCtxSetCurrent)
CALL(cuCtxGetDevice)
CALL(cuCtxPushCurrent_v2)
CALL(cuCtxPopCurrent_v2)
CALL(cuThreadExchangeStreamCaptureMode)
CALL(cuModuleLoadData)
CALL(cuFuncSetAttribute)
CALL(cuGreenCtxGetDevResource)
CALL(cuStreamSynchronize)
CALL(cublasCreate_v2)
CALL(cublasSetStream_v2)
CALL(cublasGetStream_v2)
CALL(cublasSetWorkspace_v2)
CALL(cublasGetMathMode)
CALL(cublasSetMathMode)
JOB(cuLaunchKernelEx)
JOB(cuMemsetD8Async)
JOB(cublasGemmEx_64)
JOB(cublasGemmStridedBatchedEx_64)
ANSWER(cuDeviceGet, int, 0)
ANSWER(cuDriverGetVersion, int, 0)
ANSWER(cuDevicePrimaryCtxRetain, void*, &calls)
ANSWER(cuCtxGetCurrent, void*, &calls)
ANSWER(cuModuleGetFunction, void*, &calls)
ANSWER(cuStreamGetGreenCtx, void*, nullptr, void*)
ANSWER(cuStreamIsCapturing, int, 0, void*)

int cuDeviceGetAttribute(int* value, int which) {
  enum { kSmCount = 16, kMajor = 75, kCooperative = 95, kSharedBytes = 97 };
  *value = which == kSmCount       ? 132
           : which == kMajor       ? 9
           : which == kSharedBytes ? 227 << 10
                                   : which == kCooperative;
  return call();
}

// The configuration starts with the number of blocks, which is one cluster's.
int cuOccupancyMaxActiveClusters(int* count, void*, const unsigned* blocks) {
  constexpr int kBySize[] = {0, 132, 66, 39, 30, 22, 17, 15, 15, 9, 7};
  return *count = kBySize[std::min(*blocks, 10u)], call();
}

}  // extern "C"
