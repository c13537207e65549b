"""One autograd Function for a whole stack, over the kernels or the operators that stand for them.

Whatever the caller does to its tensors between the passes, the gradients are right or autograd
raises. Backward reads the Function's own copies, and aliases, which share a tensor's version but
not what is later assigned to its `.data`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lstm_ext.backends.cuda.verdicts import NoKernelError
from lstm_ext.backends.passes import NO_ROWS, Layout
from lstm_ext.core import torch_private
from lstm_ext.core.call import Call, Outputs, Rows, Tensors
from lstm_ext.core.config import cell_kind
from lstm_ext.engines import reference

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


def needs_gradients(inputs: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def run(passes: Any, rows: Rows, inputs: Sequence[Any]) -> Outputs:
    """`inputs` is x, h_0, c_0 and the flat weights."""
    x = inputs[0]
    copy_input = _copies_input(passes.call, x, inputs[3])
    if not (copy_input or x.is_leaf):
        inputs = x.view_as(x), *inputs[1:]
    return _apply(passes, rows, copy_input, *inputs)[:4]


def _copies_input(call: Call, x: Tensor, weight_ih: Tensor) -> bool:
    """Wherever torch's layers would not depend on the caller's; and for a cell, cheaply."""
    as_it_lies = not (call.config.is_cell or call.batch_first) and x.is_contiguous()
    return not (as_it_lies and weight_ih.requires_grad)


class FusedLSTMFunction(torch.autograd.Function):
    # With ctx in forward: a separate setup_context triples the cost of a call.
    @staticmethod
    def forward(ctx: Any, passes: Any, rows: Rows, copy_input: bool, *inputs: Any) -> Tensors:
        outputs, saved, rows = passes.forward_and_save(rows, inputs, copy_input)
        read = inputs[3:] if copy_input else (*inputs[3:], inputs[0])
        aliases = [tensor.detach() if tensor.is_leaf else tensor for tensor in read]
        ctx.passes, ctx.gates_are_overwritten = passes, False
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, *aliases, *(() if rows is NO_ROWS else rows))
        ctx.has_rows = rows is not NO_ROWS
        # As an output, `saved` carries higher derivatives to the inputs that it has copies of.
        return *outputs, saved

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Tensors:
        passes, needed, rows = ctx.passes, ctx.needs_input_grad[3:], NO_ROWS
        saved, *read = ctx.saved_tensors
        if ctx.has_rows:
            read, rows = read[: -len(rows)], Rows._make(read[-len(rows) :])
        x = read.pop() if len(read) + 3 > len(needed) else None
        inputs, of_saved, incoming = (x, None, None, *read), incoming[4], incoming[:4]
        # A backward pass that raised in a hook may be retried after it has overwritten the gates.
        needs_reference = ctx.gates_are_overwritten or torch.is_grad_enabled()
        gradients = None
        if not needs_reference and passes.can_differentiate(incoming):
            last_use = ctx.gates_are_overwritten = torch_private.saved_is_ours_to_overwrite(ctx)
            try:  # noqa: SIM105 (suppress would cost every call a microsecond)
                gradients = passes.backward(rows, inputs, saved, incoming, needed, last_use)
            except NoKernelError:
                pass
        if gradients is None:
            seen = _reconnect(ctx, passes, inputs, saved, needed)
            gradients = differentiate_reference(passes.call, rows, seen, incoming, needed)
        if of_saved is not None:
            for index, name in copied_inputs(passes.call, x):
                if needed[index]:
                    share, found = passes.saved_part(of_saved, name), gradients[index]
                    gradients[index] = share if found is None else found + share
        return None, None, None, *gradients


_apply = torch_private.direct_apply(FusedLSTMFunction)


def copied_inputs(call: Call, x: Tensor | None) -> list[tuple[int, str]]:
    copied = x is None, call.has_state, call.has_state and cell_kind(call.config).has_cell_state
    return [(index, name) for index, name in enumerate(("x", "h0", "c0")) if copied[index]]


class _WithValues(torch.autograd.Function):
    """`values`, with the gradient going to `leaf`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(leaf: Tensor, values: Tensor) -> Tensor:
        return values.view_as(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


@torch.enable_grad()
def _reconnect(
    ctx: Any, layout: Layout, inputs: Tensors, saved: Tensor, needed: Sequence[bool]
) -> list[Any]:
    """The inputs as forward saw them. Each is a tensor of its own, so that none counts twice."""
    nodes = [node for node, _ in ctx.next_functions]
    nodes = [nodes[0], None, None, *nodes[3 - len(inputs) :]]
    connected: list[Any] = [
        _WithValues.apply(node.variable, tensor)
        if wanted and tensor is not None and hasattr(node, "variable")
        else tensor
        for tensor, node, wanted in zip(inputs, nodes, needed, strict=True)
    ]
    for index, name in copied_inputs(layout.call, inputs[0]):
        connected[index] = layout.saved_part(saved if needed[index] else saved.detach(), name)
    return [t.view_as(t) if wanted else t for t, wanted in zip(connected, needed, strict=True)]


def differentiate_reference(
    call: Call, rows: Rows, inputs: list[Any], incoming: Tensors, needed: Sequence[bool]
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        outputs = reference.run(call, rows, inputs)
    pairs = [
        (y, dy)
        for y, dy in zip(outputs, incoming, strict=True)
        if dy is not None and y is not None and y.requires_grad
    ]
    if not pairs:
        return [None] * len(inputs)
    found = iter(
        torch.autograd.grad(
            [y for y, _ in pairs],
            [tensor for tensor, wanted in zip(inputs, needed, strict=True) if wanted],
            [dy for _, dy in pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if wanted else None for wanted in needed]
