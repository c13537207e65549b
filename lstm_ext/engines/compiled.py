"""The kernels as torch.library operators: the engine for torch.compile and the meta device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lstm_ext.backends import passes
from lstm_ext.backends.passes import Tensors
from lstm_ext.core import checks
from lstm_ext.core.config import Config, Outputs, Rows
from lstm_ext.engines import eager

# A Config and a Rows, then what both passes read. _flatten and _unflatten convert.
_CALL = (
    "SymInt[] sizes, bool[] flags, float recurrent_dropout, "
    "Tensor? batch_sizes, Tensor? lengths, Tensor? resets, Tensor? keep, SymInt batch, "
    "Tensor x, Tensor? h0, Tensor? c0, Tensor[] weights"
)
_X_POSITION = 8

torch.library.define(
    "lstm_ext::forward", f"({_CALL}, bool save) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
torch.library.define(
    "lstm_ext::backward", f"({_CALL}, Tensor?[] y_saved_incoming, bool[] needed) -> Tensor[]"
)


def _flatten(config: Config, rows: Rows, x: Tensor, others: Tensors) -> tuple[Any, ...]:
    options = list(config[:4]), list(config[4:12]), config.recurrent_dropout
    return *options, *rows, x, others[0], others[1], list(others[2:])


def _unflatten(call: Sequence[Any]) -> tuple[Config, Rows, Tensor, Tensors]:
    sizes, flags, recurrent_dropout, *rows, x, h0, c0, weights = call
    config = Config._make([*sizes, *flags, recurrent_dropout, 0.0])
    return config, Rows._make(rows), x, (h0, c0, *weights)


def _all_tensors(x: Tensor, outputs: Outputs, saved: Tensors) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty vector stands for it."""
    return *outputs, *(x.new_empty(0) if tensor is None else tensor for tensor in saved)


@torch.library.impl("lstm_ext::forward", ("cpu", "cuda"))
def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    config, rows, x, others = _unflatten(arguments[:-1])
    if rows.batch_sizes is not None:
        checks.packing(rows.batch_sizes, len(x), rows.batch)
    return _all_tensors(x, *passes.forward(config, rows, x, others, arguments[-1]))


@torch.library.register_fake("lstm_ext::forward")
def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    config, rows, x, _ = _unflatten(arguments[:-1])
    return _all_tensors(x, *passes.allocate_results(config, rows, x, arguments[-1]))


@torch.library.impl("lstm_ext::backward", ("cpu", "cuda"))
def _backward(*arguments: Any) -> list[Tensor]:
    *call, tensors, needed = arguments
    gradients = passes.backward(*_unflatten(call), tensors[0], tensors[1:4], tensors[4:], needed)
    return [gradient for gradient in gradients if gradient is not None]


@torch.library.register_fake("lstm_ext::backward")
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    _, _, x, others = _unflatten(arguments[:-2])
    gradients = passes.allocate_gradients(x, others, arguments[-1])
    return [gradient for gradient in gradients if gradient is not None]


def _call_backward(
    config: Config,
    rows: Rows,
    x: Tensor,
    others: Tensors,
    y: Tensor | None,
    saved: Tensors,
    incoming: Tensors,
    needed: Sequence[bool],
) -> Tensors:
    call = _flatten(config, rows, x, others)
    found = iter(torch.ops.lstm_ext.backward(*call, [y, *saved, *incoming], needed))
    return [next(found) if wanted else None for wanted in needed]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[3:])
    saved = [None if tensor.dim() == 1 else tensor for tensor in output[3:]]
    ctx.has_saved = inputs[-1]
    ctx.needs = [t is not None and t.requires_grad for t in (*inputs[_X_POSITION:-2], *inputs[-2])]
    eager.remember(ctx, *_unflatten(inputs[:-1]), output[0], saved)


def _differentiate(ctx: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
    backward = _call_backward if ctx.has_saved else None
    dx, dh0, dc0, *dweights = eager.differentiate(ctx, incoming[:3], ctx.needs, backward)
    return *[None] * _X_POSITION, dx, dh0, dc0, dweights, None


torch.library.register_autograd("lstm_ext::forward", _differentiate, setup_context=_setup_context)


def run(
    config: Config,
    rows: Rows,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
) -> Outputs:
    others = h0, c0, *weights
    save = eager.needs_gradients(x, others)
    y, h_n, c_n, *_ = torch.ops.lstm_ext.forward(*_flatten(config, rows, x, others), save)
    return y, h_n, c_n
