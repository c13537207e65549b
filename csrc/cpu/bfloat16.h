// bfloat16 operands packed two to a float, for processors that multiply such pairs at twice the
// float32 rate. Sums stay float32.
#pragma once

#include "cpu/storage.h"
#include "system.h"

namespace lstm::cpu::INSTRUCTION_SET {

#ifdef __AVX512F__
template <class Real>
constexpr bool kMayPair = std::is_same_v<Real, float>;

// Intel's processors have the instruction too, but run it no faster than float32.
inline bool multiplies_pairs(Dtype dtype) {
  return dtype == Dtype::kBfloat16 && system::cpu().avx512_bf16 && system::cpu().amd;
}

INLINE Floats add_pair_products(Floats sum, Floats a, Floats b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
template <class Real>
constexpr bool kMayPair = false;

inline bool multiplies_pairs(Dtype) { return false; }
#endif

// Pairs each element of a row with the next one, or with zero.
inline void pair_neighbours(Floats* to, const float* from, i64 count) {
  for (i64 i = 0; i < count; i += kLanes<float>) {
    const Floats values = load_bytes<Floats>(from + i, (count - i) * sizeof(float));
    store<float>({to, Dtype::kBfloat16}, i, kLanes<float>, values);
  }
}

// Pairs each element of a row with the one below it. A null row stands for zeros.
inline void pair_rows(Floats* to, Array upper, Array lower, i64 count) {
  for (i64 i = 0; i < count; i += kLanes<float>) {
    const auto bits = [&](Array row) {
      const Floats values = row ? load<float>(row, i, count - i) : Floats{};
      return __builtin_convertvector(narrow(values, Dtype::kBfloat16), Words);
    };
    *to++ = (Floats)(bits(upper) | bits(lower) << 16);
  }
}

}  // namespace lstm::cpu::INSTRUCTION_SET
