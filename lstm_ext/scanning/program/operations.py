"""The element-wise operations in torch, with their derivatives.

csrc/scan/operations.h defines the same ones for the kernels. Comparisons give 0 or 1.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lstm_ext.scanning.program.builder import Value


class Operation(NamedTuple):
    function: Callable[..., Tensor]
    # One for each argument, from the result's gradient, the result and the arguments.
    gradients: tuple[Callable[..., Value] | None, ...] = ()


def _compare(function: Callable[[Tensor, Tensor], Tensor]) -> Operation:
    return Operation(lambda a, b: function(a, b).to(a.dtype))


def _if_greater(g: Value, a: Value, b: Value) -> Value:
    """As in torch, a tie shares the gradient."""
    return (a < b).where(0, a.apply("eq", b).where(g * 0.5, g))


def _by_base(g: Value, y: Value, a: Value, b: Value) -> Value:
    return b.where(g * b * a.apply("pow", b - 1), 0)


def _by_exponent(g: Value, y: Value, a: Value, b: Value) -> Value:
    return (a.apply("eq", 0) * (b >= 0)).where(0, g * y * a.apply("log"))


def _by_erf(g: Value, y: Value, a: Value) -> Value:
    return g * (-(a * a)).apply("exp") * (2 / math.sqrt(math.pi))


OPERATIONS = {
    "add": Operation(torch.add, (lambda g, y, a, b: g, lambda g, y, a, b: g)),
    "sub": Operation(torch.sub, (lambda g, y, a, b: g, lambda g, y, a, b: -g)),
    "mul": Operation(torch.mul, (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)),
    "div": Operation(torch.div, (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b * y))),
    "neg": Operation(torch.neg, (lambda g, y, a: -g,)),
    "abs": Operation(torch.abs, (lambda g, y, a: g * ((a > 0) - (a < 0)),)),
    "maximum": Operation(
        torch.maximum,
        (lambda g, y, a, b: _if_greater(g, a, b), lambda g, y, a, b: _if_greater(g, b, a)),
    ),
    "minimum": Operation(
        torch.minimum,
        (lambda g, y, a, b: _if_greater(g, b, a), lambda g, y, a, b: _if_greater(g, a, b)),
    ),
    "where": Operation(
        lambda c, a, b: torch.where(c != 0, a, b),
        (None, lambda g, y, c, a, b: c.where(g, 0), lambda g, y, c, a, b: c.where(0, g)),
    ),
    "lt": _compare(torch.lt),
    "le": _compare(torch.le),
    "eq": _compare(torch.eq),
    "floor": Operation(torch.floor),
    "round": Operation(torch.round),
    "detach": Operation(Tensor.detach),  # passes have none
    "relu": Operation(torch.relu, (lambda g, y, a: g.apply("relu_backward", y),)),
    "sigmoid": Operation(torch.sigmoid, (lambda g, y, a: g.apply("sigmoid_backward", y),)),
    "tanh": Operation(torch.tanh, (lambda g, y, a: g.apply("tanh_backward", y),)),
    "exp": Operation(torch.exp, (lambda g, y, a: g * y,)),
    "expm1": Operation(torch.expm1, (lambda g, y, a: g * (y + 1),)),
    "log": Operation(torch.log, (lambda g, y, a: g / a,)),
    "log1p": Operation(torch.log1p, (lambda g, y, a: g / (a + 1),)),
    "sqrt": Operation(torch.sqrt, (lambda g, y, a: g / (y + y),)),
    "pow": Operation(torch.pow, (_by_base, _by_exponent)),
    "erf": Operation(torch.erf, (_by_erf,)),
    "sin": Operation(torch.sin, (lambda g, y, a: g * a.apply("cos"),)),
    "cos": Operation(torch.cos, (lambda g, y, a: -(g * a.apply("sin")),)),
    "atan": Operation(torch.atan, (lambda g, y, a: g / (a * a + 1),)),
}
