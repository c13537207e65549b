// The CUDA driver functions that lstm_ext calls, with the real ones' limits. A cubin is the path of
// a shared library that the host compiler built.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include "scheduler.h"

struct CUfunc_st {
  void (*entry)(const void*);
  int most_threads;
  int most_shared = 48 << 10;
  unsigned largest_cluster = 8;
};

namespace {

std::map<int, int> attributes;
std::vector<int> cluster_capacities;
const char* last_fault;
long long launches, waits;
int partition;  // the SMs of the current green context, if there is one
bool capturing;
int most_cooperative_blocks, driver_version;
const auto kPrimary = reinterpret_cast<CUcontext>(8), kGreen = reinterpret_cast<CUcontext>(16);
thread_local std::vector<CUcontext> contexts;

CUresult fail(const char* fault) {
  last_fault = fault;
  return fault ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

// Nothing has run, and the context is still good.
CUresult refuse(const char* reason) { return fail(reason), CUDA_ERROR_INVALID_VALUE; }

unsigned cluster_size(const CUlaunchConfig& config) {
  const bool given = config.numAttrs && config.attrs->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  return given ? config.attrs->value.clusterDim.x : 1;
}

}  // namespace

extern "C" {

void emulate_gpu(int arch, int sm_count, int shared_bytes, const int* clusters, int sizes) {
  attributes = {{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, arch / 10},
                {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, arch % 10},
                {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, sm_count},
                {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, shared_bytes},
                {CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1}};
  cluster_capacities = {0, sm_count};
  partition = capturing = false;
  most_cooperative_blocks = sm_count;
  driver_version = CUDA_VERSION;
  cluster_capacities.insert(cluster_capacities.end(), clusters, clusters + sizes);
}

void emulate_green_context(int sm_count) { partition = sm_count; }
// As under MPS, where a process may have fewer SMs than the device reports.
void emulate_cooperative_limit(int blocks) { most_cooperative_blocks = blocks; }
void emulate_driver(int version) { driver_version = version; }
// Launches still run at once, but waiting for them fails.
void emulate_capture(bool under_way) { capturing = under_way; }

long long count_launches() { return launches; }
long long count_waits() { return waits; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = driver_version, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return std::snprintf(name, size, "an emulated GPU"), CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int) { return *device = 0, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return *context = kPrimary, CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = contexts.empty() ? nullptr : partition ? kGreen : contexts.back();
  return CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* context) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  return *context = contexts.back(), contexts.pop_back(), CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) { return contexts = {context}, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }

CUresult cuStreamGetGreenCtx(CUstream, CUgreenCtx* green) {
  if (capturing) return fail("operation not permitted when stream is capturing");
  return *green = partition ? reinterpret_cast<CUgreenCtx>(&partition) : nullptr, CUDA_SUCCESS;
}
CUresult cuGreenCtxGetDevResource(CUgreenCtx, CUdevResource* resource, CUdevResourceType) {
  return resource->sm.smCount = partition, CUDA_SUCCESS;
}

CUresult cuCtxGetDevResource(CUcontext, CUdevResource* resource, CUdevResourceType type) {
  return cuGreenCtxGetDevResource(nullptr, resource, type);
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream) {
  return ++waits, fail(capturing ? "operation not permitted when stream is capturing" : nullptr);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = last_fault, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return *value = attributes.at(which), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* path) {
  *module = static_cast<CUmodule>(dlopen(static_cast<const char*>(path), RTLD_NOW));
  return fail(*module ? nullptr : "device kernel image is invalid");
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const auto* threads = static_cast<int*>(dlsym(module, (std::string(name) + "_threads").c_str()));
  if (!threads) return fail("named symbol not found");
  *function = new CUfunc_st{reinterpret_cast<void (*)(const void*)>(dlsym(module, name)), *threads};
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) function->largest_cluster = 16;
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  function->most_shared = value;
  return fail(value > attributes.at(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
                  ? "too much shared memory"
                  : nullptr);
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction function,
                                      const CUlaunchConfig* config) {
  const unsigned size = cluster_size(*config);
  if (size > function->largest_cluster || size >= cluster_capacities.size())
    return fail("invalid cluster size");
  return *count = cluster_capacities[size], CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  const bool cooperative = config->numAttrs && config->attrs->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
  const unsigned blocks = config->gridDimX, cluster = cluster_size(*config);
  const int sm_count =
      partition ? partition : attributes.at(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  if (contexts.empty()) return fail("invalid device context");
  if (partition && int(cluster) > std::min(partition, 8)) return refuse("invalid cluster size");
  int capacity = 0;
  if (cuOccupancyMaxActiveClusters(&capacity, function, config) || !capacity || blocks % cluster)
    return refuse("invalid cluster size");
  if (blocks == 0 || int(config->blockDimX) > function->most_threads ||
      int(config->sharedMemBytes) > function->most_shared) {
    return refuse("invalid launch configuration");
  }
  if (cooperative && int(blocks) > std::min(sm_count, most_cooperative_blocks))
    return refuse("too many blocks in cooperative launch");
  ++launches;
  return fail(emulator::launch(function->entry, arguments[0], blocks,
                               cooperative ? blocks : cluster, config->blockDimX,
                               config->sharedMemBytes));
}

}  // extern "C"
