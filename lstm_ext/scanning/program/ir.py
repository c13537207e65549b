"""The types of a step program. docs/design/scan.md says what each operation means."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

LEAVES = frozenset({"state", "input", "row", "vector", "scalar", "constant", "keep"})
VIEWS = frozenset({"slice", "broadcast"})
GEMMS = frozenset({"gemm", "gemm_backward"})


class Node(NamedTuple):
    """A value of `width` numbers for each token. `args` are earlier nodes, by their index."""

    op: str
    width: int
    args: tuple[int, ...] = ()
    detail: Any = None  # an operand's index, a constant, a slice's start or a gather's table


class Sizes(NamedTuple):
    """The widths of a step's operands, in the order in which they are passed."""

    states: tuple[int, ...]  # (batch, width)
    inputs: tuple[int, ...] = ()  # (steps, batch, width)
    rows: tuple[int, ...] = ()  # (batch, width), the same at every step
    vectors: tuple[int, ...] = ()  # (width,), the same for every token
    weights: tuple[tuple[int, int], ...] = ()  # (outputs, inputs), as in nn.Linear

    def group(self, flat: Sequence[Any]) -> list[Sequence[Any]]:
        """Split a list that has one item for each operand into the five kinds."""
        groups, start = [], 0
        for kind in self:
            groups.append(flat[start : start + len(kind)])
            start += len(kind)
        return groups


class Step(NamedTuple):
    """One step of a cell. It depends on neither the batch size nor the number of steps."""

    nodes: tuple[Node, ...]
    next_states: tuple[int, ...]  # the first is also the output
    sizes: Sizes


class Stage(NamedTuple):
    """GEMMs that are independent of each other, then row-wise nodes in order."""

    gemms: tuple[int, ...]
    nodes: tuple[int, ...]


class Store(NamedTuple):
    """A node goes to the columns of a tensor from `start` on."""

    tensor: int
    start: int
    node: int


class WeightGradient(NamedTuple):
    """The sum over tokens of the outer product of two nodes."""

    weight: int
    result_gradient: int
    operand: int


class Pass(NamedTuple):
    """A loop over steps. Leaves and views belong to no stage, and are read where they are used."""

    nodes: tuple[Node, ...]
    before: tuple[int, ...]  # GEMMs on a whole input, which need not wait for the loop
    stages: tuple[Stage, ...]  # the first has no GEMM, and may be empty
    after: tuple[int, ...]  # GEMMs that no node reads, each of which is one whole output
    carried: tuple[int, ...]  # what each `state` leaf is at the next step
    outputs: tuple[Store, ...]  # for every token
    sums: tuple[Store, ...]  # added up over all tokens: the vectors' gradients
    weight_gradients: tuple[WeightGradient, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """Equal steps share one Program, so a backend can key its kernels on the object."""

    step: Step
    dtype: torch.dtype  # of every operand but the weights
    weight_dtype: torch.dtype
    needed: tuple[bool, ...]  # which operands get a gradient
    forward: Pass
    backward: Pass | None
    saved_width: int
    # Each is a weight and the state that it multiplies, which backward rebuilds one step late. So
    # backward carries the GEMM's gradient as a further state, which ends as that of the first step.
    late_gradients: tuple[tuple[int, int], ...] = ()


def reachable(nodes: Sequence[Node], roots: Iterable[int], stop: Iterable[int] = ()) -> list[int]:
    """The roots and all that they read, in order. The arguments of `stop` are not followed."""
    found, stop = set(roots), set(stop)
    for index in range(max(found, default=-1), -1, -1):
        if index in found and index not in stop:
            found.update(nodes[index].args)
    return sorted(found)


def listing(nodes: Sequence[Node]) -> str:
    return "\n".join(
        f"%{index} [{node.width}] = {node.op} "
        + " ".join(
            [f"%{arg}" for arg in node.args] + [str(node.detail)] * (node.detail is not None)
        )
        for index, node in enumerate(nodes)
    )
