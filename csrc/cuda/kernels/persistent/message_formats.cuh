// The formats of messages in a grid's exchange buffer. Each 64 bits of a Message carry a one-bit
// tag, which is bit kMark of what marks() returns for them.
#pragma once

#include "cuda/kernels/persistent/operand.cuh"
#include "cuda/kernels/primitives/tags.cuh"

namespace lstm::cuda {

INLINE u64 join(u32 low, u32 high) { return low | u64(high) << 32; }

// Four 16-bit values of a Tile. The tag is the parity of their four last bits, so that it can be
// set by flipping the last bit of the smallest value.
struct OperandFormat {
  using Message = Pack<u64, 1>;
  static constexpr u32 kMark = 1;

  static INLINE u32 marks(u64 bits) {
    const u32 pair = u32(bits) ^ u32(bits >> 32);
    return pair ^ pair >> 16;
  }
  static INLINE Message encode(u64 bits, int step) {
    u32 least = ~0u;  // the smallest magnitude in the high bits, and its position in the low
    UNROLL for (int at = kParts == 2 ? 32 : 0; at < 64; at += 16) {
      const u32 key = u32(bits >> at) << 17 | at;
      least = key < least ? key : least;
    }
    return {{bits ^ u64((marks(bits) ^ tag_of(step)) & 1) << least % 64}};
  }

  // An unbounded 16-bit h can carry a large h0 along unrounded, where a last bit is a large error.
  // If all four values are 2 or more, a second message names the step and the bit that was flipped.
  static constexpr bool kCorrects = kSixteenBit && !kBoundedH;

  static INLINE bool has_correction(u64 bits) {
    constexpr u32 kAtLeastTwo = 0x40004000;
    return kCorrects && (u32(bits) & u32(bits >> 32) & kAtLeastTwo) == kAtLeastTwo;
  }
  static INLINE Message correction(u64 changed, int step) {
    return {{join(step + 1, u32(changed) | u32(changed >> 32) << 1)}};
  }
  static INLINE bool is_for(const Message& correction, int step) {
    return u32(correction[0]) == u32(step + 1);
  }
  static INLINE u64 corrected(u64 bits, const Message& correction) {
    const u32 changed = correction[0] >> 32;
    return bits ^ join(changed & 0x10001, changed >> 1 & 0x10001);
  }
};

// Four partial sums in the tensors' own type, where the tag takes a last bit.
struct PlainFormat {
  using Message = Pack<u64, kSixteenBit ? 1 : 2>;
  static constexpr u32 kMark = 1;

  static INLINE u32 marks(u64 bits) { return bits; }
  static INLINE Message encode(const Quad& sums, int step) {
    Message message;
    UNROLL for (int i = 0; !kSixteenBit && i < 2; ++i) {
      message[i] = join(bits_of(sums[2 * i]), bits_of(sums[2 * i + 1]));
    }
    if (kSixteenBit) {
      message[0] =
          join(narrow_pair(spare_last_bit(sums[0]), sums[1]), narrow_pair(sums[2], sums[3]));
    }
    return with_tags(message, step);
  }
  static INLINE void add(Quad& sums, const Message& message) {
    UNROLL for (int i = 0; i < 4; ++i) {
      sums[i] += kSixteenBit ? widen(u16((message[0] & ~1ull) >> 16 * i))
                             : float_of(message[i / 2] >> 32 * (i % 2));
    }
  }

 private:
  // Rounds to one bit fewer than the type has. Just dropping that bit would bias the sums.
  static INLINE float spare_last_bit(float value) {
    constexpr u32 kLastBit = kDtype == Dtype::kBfloat16 ? 1 << 16 : 1 << 13;
    const u32 bits = bits_of(value), half = kLastBit - 1 + (bits / (2 * kLastBit) & 1);
    return value == value ? float_of((bits + half) & ~(2 * kLastBit - 1)) : value;
  }
};

// Four float32 partial sums as float16, with TF32's 11 bits. They are scaled to below 2^-7, which
// frees two exponent bits in each: seven hold the scale, an odd power of two, and one the tag.
struct ScaledFormat {
  using Message = Pack<u64, 1>;
  static constexpr u32 kMark = 1 << 13;

  static INLINE u32 marks(u64 bits) { return bits >> 32; }
  static INLINE Message encode(const Quad& sums, int step) {
    // Unlike a maximum, this passes a NaN on. The scale is then infinite.
    const float bound =
        magnitude(sums[0]) + magnitude(sums[1]) + magnitude(sums[2]) + magnitude(sums[3]);
    const u32 exponent = bits_of(257 * bound) & kExponent;
    const float up = float_of(kExponent - (exponent | kLastExponentBit));
    const u32 header = exponent | tag_of(step) * kLastExponentBit, spread = header | header >> 12;
    return {{join(merge(kFree, spread, to_half_pair(sums[0] * up, sums[1] * up)),
                  merge(kFree, spread << 2, to_half_pair(sums[2] * up, sums[3] * up)))}};
  }
  static INLINE void add(Quad& sums, const Message& message) {
    const u32 spread = merge(kFree, message[0], u32(message[0] >> 32) >> 2);
    const u32 header = merge(0x78000000, spread, spread << 12);
    const float down = float_of((header & kExponent) | kLastExponentBit);
    const u64 halves = message[0] & ~join(kFree, kFree);
    UNROLL for (int i = 0; i < 4; ++i) sums[i] += from_half(u16(halves >> 16 * i)) * down;
  }

 private:
  static constexpr u32 kFree = 0x60006000, kExponent = 0x7f000000, kLastExponentBit = 1 << 23;

  static INLINE u32 merge(u32 mask, u32 inside, u32 outside) {
    return (inside & mask) | (outside & ~mask);
  }
};

using SumFormat = Choose<kScaled && !kExact, ScaledFormat, PlainFormat>::Type;

}  // namespace lstm::cuda
