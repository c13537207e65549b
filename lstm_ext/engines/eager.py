"""The kernels, called directly."""

from functools import lru_cache

from lstm_ext import _native
from lstm_ext.backends.passes import Passes
from lstm_ext.core import torch_private
from lstm_ext.core.call import Call, Outputs, Rows, Tensors
from lstm_ext.engines import autograd


class EagerPasses(Passes):
    @staticmethod
    def can_differentiate(incoming: Tensors) -> bool:
        """The kernels cannot read batched gradients, and would hide from a mode or a subclass."""
        return _native.signature(*incoming) is not None and not (
            torch_private.in_transform() or torch_private.in_dispatch_mode()
        )

    def run(self, rows: Rows, inputs: Tensors) -> Outputs:
        if autograd.needs_gradients(inputs):
            return autograd.run(self, rows, inputs)
        return self.forward(rows, inputs)


passes_for = lru_cache(maxsize=1024)(EagerPasses)


def run(call: Call, rows: Rows, inputs: Tensors) -> Outputs:
    return passes_for(call).run(rows, inputs)
