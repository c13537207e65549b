// One row's step of a cell, forward and backward: the loads and stores around csrc/cell.h. Tensors
// are read and written from the same loop, so that the traffic to memory overlaps the arithmetic.
#pragma once

#include "cpu/gates.h"
#include "cpu/partition.h"

namespace lstm::cpu::INSTRUCTION_SET {

// A later token's saved rows. Fetching them a vector of units at a time keeps memory busy while
// the cells compute; the hardware prefetcher does not see the gates' four streams early enough.
struct Upcoming {
  Array gates, cells;

  template <class Values>
  INLINE void fetch(i64 unit) const {
    if (!gates) return;
    prefetch((gates + kGates * unit).data, kGates * sizeof(Values));
    prefetch((cells + unit).data, sizeof(Values));
  }
};

// For token `index` of the chunk. Null if the saved rows are small enough to be in cache already.
INLINE Upcoming upcoming(const Partition& partition, i64 index) {
  constexpr i64 kAhead = 2, kCachedGates = 1 << 19;
  const Layer& layer = partition.layer;
  if (layer.sequence.tokens * layer.hidden < kCachedGates / kGates ||
      index + kAhead >= i64(partition.tokens.size()))
    return {};
  const i64 token = partition.token(index + kAhead);
  return {partition.direction.gates + token * layer.gate_stride(),
          partition.direction.cells + token * layer.hidden};
}

template <class Real>
struct ForwardRow {
  const Vector<Real>*input, *recurrent;  // W_ih x and W_hh h, in the order of Form::kGates
  Vector<Real>*c, *h;                    // c is read too
  Array y, c_steps, cells, gates;        // the token's rows of Direction's; they have one dtype
  Upcoming upcoming;
};

// Vectors [begin, end) of the units.
template <CellKind Kind, class Real>
INLINE void forward_row(const GateWeights<Real>& weights, const ForwardRow<Real> row, i64 begin,
                        i64 end) {
  const i64 hidden = weights.hidden;
  weights.template for_each_cell<Kind>(
      begin, end, [&](const auto& cell, i64 v, i64 count) LAMBDA_INLINE {
        using Values = typename std::decay_t<decltype(cell)>::Value;
        const i64 unit = v * kLanes<Real>;
        Values z[kGates];
        UNROLL for (int gate = 0; gate < kGates; ++gate) {
          z[gate] = Values::of([&](int i) LAMBDA_INLINE {
            return gate_value(Kind, gate, v + i, row.input, row.recurrent);
          });
        }
        const Values c_prev = Values::at(row.c + v);
        with_access<Real>(row.y.dtype, count, [&](auto access) LAMBDA_INLINE {
          if (row.cells) access.store(row.cells, unit, count, c_prev);
          if (!row.gates) return;
          UNROLL for (int gate = 0; gate < kGates; ++gate) {
            access.store(row.gates, gate * hidden + unit, count, z[gate]);
          }
        });
        row.upcoming.template fetch<Values>(unit);
        const auto step = cell.forward(z, c_prev);
        step.c.put(row.c + v);
        step.h.put(row.h + v);
        with_access<Real>(row.y.dtype, count, [&](auto access) LAMBDA_INLINE {
          if (row.y) access.store(row.y, unit, count, step.h);
          if (row.c_steps) access.store(row.c_steps, unit, count, step.c);
        });
      });
}

template <class Real>
struct BackwardRow {
  Array gates, c_prev;           // as forward saved them
  Array dy;                      // added to dh, unless null
  const Vector<Real>* dh;        // what the next step, or the projection, sent back
  Vector<Real>* dc;              // moved one step back
  Vector<Real>* h;               // the cell's output is rebuilt here, unless null
  Array input_dz, recurrent_dz;  // dense scratch for the gradients of the two GEMMs' results
  Vector<Real> (*sums)[kSums];   // added to, for each vector of units
  Upcoming upcoming;
};

// Only recurrent_dz is written if both GEMMs have the same gradient.
template <CellKind Kind, class Real>
INLINE void backward_row(const GateWeights<Real>& weights, const BackwardRow<Real> row) {
  const i64 hidden = weights.hidden;
  weights.template for_each_cell<Kind>(
      0, weights.vectors, [&](const auto& cell, i64 v, i64 count) LAMBDA_INLINE {
        using Values = typename std::decay_t<decltype(cell)>::Value;
        const i64 unit = v * kLanes<Real>;
        Values z[kGates], c_prev, dh = Values::at(row.dh + v), dz[kGates], sums[kSums] = {};
        with_access<Real>(row.c_prev.dtype, count, [&](auto access) LAMBDA_INLINE {
          UNROLL for (int gate = 0; gate < kGates; ++gate) {
            z[gate] = access.template load_bundle<Values>(row.gates, gate * hidden + unit, count);
          }
          c_prev = access.template load_bundle<Values>(row.c_prev, unit, count);
          if (row.dy) dh += access.template load_bundle<Values>(row.dy, unit, count);
        });
        row.upcoming.template fetch<Values>(unit);
        const auto jacobian = cell.linearize(z, c_prev);
        Values dc = Values::at(row.dc + v);
        cell.backward(jacobian, dh, dc, dz, sums);
        dc.put(row.dc + v);
        UNROLL for (int i = 0; i < Values::kSize; ++i) {
          UNROLL for (int sum = 0; sum < kSums; ++sum) {
            if (sum < kGates || cell.has_peephole) row.sums[v + i][sum] += sums[sum][i];
          }
        }
        with_access<Real>(kDtypeOf<Real>, count, [&](auto access) LAMBDA_INLINE {
          UNROLL for (int gate = 0; gate < kGates; ++gate) {
            const auto write = [&](Array to, int block) LAMBDA_INLINE {
              if (block >= 0) access.store(to, block * hidden + unit, count, dz[gate]);
            };
            write(row.recurrent_dz, recurrent_block(Kind, gate));
            if (!sums_gemms(Kind)) write(row.input_dz, input_block(Kind, gate));
          }
        });
        if (row.h) jacobian.h.put(row.h + v);
      });
}

}  // namespace lstm::cpu::INSTRUCTION_SET
