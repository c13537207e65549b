// What the host passes to a kernel that was generated from a step program.
#pragma once

#include "cuda/launch.h"

namespace lstm::cuda {

// One of the tensors that the kernel was generated to read or write. It may be null.
struct Slot {
  void* data;
  Strides strides;
};

// Of the Launch, only the sequence, the directions' order and masks, W_hh and the exchange are set.
// lstm_ext/scanning/backends/cuda/layout.py has the same limits.
struct ScanArguments : Launch {
  static constexpr int kSlots = 76, kScalars = 48;

  int stage;           // of Launch::step
  Slot slots[kSlots];  // the second direction's start in the middle
  double scalars[kScalars];

  static INLINE int slot_index(int dir, int slot) { return dir * (kSlots / 2) + slot; }
};
static_assert(sizeof(ScanArguments) <= 4096);

}  // namespace lstm::cuda
