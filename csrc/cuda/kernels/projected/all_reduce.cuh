// A step of a projected layer ends with a partial h, or dh, in every block, and the next begins
// with the whole in every block. That takes two exchanges: each quad of each row has an owner, who
// adds up its parts, does whatever belongs to h, and sends the result to all.
//
// The two exchanges alternate, and each needs every block. So whoever writes a slot again has heard
// from every block since that block last read it.
#pragma once

#include "cuda/kernels/resident/product.cuh"
#include "cuda/kernels/resident/transport.cuh"

namespace lstm::cuda {

constexpr int kOutput = OUTPUT, kPaddedOutput = round_up(kOutput, kChunkDepth);
constexpr int kRowQuads = kPaddedOutput / 4, kQuads = kRows * kRowQuads;
// Whole sectors of messages, for each block.
constexpr int kOwnedQuads = round_up(ceil_div(kQuads, kBlocks), 4);
// Neighbouring lanes that share the senders of one quad.
constexpr int kOwnerLanes = OWNER_LANES;

static_assert(kExchange == Exchange::kGrid && !kHelped && kRows % 8 == 0 && kWarps == 8);
static_assert(kOwnedQuads * kOwnerLanes <= kWorkers && kWarp % kOwnerLanes == 0);

using OutputColumns = Columns<4, 1, kOutput>;

// The quad that a worker helps to add up. The first of its lanes owns it.
struct Ownership {
  u32 share, place;  // among the block's quads; among all

  INLINE explicit Ownership(const Team& team)
      : share(worker_seat().index / kOwnerLanes), place(team.rank * kOwnedQuads + share) {}

  static INLINE u32 lane() { return worker_seat().index % kOwnerLanes; }
  INLINE bool helps() const { return share < kOwnedQuads && place < kQuads; }
  INLINE bool owns() const { return helps() && lane() == 0; }
  INLINE int row() const { return place / kRowQuads; }
  INLINE int column() const { return place % kRowQuads * 4; }
};

class AllReduce {
 public:
  INLINE AllReduce(const Team& team, const Ownership& owner)
      : team_(team), owner_(owner), wire_(team.launch) {}

  INLINE void send_part(int step, int row, int column, const Quad& part) const {
    const u32 place = row * kRowQuads + u32(column) / 4;
    const u32 index =
        (place / kOwnedQuads * kBlocks + team_.rank) * kOwnedQuads + place % kOwnedQuads;
    wire_.send(step, index, Format::encode(part, step));
  }

  // Called by every worker. It gives an owner its quad.
  INLINE Quad add_parts(int step) const {
    Quad sum{};
    const auto index_of = [&](int i) {
      const int sender = i * kOwnerLanes + Ownership::lane();
      const int index = (team_.rank * kBlocks + sender) * kOwnedQuads + owner_.share;
      assume(index >= 0);
      return kBlocks % kOwnerLanes == 0 || sender < kBlocks ? index : -1;
    };
    if (owner_.helps()) {
      wire_.receive<Message, ceil_div(kBlocks, kOwnerLanes)>(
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
    if (owner_.owns()) wire_.send(step, kAllParts + owner_.place, Format::encode(whole, step));
  }

  // Called by every worker, before a barrier. Each warp takes one row of each tile.
  template <int Chunks>
  INLINE void receive_wholes(int step, ScaledTile<Chunks, Chunks>& operand) const {
    constexpr int kLoads = ceil_div(kRowQuads, kWarp);
    constexpr int kAtOnce = kTiles * kLoads * sizeof(Message) <= 128 ? kTiles : 1;
    const u32 warp = worker_seat().index / kWarp, lane = worker_seat().index % kWarp;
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
      wire_.receive<Message, kAtOnce * kLoads>(step, index_of, [&](int i, const Message& message) {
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
  static constexpr int kAllParts = kBlocks * kBlocks * kOwnedQuads;  // the wholes lie after them

  // Unlike an LSTM's own h, a projected one may be of any size.
  template <int Loads>
  static INLINE Scale scale_of(const Quad (&row)[Loads]) {
    float peak = 0;
    UNROLL for (int i = 0; i < 4 * Loads; ++i) peak = raise_peak(peak, row[i / 4][i % 4]);
    return Scale(kScaled ? peak_of_lanes<kWarp>(peak) : 1);
  }

  const Team& team_;
  const Ownership& owner_;
  const Wire<Format, kAllParts + kQuads> wire_;
};

// Four of the block's columns of W_hr, from `unit` on.
INLINE Quad projection_quad(const Team& team, int row, int unit) {
  Fetched<Scalar, 4, kHidden> values{};
  if (row < kOutput && unit < kUnits)
    values.fetch(elements(team.d.weights.hr) + row * kHidden, team.rank * kUnits + unit);
  return {{values[0], values[1], values[2], values[3]}};
}

}  // namespace lstm::cuda
