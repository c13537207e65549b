// int8 operands packed four to a float. Their products are summed exactly, as integers, so every
// instruction set gives the same sums.
#pragma once

#include "cpu/storage.h"

namespace lstm::cpu::INSTRUCTION_SET {

using Integers = VectorOf<int32_t, kLanes<float>>::Type;

// A row of an int8 matrix is this many words of codes in [-127, 127], and then its float scale.
constexpr i64 code_words(i64 columns) { return ceil_div(columns, 4); }

#if defined(__AVX512F__) || (defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 12))
constexpr bool kMayUseVnni = true;

// `four` holds unsigned codes.
INLINE Floats add_vnni_products(Floats sum, float four, Floats codes) {
#ifdef __AVX512F__
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_ps(four)), "v"(codes));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(_mm256_set1_ps(four)), "x"(codes));
#endif
  return sum;
}
#else
constexpr bool kMayUseVnni = false;
#endif

// `four` holds signed codes. Two products of such a code and a weight's cannot overflow 16 bits.
INLINE Floats add_byte_products(Floats sum, float four, Floats codes) {
#if defined(__AVX512F__)
  const __m512i a = (__m512i)_mm512_set1_ps(four), b = (__m512i)codes;
  const __m512i flipped = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), __m512i{}, b);
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(a), flipped);
  return (Floats)((Words)sum + (Words)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  const __m256i a = (__m256i)_mm256_set1_ps(four);
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8((__m256i)codes, a));
  return (Floats)((Words)sum + (Words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
  using Shorts = VectorOf<int16_t, 2 * kLanes<float>>::Type;
  const Shorts a = (Shorts)Floats{four, four, four, four}, b = (Shorts)codes;
  const Integers pairs = (Integers)((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
  return (Floats)((Words)sum + (Words)((pairs << 16 >> 16) + (pairs >> 16)));
#endif
}

// A value of the row is scale * (code - zero).
struct RowScale {
  float scale;
  int zero;
};

// Spreads the 256 codes over the row's range, with one of them at zero. A row with a NaN or an
// infinity gets a scale of NaN.
inline RowScale quantize_row(Floats* to, const float* from, i64 count, bool is_unsigned) {
  using Codes = VectorOf<uint8_t, kLanes<float>>::Type;
  constexpr float kRounder = 3 << 22;  // adding this leaves the nearest integer in the low bits
  const auto least = [](Floats a, Floats b) { return a < b ? a : b; };
  const auto most = [](Floats a, Floats b) { return a > b ? a : b; };
  const auto values = [&](i64 i) { return load_bytes<Floats>(from + i, (count - i) * 4); };
  Floats low{}, high{}, nan_or_zero{};
  for (i64 i = 0; i < count; i += kLanes<float>) {
    const Floats x = values(i);
    low = least(low, x);
    high = most(high, x);
    nan_or_zero += x - x;
  }
  const float below = -Simd<float>::reduce(low, least), above = Simd<float>::reduce(high, most);
  const float scale = below * (1.f / 255) + above * (1.f / 255) + Simd<float>::sum(nan_or_zero);
  const bool has_range = scale >= std::numeric_limits<float>::min();
  const float inverse = has_range ? 1 / scale : 0;
  const int zero = has_range ? int(below * inverse + 0.5f) : 0, shift = is_unsigned ? 0 : 128;
  for (i64 i = 0; i < count; i += kLanes<float>) {
    const Floats code =
        least(most(values(i) * inverse, Floats{} - float(zero)), Floats{} + float(255 - zero));
    const Codes codes =
        __builtin_convertvector((Integers)(code + kRounder) + (zero - shift), Codes);
    std::memcpy(reinterpret_cast<char*>(to) + i, &codes, sizeof(codes));
  }
  return {scale, zero - shift};
}

// For one vector of a product's columns.
struct ColumnScales {
  Floats scales;
  Words code_sums;

  INLINE Floats real(Floats sums, RowScale row) const {
    const Integers centered = (Integers)((Words)sums - code_sums * uint32_t(row.zero));
    return __builtin_convertvector(centered, Floats) * (scales * row.scale);
  }
};

}  // namespace lstm::cpu::INSTRUCTION_SET
