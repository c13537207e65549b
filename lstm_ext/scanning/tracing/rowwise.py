"""ATen's operators that work along some axes, in terms of a program's.

A rule takes the `Site` of its operator, then the operator's arguments with names for tensors.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from lstm_ext.scanning.program.builder import Value
from lstm_ext.scanning.tracing.elements import Names, Operand
from lstm_ext.scanning.tracing.site import Site
from lstm_ext.scanning.tracing.trace import Unfusable

Axes = int | Sequence[int] | None


def _sum(site: Site, x: Names, dim: Axes = None, keepdim: bool = False, **_: Any) -> Names:
    return site.reduce(x, dim, Value.sum, Value.__add__)


def _mean(site: Site, x: Names, dim: Axes = None, keepdim: bool = False, **_: Any) -> Names:
    sums = _sum(site, x, dim)
    return site.map(lambda total: total * (sums.size / x.size), sums)


def _amax(site: Site, x: Names, dim: Axes = None, keepdim: bool = False) -> Names:
    return site.along(Value.amax, dim, x)


def _max(site: Site, x: Names, dim: Axes = None, keepdim: bool = False) -> Names:
    """Along an axis, the gradient goes to the first of equal elements."""

    def first_largest(row: Value) -> Value:
        countdown = site.elements.operand("vector", Operand(None, row.width))
        ranks = row.apply("eq", row.amax()) * countdown
        return ranks.apply("eq", ranks.amax()).where(row, 0).sum()

    if dim is None:
        return _amax(site, x)
    return site.reduce(
        x, dim, first_largest, lambda a, b: (b <= a).where(a, a.apply("eq", a).where(b, a))
    )


def _negated(rule: Callable[..., Names]) -> Callable[..., Names]:
    return lambda site, x, *args: site.map(
        Value.__neg__, rule(site, site.map(Value.__neg__, x), *args)
    )


def _root(square: Value) -> Value:
    """torch gives a norm of zero the gradient zero."""
    return square.where(square.where(square, 1).apply("sqrt"), 0)


def _variance(finish: Callable[[Value], Value]) -> Callable[..., Names]:
    def rule(site: Site, x: Names, dim: Axes = None, correction: Any = None, **_: Any) -> Names:
        def of_row(row: Value) -> Value:
            centred, count = row - row.mean(), row.width - (1 if correction is None else correction)
            return finish((centred * centred).sum() / max(count, 0))

        return _mean(site, x, dim) if site.output == 1 else site.along(of_row, dim, x)

    return rule


def _norm(site: Site, x: Names, ord: float = 2, dim: Axes = None, *_: Any, **__: Any) -> Names:
    formulas: dict[float, Callable[[Value], Value]] = {
        1: lambda row: row.apply("abs").sum(),
        2: lambda row: _root((row * row).sum()),
        math.inf: lambda row: row.apply("abs").amax(),
    }
    if ord not in formulas:
        raise Unfusable("is fused only for the orders 1, 2 and infinity")
    return site.along(formulas[ord], dim, x)


def _shifted(row: Value) -> tuple[Value, Value]:
    """The row less its largest element, and that element."""
    largest = row.amax().apply("detach")
    largest = largest.apply("abs").apply("eq", math.inf).where(0, largest)
    return row - largest, largest


def _softmax(row: Value) -> Value:
    powers = _shifted(row)[0].apply("exp")
    return powers * (1 / powers.sum())


def _log_softmax(row: Value) -> Value:
    shifted = _shifted(row)[0]
    return shifted - shifted.apply("exp").sum().apply("log")


def _logsumexp(row: Value) -> Value:
    shifted, largest = _shifted(row)
    return shifted.apply("exp").sum().apply("log") + largest


def _by_rms(row: Value, eps: Value | float) -> Value:
    return row * (1 / ((row * row).mean() + eps).apply("sqrt"))


def _affine(site: Site, x: Names, weight: Names | None, bias: Names | None) -> Names:
    x = x if weight is None else site.map(Value.__mul__, x, weight)
    return x if bias is None else site.map(Value.__add__, x, bias)


def _layer_norm(
    site: Site, x: Names, shape: list[int], weight: Any, bias: Any, eps: Value
) -> Names:
    x = site.along(lambda row: _by_rms(row - row.mean(), eps), range(-len(shape), 0), x)
    return _affine(site, x, weight, bias)


def _rms_norm(site: Site, x: Names, shape: list[int], weight: Any, eps: Any) -> Names:
    eps = (
        float(np.finfo(np.float64 if site.dtype.itemsize == 8 else np.float32).eps)
        if eps is None
        else eps
    )
    return _affine(
        site, site.along(lambda row: _by_rms(row, eps), range(-len(shape), 0), x), weight, None
    )


def _by_channel(x: Names, *vectors: Names | None) -> list[Any]:
    return [v if v is None else v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors]


def _group_norm(site: Site, x: Names, weight: Any, bias: Any, *rest: Any) -> Names:
    rows, _, _, groups, eps = rest
    normalized = _layer_norm(site, x.reshape(rows, groups, -1), [0], None, None, eps)
    return _affine(site, normalized.reshape(x.shape), *_by_channel(x, weight, bias))


def _batch_norm(
    site: Site, x: Names, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any
) -> Names:
    training, _, eps = rest
    if training:
        axes = [axis for axis in range(x.ndim) if axis != 1]
        x = site.along(lambda row: _by_rms(row - row.mean(), eps), axes, x)
    else:
        x = site.map(
            lambda a, m, v: (a - m) / (v + eps).apply("sqrt"), x, *_by_channel(x, mean, var)
        )
    return _affine(site, x, *_by_channel(x, weight, bias))


def _glu(site: Site, x: Names, dim: int = -1) -> Names:
    return site.map(lambda a, b: a * b.apply("sigmoid"), *np.split(x, 2, dim))


def _with_bias(site: Site, *terms: Names | None) -> Names:
    return reduce(lambda a, b: site.map(Value.__add__, a, b), [t for t in terms if t is not None])


def _lstm_cell(site: Site, from_x: Names, from_h: Names, c: Names, *biases: Any) -> Names:
    """What nn.LSTMCell calls on a GPU. It gives h, then c."""
    i, f, g, o = np.split(_with_bias(site, from_x, *biases, from_h), 4, 1)
    c = site.map(
        lambda i, f, g, c: f.apply("sigmoid") * c + i.apply("sigmoid") * g.apply("tanh"), i, f, g, c
    )
    return c if site.output else site.map(lambda o, c: o.apply("sigmoid") * c.apply("tanh"), o, c)


def _gru_cell(
    site: Site, from_x: Names, from_h: Names, h: Names, bias_x: Any = None, bias_h: Any = None
) -> Names:
    """What nn.GRUCell calls on a GPU."""

    def update(*values: Value) -> Value:
        r_x, z_x, n_x, r_h, z_h, n_h, h = values
        n = (n_x + (r_x + r_h).apply("sigmoid") * n_h).apply("tanh")
        return n + (z_x + z_h).apply("sigmoid") * (h - n)

    sums = _with_bias(site, from_x, bias_x), _with_bias(site, from_h, bias_h)
    return site.map(update, *np.split(sums[0], 3, 1), *np.split(sums[1], 3, 1), h)


def _along(function: Callable[[Value], Value]) -> Callable[..., Names]:
    return lambda site, x, dim=None, *_, **__: site.along(function, dim, x)


# These give two tensors, and the other rules only an operator's first.
WITH_TWO_RESULTS = frozenset({"var_mean", "std_mean", "_thnn_fused_lstm_cell"})
BOOLEAN_RULES = {
    "any": _along(lambda row: row.where(1, 0).sum() > 0),
    "all": _along(lambda row: row.where(0, 1).sum() <= 0),
}
RULES: dict[str, Callable[..., Names]] = {
    **BOOLEAN_RULES,
    "sum": _sum,
    "mean": _mean,
    "amax": _amax,
    "amin": _negated(_amax),
    "max": _max,
    "min": _negated(_max),
    **dict.fromkeys(["var", "var_mean"], _variance(lambda variance: variance)),
    **dict.fromkeys(["std", "std_mean"], _variance(_root)),
    "linalg_vector_norm": _norm,
    "_softmax": _along(_softmax),
    "_log_softmax": _along(_log_softmax),
    "logsumexp": _along(_logsumexp),
    "cumsum": lambda site, x, dim, **_: site.along(site.running_sum, dim, x),
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
    "glu": _glu,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
