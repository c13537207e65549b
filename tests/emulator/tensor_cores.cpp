// mma, which completes at once, and wgmma, which completes only when it is waited for.
#include "machine.h"
#include "numbers.h"

namespace emulator {
namespace {

constexpr int kCoreBytes = 128;  // a core matrix: 8 rows of 8 values

// One warp's 16 x 16 by 16 x 8 GEMM, with K first in both.
struct TileGemm {
  Operand operand;
  double left[16][16], right[16][8];

  // A word is two values, or one TF32 value and a zero.
  template <int Width>
  void put(double (&to)[16][Width], int k, int index, u32 word) const {
    const bool half = operand == Operand::kHalf, whole = operand == Operand::kTf32;
    to[k][index] = whole  ? float_of(word & ~0x1fffu)
                   : half ? from_half(word)
                          : float_of(word << 16);
    to[k + 1][index] = whole ? 0 : half ? from_half(word >> 16) : float_of(word & ~0xffffu);
  }
  void put_fragment(int lane, const u32* a) {
    for (int i = 0; i < 4; ++i) put(left, lane % 4 * 2 + i / 2 * 8, lane / 4 + i % 2 * 8, a[i]);
  }
  template <int Width>
  void put_core(double (&to)[16][Width], int k, int first, const char* core) const {
    const u32* const words = reinterpret_cast<const u32*>(core);
    for (int i = 0; i < 32; ++i) put(to, k + i % 4 * 2, first + i / 4, words[i]);
  }

  // d_of(lane) gives its four sums.
  template <class Sums>
  void finish(bool add, const Sums& d_of) const {
    for (int row = 0; row < 16; ++row) {
      double sums[8] = {};
      for (int k = 0; k < 16; ++k) {
        for (int column = 0; column < 8; ++column) sums[column] += left[k][row] * right[k][column];
      }
      for (int column = 0; column < 8; ++column) {
        float& d = d_of(row % 8 * 4 + column / 2)[row / 8 * 2 + column % 2];
        d = round_toward_zero(sums[column] + (add ? d : 0));  // as tensor cores do
      }
    }
  }
};

// Core matrix `group` along the rows and `half` along K, of an operand without swizzling.
const char* core_of(u64 descriptor, int group, int half) {
  const auto field = [&](int shift) { return (descriptor >> shift & 0x3fff) * 16; };
  const size_t offset = field(0) + half * field(16) + group * field(32);
  if (descriptor & ~0x3fff3fff3fffull || !current->block->holds(offset, kCoreBytes))
    fail("a bad matrix descriptor");
  return current->block->bytes() + offset;
}

int first_group() { return current->place.thread / 32 % 4 * 2; }

size_t digest_of(const GroupGemm& gemm) {
  size_t digest = 0;
  const auto add = [&](u64 descriptor, int first, int groups) {
    for (int i = 0; i < 2 * groups; ++i)
      digest =
          digest * 31 + emulator::digest_of(core_of(descriptor, first + i / 2, i % 2), kCoreBytes);
  };
  add(gemm.b_descriptor, 0, gemm.tiles);
  if (!gemm.a) add(gemm.a_descriptor, first_group(), 2);
  return digest;
}

void complete(size_t index) {
  Fibre** const lanes = current->warp->lanes;
  const auto& [gemm, group, digest] = lanes[0]->gemms[index];
  if (digest_of(gemm) != digest) fail("an operand of wgmma changed under it");
  TileGemm tile;
  tile.operand = gemm.operand;
  for (int lane = 0; gemm.a && lane < 32; ++lane)
    tile.put_fragment(lane, lanes[lane]->gemms.at(index).gemm.a);
  for (int i = 0; !gemm.a && i < 4; ++i) {
    tile.put_core(tile.left, i % 2 * 8, i / 2 * 8,
                  core_of(gemm.a_descriptor, first_group() + i / 2, i % 2));
  }
  for (int n = 0; n < gemm.tiles; ++n) {
    for (int half = 0; half < 2; ++half)
      tile.put_core(tile.right, half * 8, 0, core_of(gemm.b_descriptor, n, half));
    tile.finish(gemm.add, [&](int lane) { return lanes[lane]->gemms[index].gemm.d + 4 * n; });
  }
}

}  // namespace

void mma(Operand operand, float* d, const u32* a, u32 b0, u32 b1) {
  current->a = a;
  current->d = d;
  current->b[0] = b0;
  current->b[1] = b1;
  if (!arrive(current->warp->barrier)) return;
  Fibre** const lanes = current->warp->lanes;
  TileGemm tile;
  tile.operand = operand;
  for (int lane = 0; lane < 32; ++lane) {
    tile.put_fragment(lane, lanes[lane]->a);
    for (int i = 0; i < 2; ++i)
      tile.put(tile.right, lane % 4 * 2 + i * 8, lane / 4, lanes[lane]->b[i]);
  }
  tile.finish(true, [&](int lane) { return lanes[lane]->d; });
}

void mma_double(double* d, double a, double b) {
  current->double_a = a;
  current->double_b = b;
  current->double_d = d;
  if (!arrive(current->warp->barrier)) return;
  Fibre** const lanes = current->warp->lanes;
  for (int row = 0; row < 8; ++row) {
    for (int column = 0; column < 8; ++column) {
      double& sum = lanes[row * 4 + column / 2]->double_d[column % 2];
      for (int k = 0; k < 4; ++k)
        sum += lanes[row * 4 + k]->double_a * lanes[column * 4 + k]->double_b;
    }
  }
}

void wgmma_fence() { current->fenced = true; }
void wgmma_commit() { ++current->committed_groups; }

void wgmma(const GroupGemm& gemm) {
  if (!current->fenced) fail("wgmma without a fence");
  const bool first_lane = current->place.thread % 32 == 0;
  current->gemms.push_back({gemm, current->committed_groups, first_lane ? digest_of(gemm) : 0});
}

void wgmma_wait(int pending) {
  current->fenced = false;
  if (arrive(current->warp->barrier)) {
    yield();
    size_t done = 0;
    for (const PendingGemm& gemm : current->gemms) {
      if (gemm.group < current->committed_groups - pending) complete(done++);
    }
    for (Fibre* lane : current->warp->lanes)
      lane->gemms.erase(lane->gemms.begin(), lane->gemms.begin() + done);
  }
  arrive(current->warp->barrier);
}

}  // namespace emulator
