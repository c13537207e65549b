"""ATen's element-wise operators in terms of a program's, with torch's gradients at the kinks.

A rule takes its operator's arguments. Tensors and numbers come as values, and defaults as floats.
"""

import math
from collections.abc import Callable
from typing import Any

from lstm_ext.scanning.program.builder import Operand, Value

SPECIAL_EXPONENTS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: lambda x: x.apply("sqrt"),
    -0.5: lambda x: 1 / x.apply("sqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _primitive(op: str) -> Callable[..., Value]:
    return lambda x, *others: x.apply(op, *others)


def _scaled(x: Any, factor: Operand) -> Any:
    return x * factor if isinstance(factor, Value) or factor != 1 else x


def _exp(x: Value) -> Value:
    return x.apply("exp")


def _is_zero(x: Value) -> Value:
    return x.apply("eq", 0)


def _sign(x: Value) -> Value:
    return (x > 0) - (x < 0)


def _trunc(x: Value) -> Value:
    return _sign(x) * x.apply("abs").apply("floor")


def _div(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return a / b
    return _trunc(a / b) if rounding_mode == "trunc" else (a / b).apply("floor")


def _pow(x: Value, exponent: Operand) -> Value:
    return (
        x.apply("pow", exponent) if isinstance(exponent, Value) else SPECIAL_EXPONENTS[exponent](x)
    )


def _clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else (x < min).where(min, x)
    return x if max is None else (x > max).where(max, x)


def _hardtanh(x: Value, min_val: Operand = -1, max_val: Operand = 1) -> Value:
    return (x <= min_val).where(min_val, (x >= max_val).where(max_val, x))


def _hardsigmoid(x: Value) -> Value:
    return _hardtanh(x + 3, 0, 6) * (1 / 6)


def _softplus(x: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    scaled = _scaled(x, beta)
    is_linear = scaled > threshold
    curved = _exp(is_linear.where(0, scaled)).apply("log1p")
    return is_linear.where(x, _scaled(curved, 1 / beta))


def _logaddexp(a: Value, b: Operand) -> Value:
    return a.apply("maximum", b) + _exp(-(a - b).apply("abs")).apply("log1p")


def _elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    curved = _scaled((x > 0).where(0, x), input_scale).apply("expm1")
    return _scaled((x > 0).where(x, _scaled(curved, alpha)), scale)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * ((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi)).apply("sigmoid")
    return x * ((x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5)


def _leaky_relu(x: Value, negative_slope: Operand = 0.01) -> Value:
    return (x > 0).where(x, x * negative_slope)


def _nan_to_num(
    largest: float, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Value:
    """`largest` is that of the tensor's dtype."""
    x = x.apply("eq", x).where(x, 0 if nan is None else nan)
    x = x.apply("eq", math.inf).where(largest if posinf is None else posinf, x)
    return x.apply("eq", -math.inf).where(-largest if neginf is None else neginf, x)


def _asinh(x: Value) -> Value:
    size = (x < 0).where(-x, x)
    found = (size + size * (size / (1 + (1 + size * size).apply("sqrt")))).apply("log1p")
    return (x < 0).where(-found, found)


def _asin(x: Value) -> Value:
    return 2 * (x / (1 + ((1 - x) * (1 + x)).apply("sqrt"))).apply("atan")


def _logit(x: Value, eps: Value | None = None) -> Value:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return (x / (1 - x)).apply("log")


def _or(a: Value, b: Value) -> Value:
    return a.where(1, b.where(1, 0))


# Those that may give booleans.
BOOLEAN_RULES: dict[str, Callable[..., Value]] = {
    "lt": Value.__lt__,
    "le": Value.__le__,
    "gt": Value.__gt__,
    "ge": Value.__ge__,
    "eq": _primitive("eq"),
    "ne": lambda a, b: _is_zero(a.apply("eq", b)),
    "isnan": lambda x: _is_zero(x.apply("eq", x)),
    "isinf": lambda x: x.apply("abs").apply("eq", math.inf),
    "mul": Value.__mul__,
    "where": Value.where,
    **dict.fromkeys(["logical_not", "bitwise_not"], _is_zero),
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda a, b: a.where(b.where(1, 0), 0)),
    **dict.fromkeys(["logical_or", "bitwise_or"], _or),
    **dict.fromkeys(["logical_xor", "bitwise_xor"], lambda a, b: a.where(_is_zero(b), _or(a, b))),
}

_PRIMITIVES = "neg abs maximum minimum floor round relu sigmoid tanh exp expm1 log log1p sqrt erf"
RULES: dict[str, Callable[..., Value]] = {
    **BOOLEAN_RULES,
    **{op: _primitive(op) for op in [*_PRIMITIVES.split(), "sin", "cos", "atan"]},
    "round": lambda x: x.apply("round"),
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "div": _div,
    "pow": _pow,
    "addcmul": lambda x, a, b, value=1: x + _scaled(a * b, value),
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a / b, value),
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "remainder": lambda a, b: a - _div(a, b, "floor") * b,
    "fmod": lambda a, b: a - _div(a, b, "trunc") * b,
    "reciprocal": SPECIAL_EXPONENTS[-1],
    "rsqrt": SPECIAL_EXPONENTS[-0.5],
    "sign": _sign,
    "sgn": _sign,
    "ceil": lambda x: -(-x).apply("floor"),
    "trunc": _trunc,
    "exp2": lambda x: _exp(x * math.log(2)),
    "log2": lambda x: x.apply("log") * (1 / math.log(2)),
    "log10": lambda x: x.apply("log") * (1 / math.log(10)),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "sinh": lambda x: (x.apply("expm1") - (-x).apply("expm1")) * 0.5,
    "cosh": lambda x: (_exp(x) + _exp(-x)) * 0.5,
    "atanh": lambda x: (x.apply("log1p") - (-x).apply("log1p")) * 0.5,
    "asinh": _asinh,
    "asin": _asin,
    "acos": lambda x: math.pi / 2 - _asin(x),
    "logit": _logit,
    "hypot": lambda a, b: (a * a + b * b).apply("sqrt"),
    "frac": lambda x: x - _trunc(x),
    "heaviside": lambda x, at_zero: _is_zero(x).where(at_zero, x > 0),
    "logaddexp": _logaddexp,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "fill": lambda x, value: value.expand(x.width),
    "nan_to_num": _nan_to_num,
    "threshold": lambda x, threshold, value: (x <= threshold).where(value, x),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardshrink": lambda x, lambd=0.5: (x.apply("abs") <= lambd).where(0, x),
    "softshrink": lambda x, lambd=0.5: x - _clamp(x, -lambd, lambd),
    "leaky_relu": _leaky_relu,
    "_prelu_kernel": _leaky_relu,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * x.apply("sigmoid"),
    "mish": lambda x: x * _softplus(x).apply("tanh"),
    "softplus": _softplus,
    "with_gradient_of": lambda new, old: new + (old - old.apply("detach")),
    "log_sigmoid_forward": lambda x: -_logaddexp(-x, 0),
}
