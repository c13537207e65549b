"""One call of `scan` from start to end."""

import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lstm_ext.core import autocast, checks, torch_private
from lstm_ext.core.call import Route
from lstm_ext.engines import observer, reference
from lstm_ext.engines.autograd import PLAIN_TYPES
from lstm_ext.scanning import arguments, autograd, plans
from lstm_ext.scanning.backends import Backend, backend_for
from lstm_ext.scanning.loop import Loop, Walk
from lstm_ext.scanning.program.ir import Program
from lstm_ext.scanning.torch_private import without_autocast, without_dynamo
from lstm_ext.scanning.tracing.hoisting import Hoisting, conformed

Results = tuple[Tensor, Sequence[Tensor]]
_FUSED = Route(None, "the fused kernels", fused=True)
_ADVICE = "see what is fused in docs/scan.md"


class Choice(NamedTuple):
    route: Route
    run: Callable[[], Results]
    details: Callable[[], list[str]]


def scan(
    cell: Callable[[Any, Any], Any],
    input: Any,
    state: Any,
    lengths: Any = None,
    resets: Any = None,
    *,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Any, Any]:
    """Run `state = cell(x, state)` over the steps of `input`, in fused kernels.

    Values and gradients are those of the Python loop. A cell that cannot be fused runs as that
    loop, with a warning that says why. See docs/scan.md.

    Args:
        cell: A module or a function in ordinary PyTorch, which returns the next state. It is called
            for the first step or two only, so it must not count its calls or have other effects.
        input: A tensor of shape (steps, batch, ...), a tuple of such, or a PackedSequence.
        state: A tensor of shape (batch, ...), or a tuple of such.
        lengths: Each row's number of steps. Past it the output is zero, and the state is kept.
        resets: Of shape (steps, batch): where a row's state is zeroed before its step.
        reverse: Walk from each row's last step to its first.
        batch_first: The input, `resets` and the output have the batch before the steps.

    Returns:
        The state's first tensor after every step, and the last state.
    """
    is_graph_break = torch.compiler.is_dynamo_compiling() and not torch_private.is_exporting()
    run = _outside_the_graph if is_graph_break else _scan
    return run(cell, input, state, lengths, resets, bool(reverse), bool(batch_first))  # type: ignore[no-any-return]


@torch_private.hidden_from_dynamo
def _scan(
    cell: Any, input: Any, state: Any, lengths: Any, resets: Any, reverse: bool, batch_first: bool
) -> tuple[Any, Any]:
    packed = input if isinstance(input, PackedSequence) else None
    if packed is not None:
        if lengths is not None:
            raise ValueError("lengths cannot be given with a PackedSequence, which has its own")
        (input, lengths), batch_first = pad_packed_sequence(packed), False
    inputs, states = arguments.flatten("input", input), arguments.flatten("state", state)
    flat_cell = arguments.FlatCell(cell, input, state, autocast.is_on(states[0]))
    lengths, resets = checks.as_tensors(lengths, resets)
    batched = arguments.is_batched(inputs, states[0], lengths, resets)
    batch_first = batch_first and batched
    inputs = arguments.time_major(inputs, batch_first)
    reason = _why_the_loop([*inputs, *states])
    walk = arguments.walk_of(
        inputs[0], states, lengths, resets, reverse, batched, batch_first, not reason
    )

    given = flat_cell, walk, inputs, states, reason
    if torch.compiler.is_dynamo_compiling() or not observer.observers:
        output, last = _choose(*given).run()
    else:
        output, last = _observed(partial(_choose, *given), cell, inputs[0])
    state = arguments.like(state, iter(last))
    if packed is not None:
        return _packed_like(packed, output, lengths), state
    return output.transpose(0, 1) if batch_first else output, state


_outside_the_graph = without_dynamo(_scan)


def _why_the_loop(tensors: Sequence[Tensor]) -> str:
    if torch_private.is_exporting() or torch_private.is_tracing():
        return "so that the artefact runs without lstm_ext"
    if torch_private.in_transform():
        return "which torch.func and forward AD can transform"
    if torch_private.in_dispatch_mode() or not PLAIN_TYPES.issuperset(map(type, tensors)):
        return "which a tensor subclass or dispatch mode can see"
    if observer.use_torch:
        return "for a comparison"
    if backend_for(tensors[-1].device) is None:
        return "since no kernel serves this device"
    return ""


def _choose(
    cell: arguments.FlatCell,
    walk: Walk,
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    reason: str,
) -> Choice:
    """Unless there is a `reason` for the loop already, this takes its first steps to find out."""
    loop, warning = Loop(walk, inputs, states), False
    if not reason and (walk.steps == 1 or any(state.numel() == 0 for state in states)):
        reason = "since there is at most one step to take"
    if not reason:
        fusion = plans.fuse(cell, loop)
        if isinstance(fusion, str):
            reason, warning = f"since the cell cannot be fused: {fusion}", True
        else:
            job, operands = _prepare(fusion, walk, inputs, states)
            where = job.program, states[0].device, walk
            if not (obstacle := job.backend.obstacle(*where, job.scalars)):
                run = partial(_run_fused, job, operands, states, fusion.dtypes)
                return Choice(_FUSED, run, partial(_describe, job.backend, *where))
            reason, warning = f"since {obstacle}", True
    route = Route(reference.run, f"the Python loop, {reason}", advice=_ADVICE * warning)
    if warning:
        level = 5 if observer.observers else 4
        warnings.warn(f"lstm_ext.scan runs {route.description}", stacklevel=level)
    return Choice(route, lambda: loop.finish(cell.checked), list)


def _observed(choose: Callable[[], Choice], cell: Any, x: Tensor) -> Results:
    start = time.perf_counter()
    with observer.unobserved():
        route, run, details = choose()
    spent = time.perf_counter() - start
    weights = list(cell.parameters()) if isinstance(cell, torch.nn.Module) else []
    event = observer.Event(route, weights, x, details=details, owner=cell, seconds_before=spent)
    return observer.observe(event, run)  # type: ignore[no-any-return]


def _describe(backend: Backend, program: Program, device: torch.device, walk: Walk) -> list[str]:
    loop = program.forward
    gemms, nodes = (sum(map(len, kind)) for kind in zip(*loop.stages, strict=True))
    summary = f"each step has {gemms} GEMM{'s' * (gemms != 1)} and {nodes} row-wise operations"
    return [summary, *backend.describe(program, device, walk)]


def _prepare(
    fusion: plans.Fusion, walk: Walk, inputs: Sequence[Tensor], states: Sequence[Tensor]
) -> tuple[autograd.Job, list[Tensor]]:
    plan, recordings, _ = fusion
    device, differentiates = states[0].device, torch.is_grad_enabled()
    with without_autocast():
        pairs = zip(states, plan.lowered.step.sizes.states, strict=True)
        operands = [conformed(t, (walk.batch, n), plan.lowered.dtype, device) for t, n in pairs]
        operands += Hoisting(plan.trace, recordings, inputs, walk, device).operands(plan.lowered)
    needed = tuple(differentiates and operand.requires_grad for operand in operands)
    backend = backend_for(device)
    assert backend is not None
    program = plan.program(needed, backend.REBUILDS_STATES)
    scalars = [0.0 if isinstance(s, torch.Generator) else float(s) for s in recordings[0].slots]
    return autograd.Job(backend, program, walk, scalars), operands


def _run_fused(
    job: autograd.Job,
    operands: Sequence[Tensor],
    states: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
) -> Results:
    output, *last = autograd.run(job, operands)
    last = [
        conformed(t, s.shape, dtype, s.device)
        for t, s, dtype in zip(last, states, dtypes, strict=True)
    ]
    return conformed(output, (job.walk.steps, *states[0].shape), dtypes[0], output.device), last


def _packed_like(packed: PackedSequence, padded: Tensor, lengths: Tensor) -> PackedSequence:
    if packed.sorted_indices is not None:
        padded, lengths = padded[:, packed.sorted_indices], lengths[packed.sorted_indices.cpu()]
    return PackedSequence(pack_padded_sequence(padded, lengths).data, *packed[1:])
