#include "cuda/device.h"

namespace lstm::cuda {
namespace {

constexpr int kLargestPortableCluster = 8;

// Any other error of a launch may be left over from an earlier kernel, which need not be ours.
bool is_refusal(CUresult result) {
  return result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED ||
         result == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES ||
         result == CUDA_ERROR_INVALID_CLUSTER_SIZE ||
         result == CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
}

CUlaunchConfig configure(const Shape& shape, CUstream stream, CUlaunchAttribute& attribute) {
  attribute = {};
  if (shape.cooperative) {
    attribute.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attribute.value.cooperative = 1;
  } else {
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  if (shape.blocks > 0x7fffffff) throw std::runtime_error("input is too large for one CUDA launch");
  const unsigned attributes = shape.cooperative || shape.cluster > 1;
  return {unsigned(shape.blocks),
          1,
          1,
          unsigned(shape.threads),
          1,
          1,
          unsigned(shape.shared_bytes),
          stream,
          &attribute,
          attributes};
}

}  // namespace

Device::Setup::Setup(const Device& device) : device_(device) {
  device.check(device.cuCtxPushCurrent(device.context_), "set the CUDA context");
  device.cuThreadExchangeStreamCaptureMode(&mode_);
}

Device::Setup::~Setup() {
  CUcontext popped;
  device_.cuThreadExchangeStreamCaptureMode(&mode_);
  device_.cuCtxPopCurrent(&popped);
}

Device::Device(const std::string& driver_path, int index) : driver_(driver_path) {
  check(cuInit(0), "start the CUDA driver");
  check(cuDeviceGet(&device_, index), "find the GPU");
  check(cuDevicePrimaryCtxRetain(&context_, device_), "open the GPU");
  sm_count_ = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
}

template <class Error>
void Device::check(CUresult result, const char* doing) const {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  cuGetErrorString(result, &reason);
  throw Error(std::string("lstm_ext could not ") + doing + ": " +
              (reason ? reason : "unknown error"));
}

int Device::attribute(CUdevice_attribute which) const {
  int value;
  check(cuDeviceGetAttribute(&value, which, device_), "read a property of the GPU");
  return value;
}

std::string Device::identity() const {
  char name[256] = {};
  int version;
  check(cuDeviceGetName(name, sizeof(name) - 1, device_), "read the GPU's name");
  check(cuDriverGetVersion(&version), "read the driver's version");
  return std::string(name) + ", driver for CUDA " + std::to_string(version / 1000) + "." +
         std::to_string(version % 1000 / 10);
}

int Device::enter(CUstream stream) const {
  CUcontext current;
  check(cuCtxGetCurrent(&current), "read the CUDA context");
  if (!current) check(cuCtxSetCurrent(current = context_), "set the CUDA context");
  if (current == context_ && !stream) return sm_count_;
  CUdevice owner = device_;
  if (current != context_) check(cuCtxGetDevice(&owner), "read the CUDA context");
  if (owner != device_) return 0;
  if (!cuStreamGetGreenCtx) return sm_count_;
  if (is_capturing(stream)) return sm_count_under_capture(stream, current);
  CUgreenCtx green = nullptr;
  check(cuStreamGetGreenCtx(stream, &green), "read a stream's context");
  const std::lock_guard lock(mutex_);
  if (!green) return green_streams_.erase(stream), sm_count_;
  CUdevResource resource{};
  check(cuGreenCtxGetDevResource(green, &resource, CU_DEV_RESOURCE_TYPE_SM),
        "read the size of a green context");
  return green_streams_[stream] = resource.sm.smCount;
}

// Asking a capturing stream for its context may fail, and end the capture. So this goes by what the
// stream said before, or else by the current context.
int Device::sm_count_under_capture(CUstream stream, CUcontext current) const {
  const std::lock_guard lock(mutex_);
  if (const auto known = green_streams_.find(stream); known != green_streams_.end()) {
    return known->second;
  }
  CUdevResource resource{};
  const bool is_partition =
      current != context_ &&
      cuCtxGetDevResource(current, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS;
  return is_partition ? resource.sm.smCount : sm_count_;
}

CUmodule Device::load(const std::string& cubin) const {
  const Setup setup(*this);
  CUmodule module;
  check(cuModuleLoadData(&module, cubin.c_str()), "load a kernel");
  return module;
}

CUfunction Device::function(CUmodule module, const char* name, int shared_bytes,
                            int cluster) const {
  const Setup setup(*this);
  CUfunction function;
  check(cuModuleGetFunction(&function, module, name), "load a kernel");
  if (shared_bytes) {
    check(
        cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
        "give a kernel its shared memory");
  }
  if (cluster > kLargestPortableCluster) {
    check(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
          "allow large clusters");
  }
  return function;
}

int Device::cluster_capacity(CUmodule module, const char* name, int size, CUstream stream) const {
  const Setup setup(*this);
  const int shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  const CUfunction probe = function(module, name, shared_bytes);
  cuFuncSetAttribute(probe, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  CUlaunchAttribute attribute;
  const CUlaunchConfig config = configure({size, 256, shared_bytes, size}, stream, attribute);
  int clusters = 0;
  // A size that the device cannot schedule is an error here, not a zero.
  return cuOccupancyMaxActiveClusters(&clusters, probe, &config) == CUDA_SUCCESS ? clusters : 0;
}

void Device::launch(CUfunction function, const Shape& shape, CUstream stream,
                    const void* argument) const {
  CUlaunchAttribute attribute;
  const CUlaunchConfig config = configure(shape, stream, attribute);
  void* arguments[] = {const_cast<void*>(argument)};
  const CUresult result = cuLaunchKernelEx(&config, function, arguments, nullptr);
  if (is_refusal(result)) check<LaunchRefused>(result, "launch a kernel");
  check(result, "launch a kernel");
}

bool Device::is_capturing(CUstream stream) const {
  CUstreamCaptureStatus status;
  check(cuStreamIsCapturing(stream, &status), "ask whether a graph is being captured");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// In the current context, which is what gives the default stream its meaning.
void Device::wait_for(CUstream stream) const {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;  // another thread may be capturing
  cuThreadExchangeStreamCaptureMode(&mode);
  const CUresult result = cuStreamSynchronize(stream);
  cuThreadExchangeStreamCaptureMode(&mode);
  check(result, "wait for the GPU");
}

}  // namespace lstm::cuda
