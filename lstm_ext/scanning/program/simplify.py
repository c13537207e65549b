"""Brings a step into its final form: few GEMMs, and element-wise nodes cut where they are read."""

from collections import defaultdict
from collections.abc import Sequence

from lstm_ext.scanning.program.builder import Builder, Value
from lstm_ext.scanning.program.ir import Node, reachable
from lstm_ext.scanning.program.operations import OPERATIONS

Graph = tuple[tuple[Node, ...], tuple[int, ...]]  # nodes, and those that are the next states


def merge_gemms(graph: Graph) -> tuple[Graph, list[tuple[int, ...]]]:
    """One GEMM for each operand. Each new weight is some of the old, one above the other."""
    nodes, roots = graph
    live, by_operand = reachable(nodes, roots), defaultdict(list)
    for index in live:
        if nodes[index].op == "gemm":
            by_operand[nodes[index].args[0]].append(index)

    builder, weights = Builder(), list[tuple[int, ...]]()
    copied: dict[int, Value] = {}
    for index in live:
        if index not in copied:
            copied[index] = builder.copy(nodes[index], [copied[arg] for arg in nodes[index].args])
        if gemms := by_operand.get(index):
            start, width = 0, sum(nodes[gemm].width for gemm in gemms)
            result = copied[index].whole("gemm", width, len(weights))
            weights.append(tuple(nodes[gemm].detail for gemm in gemms))
            for gemm in gemms:
                copied[gemm] = result.columns(start, nodes[gemm].width)
                start += nodes[gemm].width
    return _finished(builder, [copied[root] for root in roots]), weights


def split_at_slices(graph: Graph) -> Graph:
    """So that each gate of a cell is a value of its own, to be saved or not by itself."""
    nodes, roots = graph
    cuts: list[set[int]] = [set() for _ in nodes]
    for index, node in reversed(list(enumerate(nodes))):
        if node.op == "slice":
            cuts[node.args[0]] |= {node.detail + cut for cut in {0, node.width, *cuts[index]}}
        elif node.op in OPERATIONS:
            for arg in node.args:
                if nodes[arg].width > 1:
                    cuts[arg] |= cuts[index]
    builder = Builder()
    copied: list[Value] = []
    for index, node in enumerate(nodes):
        args = [copied[arg] for arg in node.args]
        if node.op in OPERATIONS:
            args = [arg if arg.width == 1 else arg.split(cuts[index]) for arg in args]
        copied.append(builder.copy(node, args))
    return _finished(builder, [copied[root] for root in roots])


def _finished(builder: Builder, results: Sequence[Value]) -> Graph:
    roots = [value.node() for value in results]
    live = reachable(builder.nodes, roots)
    new = {old: index for index, old in enumerate(live)}.__getitem__
    nodes = (builder.nodes[i]._replace(args=tuple(map(new, builder.nodes[i].args))) for i in live)
    return tuple(nodes), tuple(map(new, roots))
