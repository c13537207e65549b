"""The kernels as an eager engine, with one autograd Function for a whole stack."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lstm_ext.backends import passes
from lstm_ext.backends.passes import Tensors
from lstm_ext.core import checks, torch_private
from lstm_ext.core.config import Config, Outputs, Rows
from lstm_ext.engines import fallback

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


def run(
    config: Config,
    rows: Rows,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
) -> Outputs:
    others = h0, c0, *weights
    if needs_gradients(x, others):
        return FusedLSTMFunction.apply(config, rows, x, *others)
    return passes.forward(config, rows, x, others, False)[0]


def needs_gradients(x: Tensor, others: Tensors) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad or any(tensor is not None and tensor.requires_grad for tensor in others)
    )


class FusedLSTMFunction(torch.autograd.Function):
    # With ctx in forward: a separate setup_context triples the cost of a call.
    @staticmethod
    def forward(ctx: Any, config: Config, rows: Rows, x: Tensor, *others: Tensor | None) -> Outputs:
        outputs, saved = passes.forward(config, rows, x, others, True)
        remember(ctx, config, rows, x, others, outputs[0], saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Tensors:
        plain = PLAIN_TYPES.issuperset(map(type, incoming)) and not torch_private.in_dispatch_mode()
        backward = passes.backward if plain else None
        return None, None, *differentiate(ctx, incoming, ctx.needs_input_grad[2:], backward)


def remember(
    ctx: Any, config: Config, rows: Rows, x: Tensor, others: Tensors, y: Tensor, saved: Tensors
) -> None:
    ctx.config, ctx.batch = config, rows.batch
    ctx.set_materialize_grads(False)
    # A cell's backward does not read its output, so callers may change that in place.
    ctx.save_for_backward(*rows[:4], *saved, None if config.is_cell else y, x, *others)


def differentiate(
    ctx: Any, incoming: Tensors, needed: Sequence[bool], backward: Callable[..., Tensors] | None
) -> Tensors:
    """Call `backward`, or differentiate the reference where the kernels' result would not do."""
    batch_sizes, lengths, resets, keep, gates, cells, between, y, x, *others = ctx.saved_tensors
    config, rows = ctx.config, Rows(batch_sizes, lengths, resets, keep, ctx.batch)
    checks.saved_weights(config, others[2:], x)
    batched = not all(torch_private.has_storage(g) for g in incoming if g is not None)
    if backward is None or batched or torch.is_grad_enabled() or torch_private.in_transform():
        return _differentiate_reference(config, rows, [x, *others], incoming, needed)
    return backward(config, rows, x, others, y, (gates, cells, between), incoming, needed)


def _differentiate_reference(
    config: Config, rows: Rows, inputs: list[Any], incoming: Tensors, needed: Sequence[bool]
) -> Tensors:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep tied weights, and inputs computed from one another, from counting twice.
        aliases = [t.view_as(t) if wanted else t for t, wanted in zip(inputs, needed, strict=True)]
        outputs = fallback.run(config, rows, aliases[0], aliases[1], aliases[2], aliases[3:])
    pairs = [
        (y, dy)
        for y, dy in zip(outputs, incoming, strict=True)
        if dy is not None and y.requires_grad
    ]
    if not pairs:
        return [None] * len(inputs)
    found = iter(
        torch.autograd.grad(
            [y for y, _ in pairs],
            [alias for alias, wanted in zip(aliases, needed, strict=True) if wanted],
            [dy for _, dy in pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if wanted else None for wanted in needed]
