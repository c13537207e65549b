// Whatever a backend derives from a frozen layer's weights, kept from call to call.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "layer.h"

namespace lstm {

class WeightStore {
 public:
  // A tag for an entry's form, and the address of every weight that it is made from. One address is
  // not enough, since any weight may be tied to that of another layer or direction.
  using Key = std::array<const void*, 1 + sizeof(Weights) / sizeof(Array)>;

  static Key key_of(const void* form, const Weights& w) {
    return {form,           w.ih.data,   w.hh.data,       w.bias_ih.data,
            w.bias_hh.data, w.hr.data,   w.peephole.data, w.ln_ih.data,
            w.ln_hh.data,   w.ln_c.data, w.ln_c_bias.data};
  }

  explicit WeightStore(std::vector<uintptr_t> int8_addresses) : int8_(std::move(int8_addresses)) {}

  // Whether the matrix at this address holds int8 codes and their scales.
  bool is_int8(const void* matrix) const {
    return std::count(int8_.begin(), int8_.end(), reinterpret_cast<uintptr_t>(matrix));
  }

  // The first call for a key runs make(), which returns a std::shared_ptr<T>. Threads that ask at
  // the same time may each run it, since it may take the GIL and so cannot run under a lock.
  template <class T, class Make>
  const T& get(const Key& key, const Make& make) {
    std::unique_lock lock(mutex_);
    if (const auto found = entries_.find(key); found != entries_.end()) {
      return *static_cast<const T*>(found->second.get());
    }
    lock.unlock();
    const std::shared_ptr<const void> made = make();
    const std::lock_guard again(mutex_);
    return *static_cast<const T*>(entries_.emplace(key, made).first->second.get());
  }

 private:
  const std::vector<uintptr_t> int8_;
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<const void>> entries_;
};

}  // namespace lstm
