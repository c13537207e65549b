"""Reverse-mode differentiation of one step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise

from lstm_ext.scanning.program.builder import Builder, Value
from lstm_ext.scanning.program.ir import Node, Step, WeightGradient
from lstm_ext.scanning.program.operations import OPERATIONS

Part = tuple[int, Value]  # a gradient of some columns, and the first of them


class Derivative:
    """Adds the backward step to a builder whose first nodes are the step's own.

    Its leaves are `state_gradient`, one for each state, and `output_gradient`.
    """

    def __init__(self, builder: Builder, step: Step, needed: Sequence[bool]) -> None:
        self.builder = builder
        self.weight_gradients: list[WeightGradient] = []
        _, inputs, rows, vectors, self._weights = step.sizes.group(needed)
        self._parts: dict[int, list[Part]] = defaultdict(list)
        self._leaves = {(n.op, n.detail): i for i, n in enumerate(step.nodes) if not n.args}

        wanted = {"input": inputs, "row": rows, "vector": vectors}
        self._active: list[bool] = []
        for node in step.nodes:
            is_operand = node.op == "state" or (node.op in wanted and wanted[node.op][node.detail])
            has_weight = node.op == "gemm" and self._weights[node.detail]
            stops = node.op in OPERATIONS and not OPERATIONS[node.op].gradients
            passes = not stops and any(self._active[arg] for arg in node.args)
            self._active.append(is_operand or has_weight or passes)

        for state, (index, width) in enumerate(
            zip(step.next_states, step.sizes.states, strict=True)
        ):
            gradient = builder.leaf("state_gradient", width, state)
            if state == 0:
                gradient += builder.leaf("output_gradient", width)
            self._parts[index].append((0, gradient))
        for index, node in reversed(list(enumerate(step.nodes))):
            if node.args and self._active[index] and self._parts[index]:
                self._propagate(index, node)

    def of_leaf(self, op: str, operand: int, width: int) -> Value:
        return self._total(self._leaves.get((op, operand), -1), width)

    def _merged(self, index: int) -> Iterator[Part]:
        """Parts that do not overlap, in order."""
        parts = self._parts[index]
        for begin, end in pairwise(sorted({s + cut for s, v in parts for cut in v.cuts})):
            terms = [
                v.columns(begin - s, end - begin) for s, v in parts if 0 <= begin - s < v.width
            ]
            if terms:
                yield begin, reduce(Value.__add__, terms)

    def _total(self, index: int, width: int) -> Value:
        values, end = [], 0
        for start, value in [*self._merged(index), (width, self.builder.value())]:
            if start > end:
                values.append(self.builder.constant(0).expand(start - end))
            values.append(value)
            end = start + value.width
        return self.builder.join(values)

    def _propagate(self, index: int, node: Node) -> None:
        builder, first = self.builder, node.args[0]
        if node.op in OPERATIONS:
            return self._propagate_elementwise(index, node)
        if node.op == "slice":
            self._parts[first] += [(node.detail + s, v) for s, v in self._parts[index]]
            return None
        gradient, argument = self._total(index, node.width), builder.value(first)
        if node.op == "concat":
            cuts = builder.value(*node.args).cuts
            for arg, (begin, end) in zip(node.args, pairwise(cuts), strict=True):
                self._parts[arg].append((0, gradient.columns(begin, end - begin)))
            return None
        if node.op == "gemm":
            if self._weights[node.detail]:
                self.weight_gradients.append(WeightGradient(node.detail, gradient.node(), first))
            found = gradient.whole("gemm_backward", argument.width, node.detail)
        elif node.op == "broadcast":
            found = gradient.sum()
        elif node.op == "sum":
            found = gradient.expand(argument.width)
        elif node.op == "amax":
            is_largest = argument.apply("eq", builder.value(index))
            found = is_largest * (gradient / is_largest.sum())
        else:
            tables = _inverse_tables(node.detail, argument.width)
            found = reduce(Value.__add__, [gradient.whole("gather", len(t), t) for t in tables])
        self._parts[first].append((0, found))
        return None

    def _propagate_elementwise(self, index: int, node: Node) -> None:
        whole = [self.builder.value(i) for i in (index, *node.args)]
        for start, gradient in self._merged(index):
            values = [v if v.width == 1 else v.columns(start, gradient.width) for v in whole]
            for arg, rule in zip(node.args, OPERATIONS[node.op].gradients, strict=True):
                if rule and self._active[arg]:
                    found, is_broadcast = (
                        rule(gradient, *values),
                        self.builder.nodes[arg].width == 1,
                    )
                    self._parts[arg].append((0, found.sum()) if is_broadcast else (start, found))


def _inverse_tables(table: Sequence[int], width: int) -> list[tuple[int, ...]]:
    """Gathers whose sum scatters by `table`. A column that it reads n times takes n of them."""
    readers: list[list[int]] = [[] for _ in range(width)]
    for column, source in enumerate(table):
        readers[source].append(column)
    turns = range(max(map(len, readers)))
    return [tuple(r[turn] if turn < len(r) else -1 for r in readers) for turn in turns]
