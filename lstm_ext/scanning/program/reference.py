"""A step in plain PyTorch: its definition, and what derivatives of higher order go through."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lstm_ext.scanning.program.ir import Step
from lstm_ext.scanning.program.operations import OPERATIONS


def evaluate(
    step: Step,
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    rows: Sequence[Tensor],
    vectors: Sequence[Tensor],
    weights: Sequence[Tensor],
    scalars: Sequence[float],
) -> tuple[Tensor, ...]:
    """The next states. `inputs` are those of one step, and all operands have one dtype."""
    like, values = states[0], list[Tensor]()
    leaves = {"state": states, "input": inputs, "row": rows, "vector": vectors}
    for op, width, indices, detail in step.nodes:
        args = [values[index] for index in indices]
        if op in leaves:
            value = leaves[op][detail]
        elif op in ("scalar", "constant"):
            value = like.new_full((), scalars[detail] if op == "scalar" else detail)
        elif op == "gemm":
            value = F.linear(args[0], weights[detail])
        elif op == "slice":
            value = args[0].narrow(1, detail, width)
        elif op == "broadcast":
            value = args[0]
        elif op == "concat":
            value = torch.cat(args, 1)
        elif op == "gather":
            value = args[0][:, detail]
        elif op in ("sum", "amax"):
            value = getattr(args[0], op)(1, keepdim=True)
        else:
            value = OPERATIONS[op].function(*args)
        values.append(value.expand(len(like), width))
    return tuple(values[index] for index in step.next_states)
