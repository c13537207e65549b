"""From a step to its forward and backward passes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from lstm_ext.scanning.program import saving
from lstm_ext.scanning.program.builder import Builder, Value
from lstm_ext.scanning.program.derivative import Derivative
from lstm_ext.scanning.program.ir import (
    Node,
    Pass,
    Program,
    Step,
    Store,
    WeightGradient,
    reachable,
)
from lstm_ext.scanning.program.stages import arrange

OUTPUT, SAVED = range(2)  # the tensors that forward writes


@lru_cache(256)
def program_of(
    step: Step,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    needed: tuple[bool, ...],
    rebuilds_states: bool = False,
) -> Program:
    """`rebuilds_states` allows `late_gradients`, wherever they save memory."""
    may_rebuild = rebuilds_states and weight_dtype.itemsize > 2 and dtype == weight_dtype
    backward, saved, late = _backward(step, needed, may_rebuild) if any(needed) else (None, [], ())
    builder = Builder()
    copied = _copy(builder, step.nodes, [*step.next_states, *saved], {})
    kept = builder.join(copied[index] for index in saved)
    outputs = [*_stores(OUTPUT, copied[step.next_states[0]]), *_stores(SAVED, kept)]
    forward = _pass(builder.nodes, [copied[index].node() for index in step.next_states], outputs)
    return Program(step, dtype, weight_dtype, needed, forward, backward, kept.width, late)


def _backward(step: Step, needed: Sequence[bool], may_rebuild: bool) -> tuple[Pass, list[int], Any]:
    joint, sizes = Builder(), step.sizes
    for node in step.nodes:
        joint.add(*node)
    derivative = Derivative(joint, step, needed)
    _, inputs, rows, vectors, _ = sizes.group(needed)

    def gradients(
        op: str, widths: Sequence[int], wanted: Sequence[bool], first: int
    ) -> list[Store]:
        found = [(k, derivative.of_leaf(op, k, w)) for k, w in enumerate(widths) if wanted[k]]
        return [store for k, value in found for store in _stores(first + k, value)]

    carried = [derivative.of_leaf("state", k, w).node() for k, w in enumerate(sizes.states)]
    outputs = gradients("input", sizes.inputs, inputs, 0)
    outputs += gradients("row", sizes.rows, rows, len(inputs))
    sums = gradients("vector", sizes.vectors, vectors, 0)
    stores, products, late = [*outputs, *sums], derivative.weight_gradients, []

    def to_save(carried: Sequence[int], products: Sequence[WeightGradient]) -> list[int]:
        own = range(len(step.nodes))
        read = reachable(joint.nodes, _roots(carried, stores, products), own)
        return saving.choose(step.nodes, {index for index in read if index in own})

    saved = to_save(carried, products)
    for k, (weight, gradient, operand) in enumerate(products):
        if may_rebuild and joint.nodes[operand].op == "state":
            state, width = joint.nodes[operand].detail, joint.nodes[gradient].width
            of_next_step = joint.add("state_gradient", width, (), len(carried))
            others = [
                *products[:k],
                WeightGradient(weight, of_next_step, step.next_states[state]),
                *products[k + 1 :],
            ]
            fewer = to_save([*carried, gradient], others)
            if joint.value(*fewer).width < joint.value(*saved).width:
                saved, products, carried = fewer, others, [*carried, gradient]
                late.append((weight, state))
    roots = _roots(carried, stores, products)

    # In the pass, the states are their gradients, and the saved values are columns of an input.
    builder = Builder()
    kept = joint.value(*saved)
    saved_input = builder.leaf("input", kept.width, len(inputs) + 1)
    replaced = {
        index: saved_input.columns(start, step.nodes[index].width)
        for index, start in zip(saved, kept.cuts, strict=False)
    }
    for index, node in enumerate(joint.nodes):
        if node.op == "state_gradient":
            replaced[index] = builder.leaf("state", node.width, node.detail)
        elif node.op == "output_gradient":
            replaced[index] = builder.leaf("input", node.width, len(inputs))
    copied = _copy(builder, joint.nodes, roots, replaced)
    renumbered = _renumbered(lambda index: copied[index].node(), carried, outputs, sums, products)
    return _pass(builder.nodes, *renumbered), saved, tuple(late)


def _stores(tensor: int, value: Value) -> Iterator[Store]:
    return (Store(tensor, *place) for place in zip(value.cuts, value.pieces, strict=False))


def _roots(
    carried: Sequence[int], stores: Sequence[Store], products: Sequence[WeightGradient]
) -> list[int]:
    return [*carried, *(store.node for store in stores), *(i for p in products for i in p[1:])]


def _copy(
    builder: Builder, nodes: Sequence[Node], roots: Sequence[int], replaced: Mapping[int, Value]
) -> dict[int, Value]:
    copied = dict(replaced)
    for index in reachable(nodes, roots, replaced):
        if index not in copied:
            node = nodes[index]
            args = [copied[arg] for arg in node.args]
            copied[index] = args[0] if node.op == "detach" else builder.copy(node, args)
    return copied


def _renumbered(
    new: Callable[[int], int],
    carried: Sequence[int],
    outputs: Sequence[Store],
    sums: Sequence[Store],
    products: Sequence[WeightGradient],
) -> tuple[list[int], list[Store], list[Store], list[WeightGradient]]:
    return (
        [new(index) for index in carried],
        [store._replace(node=new(store.node)) for store in outputs],
        [store._replace(node=new(store.node)) for store in sums],
        [WeightGradient(weight, new(left), new(right)) for weight, left, right in products],
    )


def _pass(
    nodes: Sequence[Node],
    carried: Sequence[int],
    outputs: Sequence[Store],
    sums: Sequence[Store] = (),
    products: Sequence[WeightGradient] = (),
) -> Pass:
    """Without the nodes that nothing reads."""
    live = reachable(nodes, _roots(carried, [*outputs, *sums], products))
    new = {old: index for index, old in enumerate(live)}.__getitem__
    nodes = [nodes[old]._replace(args=tuple(map(new, nodes[old].args))) for old in live]
    return arrange(nodes, *_renumbered(new, carried, outputs, sums, products))
