// A GPU as a backend, for one pass. Target::run goes through the pass twice: a dry run runs
// nothing and adds up the scratch, which the real one then gets in one allocation.
#pragma once

#include <atomic>

#include "cuda/arena.h"
#include "cuda/queue.h"
#include "weight_store.h"

namespace lstm::cuda {

class Session final : public Backend {
 public:
  // For the dry run.
  explicit Session(const Target& target);
  Session(const Target& target, const Allocator& allocator, void* scratch, void* workspace,
          i64 workspace_bytes);

  Buffer allocate(i64 elements, Dtype dtype) override { return arena.hold(elements, dtype); }
  const i64* share(const std::vector<i64>& table) override;
  void copy(const MaskedCopy& job) override;
  void forward(const Layer& layer, int layer_index) override;
  void backward(const Layer& layer, int layer_index) override;

  // Memory that `fill` derives from a layer's weights. A frozen layer's is filled only once.
  template <class Fill>
  Array derive(const Layer& layer, const WeightStore::Key& key, i64 elements, Dtype dtype,
               const Fill& fill) {
    const Kept* const kept =
        layer.store && !target.settings.trial ? &find(*layer.store, key) : nullptr;
    if (kept && kept->ready.load(std::memory_order_acquire)) return kept->buffer.array;
    // Under capture, `fill` runs only when the graph is replayed, so other calls must not read it.
    if (!kept || target.support.device.is_capturing(target.stream)) {
      const Array array = arena.take(elements, dtype);
      fill(array);
      return array;
    }
    const Buffer buffer = queue.is_dry_run() ? placeholder(dtype) : (*allocator_)(elements, dtype);
    fill(buffer.array);
    return queue.is_dry_run() ? buffer.array : publish(*kept, buffer);
  }

  const Target& target;
  Queue queue;
  Arena arena;
  const i64* host_offsets = nullptr;  // of packed input
  bool has_spent_gates = false;  // once dz may have overwritten them, the pass cannot be run again

 private:
  struct Kept {
    mutable std::once_flag once;
    mutable std::atomic<bool> ready{false};
    mutable Buffer buffer;
  };

  static const Kept& find(WeightStore& store, const WeightStore::Key& key);
  static Buffer placeholder(Dtype dtype);
  Array publish(const Kept& kept, const Buffer& buffer);

  const Allocator* const allocator_ = nullptr;
  Buffer table_;
};

}  // namespace lstm::cuda
