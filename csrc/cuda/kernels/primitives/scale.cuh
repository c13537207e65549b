// How float32 is fitted into 16-bit tensor-core operands, from sm_80 on. float16 has TF32's 11 bits
// but not its range, so values are scaled by powers of two.
#pragma once

#include "cuda/kernels/primitives/scalar.cuh"

namespace lstm::cuda {

constexpr bool kScaled = !kSixteenBit;

// The power of two that brings `peak` to between 2^14 and 2^15, and its inverse.
struct Scale {
  float up, down;

  INLINE explicit Scale(float peak) {
    const u32 exponent = bits_of(larger(peak, 0x1p-100f)) & 0xff << 23;
    up = kScaled ? float_of((268u << 23) - exponent) : 1;
    down = kScaled ? float_of(exponent - (14 << 23)) : 1;
  }
};

INLINE bool is_finite(float value) { return magnitude(value) <= 0x1.fffffep127f; }

// Infinities are left out, so that they do not flush their finite neighbours to zero.
INLINE float raise_peak(float peak, float value) {
  return is_finite(value) ? larger(peak, magnitude(value)) : peak;
}

// The maximum over aligned groups of lanes. Peaks are not negative, so they compare as integers.
template <int Lanes>
INLINE float peak_of_lanes(float peak) {
  if constexpr (Lanes == kWarp) {
    return float_of(largest_in_warp(bits_of(peak)));
  } else if constexpr (Lanes == kWarp / 2) {
    const bool low = lane_index() < Lanes;
    const float first = peak_of_lanes<kWarp>(low ? peak : 0);
    const float second = peak_of_lanes<kWarp>(low ? 0 : peak);
    return low ? first : second;
  } else {
    UNROLL for (int distance = 1; distance < Lanes; distance *= 2) {
      peak = larger(peak, float_of(shuffle(bits_of(peak), lane_index() ^ distance)));
    }
    return peak;
  }
}

}  // namespace lstm::cuda
