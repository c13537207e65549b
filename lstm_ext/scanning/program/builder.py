"""Builds nodes from arithmetic on values, sharing those that repeat."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, Union

from lstm_ext.scanning.program.ir import Node

Operand = Union["Value", float]


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._indices: dict[Node, int] = {}

    def add(self, op: str, width: int, args: Iterable[int] = (), detail: Any = None) -> int:
        node = Node(op, width, tuple(args), detail)
        index = self._indices.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def value(self, *pieces: int) -> "Value":
        return Value(self, pieces)

    def leaf(self, op: str, width: int, detail: Any = None) -> "Value":
        return self.value(self.add(op, width, (), detail))

    def constant(self, number: float) -> "Value":
        return self.leaf("constant", 1, float(number))

    def join(self, values: Iterable["Value"]) -> "Value":
        return self.value(*(piece for value in values for piece in value.pieces))

    def slice(self, index: int, start: int, width: int) -> int:
        node = self.nodes[index]
        if width == node.width:
            return index
        if node.op == "broadcast":
            return self.broadcast(node.args[0], width)
        if node.op == "slice":
            return self.slice(node.args[0], node.detail + start, width)
        return self.add("slice", width, [index], start)

    def broadcast(self, index: int, width: int) -> int:
        return index if width == 1 else self.add("broadcast", width, [index])

    def apply(self, op: str, *operands: Operand) -> "Value":
        """An element-wise operation. Operands of width 1 are broadcast."""
        values = [v if isinstance(v, Value) else self.constant(v) for v in operands]
        width = max(value.width for value in values)
        cuts = sorted({cut for value in values if value.width == width for cut in value.cuts})
        columns = [value.expand(width).split(cuts).pieces for value in values]
        return self.value(*(self._elementwise(op, args) for args in zip(*columns, strict=True)))

    def _elementwise(self, op: str, args: Sequence[int]) -> int:
        width = self.nodes[args[0]].width
        args = [self.nodes[a].args[0] if self.nodes[a].op == "broadcast" else a for a in args]
        own_width = max(self.nodes[arg].width for arg in args)
        index = self.add(op, own_width, args)
        return index if own_width == width else self.broadcast(index, width)

    def copy(self, node: Node, args: Sequence["Value"]) -> "Value":
        """A node of another graph, on these arguments."""
        if not args:
            return self.leaf(node.op, node.width, node.detail)
        if node.op == "slice":
            return args[0].columns(node.detail, node.width)
        if node.op == "broadcast":
            return args[0].expand(node.width)
        if node.op == "concat":
            return self.join(args)
        if node.op == "sum":
            return args[0].sum()
        if node.op in ("gemm", "gemm_backward", "gather", "amax"):
            return args[0].whole(node.op, node.width, node.detail)
        return self.apply(node.op, *args)


class Value:
    """Nodes side by side. They are concatenated only for an operation that needs all of them."""

    def __init__(self, builder: Builder, pieces: Sequence[int]) -> None:
        self.builder, self.pieces = builder, tuple(pieces)
        self.cuts = [0, *accumulate(builder.nodes[piece].width for piece in pieces)]
        self.width = self.cuts[-1]

    def node(self) -> int:
        if len(self.pieces) == 1:
            return self.pieces[0]
        nodes = [self.builder.nodes[piece] for piece in self.pieces]
        if all(a.op == b.op == "slice" and _follows(a, b) for a, b in pairwise(nodes)):
            return self.builder.slice(nodes[0].args[0], nodes[0].detail, self.width)
        return self.builder.add("concat", self.width, self.pieces)

    def columns(self, start: int, width: int) -> "Value":
        pieces, end = [], start + width
        for piece, (first, last) in zip(self.pieces, pairwise(self.cuts), strict=True):
            if first < end and start < last:
                begin = max(start, first)
                pieces.append(self.builder.slice(piece, begin - first, min(end, last) - begin))
        return Value(self.builder, pieces)

    def split(self, cuts: Iterable[int]) -> "Value":
        """The same numbers, with a piece starting at each cut."""
        ends = sorted({*cuts, *self.cuts})
        if len(ends) == len(self.cuts):
            return self
        return self.builder.join(self.columns(a, b - a) for a, b in pairwise(ends))

    def expand(self, width: int) -> "Value":
        if width == self.width:
            return self
        assert self.width == 1
        return self.builder.value(self.builder.broadcast(self.pieces[0], width))

    def whole(self, op: str, width: int, detail: Any = None) -> "Value":
        return self.builder.value(self.builder.add(op, width, [self.node()], detail))

    def sum(self) -> "Value":
        parts = [self.builder.value(piece) for piece in self.pieces]
        return reduce(Value.__add__, [p if p.width == 1 else p.whole("sum", 1) for p in parts])

    def mean(self) -> "Value":
        return self.sum() * (1 / self.width)

    def amax(self) -> "Value":
        return self if self.width == 1 else self.whole("amax", 1)

    def apply(self, op: str, *others: Operand) -> "Value":
        return self.builder.apply(op, self, *others)

    def where(self, chosen: Operand, otherwise: Operand) -> "Value":
        return self.apply("where", chosen, otherwise)

    def __add__(self, other: Operand) -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self.apply("sub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self.apply("div", other)

    def __rsub__(self, other: float) -> "Value":
        return self.builder.apply("sub", other, self)

    def __rtruediv__(self, other: float) -> "Value":
        return self.builder.apply("div", other, self)

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __lt__(self, other: Operand) -> "Value":
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> "Value":
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> "Value":
        return self.builder.apply("lt", other, self)

    def __ge__(self, other: Operand) -> "Value":
        return self.builder.apply("le", other, self)

    __radd__, __rmul__ = __add__, __mul__


def _follows(first: Node, second: Node) -> bool:
    return first.args == second.args and first.detail + first.width == second.detail
