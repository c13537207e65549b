"""Brings a step into its final form: few GEMMs, and element-wise nodes cut where they are read."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from lstm_ext.scanning.program.builder import Builder, Value
from lstm_ext.scanning.program.ir import Node, reachable
from lstm_ext.scanning.program.operations import OPERATIONS
from lstm_ext.scanning.program.stages import earliest_stages

Graph = tuple[tuple[Node, ...], tuple[int, ...]]  # nodes, and those that are the next states


class MergedWeight(NamedTuple):
    """A block-diagonal matrix. Each block is some of the original weights, one above the other."""

    blocks: tuple[tuple[int, ...], ...]


def merge_gemms(graph: Graph, whole_stages: bool) -> tuple[Graph, list[MergedWeight]]:
    """One GEMM for each operand, or with `whole_stages` one for all the operands of a stage."""
    nodes, roots = graph
    stages, live = earliest_stages(nodes), reachable(nodes, roots)
    groups: dict[tuple[int, int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index in live:
        if nodes[index].op == "gemm":
            operand = nodes[index].args[0]
            joins_stage = whole_stages and stages[index] > 0
            groups[stages[index], -1 if joins_stage else operand][operand].append(index)

    builder, weights = Builder(), []
    copied: dict[int, Value] = {}

    def copy_row_wise(stage: int) -> None:
        for index in live:
            node = nodes[index]
            is_ready = index not in copied and all(arg in copied for arg in node.args)
            if is_ready and stages[index] <= stage and node.op != "gemm":
                copied[index] = builder.copy(node, [copied[arg] for arg in node.args])

    for (stage, _), by_operand in sorted(groups.items()):
        copy_row_wise(stage)
        gemms = [index for indices in by_operand.values() for index in indices]
        operands = builder.join(copied[operand] for operand in by_operand)
        result, start = operands.whole("gemm", sum(nodes[i].width for i in gemms), len(weights)), 0
        for index in gemms:
            copied[index] = result.columns(start, nodes[index].width)
            start += nodes[index].width
        blocks = tuple(tuple(nodes[i].detail for i in indices) for indices in by_operand.values())
        weights.append(MergedWeight(blocks))
    copy_row_wise(max(stages))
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
