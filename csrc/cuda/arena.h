// Divides one allocation into a pass's buffers. Everything runs on one stream, so memory can be
// handed out again as soon as the host is done with it.
#pragma once

#include <iterator>
#include <map>

#include "backend.h"

namespace lstm::cuda {

class Arena {
 public:
  static constexpr i64 kGrain = 256;  // as cuBLAS wants of its workspace

  explicit Arena(void* memory) : memory_(static_cast<char*>(memory)) {}

  // Memory that passes between layers. It lasts until the last copy of the Buffer goes.
  Buffer hold(i64 elements, Dtype dtype) {
    const i64 bytes = size_for(elements, dtype);
    i64 offset = 0;
    for (const auto& [begin, end] : held_) {
      if (begin - offset >= bytes) break;
      offset = end;
    }
    held_[offset] = offset + bytes;
    peak_ = max(peak_, offset + bytes);
    return {{memory_ + offset, [this, offset](void*) { held_.erase(offset); }},
            {memory_ + offset, dtype}};
  }

  void start_layer() { top_ = held_.empty() ? 0 : std::prev(held_.end())->second; }

  // Memory that lasts for this layer.
  Array take(i64 elements, Dtype dtype) {
    const Array array{memory_ + top_, dtype};
    peak_ = max(peak_, top_ += size_for(elements, dtype));
    return array;
  }

  i64 peak() const { return peak_; }

 private:
  static i64 size_for(i64 elements, Dtype dtype) {
    return round_up(max(1, elements * size_of(dtype)), kGrain);
  }

  char* const memory_;
  std::map<i64, i64> held_;  // from where each buffer begins to where it ends
  i64 top_ = 0, peak_ = 0;
};

}  // namespace lstm::cuda
