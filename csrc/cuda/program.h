// Loaded kernels, with what the planner decided about launching them.
#pragma once

#include "cuda/device.h"

namespace lstm::cuda {

// Mirrors lstm_ext/backends/cuda/geometry.py.
struct Geometry {
  bool persistent, cooperative, own_gemm, fuses_input, projects;
  int threads, shared_bytes, pack_blocks;
  int group_blocks, group_rows, group_slots;  // slots of partial sums that a CTA group writes
  i64 groups_at_once;                         // for a cooperative launch
  i64 fragment_bytes, exchange_bytes;         // for each direction; for each CTA group
};

// The recurrence kernel of one layer in one pass.
struct Recurrence {
  Recurrence(const Device& device, const std::string& cubin, const std::string& name,
             const Geometry& geometry)
      : Recurrence(device, device.load(cubin), name, geometry) {}

  int cluster() const {
    return geometry.persistent && !geometry.cooperative ? geometry.group_blocks : 1;
  }

  Geometry geometry;
  CUfunction run, prepare;

 private:
  Recurrence(const Device& device, CUmodule module, const std::string& name,
             const Geometry& geometry)
      : geometry(geometry),
        run(device.function(module, name.c_str(), geometry.shared_bytes, cluster())),
        prepare(geometry.pack_blocks ? device.function(module, "lstm_ext_pack_weights") : nullptr) {
  }
};

// The kernels of support.cu, for one dtype.
struct Support {
  Support(const Device& device, const std::string& cubin)
      : device(device), module(device.load(cubin)) {}

  int cluster_capacity(int size, CUstream stream) const {
    return device.cluster_capacity(module, "lstm_ext_probe_occupancy", size, stream);
  }

  const Device& device;
  const CUmodule module;
  const CUfunction prepare = device.function(module, "lstm_ext_prepare");
  const CUfunction small_gemm = device.function(module, "lstm_ext_small_gemm");
  const CUfunction gather_h_prev = device.function(module, "lstm_ext_gather_h_prev");
  const CUfunction gather_dh = device.function(module, "lstm_ext_gather_dh");
  const CUfunction gather_last_h = device.function(module, "lstm_ext_gather_last_h");
};

}  // namespace lstm::cuda
