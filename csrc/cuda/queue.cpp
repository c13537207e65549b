#include "cuda/queue.h"

#include <algorithm>
#include <climits>

namespace lstm::cuda {
namespace {

constexpr i64 kMostCopyBlocks = 1 << 16;
constexpr i64 kExactMacsPerCycle = 100;  // of cuBLAS, on one SM

i64 rounds_of(i64 size_k, Dtype dtype) {
  return ceil_div(size_k * size_of(dtype), SmallGemm::kRoundBytes);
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
    : target_(target), dry_run_(false), workspace_(workspace), workspace_bytes_(workspace_bytes) {
  preparation_.count = preparation_.aux_ops.count = preparation_.table.count = gemms_.count = 0;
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

AuxOp& Queue::add_aux_op(AuxOp::Kind kind, i64 blocks, std::initializer_list<Access> accesses) {
  AuxOps& aux_ops = preparation_.aux_ops;
  admit(aux_ops.count < AuxOps::kCapacity, accesses);
  AuxOp& op = aux_ops.list[aux_ops.count++];
  op.kind = kind;
  op.blocks = blocks;
  return op;
}

void Queue::copy(const Matrix& to, const Source& from) {
  if (dry_run_ || !to.first || !to.rows || !to.columns) return;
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
  const i64 blocks = min(ceil_div(copy.warps(), kAuxWarps), kMostCopyBlocks);
  add_aux_op(AuxOp::Kind::kCopy, blocks, {{to, true}, {extent_of(from), false}}).copy = copy;
}

void Queue::zero(void* memory, i64 bytes) {
  if (dry_run_ || !bytes) return;
  const i64 blocks = ceil_div(bytes, Zero::kBlockBytes);
  add_aux_op(AuxOp::Kind::kZero, blocks, {{{memory, bytes}, true}}).zero = {memory, bytes};
}

void Queue::sum(const Matrix& from, Array to, Array also) {
  if (dry_run_ || !(to || also)) return;
  const i64 blocks = ceil_div(from.columns, Sum::kBlockColumns);
  const auto written = [&](Array array) { return Access{dense(array, 1, from.columns), true}; };
  add_aux_op(AuxOp::Kind::kSum, blocks, {{from, false}, written(to), written(also)}).sum = {
      from.first, {to, also}, from.rows, from.columns, from.stride};
}

void Queue::check_permutation(const i64* order, i64* scratch, i64 count) {
  if (dry_run_) return;
  const Extent written(scratch, count * sizeof(i64));
  add_aux_op(AuxOp::Kind::kCheck, 1, {{written, true}}).check = {order, scratch, count};
}

void Queue::write_table(i64* to, const std::vector<i64>& table) {
  TablePiece& piece = preparation_.table;
  for (size_t index = 0; !dry_run_ && index < table.size(); ++index) {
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
  if (dry_run_) return;
  admit(preparation_.count == 0 || (preparation_.count == 1 && packer_ == &recurrence),
        {{{packing.fragments, recurrence.geometry.fragment_bytes}, true},
         {{packing.hh.data, hh_bytes}, false}});
  packer_ = &recurrence;
  preparation_.packings[preparation_.count++] = packing;
}

// Split-K grows until there are enough warps to fill the GPU.
int Queue::split_k(i64 tiles, i64 rounds) const {
  int warps = 1;
  while (warps < kAuxWarps && 2 * warps <= rounds &&
         tiles * warps < kAuxWarps * target_.settings.sm_count) {
    warps *= 2;
  }
  return warps;
}

bool Queue::goes_to_cublas(i64 rows, i64 columns, i64 size_k, Dtype dtype) const {
  // A warp's instructions, for a round of each dtype and for its tile's start and end.
  const i64 round = size_of(dtype) == 2 ? 480 : size_of(dtype) == 4 ? 260 : 320, fixed = 300;
  const i64 tiles =
      ceil_div(rows, SmallGemm::kTileRows) * ceil_div(columns, SmallGemm::kTileColumns);
  const i64 rounds = rounds_of(size_k, dtype), warps = split_k(tiles, rounds);
  const i64 waves = ceil_div(tiles * warps, kAuxWarps * target_.settings.sm_count);
  const i64 cycles = waves * kAuxWarps / 4 * (ceil_div(rounds, warps) * round + fixed);
  // Without tensor cores cuBLAS is not much faster, so somewhat larger GEMMs stay here too.
  const Settings& settings = target_.settings;
  const i64 theirs = rows * columns / settings.sm_count * size_k / kExactMacsPerCycle;
  const i64 allowance = is_exact(dtype) ? min(theirs, 2 * settings.own_gemm_cycles) : 0;
  return target_.blas && cycles > settings.own_gemm_cycles + allowance;
}

bool Queue::goes_to_cublas(const Gemm& gemm) const {
  return goes_to_cublas(gemm.c.rows, gemm.c.columns, gemm.a.columns, gemm.a.first.dtype);
}

void Queue::add_gemm(const Gemm& gemm) {
  if (dry_run_) return;
  const auto& [c, a, b, add] = gemm;
  admit(gemms_.count < SmallGemms::kCapacity, {{c, true}, {a, false}, {b, false}});
  SmallGemm& job = gemms_.list[gemms_.count++] = {
      c.first,  a.first.data, b.first.data, c.rows,          c.columns,       a.columns,
      c.stride, a.stride,     b.stride,     a.is_transposed, b.is_transposed, add};
  job.split_k = split_k(job.tiles(), rounds_of(job.size_k, a.first.dtype));
  job.blocks = ceil_div(job.tiles() * job.split_k, kAuxWarps);
}

void Queue::call_cublas(const Gemm& first, const Gemm* second) {
  if (dry_run_) {
    workspace_bytes_ = max(workspace_bytes_, Blas::workspace_for(first));
    return;
  }
  for (const Gemm* gemm : {&first, second}) {
    if (gemm) clear_way({{gemm->c, true}, {gemm->a, false}, {gemm->b, false}});
  }
  if (!blas_) {
    blas_.emplace(*target_.blas, target_.stream, workspace_, workspace_bytes_,
                  target_.settings.exact);
  }
  blas_->multiply(first, second);
}

void Queue::multiply(const Gemm& gemm) {
  if (!gemm.c.rows || !gemm.c.columns) return;
  goes_to_cublas(gemm) ? call_cublas(gemm, nullptr) : add_gemm(gemm);
}

void Queue::multiply_input(const Gemm& gemm) {
  is_exact(gemm.a.first.dtype) ? call_cublas(gemm, nullptr) : multiply(gemm);
}

void Queue::multiply(const Gemm& first, const Gemm& second) {
  if (!goes_to_cublas(first)) {
    add_gemm(first);
    add_gemm(second);
  } else if (first.c.first.data < second.c.first.data) {
    call_cublas(first, &second);
  } else {
    call_cublas(second, &first);
  }
}

void Queue::launch(CUfunction function, const Shape& shape, const void* argument) {
  if (dry_run_) return;
  flush();
  target_.support.device.launch(function, shape, target_.stream, argument);
}

void Queue::flush() {
  if (accesses_.empty()) return;
  accesses_.clear();
  const Support& support = target_.support;
  AuxOps& aux_ops = preparation_.aux_ops;
  if (gemms_.count) {
    gemms_.aux_ops = aux_ops;
    support.device.launch(support.small_gemm,
                          {blocks_of(gemms_) + blocks_of(aux_ops), kAuxThreads, kGemmSharedBytes},
                          target_.stream, &gemms_);
    gemms_.count = aux_ops.count = 0;
  }
  preparation_.pack_blocks = packer_ ? packer_->geometry.pack_blocks : 0;
  const i64 blocks = preparation_.count * preparation_.pack_blocks + blocks_of(aux_ops) +
                     (preparation_.table.count > 0);
  if (blocks) {
    support.device.launch(packer_ ? packer_->prepare : support.prepare,
                          {blocks, kAuxThreads, kSupportSharedBytes}, target_.stream,
                          &preparation_);
  }
  preparation_.count = aux_ops.count = preparation_.table.count = 0;
  packer_ = nullptr;
}

}  // namespace lstm::cuda
