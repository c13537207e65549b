// Scratch memory for the CPU kernels.
#pragma once

#include <cstdint>
#include <memory>

#include "layer.h"
#include "system.h"

namespace lstm::cpu {

constexpr i64 kCacheLine = 64;
constexpr i64 kHugePage = 2 << 20;

// Faulting in fresh memory 4 KB at a time can cost more than the arithmetic that fills it.
inline void prefer_huge_pages(void* data, i64 bytes) {
  const i64 address = reinterpret_cast<intptr_t>(data);
  const i64 begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (data && begin < end) system::advise_huge_pages(reinterpret_cast<void*>(begin), end - begin);
}

inline void prefer_huge_pages(Array array, i64 elements) {
  prefer_huge_pages(array.data, elements * size_of(array.dtype));
}

using Block = std::unique_ptr<char[]>;

inline Block allocate_block(i64 bytes) {
  Block block(new char[bytes]);
  prefer_huge_pages(block.get(), bytes);
  return block;
}

// Uninitialised memory, aligned to a cache line, that lives for one layer's pass on the calling
// thread. Each such thread keeps one arena, since malloc would hand blocks of this size back to the
// system after every call. Only the part that has been used takes up memory.
class Scratch {
 public:
  Scratch() = default;
  // `lasting` memory is outside the arena, and may outlive the pass and the thread.
  explicit Scratch(i64 bytes, bool lasting = false) {
    if (bytes == 0) return;
    thread_local Arena arena;
    if (lasting || arena.used + bytes > kArenaBytes) {
      // A huge page also spreads evenly over the sets of a core's cache.
      const i64 alignment = 4 * bytes >= kHugePage ? kHugePage : kCacheLine;
      own_ = allocate_block(round_up(bytes, alignment) + alignment);
      data_ = aligned(own_.get(), alignment);
      return;
    }
    data_ = aligned(arena.block.get(), kHugePage) + arena.used;
    arena.used += round_up(bytes, kCacheLine);
    ++arena.leases;
    lease_.reset(&arena);
  }
  void* data() const { return data_; }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr i64 kArenaBytes = 0;  // separate blocks let the sanitizer see every overrun
#else
  static constexpr i64 kArenaBytes = 32 << 20;
#endif

  struct Arena {
    Block block = allocate_block(kArenaBytes + kHugePage);
    i64 used = 0, leases = 0;
  };
  struct EndLease {
    void operator()(Arena* arena) const {
      if (--arena->leases == 0) arena->used = 0;
    }
  };

  static char* aligned(char* address, i64 alignment) {
    return address + (-reinterpret_cast<uintptr_t>(address) & (alignment - 1));
  }

  char* data_ = nullptr;
  Block own_;
  std::unique_ptr<Arena, EndLease> lease_;
};

}  // namespace lstm::cpu
