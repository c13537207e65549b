#include "cuda/queue.h"

#include <algorithm>
#include <climits>

namespace lstm::cuda {
namespace {

constexpr i64 kMostCopyBlocks = 1 << 16;
constexpr i64 kExactProductsPerCycle = 100;  // of cuBLAS, on one multiprocessor

i64 rounds_of(i64 depth, Dtype dtype) {
  return ceil_div(depth * size_of(dtype), Product::kRoundBytes);
}

template <class Jobs>
i64 blocks_of(const Jobs& jobs) {
  i64 blocks = 0;
  for (i64 index = 0; index < jobs.count; ++index) blocks += jobs.list[index].blocks;
  return blocks;
}

// How many columns a lane can move at once.
int lane_columns(const Matrix& to, const Source& source) {
  const Matrix& from = source.matrix;
  const i64 size = size_of(to.first.dtype), most = kAlignment / size;
  const i64 addresses = address_of(to.first.data) | address_of(from.first.data);
  const i64 counts = to.columns | to.stride | from.columns | from.stride | source.step_stride |
                     address_of(source.mask);
  const bool converts = from.first && from.first.dtype != to.first.dtype;
  return !converts && addresses % kAlignment == 0 && counts % most == 0 ? most : 1;
}

Extent extent_of(const Source& source) {
  const Matrix& m = source.matrix;
  if (source.batch >= m.rows) return m;
  const i64 last = (m.rows / source.batch - 1) * source.step_stride + (source.batch - 1) * m.stride;
  return {m.first.data, (last + m.columns) * size_of(m.first.dtype)};
}

}  // namespace

Queue::Queue(const Target& target, void* workspace, i64 workspace_bytes)
    : target_(target),
      rehearsing_(false),
      workspace_(workspace),
      workspace_bytes_(workspace_bytes) {
  preparation_.count = preparation_.chores.count = preparation_.table.count = products_.count = 0;
}

void Queue::clear_way(std::initializer_list<Access> accesses) {
  const auto conflicts = [&](const Access& waiting) {
    return std::any_of(accesses.begin(), accesses.end(), [&](const Access& access) {
      return (access.writes || waiting.writes) && access.extent.overlaps(waiting.extent);
    });
  };
  if (std::any_of(accesses_.begin(), accesses_.end(), conflicts)) flush();
}

void Queue::admit(bool has_room, std::initializer_list<Access> accesses) {
  has_room ? clear_way(accesses) : flush();
  accesses_.insert(accesses_.end(), accesses);
}

Chore& Queue::add_chore(Chore::Kind kind, i64 blocks, std::initializer_list<Access> accesses) {
  Chores& chores = preparation_.chores;
  admit(chores.count < Chores::kCapacity, accesses);
  Chore& chore = chores.list[chores.count++];
  chore.kind = kind;
  chore.blocks = blocks;
  return chore;
}

void Queue::copy(const Matrix& to, const Source& from) {
  if (rehearsing_ || !to.first || !to.rows || !to.columns) return;
  const MatrixCopy copy{from.matrix.first,
                        to.first.data,
                        to.rows,
                        from.batch,
                        int(from.matrix.columns),
                        int(to.columns),
                        {from.step_stride, from.matrix.stride},
                        to.stride,
                        from.lengths,
                        from.mask,
                        from.scale,
                        from.first_step,
                        lane_columns(to, from)};
  const i64 blocks = min(ceil_div(copy.warps(), kChoreWarps), kMostCopyBlocks);
  add_chore(Chore::Kind::kCopy, blocks, {{to, true}, {extent_of(from), false}}).copy = copy;
}

void Queue::zero(void* memory, i64 bytes) {
  if (rehearsing_ || !bytes) return;
  const i64 blocks = ceil_div(bytes, Zero::kBlockBytes);
  add_chore(Chore::Kind::kZero, blocks, {{{memory, bytes}, true}}).zero = {memory, bytes};
}

void Queue::sum(const Matrix& from, Array to, Array also) {
  if (rehearsing_ || !(to || also)) return;
  const i64 blocks = ceil_div(from.columns, Sum::kBlockColumns);
  const auto written = [&](Array array) { return Access{dense(array, 1, from.columns), true}; };
  add_chore(Chore::Kind::kSum, blocks, {{from, false}, written(to), written(also)}).sum = {
      from.first, {to, also}, from.rows, from.columns, from.stride};
}

void Queue::check_permutation(const i64* order, i64* scratch, i64 count) {
  if (rehearsing_) return;
  const Extent written(scratch, count * sizeof(i64));
  add_chore(Chore::Kind::kCheck, 1, {{written, true}}).check = {order, scratch, count};
}

void Queue::write_table(i64* to, const std::vector<i64>& table) {
  TablePiece& piece = preparation_.table;
  for (size_t index = 0; !rehearsing_ && index < table.size(); ++index) {
    if (index == 0 || piece.count == TablePiece::kCapacity ||
        std::abs(table[index] - piece.base) > INT_MAX) {
      admit(piece.count == 0, {{Extent(to + index, (table.size() - index) * sizeof(i64)), true}});
      piece.destination = to + index;
      piece.base = table[index];
    }
    piece.above_base[piece.count++] = table[index] - piece.base;
  }
}

void Queue::pack(const Recurrence& recurrence, const Packing& packing, i64 hh_bytes) {
  if (rehearsing_) return;
  admit(preparation_.count == 0 || (preparation_.count == 1 && packer_ == &recurrence),
        {{{packing.fragments, recurrence.geometry.fragment_bytes}, true},
         {{packing.hh.data, hh_bytes}, false}});
  packer_ = &recurrence;
  preparation_.packings[preparation_.count++] = packing;
}

// Warps share a tile's depth until there are enough of them to fill the GPU.
int Queue::depth_warps(i64 tiles, i64 rounds) const {
  int warps = 1;
  while (warps < kChoreWarps && 2 * warps <= rounds &&
         tiles * warps < kChoreWarps * target_.settings.multiprocessors) {
    warps *= 2;
  }
  return warps;
}

bool Queue::goes_to_cublas(i64 rows, i64 columns, i64 depth, Dtype dtype) const {
  // A warp's instructions, for a round of each dtype and for its tile's start and end.
  const i64 round = size_of(dtype) == 2 ? 480 : size_of(dtype) == 4 ? 260 : 320, fixed = 300;
  const i64 tiles = ceil_div(rows, Product::kTileRows) * ceil_div(columns, Product::kTileColumns);
  const i64 rounds = rounds_of(depth, dtype), warps = depth_warps(tiles, rounds);
  const i64 waves = ceil_div(tiles * warps, kChoreWarps * target_.settings.multiprocessors);
  const i64 cycles = waves * kChoreWarps / 4 * (ceil_div(rounds, warps) * round + fixed);
  // Without tensor cores cuBLAS is not much faster, so somewhat larger products stay here too.
  const Settings& settings = target_.settings;
  const i64 theirs = rows * columns / settings.multiprocessors * depth / kExactProductsPerCycle;
  const i64 allowance = is_exact(dtype) ? min(theirs, 2 * settings.own_product_cycles) : 0;
  return target_.blas && cycles > settings.own_product_cycles + allowance;
}

bool Queue::goes_to_cublas(const Multiplication& product) const {
  return goes_to_cublas(product.c.rows, product.c.columns, product.a.columns,
                        product.a.first.dtype);
}

void Queue::add_product(const Multiplication& product) {
  if (rehearsing_) return;
  const auto& [c, a, b, add] = product;
  admit(products_.count < Products::kCapacity, {{c, true}, {a, false}, {b, false}});
  Product& job = products_.list[products_.count++] = {
      c.first,  a.first.data, b.first.data, c.rows,          c.columns,       a.columns,
      c.stride, a.stride,     b.stride,     a.is_transposed, b.is_transposed, add};
  job.depth_warps = depth_warps(job.tiles(), rounds_of(job.depth, a.first.dtype));
  job.blocks = ceil_div(job.tiles() * job.depth_warps, kChoreWarps);
}

void Queue::call_cublas(const Multiplication& first, const Multiplication* second) {
  if (rehearsing_) {
    workspace_bytes_ = max(workspace_bytes_, Blas::workspace_for(first));
    return;
  }
  for (const Multiplication* product : {&first, second}) {
    if (product) clear_way({{product->c, true}, {product->a, false}, {product->b, false}});
  }
  if (!blas_) {
    blas_.emplace(*target_.blas, target_.stream, workspace_, workspace_bytes_,
                  target_.settings.exact);
  }
  blas_->multiply(first, second);
}

void Queue::multiply(const Multiplication& product) {
  if (!product.c.rows || !product.c.columns) return;
  goes_to_cublas(product) ? call_cublas(product, nullptr) : add_product(product);
}

void Queue::multiply_input(const Multiplication& product) {
  is_exact(product.a.first.dtype) ? call_cublas(product, nullptr) : multiply(product);
}

void Queue::multiply(const Multiplication& first, const Multiplication& second) {
  if (!goes_to_cublas(first)) {
    add_product(first);
    add_product(second);
  } else if (first.c.first.data < second.c.first.data) {
    call_cublas(first, &second);
  } else {
    call_cublas(second, &first);
  }
}

void Queue::launch(CUfunction function, const Shape& shape, const void* argument) {
  if (rehearsing_) return;
  flush();
  target_.support.device.launch(function, shape, target_.stream, argument);
}

void Queue::flush() {
  if (accesses_.empty()) return;
  accesses_.clear();
  const Support& support = target_.support;
  Chores& chores = preparation_.chores;
  if (products_.count) {
    products_.chores = chores;
    support.device.launch(
        support.multiply,
        {blocks_of(products_) + blocks_of(chores), kChoreThreads, kProductSharedBytes},
        target_.stream, &products_);
    products_.count = chores.count = 0;
  }
  preparation_.pack_blocks = packer_ ? packer_->geometry.pack_blocks : 0;
  const i64 blocks = preparation_.count * preparation_.pack_blocks + blocks_of(chores) +
                     (preparation_.table.count > 0);
  if (blocks) {
    support.device.launch(packer_ ? packer_->prepare : support.prepare,
                          {blocks, kChoreThreads, kSupportSharedBytes}, target_.stream,
                          &preparation_);
  }
  preparation_.count = chores.count = preparation_.table.count = 0;
  packer_ = nullptr;
}

}  // namespace lstm::cuda
