"""The ways in which an operator's rule can combine arrays of names."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch

from lstm_ext.scanning.program.builder import Value
from lstm_ext.scanning.tracing.elements import Elements, Names
from lstm_ext.scanning.tracing.trace import Ref, Unfusable

_MOST_GROUPS = 256  # of a row, each of which takes its own nodes
_MOST_GEMMS = 64  # for one operator


class Weight(NamedTuple):
    """A matrix of shape (outputs, inputs), from an invariant that is one or a stack of them."""

    ref: Ref | None  # None for ones on and below the diagonal
    shape: tuple[int, int]
    transposed: bool = False
    group: int = 0
    columns: tuple[int, ...] | None = None


class Site:
    """One result of one operator."""

    def __init__(
        self, elements: Elements, weights: list[Weight], output: int, dtype: torch.dtype
    ) -> None:
        self.elements, self.weights, self.output, self.dtype = elements, weights, output, dtype

    def map(self, function: Callable[..., Value], *tensors: Names) -> Names:
        """Element by element, with broadcasting."""
        elements, arrays = self.elements, np.broadcast_arrays(*tensors)
        layout = elements.layout(reduce(np.maximum, map(elements.rows, arrays)))
        value = function(*(elements.value(array.ravel()[layout]) for array in arrays))
        result = np.empty(layout.size, np.int64)
        result[layout] = elements.of_value(value.expand(layout.shape[1]))
        return result.reshape(arrays[0].shape)

    def along(
        self, function: Callable[[Value], Value], axes: int | Sequence[int] | None, x: Names
    ) -> Names:
        """On the elements along the axes. `function` gives as many, or one for axes of size 1."""
        axes = _axes(axes, x)
        last = list(range(-len(axes), 0))
        moved = np.moveaxis(x, axes, last)
        outer = moved.shape[: x.ndim - len(axes)]
        groups = moved.reshape(*outer, -1)
        layout = self.elements.layout(self.elements.rows(groups).max(-1))
        if layout.shape[1] > _MOST_GROUPS:
            raise Unfusable("works on too many separate parts of a row")
        groups = groups.reshape(layout.size, -1)
        values = [function(self.elements.value(groups[group])) for group in layout.T]
        result = np.empty((layout.size, values[0].width), np.int64)
        result[layout] = self.elements.of_value(self.elements.builder.join(values)).reshape(
            *layout.shape, -1
        )
        shape = moved.shape if result.size == x.size else (*outer, *[1] * len(axes))
        return np.moveaxis(result.reshape(shape), last, axes)

    def reduce(
        self,
        x: Names,
        axes: int | Sequence[int] | None,
        of_row: Callable[[Value], Value],
        of_pair: Callable[[Value, Value], Value],
    ) -> Names:
        """Along each row, or slice by slice where that takes fewer nodes."""
        axes = _axes(axes, x)
        count = int(np.prod([x.shape[axis] for axis in axes]))
        results = x.size // count // self.elements.batch
        if results <= 1 or count > _MOST_GROUPS or (x.ndim - 1 in axes and results <= count):
            return self.along(of_row, axes, x)
        moved = np.moveaxis(x, axes, range(len(axes)))
        slices = moved.reshape(count, *moved.shape[len(axes) :])
        return self.map(lambda *values: reduce(of_pair, values), *slices)

    def running_sum(self, row: Value) -> Value:
        return self._gemm(row, Weight(None, (row.width, row.width)))

    def multiply(self, left: Names, whole: Ref, weight: Weight) -> Names:
        """(groups, m, k) times the weight's (groups, k, n). `whole` is the traced `left`."""
        elements, outputs = self.elements, weight.shape[0]
        result = np.empty((*left.shape[:2], outputs), np.int64)
        if left.shape[1] % elements.batch:
            raise Unfusable("gives each row of the state a matrix of its own, or mixes the rows")
        if result.size // outputs // elements.batch > _MOST_GEMMS:
            raise Unfusable("multiplies too many separate parts of a row")
        for group, vectors in enumerate(left):
            for chosen in elements.layout(elements.rows(vectors).max(1)).T:
                terms = []
                for operand, columns in elements.gemm_operands(vectors[chosen], whole):
                    some = None if len(columns) == vectors.shape[1] else tuple(columns.tolist())
                    part = weight._replace(shape=(outputs, len(columns)), group=group, columns=some)
                    terms.append(self._gemm(operand, part))
                result[group, chosen] = elements.of_value(reduce(Value.__add__, terms))
        return result

    def _gemm(self, operand: Value, weight: Weight) -> Value:
        if weight not in self.weights:
            self.weights.append(weight)
        return operand.whole("gemm", weight.shape[0], self.weights.index(weight))


def _axes(given: int | Sequence[int] | None, x: Names) -> list[int]:
    """As in torch, none means all."""
    listed = [given] if isinstance(given, int) else given or range(x.ndim)
    return sorted(axis % x.ndim for axis in listed) if x.ndim else []
