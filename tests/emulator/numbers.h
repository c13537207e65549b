// Number formats, without headers so that kernels compile quickly.
#pragma once

namespace emulator {

inline float float_of(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned bits_of(float value) { return __builtin_bit_cast(unsigned, value); }

inline float from_half(unsigned short bits) {
  const unsigned magnitude = bits & 0x7fff, sign = (bits & 0x8000u) << 16;
  if (magnitude >= 0x7c00) return float_of(sign | 0x7f800000 | magnitude << 13);
  return float_of(sign | magnitude << 13) * 0x1p112f;
}
inline unsigned short to_half(float value) {
  return __builtin_bit_cast(unsigned short, _Float16(value));
}

inline unsigned to_bfloat(float value) {
  const unsigned bits = bits_of(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float to_tf32(float value) {
  return value != value ? value : float_of((bits_of(value) + 0x1000) & ~0x1fffu);
}

inline float round_toward_zero(double value) {
  const float nearest = value;
  return __builtin_fabs(nearest) > __builtin_fabs(value) ? float_of(bits_of(nearest) - 1) : nearest;
}

// An approximate instruction that the PTX ISA allows to be off by `ulps`. Its errors lean toward
// zero, so that they add up along a sequence, by about as much as an H100's do.
inline float approximate(double exact, int ulps) {
  const float result = exact * (1 - ulps * 0x1p-26);
  return __builtin_fabsf(result) < 0x1p-126f ? 0 : result;
}

}  // namespace emulator
