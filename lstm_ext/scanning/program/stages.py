"""Orders the nodes of a pass into stages, each of which waits for the GEMMs that open it."""

from collections.abc import Sequence

from lstm_ext.scanning.program.ir import (
    GEMMS,
    LEAVES,
    VIEWS,
    Node,
    Pass,
    Stage,
    Store,
    WeightGradient,
)


def _earliest_stages(nodes: Sequence[Node]) -> list[int]:
    """For each node, the most GEMMs on a path to it. Those on an input do not count."""
    stages: list[int] = []
    for node in nodes:
        waits = node.op in GEMMS and nodes[node.args[0]].op != "input"
        stages.append(max((stages[arg] for arg in node.args), default=0) + waits)
    return stages


def arrange(
    nodes: Sequence[Node],
    carried: Sequence[int],
    outputs: Sequence[Store],
    sums: Sequence[Store] = (),
    weight_gradients: Sequence[WeightGradient] = (),
) -> Pass:
    earliest = _earliest_stages(nodes)
    read = {arg for node in nodes for arg in node.args} | {*carried}
    read |= {store.node for store in sums} | {i for p in weight_gradients for i in p[1:]}
    for store in outputs:
        if sum(other.tensor == store.tensor or other.node == store.node for other in outputs) > 1:
            read.add(store.node)
    gemms = [index for index, node in enumerate(nodes) if node.op in GEMMS]
    before = [index for index in gemms if earliest[index] == 0]
    after = [i for i in gemms if nodes[i].op == "gemm_backward" and i not in read]
    gemms = [index for index in gemms if index not in before and index not in after]
    needs = [earliest[i] - (i in after) for i in range(len(nodes))]
    last = max(needs, default=0)

    # What the next step waits for goes as late as it can, so that few values cross a GEMM.
    placed = dict.fromkeys(carried, last)
    for index in reversed(range(len(nodes))):
        if index in gemms:
            placed[index] = earliest[index]
        if index in placed:
            for arg in nodes[index].args:
                placed[arg] = min(placed.get(arg, last), placed[index] - (index in gemms))
    # The rest follows its arguments.
    ready: list[int] = []
    for index, node in enumerate(nodes):
        is_computed = node.op not in LEAVES and node.op not in VIEWS and index not in before
        follows = max((ready[arg] for arg in node.args), default=0)
        ready.append(placed.get(index, follows) if is_computed else follows)

    row_wise = [i for i, node in enumerate(nodes) if node.op not in LEAVES | VIEWS | GEMMS]
    stages = tuple(
        Stage(*(tuple(i for i in kind if ready[i] == stage) for kind in (gemms, row_wise)))
        for stage in range(last + 1)
    )
    return Pass(
        tuple(nodes),
        tuple(before),
        stages,
        tuple(after),
        tuple(carried),
        tuple(outputs),
        tuple(sums),
        tuple(weight_gradients),
    )
