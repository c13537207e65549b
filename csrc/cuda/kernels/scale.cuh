// float16 has TF32's 11 bits but not its range, so float32 values become tensor-core operands by
// scales that are powers of two.
#pragma once

#include "cuda/kernels/scalar.cuh"

namespace lstm::cuda {

constexpr bool kScaled = !kSixteenBit;

// Brings `peak` to between 2^14 and 2^15.
struct Scale {
  float up, down;

  INLINE explicit Scale(float peak) {
    const u32 exponent = bits_of(larger(peak, 0x1p-100f)) >> 23;
    up = kScaled ? float_of((268 - exponent) << 23) : 1;
    down = kScaled ? float_of((exponent - 14) << 23) : 1;
  }
};

// Infinities are left out, so that they do not flush their finite neighbours to zero.
INLINE float raise_peak(float peak, float value) {
  return magnitude(value) < 0x1.fffffep127f ? larger(peak, magnitude(value)) : peak;
}

// Over aligned groups of lanes.
template <int Lanes>
INLINE float peak_of_lanes(float peak) {
  UNROLL for (int distance = 1; distance < Lanes; distance *= 2) {
    peak = larger(peak, float_of(shuffle(bits_of(peak), lane_index() ^ distance)));
  }
  return peak;
}

}  // namespace lstm::cuda
