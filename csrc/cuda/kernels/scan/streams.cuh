// A thread's columns of the tensors that a generated cell reads or writes at each step.
#pragma once

#include "cuda/kernels/recurrence/walk.cuh"
#include "cuda/kernels/scan/operands.cuh"

namespace lstm::cuda {

// Parts neighbouring blocks of a slot, from column Start on. A block has a column for each unit, or
// else one for the whole row.
template <class T, int Slot, int Start, int Parts, bool PerUnit>
struct Run {};
template <class... Each>
struct Runs {};

// Values go to and come from arrays with an item for each block, in the order of the runs.
template <int Width, class List, bool Loads>
struct Streams {
  INLINE Streams(const RowOperands&, const Walk&, int) {}
  INLINE void fetch(const Reader::Move&) {}
  INLINE void unpack(Pack<float, Width>*) const {}
  INLINE void store(int, const Pack<float, Width>*) {}
};

template <int Width, bool Loads, class T, int Slot, int Start, int Parts, bool PerUnit,
          class... Rest>
struct Streams<Width, Runs<Run<T, Slot, Start, Parts, PerUnit>, Rest...>, Loads> {
  // Every thread reads a column that the whole row shares, and the first unit's writes it.
  INLINE Streams(const RowOperands& row, const Walk& walk, int unit)
      : own_(start(row), row.slot(Slot).strides, walk, PerUnit || !Loads ? unit : 0),
        rest_(row, walk, unit) {}

  INLINE void fetch(const Reader::Move& move) {
    own_.fetch(loaded_, move);
    rest_.fetch(move);
  }
  INLINE void unpack(Pack<float, Width>* to) const {
    UNROLL for (int i = 0; i < Parts * Width; ++i) {
      to[i / Width][i % Width] = loaded_[i / Width][i % kOwnWidth];
    }
    rest_.unpack(to + Parts);
  }
  INLINE void store(int hop, const Pack<float, Width>* from) {
    Pack<float, kOwnWidth> values[Parts];
    UNROLL for (int i = 0; i < Parts * kOwnWidth; ++i) {
      values[i / kOwnWidth][i % kOwnWidth] = from[i / kOwnWidth][i % kOwnWidth];
    }
    own_.move(hop);
    own_.store(values);
    rest_.store(hop, from + Parts);
  }

 private:
  static constexpr int kOwnWidth = PerUnit ? Width : 1;
  using Own = Columns<kOwnWidth, Parts, PerUnit ? kHidden : 1, 0, T>;

  static INLINE Array start(const RowOperands& row) {
    T* const data = static_cast<T*>(row.slot(Slot).data);
    return {data ? data + Start : nullptr};
  }

  Own own_;
  typename Own::Loaded loaded_ = {};  // in flight
  Streams<Width, Runs<Rest...>, Loads> rest_;
};

// Writes zeros to the tokens past a row's length. List has at most Count blocks.
template <int Width, class List, int Count>
INLINE void zero_padding(const RowOperands& row, const Walk& walk, int unit) {
  const Walk padding = walk.padding(row.arguments.work[row.dir].span);
  Streams<Width, List, false> streams(row, padding, unit);
  const Pack<float, Width> zeros[Count] = {};
  NO_UNROLL for (int step = 0; step < padding.steps; ++step) streams.store(0, zeros);
}

}  // namespace lstm::cuda
