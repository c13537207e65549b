// Runs the auxiliary operations of cuda/aux_ops.h in the spare blocks of a launch.
#pragma once

#include "cuda/kernels/primitives/scalar.cuh"

namespace lstm::cuda {

// A lane of a copy moves either one element or 16 bytes. Loaded and Mask are raw registers, so that
// nothing waits for one load before all have been issued.
template <class From>
struct OneElement {
  static constexpr int kColumns = 1;
  using Element = From;
  using Loaded = From;
  using Mask = unsigned char;
  using Stored = Scalar;

  static INLINE Stored convert(Loaded value) { return narrow(widen(value)); }
};

struct OneVector {
  static constexpr int kColumns = sizeof(Words) / sizeof(Scalar);
  using Element = Scalar;
  using Loaded = Words;
  using Mask = Choose<kSixteenBit, u64, Choose<kColumns == 4, u32, u16>::Type>::Type;
  using Stored = Words;

  static INLINE Stored convert(Loaded value) { return value; }
};

// A warp copies one 32-lane segment of each of a few tokens.
template <class Lane>
INLINE void copy_tokens(const MatrixCopy& copy, i64 item) {
  constexpr int kTokens = MatrixCopy::kWarpTokens;
  const i64 first = item / copy.segments() * kTokens;
  const int column = (item % copy.segments() * kWarp + lane_index()) * Lane::kColumns;
  const int count = column < copy.width ? min(kTokens, copy.tokens - first) : 0;
  const int readable = copy.from && column < copy.columns ? count : 0;
  i64 offsets[kTokens], steps_left[kTokens];
  i64 t = first / copy.batch, row = first % copy.batch;
  UNROLL for (int i = 0; i < kTokens; ++i) {
    offsets[i] = t * copy.from_strides.step + row * copy.from_strides.row + column;
    steps_left[i] = copy.lengths ? *in_global(copy.lengths + row) - copy.first_step - t : 1;
    if (++row == copy.batch) row = 0, ++t;
  }
  typename Lane::Loaded loaded[kTokens] = {};
  typename Lane::Mask kept[kTokens] = {};
  UNROLL for (int i = 0; i < kTokens; ++i) {
    const auto* const from = elements<typename Lane::Element>(copy.from) + offsets[i];
    const bool* const mask = copy.mask + (first + i) * copy.columns + column;
    if (i < readable && steps_left[i] > 0) {
      loaded[i] = *in_global(reinterpret_cast<const typename Lane::Loaded*>(from));
    }
    if (i < readable && copy.mask) {
      kept[i] = *in_global(reinterpret_cast<const typename Lane::Mask*>(mask));
    }
  }
  UNROLL for (int i = 0; i < kTokens; ++i) {
    typename Lane::Stored stored = Lane::convert(loaded[i]);
    if (copy.mask) {
      auto values = reinterpret<Pack<Scalar, Lane::kColumns>>(stored);
      UNROLL for (int j = 0; j < Lane::kColumns; ++j) {
        values[j] = narrow(widen(values[j]) * (kept[i] >> 8 * j & 0xff ? Real(copy.scale) : 0));
      }
      stored = reinterpret<typename Lane::Stored>(values);
    }
    Scalar* const to = static_cast<Scalar*>(copy.to) + (first + i) * copy.to_stride + column;
    if (i < count) *in_global(reinterpret_cast<typename Lane::Stored*>(to)) = stored;
  }
}

INLINE void do_copy(const MatrixCopy& copy, i64 block, i64 blocks) {
  NO_UNROLL for (i64 item = block * kAuxWarps + warp_index(); item < copy.warps();
                 item += blocks * kAuxWarps) {
    if (copy.lane_columns > 1) {
      copy_tokens<OneVector>(copy, item);
    } else if (kSixteenBit && copy.from.dtype == kDtype) {
      copy_tokens<OneElement<Scalar>>(copy, item);
    } else {
      copy_tokens<OneElement<Real>>(copy, item);
    }
  }
}

INLINE void do_sum(const Sum& sum, i64 block) {
  constexpr int kSlices = kAuxThreads / Sum::kBlockColumns;
  auto& partials = shared_memory<Real[kSlices][Sum::kBlockColumns]>();
  const int slice = thread_index() / Sum::kBlockColumns,
            local = thread_index() % Sum::kBlockColumns;
  const i64 column = block * Sum::kBlockColumns + local;
  const i64 rows = column < sum.columns ? sum.rows : 0;
  Real total = 0;
  UNROLL_BY_4 for (i64 row = slice; row < rows; row += kSlices) {
    total += *in_global(elements<Real>(sum.from) + row * sum.stride + column);
  }
  partials[slice][local] = total;
  sync_block();
  if (slice > 0 || column >= sum.columns) return;
  UNROLL_BY_4 for (int other = 1; other < kSlices; ++other) total += partials[other][local];
  for (const Array& to : sum.to) write(to, column, total);
}

INLINE void do_zero(const Zero& zero, i64 block) {
  const i64 end = min(zero.bytes, (block + 1) * Zero::kBlockBytes) / sizeof(Words);
  NO_UNROLL for (i64 i = block * Zero::kBlockBytes / sizeof(Words) + thread_index(); i < end;
                 i += kAuxThreads) {
    *in_global(static_cast<Words*>(zero.to) + i) = {};
  }
}

// Fills the inverse permutation and reads it back. If two rows have the same origin, one of them
// finds the other there.
INLINE void do_check(const PermutationCheck& check) {
  const auto in_range = [&](i64 row) { return u64(check.order[row]) < u64(check.count); };
  NO_UNROLL for (i64 row = thread_index(); row < check.count; row += kAuxThreads) {
    if (in_range(row)) check.inverse[check.order[row]] = row;
  }
  sync_block();
  NO_UNROLL for (i64 row = thread_index(); row < check.count; row += kAuxThreads) {
    if (!in_range(row) || check.inverse[check.order[row]] != row) {
      fail_assertion("sorted_indices must be a permutation of the batch's rows");
    }
  }
}

// Returns the index of the job that `block` belongs to, or jobs.count if there is none, and makes
// `block` relative to that job's first block.
template <class Jobs>
INLINE int find_job(const Jobs& jobs, i64& block) {
  int index = 0;
  while (index < jobs.count && block >= jobs.list[index].blocks) block -= jobs.list[index++].blocks;
  return index;
}

// `block` is relative to the first operation's first block. Returns whether it had an operation.
INLINE bool do_aux_op(const AuxOps& aux_ops, i64 block) {
  const int index = find_job(aux_ops, block);
  if (index == aux_ops.count) return false;
  const AuxOp& op = aux_ops.list[index];
  if (op.kind == AuxOp::Kind::kCopy) do_copy(op.copy, block, op.blocks);
  if (op.kind == AuxOp::Kind::kSum) do_sum(op.sum, block);
  if (op.kind == AuxOp::Kind::kZero) do_zero(op.zero, block);
  if (op.kind == AuxOp::Kind::kCheck) do_check(op.check);
  return true;
}

// The body of a kernel that takes a Preparation. Its first blocks call pack(packing, block), with
// `block` relative to the packing; then come the auxiliary operations, and one block for the table.
template <class PackWeights>
INLINE void prepare_with(const Preparation& preparation, const PackWeights& pack) {
  const u32 block = block_index(), pack_blocks = preparation.pack_blocks;
  const u32 packers = preparation.count * pack_blocks;
  if (block < packers) return pack(preparation.packings[block / pack_blocks], block % pack_blocks);
  if (do_aux_op(preparation.aux_ops, block - packers)) return;
  const TablePiece& table = preparation.table;
  NO_UNROLL for (int i = thread_index(); i < table.count; i += kAuxThreads) {
    table.destination[i] = table.base + table.above_base[i];
  }
}

}  // namespace lstm::cuda
