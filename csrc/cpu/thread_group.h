// A group of threads that share the loops of one leader, which runs the rest of its job alone.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "cpu/memory.h"
#include "cpu/simd.h"

namespace lstm::cpu::INSTRUCTION_SET {

// There is no barrier: each member has a slice of every loop, and the leader takes over any slice
// that its owner has not started. A member that loses its core delays only the slice it holds.
class ThreadGroup {
 public:
  explicit ThreadGroup(int size) : size_(size), claimed_(size > 1 ? size : 0) {}

  int size() const { return size_; }

  // Calls body(begin, end) on pieces of [0, count). `cost` is the loop's vector instructions.
  template <class Body>
  void parallel_for(i64 count, i64 cost, const Body& body) {
    parallel_slices(count, cost, [&](int, i64 begin, i64 end) { body(begin, end); });
  }

  // Calls body(slice, begin, end) on pieces of [0, count). They are the same whichever threads take
  // them, so sums that are kept for each slice repeat bit for bit.
  template <class Body>
  void parallel_slices(i64 count, i64 cost, const Body& body) {
    const auto run =
        [](const void* erased, int slice, i64 begin, i64 end)
            __attribute__((noinline)) { (*static_cast<const Body*>(erased))(slice, begin, end); };
    const int slices = min(min(size_, count), cost / kMinSliceCost);
    if (slices < 2) return run(&body, 0, 0, count);
    job_.run = run;
    job_.body = &body;
    job_.count = count;
    job_.slices = slices;
    const u64 number = job_.number.load(std::memory_order_relaxed) + 1;
    for (int slice = slices; slice < size_; ++slice) claimed_[slice].value = number;
    job_.number.store(number, std::memory_order_release);
    for (int slice = 0; slice < slices; ++slice) attempt(slice, number);
    for (int slice = 0; slice < slices; ++slice) {
      wait([&] { return claimed_[slice].finished.load(std::memory_order_acquire) == number; });
    }
  }

  // Run by members 1 and up until the leader dismisses them.
  void serve(int member) {
    for (u64 seen = 0;;) {
      const u64 previous = seen;
      wait([&] { return (seen = job_.number.load(std::memory_order_acquire)) != previous; });
      if (seen == kDismissed) return;
      attempt(member, seen);
    }
  }

  void dismiss() { job_.number.store(kDismissed, std::memory_order_release); }

  // Below this, handing work to another core takes longer than doing it.
  static constexpr i64 kMinSliceCost = 4000;

 private:
  static constexpr u64 kDismissed = ~0ull;

  template <class Ready>
  static void wait(const Ready& ready) {
    for (int spins = 0; !ready(); ++spins) {
      if (spins > 1000) std::this_thread::yield();
#ifdef __x86_64__
      _mm_pause();
#endif
    }
  }

  // A claim succeeds only while job `number` is open, so job_ is stable for whoever wins it.
  void attempt(int slice, u64 number) {
    u64 expected = number - 1;
    if (!claimed_[slice].value.compare_exchange_strong(expected, number)) return;
    job_.run(job_.body, slice, job_.count * slice / job_.slices,
             job_.count * (slice + 1) / job_.slices);
    claimed_[slice].finished.store(number, std::memory_order_release);
  }

  struct alignas(kCacheLine) Job {
    std::atomic<u64> number{0};
    void (*run)(const void*, int, i64, i64);
    const void* body;
    i64 count;
    int slices;
  };
  struct alignas(kCacheLine) Claim {
    std::atomic<u64> value{0}, finished{0};
  };

  int size_;
  std::vector<Claim> claimed_;
  Job job_;
};

}  // namespace lstm::cpu::INSTRUCTION_SET
