// One backward step of a layer's directions: the GEMM that gives dh, then the gate gradients.
#include "cuda/kernels/stepwise/backward_cells.cuh"
#include "cuda/kernels/stepwise/gemm.cuh"

namespace lstm::cuda {

static_assert(!kOwnGemm || (kUnits == kWarp && kGroups == 1 && !kProjected));

struct Shared {
  GemmShared gemm_out;
  Values sums[kRows][kUsedSums][kRowThreads];
};

// Adds Blocks gates of the rows' dz, from `gate` on, times the blocks of W_hh that feed them.
template <int Blocks>
INLINE void add_gemm(const ThreadMap& at, const Scalar* const (&dz)[kTiles], int gate,
                     WarpSums& sums) {
  constexpr int kSizeK = Blocks * kHidden;
  const Scalar* const weights =
      elements(at.d.weights.hh) + i64(recurrent_block(kKind, gate)) * kHidden * kHidden;
  struct Stage {
    Across weights;
    Words rows[kTiles];
  };
  const auto load = [&](int k) {
    Stage stage{};
    UNROLL for (int i = 0; i < kSliceK; ++i) {
      if (k + i >= kSizeK) continue;
      stage.weights.at[i] = load_words<4, kHidden>(weights + i64(k + i) * kHidden,
                                                   at.first_unit + lane_index() / 4 * 4);
    }
    UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      stage.rows[tile] = load_slice<kSizeK>(dz[tile] ? dz[tile] + gate * kHidden : nullptr, k);
    }
    return stage;
  };
  stream_k<kSizeK>(load, [&](const Stage& stage) {
    Words transposed[kGroups][4];
    stage.weights.transpose(transposed[0]);
    sums.add(transposed, stage.rows);
  });
}

// The next step's dz times W_hh, for this thread's cells.
INLINE Values multiply(const ThreadMap& at, Partials& shared) {
  if (at.launch.step == 0) return {};
  const Scalar* dz[kTiles];
  UNROLL for (int tile = 0; tile < kTiles; ++tile) {
    const Track track = at.track_of(8 * tile + lane_index() / 4);
    const Time next = track.after(at.t);
    dz[tile] = at.work.span.covers(track, next)
                   ? elements(at.work.dz) + at.sequence.token(next, track.row) * at.launch.z_stride
                   : nullptr;
  }
  WarpSums sums(shared.exchange[warp_index()]);
  if (!kPacked || at.track_of(0).active(at.track.after(at.t))) {
    add_gemm<summed_gates(kKind)>(at, dz, 0, sums);
    UNROLL for (int gate = summed_gates(kKind); gate < kGates; ++gate) {
      if (recurrent_block(kKind, gate) >= 0) add_gemm<1>(at, dz, gate, sums);
    }
  }
  shared.put(sums);
  return at.exists ? shared.total<kWidth>(at.local_row(), at.local_unit()) : Values{};
}

// The same, where the host has run the GEMM.
INLINE Values multiply(const BackwardCells& cells, NoPartials&) {
  return cells.values_of(cells.gemm_out);
}

// The block's rows share one slot of Work::sums.
class BlockSums {
 public:
  INLINE explicit BlockSums(const ThreadMap& at) : at_(at) {
    UNROLL for (int i = 0; i < kShare; ++i) {
      if (at.launch.add_sums && address(i)) before_[i] = *in_global(address(i));
    }
  }

  INLINE void add(const Real (&sums)[kWidth][kSums], Shared& shared) const {
    if (!at_.work.sums || !at_.in_span) return;
    UNROLL for (int index = 0; index < kUsedSums; ++index) {
      Values values;
      UNROLL for (int v = 0; v < kWidth; ++v) values[v] = sums[v][index];
      if (at_.local_row() < kRows) {
        shared.sums[at_.local_row()][index][at_.local_unit() / kWidth] = values;
      }
    }
    sync_block();
    UNROLL for (int i = 0; i < kShare; ++i) {
      if (!address(i)) continue;
      const int index = item(i) / kUnits, unit = item(i) % kUnits;
      Real sum = 0;
      UNROLL for (int row = 0; row < kRows; ++row) {
        sum += shared.sums[row][index][unit / kWidth][unit % kWidth];
      }
      *in_global(address(i)) = before_[i] + sum;
    }
  }

 private:
  static constexpr int kShare = (kUsedSums * kUnits + kThreads - 1) / kThreads;

  static INLINE int item(int i) { return i * kThreads + thread_index(); }
  INLINE Real* address(int i) const {
    const int index = item(i) / kUnits, unit = at_.first_unit + item(i) % kUnits;
    if (!at_.work.sums || index >= kUsedSums || unit >= kHidden) return nullptr;
    return elements<Real>(at_.work.sums) + (at_.first_row / kRows * kSums + index) * kHidden + unit;
  }

  const ThreadMap& at_;
  Real before_[kShare] = {};
};

SHARING_KERNEL(KERNEL_NAME, kThreads, kSharingBlocks, Launch, launch) {
  Shared& shared = shared_memory<Shared, SHARED_BYTES>();
  const BackwardCells cells(launch);
  const BlockSums block_sums(cells);
  const Values recurrent = multiply(cells, shared.gemm_out);
  cells.leave(recurrent);

  Values dz[kGates] = {}, dc{}, h{};
  Real sums[kWidth][kSums] = {};
  UNROLL for (int v = 0; v < kWidth; ++v) {
    if (!cells.active) continue;
    const UnitCell cell = cells.parameters.cell(v);
    const Real z[kGates] = {cells.z[0][v], cells.z[1][v], cells.z[2][v], cells.z[3][v]};
    const UnitCell::Jacobian jacobian = cell.linearize(z, cells.c_prev[v]);
    Real unit_dz[kGates];
    dc[v] = cells.dc(v);
    cell.backward(jacobian, cells.dh(v, recurrent[v]), dc[v], unit_dz, sums[v]);
    UNROLL for (int gate = 0; gate < kGates; ++gate) dz[gate][v] = unit_dz[gate];
    h[v] = jacobian.h;
  }
  cells.store_gates(0, dz);
  cells.finish(dz, dc, h);
  block_sums.add(sums, shared);
}

}  // namespace lstm::cuda
