"""Runs a program's passes, as one autograd Function.

Whatever the caller does to its tensors between the passes, the gradients are right or autograd
raises. Backward reads copies, except of the GEMMs' operands, which the loop would not copy either.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lstm_ext.core import torch_private
from lstm_ext.core.call import Tensors
from lstm_ext.scanning.backends import Backend
from lstm_ext.scanning.backends.operands import Operands
from lstm_ext.scanning.loop import Loop, Walk
from lstm_ext.scanning.program import reference
from lstm_ext.scanning.program.ir import Program
from lstm_ext.scanning.torch_private import without_autocast


class Job(NamedTuple):
    backend: Backend
    program: Program
    walk: Walk
    scalars: Sequence[float]

    def launch(self, backward: bool, device: torch.device, *tensors: Any) -> None:
        operands = Operands(self.walk, self.scalars, *tensors)
        self.backend.launch(self.program, backward, device, operands)


def run(job: Job, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """The output at every step, then the last states."""
    if job.program.backward is None:
        return _forward(job, operands)[:-1]  # type: ignore[return-value]
    states, inputs, rows, vectors, weights = job.program.step.sizes.group(operands)
    if job.walk.lengths is not None or job.walk.resets is not None:
        lengths, resets = (t if t is None else t.clone() for t in job.walk[3:])
        job = job._replace(walk=job.walk._replace(lengths=lengths, resets=resets))
    read = _vectors_in_backward(job.program)
    return _apply(  # type: ignore[no-any-return]
        job,
        *map(Tensor.clone, states),
        *map(_alias, inputs),
        *map(Tensor.clone, rows),
        *(vector.clone() if k in read else vector for k, vector in enumerate(vectors)),
        *weights,
    )


@lru_cache(512)
def _vectors_in_backward(program: Program) -> set[int]:
    assert program.backward is not None
    return {node.detail for node in program.backward.nodes if node.op == "vector"}


def _alias(tensor: Tensor) -> Tensor:
    """It shares the tensor's version, but not what is later assigned to its `.data`."""
    return tensor.view_as(tensor)


def _forward(job: Job, operands: Sequence[Tensor]) -> Tensors:
    program, like, tokens = job.program, operands[0], job.walk[:2]
    groups = program.step.sizes.group(operands)
    output, saved = like.new_empty(*tokens, like.shape[1]), None
    if program.saved_width:
        wide = torch.promote_types(program.dtype, torch.float32)
        saved = like.new_empty(*tokens, program.saved_width, dtype=wide)
    last_states = [state.new_empty(state.shape) for state in groups[0]]
    job.launch(False, like.device, *groups, last_states, [output, saved])
    return output, *last_states, saved


class ScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *operands: Tensor) -> Tensors:
        *results, saved = _forward(job, operands)
        ctx.job, ctx.shapes = job, [t if t is None else t.shape for t in (saved, *operands)]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, *operands)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Tensors:
        saved, *operands = kept = ctx.saved_tensors
        if [t if t is None else t.shape for t in kept] != ctx.shapes:
            raise RuntimeError("a tensor that scan saved for backward has changed its shape")
        is_plain = all(
            g is None or (type(g) is Tensor and torch_private.has_storage(g)) for g in incoming
        )
        if is_plain and not (torch.is_grad_enabled() or torch_private.in_dispatch_mode()):
            return None, *_backward(ctx.job, operands, saved, incoming)
        return None, *_differentiate_loop(ctx.job, operands, incoming)


_apply = torch_private.direct_apply(ScanFunction)


def _backward(job: Job, operands: Sequence[Tensor], saved: Any, incoming: Tensors) -> Tensors:
    program, sizes = job.program, job.program.step.sizes
    states, inputs, rows, vectors, weights = sizes.group(operands)
    wanted = sizes.group(program.needed)

    def gradients(tensors: Sequence[Tensor], kind: int, *leading: int) -> list[Any]:
        pairs = zip(tensors, wanted[kind], strict=True)
        return [t.new_empty(*leading, *t.shape) if is_wanted else None for t, is_wanted in pairs]

    of_states = [state.new_empty(state.shape) for state in states]
    late = [states[0].new_empty(job.walk.batch, len(weights[k])) for k, _ in program.late_gradients]
    of_inputs, of_rows = gradients(inputs, 1), gradients(rows, 2, job.walk.steps)
    of_vectors, of_weights = gradients(vectors, 3), gradients(weights, 4)
    if saved is not None:
        saved = saved.to(
            states[0].device, torch.promote_types(program.dtype, torch.float32)
        ).contiguous()
    dy = incoming[0]
    if dy is not None and not any(dy.stride()):  # as from a sum, which needs no copy of its size
        dy = dy[:1, :1].contiguous().expand_as(dy)
    read = [*incoming[1:], *[None] * len(late)], [*inputs, dy], rows, vectors, weights
    job.launch(
        True,
        states[0].device,
        *read,
        of_states + late,
        [*of_inputs, *of_rows],
        saved,
        of_vectors,
        of_weights,
    )
    for (weight, state), gradient in zip(program.late_gradients, late, strict=True):
        with without_autocast():
            of_weights[weight].addmm_(gradient.t(), states[state])
    of_rows = [gradient if gradient is None else gradient.sum(0) for gradient in of_rows]
    return *of_states, *of_inputs, *of_rows, *of_vectors, *of_weights


def _differentiate_loop(job: Job, operands: Sequence[Tensor], incoming: Tensors) -> Tensors:
    """For derivatives of higher order, and gradients that are batched."""
    program, create_graph = job.program, torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast():
        operands = [_alias(operand) for operand in operands]  # so that none counts twice
        wide = torch.promote_types(program.dtype, torch.float32)
        states, inputs, rows, vectors, weights = program.step.sizes.group(
            [t.to(wide) for t in operands]
        )
        output, last_states = Loop(job.walk, inputs, states).finish(
            lambda x, state: reference.evaluate(
                program.step, state, x, rows, vectors, weights, job.scalars
            )
        )
        results = [result.to(program.dtype) for result in (output, *last_states)]
    pairs = [
        (y, dy)
        for y, dy in zip(results, incoming, strict=True)
        if dy is not None and y.requires_grad
    ]
    if not pairs:
        return [None] * len(operands)
    found = iter(
        torch.autograd.grad(
            [y for y, _ in pairs],
            [operand for operand, wanted in zip(operands, program.needed, strict=True) if wanted],
            [dy for _, dy in pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if wanted else None for wanted in program.needed]
