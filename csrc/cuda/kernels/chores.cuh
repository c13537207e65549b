// Does the chores of cuda/chores.h in the spare blocks of a launch.
#pragma once

#include "cuda/kernels/scalar.cuh"

namespace lstm::cuda {

constexpr int kChoreWarps = kChoreThreads / kWarp;

// A warp takes 32 * N columns of a few lines, and asks for them all before it stores any.
template <int N>
INLINE void copy_lines(const Copy& copy, i64 item) {
  using Piece = Pack<Scalar, N>;
  const i64 first = item / copy.segments() * Copy::kWarpLines;
  const int column = (item % copy.segments() * kWarp + lane_index()) * N;
  const int count = lesser(Copy::kWarpLines, copy.lines - first);
  if (column >= copy.width) return;
  Piece pieces[Copy::kWarpLines] = {};
  i64 t = first / copy.batch, row = first % copy.batch;
  UNROLL for (int i = 0; i < Copy::kWarpLines; ++i) {
    const i64 at = t * copy.from_strides.step + row * copy.from_strides.row + column;
    if (i < count && copy.from && column < copy.columns &&
        (!copy.lengths || copy.first_step + t < *in_global(copy.lengths + row))) {
      if (N == 1 && copy.from.dtype != kDtype) {
        pieces[i][0] = narrow(*in_global(elements<Real>(copy.from) + at));
      } else {
        pieces[i] = *in_global(reinterpret_cast<const Piece*>(elements(copy.from) + at));
      }
    }
    if (++row == copy.batch) row = 0, ++t;
  }
  UNROLL for (int i = 0; i < Copy::kWarpLines; ++i) {
    if (i >= count) break;
    if (copy.mask && column < copy.columns) {
      const auto kept = *in_global(
          reinterpret_cast<const Pack<bool, N>*>(copy.mask + (first + i) * copy.columns + column));
      UNROLL for (int j = 0; j < N; ++j) {
        pieces[i][j] = narrow(widen(pieces[i][j]) * (kept[j] ? Real(copy.scale) : 0));
      }
    }
    Scalar* const to = static_cast<Scalar*>(copy.to) + (first + i) * copy.to_stride + column;
    *in_global(reinterpret_cast<Piece*>(to)) = pieces[i];
  }
}

INLINE void do_copy(const Copy& copy, i64 block, i64 blocks) {
  NO_UNROLL for (i64 item = block * kChoreWarps + warp_index(); item < copy.warps();
                 item += blocks * kChoreWarps) {
    copy.lane_columns == 1 ? copy_lines<1>(copy, item)
                           : copy_lines<16 / sizeof(Scalar)>(copy, item);
  }
}

INLINE void do_sum(const Sum& sum, i64 block) {
  constexpr int kSlices = kChoreThreads / Sum::kBlockColumns;
  auto& partials = shared_memory<Real[kSlices][Sum::kBlockColumns]>();
  const int slice = thread_index() / Sum::kBlockColumns,
            local = thread_index() % Sum::kBlockColumns;
  const i64 column = block * Sum::kBlockColumns + local;
  const i64 lines = column < sum.columns ? sum.lines : 0;
  Real total = 0;
  UNROLL_BY_4 for (i64 line = slice; line < lines; line += kSlices) {
    total += *in_global(elements<Real>(sum.from) + line * sum.stride + column);
  }
  partials[slice][local] = total;
  sync_block();
  if (slice > 0 || column >= sum.columns) return;
  UNROLL_BY_4 for (int other = 1; other < kSlices; ++other) total += partials[other][local];
  for (const Array& to : sum.to) write(to, column, total);
}

INLINE void do_zero(const Zero& zero, i64 block) {
  const i64 end = lesser(zero.bytes, (block + 1) * Zero::kBlockBytes) / sizeof(Words);
  NO_UNROLL for (i64 i = block * Zero::kBlockBytes / sizeof(Words) + thread_index(); i < end;
                 i += kChoreThreads) {
    *in_global(static_cast<Words*>(zero.to) + i) = {};
  }
}

// Of two rows with one origin, only one can find itself in the inverse.
INLINE void do_check(const PermutationCheck& check) {
  const auto in_range = [&](i64 row) { return u64(check.order[row]) < u64(check.count); };
  NO_UNROLL for (i64 row = thread_index(); row < check.count; row += kChoreThreads) {
    if (in_range(row)) check.inverse[check.order[row]] = row;
  }
  sync_block();
  NO_UNROLL for (i64 row = thread_index(); row < check.count; row += kChoreThreads) {
    if (!in_range(row) || check.inverse[check.order[row]] != row) {
      fail_assertion("sorted_indices must be a permutation of the batch's rows");
    }
  }
}

// `block` counts from the first chore's first. Returns whether it was any chore's.
INLINE bool do_chore(const Chores& chores, i64 block) {
  int index = 0;
  while (index < chores.count && block >= chores.list[index].blocks) {
    block -= chores.list[index++].blocks;
  }
  if (index == chores.count) return false;
  const Chore& chore = chores.list[index];
  if (chore.kind == Chore::Kind::kCopy) do_copy(chore.copy, block, chore.blocks);
  if (chore.kind == Chore::Kind::kSum) do_sum(chore.sum, block);
  if (chore.kind == Chore::Kind::kZero) do_zero(chore.zero, block);
  if (chore.kind == Chore::Kind::kCheck) do_check(chore.check);
  return true;
}

// The body of a `prepare` kernel. Whole blocks call pack(packing, block), which counts from zero
// for each packing.
template <class PackWeights>
INLINE void prepare_with(const Preparation& preparation, const PackWeights& pack) {
  const u32 block = block_index(), pack_blocks = preparation.pack_blocks;
  const u32 packers = preparation.count * pack_blocks;
  if (block < packers) return pack(preparation.packings[block / pack_blocks], block % pack_blocks);
  if (do_chore(preparation.chores, block - packers)) return;
  const TablePiece& table = preparation.table;
  NO_UNROLL for (int i = thread_index(); i < table.count; i += kChoreThreads) {
    table.destination[i] = table.base + table.above_base[i];
  }
}

}  // namespace lstm::cuda
