"""Chooses what forward saves: the fewest numbers from which backward can recompute the rest."""

from collections.abc import Collection, Sequence

from lstm_ext.scanning.program.ir import Node, reachable


def kept_inputs(nodes: Sequence[Node]) -> set[int]:
    """The inputs that backward reads where they lie, as torch's would: the operands of GEMMs."""
    operands = [nodes[node.args[0]] for node in nodes if node.op == "gemm"]
    return {operand.detail for operand in operands if operand.op == "input"}


def choose(nodes: Sequence[Node], read: Collection[int]) -> list[int]:
    """A minimum cut between what cannot be recomputed and the nodes that backward reads."""
    import networkx  # takes a quarter of a second, which inference need not pay

    kept, graph = kept_inputs(nodes), networkx.DiGraph()
    graph.add_nodes_from(["source", "sink"])
    for index in reachable(nodes, read):
        node, into, out_of = nodes[index], 2 * index, 2 * index + 1
        graph.add_edge(into, out_of, capacity=node.width)  # other edges cannot be cut
        if node.op in ("state", "gemm") or (node.op == "input" and node.detail not in kept):
            graph.add_edge("source", into)
        else:
            graph.add_edges_from((2 * arg + 1, into) for arg in node.args)
        if index in read:
            graph.add_edge(out_of, "sink")
    # Of the smallest cuts this is the one nearest the sink, which recomputes least.
    _, (forward, _) = networkx.minimum_cut(graph, "source", "sink")
    cut = [i for i in range(len(nodes)) if 2 * i in forward and 2 * i + 1 not in forward]
    return [index for index in reachable(nodes, read, cut) if index in cut]
