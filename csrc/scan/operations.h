// The element-wise operations of a step program, for the CPU's interpreter and the GPU's generated
// kernels. lstm_ext/scanning/program/operations.py has their derivatives.
#pragma once

#include "portable.h"

// Each has a name, a number of arguments and an expression of a, b and c. NaN passes through as in
// torch.
#define LSTM_SCAN_OPERATIONS(X)                  \
  X(add, 2, a + b)                               \
  X(sub, 2, a - b)                               \
  X(mul, 2, (a * b))                             \
  X(div, 2, a / b)                               \
  X(neg, 1, -a)                                  \
  X(abs, 1, a < zero ? -a : a)                   \
  X(maximum, 2, a < b ? b : b == b ? a : b)      \
  X(minimum, 2, b < a ? b : b == b ? a : b)      \
  X(where, 3, a != zero ? b : c)                 \
  X(lt, 2, a < b ? one : zero)                   \
  X(le, 2, a <= b ? one : zero)                  \
  X(eq, 2, a == b ? one : zero)                  \
  X(floor, 1, Math::floor(a))                    \
  X(round, 1, Math::round(a)) /* ties to even */ \
  X(relu, 1, a < zero ? zero : a)                \
  X(sigmoid, 1, Math::sigmoid(a))                \
  X(tanh, 1, Math::tanh(a))                      \
  X(exp, 1, Math::exp(a))                        \
  X(expm1, 1, Math::expm1(a))                    \
  X(log, 1, Math::log(a))                        \
  X(log1p, 1, Math::log1p(a))                    \
  X(sqrt, 1, Math::sqrt(a))                      \
  X(pow, 2, Math::pow(a, b))                     \
  X(erf, 1, Math::erf(a))                        \
  X(sin, 1, Math::sin(a))                        \
  X(cos, 1, Math::cos(a))                        \
  X(atan, 1, Math::atan(a))                      \
  /* a is the gradient of the result b. */       \
  X(relu_backward, 2, b <= zero ? zero : a)      \
  X(sigmoid_backward, 2, (a * (b * (one - b))))  \
  X(tanh_backward, 2, (a * (one - b * b)))

namespace lstm::scan {

// Math supplies Value (a scalar or a vector) and the functions that the expressions name.
template <class Math>
struct Operations {
  using Value = typename Math::Value;

#define LSTM_SCAN_DEFINE(name, arguments, expression)                       \
  static INLINE Value name(Value a, Value b = Value{}, Value c = Value{}) { \
    [[maybe_unused]] const Value zero{}, one = zero + 1;                    \
    return expression;                                                      \
  }
  LSTM_SCAN_OPERATIONS(LSTM_SCAN_DEFINE)
#undef LSTM_SCAN_DEFINE
};

}  // namespace lstm::scan
