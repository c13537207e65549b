// Loaded kernels, with what the planner decided about launching them.
#pragma once

#include "cuda/device.h"

namespace lstm::cuda {

// Mirrors lstm_ext/backends/cuda/geometry.py.
struct Geometry {
  bool resident, cooperative, own_product, fuses_input, projects;
  int threads, shared_bytes, pack_blocks;
  int team_blocks, team_rows, team_slots;  // slots of partial sums that a team writes
  i64 teams_at_once;                       // for a cooperative launch
  i64 fragment_bytes, wire_bytes;          // for each direction; for each team
};

// The recurrence kernel of one layer in one pass.
struct Recurrence {
  Recurrence(const Device& device, const std::string& cubin, const Geometry& geometry)
      : Recurrence(device, device.load(cubin), geometry) {}

  int cluster() const {
    return geometry.resident && !geometry.cooperative ? geometry.team_blocks : 1;
  }

  Geometry geometry;
  CUfunction run, prepare;

 private:
  Recurrence(const Device& device, CUmodule module, const Geometry& geometry)
      : geometry(geometry),
        run(device.function(module, "run", geometry.shared_bytes, cluster())),
        prepare(geometry.pack_blocks ? device.function(module, "prepare") : nullptr) {}
};

// The kernels of support.cu, for one dtype.
struct Support {
  Support(const Device& device, const std::string& cubin)
      : device(device), module(device.load(cubin)) {}

  int cluster_capacity(int size, CUstream stream) const {
    return device.cluster_capacity(module, "probe_occupancy", size, stream);
  }

  const Device& device;
  const CUmodule module;
  const CUfunction prepare = device.function(module, "prepare");
  const CUfunction multiply = device.function(module, "multiply");
  const CUfunction gather_fed = device.function(module, "gather_fed");
  const CUfunction gather_dh = device.function(module, "gather_dh");
  const CUfunction gather_last_h = device.function(module, "gather_last_h");
};

}  // namespace lstm::cuda
