"""A frozen layer's forward pass works with gradients on. Its backward pass says why it cannot."""

from typing import Any

import torch
from torch import Tensor

from lstm_ext.core.call import BoundEngine, Rows, Tensors
from lstm_ext.engines import autograd, compiled


def run(engine: BoundEngine, rows: Rows, inputs: Tensors) -> Any:
    if not autograd.needs_gradients(inputs):
        return engine(rows, inputs)
    with torch.no_grad():
        outputs = engine(rows, inputs)
    zero = sum(_Refusal.apply(t) for t in inputs if t is not None and t.requires_grad)
    return tuple(t if t is None else (t + zero).to(t.dtype) for t in outputs)


class _Refusal(torch.autograd.Function):
    """A zero that depends on a tensor, and raises when backward reaches it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.shape = tensor.shape
        return tensor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.lstm_ext.refuse_gradient(gradient).expand(ctx.shape)


def _refuse(gradient: Tensor) -> Tensor:
    raise RuntimeError(
        "a frozen layer has no gradients, since it keeps nothing for backward: "
        "train the model that lstm_ext.freeze copied, and freeze it again"
    )


# An operator, so that torch.compile raises when backward runs and not when it is traced.
compiled.define(
    "refuse_gradient(Tensor gradient) -> Tensor", _refuse, lambda t: torch.empty_like(t)
)
