// Runs instructions, each of which covers a few batch rows that stay in the first-level cache.
#pragma once

#include "cpu/partition.h"
#include "cpu/storage.h"
#include "scan/cpu/code.h"
#include "scan/cpu/math.h"
#include "scan/executor.h"

namespace lstm::cpu::INSTRUCTION_SET {

// Where an area's rows lie, from the first of the tile on.
template <class Real>
struct Tile {
  Real* data;
  i64 stride;
};

// Instructions work on whole vectors at any column. What they read and write past their width is
// padding, or belongs to a neighbour that only `copy` may have.
template <class Real>
class Interpreter {
 public:
  Interpreter(const scan::Code& code, const scan::Operands& operands, const Partition& partition,
              const Tile<Real>* areas, i64 first_token, i64 rows)
      : code_(code),
        operands_(operands),
        partition_(partition),
        areas_(areas),
        first_token_(first_token),
        rows_(rows) {}

  void run(const std::vector<scan::Instruction>& instructions) const {
    using scan::Opcode;
    using Operations = scan::Operations<ScanMath<Real>>;
    for (const scan::Instruction& i : instructions) {
      if (i.opcode == Opcode::sigmoid) {
        activate(i,
                 [](auto x) LAMBDA_INLINE { return Activations<Real, decltype(x)>::sigmoid(x); });
        continue;
      }
      if (i.opcode == Opcode::tanh) {
        activate(i, [](auto x) LAMBDA_INLINE { return Activations<Real, decltype(x)>::tanh(x); });
        continue;
      }
      switch (i.opcode) {
#define LSTM_SCAN_CASE(name, arguments, expression)                             \
  case Opcode::name:                                                            \
    map<arguments>(i, [](V a, V b, V c) { return Operations::name(a, b, c); }); \
    break;
        LSTM_SCAN_OPERATIONS(LSTM_SCAN_CASE)
#undef LSTM_SCAN_CASE
          // clang-format off
        case Opcode::fma: map<3>(i, [](V a, V b, V c) { return a * b + c; }); break;
        case Opcode::add3: map<3>(i, [](V a, V b, V c) { return a + b + c; }); break;
        case Opcode::copy: copy(i); break;
        case Opcode::load: load_input(i); break;
        case Opcode::store: store_output(i); break;
        case Opcode::accumulate: accumulate(i); break;
        case Opcode::sum: reduce(i, 0, [](V a, V b) { return a + b; }); break;
        case Opcode::amax: reduce(i, -INFINITY, [](V a, V b) { return Operations::maximum(a, b); }); break;
        case Opcode::gather: gather(i); break;
          // clang-format on
      }
    }
  }

 private:
  using V = Vector<Real>;
  static constexpr int kWidth = kLanes<Real>;

  static INLINE V get(const Real* from) { return load_bytes<V>(from, sizeof(V)); }
  static INLINE void put(Real* to, V value) { store_bytes(to, value, sizeof(V)); }
  static INLINE V splat(Real value) { return broadcast(value); }
  static INLINE auto first_lanes(i64 count) {
    return Simd<Real>::first_lanes(splat(1), count) != 0;
  }

  INLINE Tile<Real> at(const scan::Place& place) const {
    return {areas_[place.area].data + place.column, areas_[place.area].stride};
  }

  template <int Arguments, class Function>
  __attribute__((noinline)) void map(const scan::Instruction& i, const Function& function) const {
    const int pattern = i.a.broadcast | i.b.broadcast << 1 | i.c.broadcast << 2;
    map_rows<Arguments, 0>(i, pattern, function);
  }

  // Finds the loop that has this pattern of broadcast arguments as a constant.
  template <int Arguments, int Broadcast, class Function>
  INLINE void map_rows(const scan::Instruction& i, int pattern, const Function& function) const {
    if constexpr (Broadcast + 2 < 1 << Arguments) {  // some argument has the full width
      if (pattern != Broadcast) return map_rows<Arguments, Broadcast + 1>(i, pattern, function);
    }
    Tile<Real> to = at(i.to), from[] = {at(i.a), at(i.b), at(i.c)};
    const i64 width = i.width;
    for (i64 left = rows_; left > 0; --left, to.data += to.stride) {
      V values[3] = {};
      UNROLL for (int k = 0; k < Arguments; ++k) {
        if (Broadcast >> k & 1) values[k] = splat(*from[k].data);
      }
#pragma GCC unroll 2
      for (i64 column = 0; column < width; column += kWidth) {
        UNROLL for (int k = 0; k < Arguments; ++k) {
          if (!(Broadcast >> k & 1)) values[k] = get(from[k].data + column);
        }
        put(to.data + column, function(values[0], values[1], values[2]));
      }
      UNROLL for (int k = 0; k < Arguments; ++k) from[k].data += from[k].stride;
    }
  }

  // Like `map`, but a bundle at a time, along the rows and then down the last columns.
  template <class Function>
  __attribute__((noinline)) void activate(const scan::Instruction& i,
                                          const Function& function) const {
    constexpr int kSize = sizeof(Real) == 4 ? 4 : 2;
    using Values = Bundle<Real, kSize>;
    const Tile<Real> to = at(i.to), from = at(i.a);
    const i64 width = i.width, whole = vectors_for<Real>(width) / kSize * kSize * kWidth,
              rows = rows_;
    const auto run = [&](const Real* source, i64 source_step, Real* target,
                         i64 target_step) LAMBDA_INLINE {
      const Values result =
          function(Values::of([&](int k) LAMBDA_INLINE { return get(source + k * source_step); }));
      UNROLL for (int k = 0; k < kSize; ++k) put(target + k * target_step, result[k]);
    };
    for (i64 row = 0; row < rows; ++row) {
      for (i64 column = 0; column < whole; column += kSize * kWidth) {
        run(from.data + row * from.stride + column, kWidth, to.data + row * to.stride + column,
            kWidth);
      }
    }
    for (i64 column = whole; column < width; column += kWidth) {
      i64 row = 0;
      for (; row + kSize <= rows; row += kSize) {
        run(from.data + row * from.stride + column, from.stride, to.data + row * to.stride + column,
            to.stride);
      }
      for (; row < rows; ++row) {
        put(to.data + row * to.stride + column,
            function(get(from.data + row * from.stride + column)));
      }
    }
  }

  void copy(const scan::Instruction& i) const {
    const Tile<Real> to = at(i.to), from = at(i.a);
    const i64 width = i.width, whole = width / kWidth * kWidth;
    const bool repeats = i.a.broadcast;
    const auto is_inside = first_lanes(width - whole);
    for (i64 row = 0, rows = rows_; row < rows; ++row) {
      Real *const target = to.data + row * to.stride, *const source = from.data + row * from.stride;
      const V same = splat(*source);
      const auto read = [&](i64 column) { return repeats ? same : get(source + column); };
      for (i64 column = 0; column < whole; column += kWidth) put(target + column, read(column));
      if (whole < width) put(target + whole, is_inside ? read(whole) : get(target + whole));
    }
  }

  // Calls visit(scratch, tensor, column, count) on each vector of each row.
  template <class Visit>
  INLINE void transfer(const scan::Instruction& i, const scan::Place& place,
                       const scan::Tokens& tensor, const Visit& visit) const {
    const Tile<Real> scratch = at(place);
    const i64 width = i.width, whole = width / kWidth * kWidth;
    for (i64 row = 0, rows = rows_; row < rows; ++row) {
      const Array token =
          tensor.values + (partition_.element(tensor.strides, first_token_ + row) + i.start);
      Real* const own = scratch.data + row * scratch.stride;
      i64 column = 0;
      if (token.dtype == kDtypeOf<Real>) {
        const Array plain{token.data, kDtypeOf<Real>};
        for (; column < whole; column += kWidth) visit(own, plain, column, kWidth);
      }
      for (; column < width; column += kWidth) visit(own, token, column, width - column);
    }
  }

  void load_input(const scan::Instruction& i) const {
    const scan::Tokens& input = operands_.inputs[i.index];
    if (!input.values) {
      const Tile<Real> to = at(i.to);
      for (i64 row = 0; row < rows_; ++row) std::fill_n(to.data + row * to.stride, i.width, 0);
      return;
    }
    transfer(i, i.to, input, [](Real* to, Array from, i64 column, i64 count) {
      put(to + column, load<Real>(from, column, count));
    });
  }

  void store_output(const scan::Instruction& i) const {
    const scan::Tokens& output = operands_.outputs[i.index];
    if (!output.values) return;
    transfer(i, i.a, output, [](Real* from, Array to, i64 column, i64 count) {
      store<Real>(to, column, count, get(from + column));
    });
  }

  void accumulate(const scan::Instruction& i) const {
    const Tile<Real> to = at(i.to), from = at(i.a);
    for (i64 row = 0, rows = rows_, width = i.width; row < rows; ++row) {
      const Real* const source = from.data + row * from.stride;
      for (i64 column = 0; column < width; column += kWidth) {
        put(to.data + column, get(to.data + column) + get(source + column));
      }
    }
  }

  template <class Combine>
  void reduce(const scan::Instruction& i, Real neutral, const Combine& combine) const {
    const Tile<Real> to = at(i.to), from = at(i.a);
    const i64 width = i.width;
    for (i64 row = 0, rows = rows_; row < rows; ++row) {
      const Real* const source = from.data + row * from.stride;
      V even = splat(neutral), odd = even;
      i64 column = 0;
      for (; column + 2 * kWidth <= width; column += 2 * kWidth) {
        even = combine(even, get(source + column));
        odd = combine(odd, get(source + column + kWidth));
      }
      for (; column < width; column += kWidth) {
        even = combine(even, first_lanes(width - column) ? get(source + column) : splat(neutral));
      }
      put(to.data + row * to.stride, splat(Simd<Real>::reduce(combine(even, odd), combine)));
    }
  }

  void gather(const scan::Instruction& i) const {
    const Tile<Real> to = at(i.to), from = at(i.a);
    const int* const table = code_.tables[i.index].data();
    for (i64 row = 0; row < rows_; ++row) {
      Real *const target = to.data + row * to.stride, *const source = from.data + row * from.stride;
      for (i64 column = 0, width = i.width; column < width; ++column) {
        target[column] = table[column] < 0 ? 0 : source[table[column]];
      }
    }
  }

  const scan::Code& code_;
  const scan::Operands& operands_;
  const Partition& partition_;
  const Tile<Real>* const areas_;
  const i64 first_token_, rows_;
};

}  // namespace lstm::cpu::INSTRUCTION_SET
