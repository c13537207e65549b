// What the headers shared by the host and the GPU need. NVRTC has no standard library.
#pragma once

#ifdef __CUDACC_RTC__
#define INLINE __device__ __forceinline__
#else
#define INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDACC_RTC__) || defined(__clang__)
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace lstm {

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

INLINE constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }
INLINE constexpr i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE constexpr i64 max(i64 a, i64 b) { return a < b ? b : a; }

}  // namespace lstm
