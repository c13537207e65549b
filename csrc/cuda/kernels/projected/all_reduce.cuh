// A step of a projected layer ends with a partial h, or dh, in every block, and the next begins
// with the sum in every block. That all-reduce takes two exchanges: each four values of each row
// have an owner thread, which adds up their parts, does the loads, stores and options of h, and
// sends the result to all.
//
// The two exchanges alternate, and each needs every block. So a block that writes a slot again has
// heard from every block since that block last read it.
#pragma once

#include "cuda/kernels/persistent/gemm.cuh"
#include "cuda/kernels/persistent/transport.cuh"

namespace lstm::cuda {

constexpr int kOutput = OUTPUT, kPaddedOutput = round_up(kOutput, kChunkK);
constexpr int kRowQuads = kPaddedOutput / 4, kQuads = kRows * kRowQuads;
// The quads that a block owns, rounded up to whole 32-byte sectors of messages.
constexpr int kOwnedQuads = round_up(ceil_div(kQuads, kBlocks), 4);
// How many neighbouring lanes split the senders of one quad between them.
constexpr int kOwnerLanes = OWNER_LANES;

static_assert(kExchange == Exchange::kGrid && !kHasProducers && kRows % 8 == 0 && kWarps == 8);
static_assert(kOwnedQuads * kOwnerLanes <= kConsumers && kWarp % kOwnerLanes == 0);

using OutputColumns = Columns<4, 1, kOutput>;

// The quad that a thread helps to reduce. The first of its lanes owns it.
struct Ownership {
  u32 share, place;  // its index among the block's quads, and among all

  INLINE explicit Ownership(const CtaGroup& group)
      : share(consumer_map().index / kOwnerLanes), place(group.rank * kOwnedQuads + share) {}

  static INLINE u32 lane() { return consumer_map().index % kOwnerLanes; }
  INLINE bool helps() const { return share < kOwnedQuads && place < kQuads; }
  INLINE bool owns() const { return helps() && lane() == 0; }
  INLINE int row() const { return place / kRowQuads; }
  INLINE int column() const { return place % kRowQuads * 4; }
};

class AllReduce {
 public:
  INLINE AllReduce(const CtaGroup& group, const Ownership& owner)
      : group_(group), owner_(owner), buffer_(group.launch) {}

  INLINE void send_part(int step, int row, int column, const Quad& part) const {
    const u32 place = row * kRowQuads + u32(column) / 4;
    const u32 index =
        (place / kOwnedQuads * kBlocks + group_.rank) * kOwnedQuads + place % kOwnedQuads;
    buffer_.send(step, index, Format::encode(part, step));
  }

  // Called by every thread. Returns the reduced quad to its owner.
  INLINE Quad add_parts(int step) const {
    Quad sum{};
    const auto index_of = [&](int i) {
      const int sender = i * kOwnerLanes + Ownership::lane();
      const int index = (group_.rank * kBlocks + sender) * kOwnedQuads + owner_.share;
      assume(index >= 0);
      return kBlocks % kOwnerLanes == 0 || sender < kBlocks ? index : -1;
    };
    if (owner_.helps()) {
      buffer_.receive<Message, ceil_div(kBlocks, kOwnerLanes)>(
          step, index_of, [&](int, const Message& part) { Format::add(sum, part); });
    }
    UNROLL for (int distance = 1; distance < kOwnerLanes; distance *= 2) {
      UNROLL for (int v = 0; v < 4; ++v) {
        sum[v] += float_of(shuffle(bits_of(sum[v]), lane_index() ^ distance));
      }
    }
    return sum;
  }

  INLINE void send_whole(int step, const Quad& whole) const {
    if (owner_.owns()) buffer_.send(step, kAllParts + owner_.place, Format::encode(whole, step));
  }

  // Called by every thread, before a barrier. Each warp receives one row of each tile.
  template <int Chunks>
  INLINE void receive_wholes(int step, ScaledTile<Chunks, Chunks>& operand) const {
    constexpr int kLoads = ceil_div(kRowQuads, kWarp);
    constexpr int kAtOnce = kTiles * kLoads * sizeof(Message) <= 128 ? kTiles : 1;
    const u32 warp = consumer_map().index / kWarp, lane = consumer_map().index % kWarp;
    const auto exists = [&](int load) {
      return load < kRowQuads / kWarp || int(lane) < kRowQuads % kWarp;
    };
    NO_UNROLL for (int first = 0; first < kTiles; first += kAtOnce) {
      const auto row = [&](int n) { return (first + n) * kWarps + warp; };
      const auto index_of = [&](int i) {
        const int index = kAllParts + row(i / kLoads) * kRowQuads + i % kLoads * kWarp + lane;
        assume(index >= 0);
        return exists(i % kLoads) ? index : -1;
      };
      Quad wholes[kAtOnce][kLoads] = {};
      buffer_.receive<Message, kAtOnce * kLoads>(
          step, index_of, [&](int i, const Message& message) {
            Format::add(wholes[i / kLoads][i % kLoads], message);
          });
      UNROLL for (int n = 0; n < kAtOnce; ++n) {
        const Scale scale = scale_of(wholes[n]);
        UNROLL for (int i = 0; i < kLoads; ++i) {
          if (exists(i))
            put_values(operand.tile.words, row(n), 4 * (i * kWarp + lane), wholes[n][i], scale.up);
        }
        if (kScaled && lane == 0) operand.down_of(0, row(n)) = scale.down;
      }
    }
  }

 private:
  // A 16-bit type's own format would round each of many parts as coarsely as their sum.
  using Format = Choose<kExact, PlainFormat, ScaledFormat>::Type;
  using Message = Format::Message;
  static constexpr int kAllParts =
      kBlocks * kBlocks * kOwnedQuads;  // the reduced quads lie after them

  // Unlike an LSTM's own h, a projected one may be of any size.
  template <int Loads>
  static INLINE Scale scale_of(const Quad (&row)[Loads]) {
    float peak = 0;
    UNROLL for (int i = 0; i < 4 * Loads; ++i) peak = raise_peak(peak, row[i / 4][i % 4]);
    return Scale(kScaled ? peak_of_lanes<kWarp>(peak) : 1);
  }

  const CtaGroup& group_;
  const Ownership& owner_;
  const ExchangeBuffer<Format, kAllParts + kQuads> buffer_;
};

// Four of the block's columns of W_hr, from `unit` on.
INLINE Quad projection_quad(const CtaGroup& group, int row, int unit) {
  Fetched<Scalar, 4, kHidden> values{};
  if (row < kOutput && unit < kUnits)
    values.fetch(elements(group.d.weights.hr) + row * kHidden, group.rank * kUnits + unit);
  return {{values[0], values[1], values[2], values[3]}};
}

}  // namespace lstm::cuda
