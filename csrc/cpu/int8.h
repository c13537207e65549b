// int8 operands packed four to a float. Their products are summed exactly, as integers, so every
// instruction set gives the same sums.
#pragma once

#include <algorithm>

#include "cpu/storage.h"

namespace lstm::cpu::INSTRUCTION_SET {

using Integers = VectorOf<int32_t, kLanes<float>>::Type;

// A row of an int8 matrix is this many words of codes in [-127, 127], and then its float scale.
constexpr i64 code_words(i64 columns) { return ceil_div(columns, 4); }

// Adds to each lane the dot product of four codes of a row with the lane's four of the weights, in
// one instruction: VNNI's, which takes the row's codes unsigned, or NEON's.
#if defined(__AVX512F__) || (defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 12))
constexpr bool kMayUseDot = true, kDotIsUnsigned = true;

INLINE Floats add_dot_products(Floats sum, Floats row, Floats weights) {
#ifdef __AVX512F__
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(row), "v"(weights));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(row), "x"(weights));
#endif
  return sum;
}
#elif defined(__aarch64__)
constexpr bool kMayUseDot = true, kDotIsUnsigned = false;

INLINE Floats add_dot_products(Floats sum, Floats row, Floats weights) {
  asm(
#ifndef __ARM_FEATURE_DOTPROD
      ".arch armv8.2-a+dotprod\n"  // GNU as refuses the extension on plain Armv8
#endif
      "sdot %0.4s, %1.16b, %2.16b"
      : "+w"(sum)
      : "w"(row), "w"(weights));
  return sum;
}
#else
constexpr bool kMayUseDot = false, kDotIsUnsigned = false;
#endif

// The same sums without such an instruction.
#ifdef __AVX2__
// vpmaddubsw adds two unsigned by signed products in 16 bits, which is exact for unsigned values up
// to 128. So a row's codes are split into magnitudes and sign masks, and a negative code a
// multiplies ~w = -w - 1. That gives a * w - |a|, and RowScale::offset makes up the difference.
// Negating w would need no offset, but vpsignb competes with the multiplications for their ports.
constexpr bool kSplitsSigns = true;

INLINE Floats add_byte_products(Floats sum, Floats magnitudes, Floats signs,
                                const Floats& weights) {
#ifdef __AVX512F__
  const Words flipped = (Words)weights ^ (Words)signs;
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)magnitudes, (__m512i)flipped);
  sum = (Floats)((Words)sum + (Words)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
  asm volatile("" : "+v"(sum));  // or compilers start all of a tile's products at once, and spill
  return sum;
#else
  // The tile leaves one register free. Compilers would overlap these, or keep the weights, and
  // spill.
  Floats product;
  asm volatile(
      "vpxor %2, %3, %1\n\tvpmaddubsw %1, %4, %1\n\tvpmaddwd %1, %5, %1\n\tvpaddd %1, %0, %0"
      : "+x"(sum), "=&x"(product)
      : "m"(weights), "x"(signs), "x"(magnitudes), "x"(_mm256_set1_epi16(1)));
  return sum;
#endif
}
#else
constexpr bool kSplitsSigns = false;

// Two products of signed codes cannot overflow 16 bits.
INLINE Floats add_byte_products(Floats sum, Floats row, Floats, Floats weights) {
  using Shorts = VectorOf<int16_t, 2 * kLanes<float>>::Type;
  const Shorts a = (Shorts)row, b = (Shorts)weights;
  const Integers pairs = (Integers)((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
  return (Floats)((Words)sum + (Words)((pairs << 16 >> 16) + (pairs >> 16)));
}
#endif

// A value of the row is scale * (code - zero). `offset` is added to each of its integer sums.
struct RowScale {
  float scale;
  int zero, offset;
};

// Writes the low byte of each lane. With `split`, each four are followed by their second bytes.
INLINE void store_codes(char* to, Integers codes, bool split) {
#ifdef __AVX2__
  const __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 0, 0, 0, 0, 0, 0, 0, 0);
  UNROLL for (int part = 0; part < kLanes<float> / 4; ++part) {
    __m128i four;
    std::memcpy(&four, reinterpret_cast<const char*>(&codes) + 16 * part, 16);
    four = _mm_shuffle_epi8(four, order);
    split ? std::memcpy(to + 8 * part, &four, 8) : std::memcpy(to + 4 * part, &four, 4);
  }
#else
  const auto bytes = __builtin_convertvector(codes, VectorOf<uint8_t, kLanes<float>>::Type);
  std::memcpy(to, &bytes, sizeof(bytes));
#endif
}

// Spreads the 256 codes over the row's range, with one of them at zero, in the form that the dot
// instruction or add_byte_products takes. An infinity counts as the largest float, so it saturates
// the gates. A row with a NaN gets a scale of NaN.
inline RowScale quantize_row(Floats* to, const float* from, i64 count, bool for_dot) {
  constexpr float kRounder = 3 << 22;  // adding this leaves the nearest integer in the low bits
  constexpr float kLargest = std::numeric_limits<float>::max();
  const auto lower = [](Floats a, Floats b) { return a < b ? a : b; };
  const auto higher = [](Floats a, Floats b) { return a > b ? a : b; };
  const auto values = [&](i64 i) { return load_bytes<Floats>(from + i, (count - i) * 4); };
  Floats low{}, high{};
  Integers is_nan{};
  for (i64 i = 0; i < count; i += kLanes<float>) {
    const Floats x = values(i);
    low = lower(low, x);
    high = higher(high, x);
    is_nan |= x != x;
  }
  const float below = std::min(-Simd<float>::reduce(low, lower), kLargest);
  const float above = std::min(Simd<float>::reduce(high, higher), kLargest);
  const float nan_or_zero = Simd<float>::sum((Floats)is_nan);  // a lane of all ones is a NaN
  const float scale = below * (1.f / 255) + above * (1.f / 255) + nan_or_zero;
  const bool has_range = scale >= std::numeric_limits<float>::min();
  const float inverse = has_range ? 1 / scale : 0;
  const int zero = has_range ? int(below * inverse + 0.5f) : 0;
  const int shift = for_dot && kDotIsUnsigned ? 0 : 128;
  const bool split = !for_dot && kSplitsSigns;
  Integers offsets{};
  for (i64 i = 0; i < count; i += kLanes<float>) {
    const Floats level =
        lower(higher(values(i) * inverse, Floats{} - float(zero)), Floats{} + float(255 - zero));
    Integers codes =
        (Integers)(level + kRounder) - (Integers)(Floats{} + kRounder) + (zero - shift);
    if (split) {
      codes = (Integers)Simd<float>::first_lanes((Floats)codes, count - i);
      const Integers negative = codes < 0, magnitudes = (codes ^ negative) - negative;
      offsets += magnitudes & negative;
      codes = magnitudes | (negative & 0xff00);
    }
    store_codes(reinterpret_cast<char*>(to) + (i << split), codes, split);
  }
  int offset = 0;
  UNROLL for (int lane = 0; lane < kLanes<float>; ++lane) offset += offsets[lane];
  return {scale, zero - shift, offset};
}

// Turns integer sums into real ones, for one vector of a GEMM's columns.
struct ColumnScales {
  Floats scales;
  Words code_sums;

  INLINE Floats real(Floats sums, RowScale row) const {
    const Integers centered =
        (Integers)((Words)sums + uint32_t(row.offset) - code_sums * uint32_t(row.zero));
    return __builtin_convertvector(centered, Floats) * (scales * row.scale);
  }
};

}  // namespace lstm::cpu::INSTRUCTION_SET
