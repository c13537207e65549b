"""The kernels, called directly."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from lstm_ext import _native
from lstm_ext.backends.passes import Passes
from lstm_ext.core import torch_private
from lstm_ext.core.call import Call, Outputs, Rows, Tensors
from lstm_ext.engines import autograd
from lstm_ext.engines.rows import has_rows


class EagerPasses(Passes):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.has_rows = has_rows(call) or call.config.dropout > 0

    @staticmethod
    def can_differentiate(incoming: Tensors) -> bool:
        """The kernels cannot read batched gradients, and would hide from a mode or a subclass."""
        return _native.signature(*incoming) is not None and not (
            torch_private.in_transform() or torch_private.in_dispatch_mode()
        )

    def run(self, rows: Rows, inputs: Sequence[Any]) -> Outputs:
        if autograd.needs_gradients(inputs):
            return autograd.run(self, rows, inputs)
        return self.forward(rows, inputs)


passes_for = lru_cache(maxsize=1024)(EagerPasses)


def run(
    call: Call,
    rows: Rows,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
) -> Outputs:
    return passes_for(call).run(rows, torch_private.unwrap_dead((x, h0, c0, *weights)))
