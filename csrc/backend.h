// What the layer loop asks of a device.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "layer.h"

namespace lstm {

// Uninitialised device memory, released when the last copy goes.
struct Buffer {
  std::shared_ptr<void> owner;
  Array array;
};

using Allocator = std::function<Buffer(i64 elements, Dtype dtype)>;

class Backend {
 public:
  virtual ~Backend() = default;
  virtual Buffer allocate(i64 elements, Dtype dtype) = 0;
  // Makes a host table readable by kernels for as long as it and this backend live.
  virtual const i64* share(const std::vector<i64>& table) = 0;
  virtual void copy(const MaskedCopy& copy) = 0;
  virtual void forward(const Layer& layer, int depth) = 0;
  virtual void backward(const Layer& layer, int depth) = 0;
};

struct Stack;
using StackPass = void (*)(const Stack&, Backend&);

// A device, with the kernels and settings that one pass will use.
class Target {
 public:
  virtual ~Target() = default;
  // In bytes, of every tensor that the kernels read.
  virtual i64 alignment() const = 0;
  // Runs without the GIL.
  virtual void run(StackPass pass, const Stack& stack, const Allocator& allocator) const = 0;
};

}  // namespace lstm
