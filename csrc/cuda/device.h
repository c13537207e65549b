// One GPU, through the driver API: its properties, and loading and launching kernels.
#pragma once

#include <cuda.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/library.h"
#include "portable.h"

namespace lstm::cuda {

struct Shape {
  i64 blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool cooperative = false;
};

// The driver would not start a kernel. Unlike after a fault in one, the context is still good.
struct LaunchRefused : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Device {
 public:
  // A scope for creating what outlives a call, such as modules and handles. Those then belong to
  // the primary context, and are no part of any graph that is being captured.
  class Setup {
   public:
    explicit Setup(const Device& device);
    Setup(const Setup&) = delete;
    ~Setup();

   private:
    const Device& device_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  Device(const std::string& driver_path, int index);

  int attribute(CUdevice_attribute which) const;
  // The card's name and the driver's version.
  std::string identity() const;
  // Gives a thread that has no context the one that torch uses. Returns how many SMs
  // the stream may use, which a green context limits, or zero if another GPU is current.
  int enter(CUstream stream) const;
  // The module stays loaded for the life of the process.
  CUmodule load(const std::string& cubin) const;
  CUfunction function(CUmodule module, const char* name, int shared_bytes = 0,
                      int cluster = 1) const;
  // How many clusters of this size can run at once with an SM to each block.
  int cluster_capacity(CUmodule module, const char* name, int size, CUstream stream) const;
  void launch(CUfunction function, const Shape& shape, CUstream stream, const void* argument) const;
  bool is_capturing(CUstream stream) const;
  void wait_for(CUstream stream) const;

 private:
  template <class Error = std::runtime_error>
  void check(CUresult result, const char* doing) const;
  int sm_count_under_capture(CUstream stream, CUcontext current) const;

  Library driver_;
// cuda.h renames some functions with macros, hence the second expansion.
#define QUOTED(name) #name
#define DRIVER_FUNCTION(name) \
  decltype(::name)* const name = driver_.find<decltype(::name)>(QUOTED(name))
  DRIVER_FUNCTION(cuInit);
  DRIVER_FUNCTION(cuGetErrorString);
  DRIVER_FUNCTION(cuDriverGetVersion);
  DRIVER_FUNCTION(cuDeviceGet);
  DRIVER_FUNCTION(cuDeviceGetName);
  DRIVER_FUNCTION(cuDeviceGetAttribute);
  DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
  DRIVER_FUNCTION(cuCtxGetCurrent);
  DRIVER_FUNCTION(cuCtxSetCurrent);
  DRIVER_FUNCTION(cuCtxGetDevice);
  DRIVER_FUNCTION(cuCtxPushCurrent);
  DRIVER_FUNCTION(cuCtxPopCurrent);
  DRIVER_FUNCTION(cuThreadExchangeStreamCaptureMode);
  DRIVER_FUNCTION(cuModuleLoadData);
  DRIVER_FUNCTION(cuModuleGetFunction);
  DRIVER_FUNCTION(cuFuncSetAttribute);
  DRIVER_FUNCTION(cuOccupancyMaxActiveClusters);
  DRIVER_FUNCTION(cuLaunchKernelEx);
  DRIVER_FUNCTION(cuStreamIsCapturing);
  DRIVER_FUNCTION(cuStreamSynchronize);
// Drivers before 12.4 have no green contexts.
#define NEWER_FUNCTION(name) \
  decltype(::name)* const name = driver_.find_or_null<decltype(::name)>(QUOTED(name))
  NEWER_FUNCTION(cuStreamGetGreenCtx);
  NEWER_FUNCTION(cuGreenCtxGetDevResource);
  NEWER_FUNCTION(cuCtxGetDevResource);
#undef NEWER_FUNCTION
#undef DRIVER_FUNCTION
#undef QUOTED
  CUdevice device_;
  CUcontext context_;
  int sm_count_;
  mutable std::mutex mutex_;
  mutable std::map<CUstream, int> green_streams_;  // with their SM counts
};

}  // namespace lstm::cuda
