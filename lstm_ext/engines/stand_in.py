"""The reference as the two passes, for a compiled graph whose kernels were set aside."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lstm_ext.backends.passes import Passes
from lstm_ext.core import torch_private
from lstm_ext.core.call import Outputs, Rows, Tensors
from lstm_ext.engines import autograd, reference


class ReferencePasses(Passes):
    def forward(self, rows: Rows, inputs: Any, saved: Tensor | None = None) -> Outputs:
        outputs = self.allocate_results(inputs[0])
        with torch.no_grad():
            _fill(outputs, reference.run(self.call, rows, inputs))
            if saved is not None:
                x = None if saved.numel() == self.saved_size else inputs[0]
                for index, name in autograd.copied_inputs(self.call, x):
                    self.saved_part(saved, name).copy_(inputs[index])
        return outputs

    def backward(
        self,
        rows: Rows,
        inputs: Tensors,
        saved: Tensor,
        incoming: Tensors,
        needed: Sequence[bool],
        last_use: bool = False,
    ) -> list[Tensor | None]:
        seen: list[Any] = list(inputs)
        for index, name in autograd.copied_inputs(self.call, inputs[0]):
            seen[index] = self.saved_part(saved, name)
        gradients = self.allocate_gradients(saved, needed)
        with torch_private.autograd_within_an_operator(), torch.no_grad():
            seen = [
                t.detach().requires_grad_() if n else t for t, n in zip(seen, needed, strict=True)
            ]
            _fill(
                gradients, autograd.differentiate_reference(self.call, rows, seen, incoming, needed)
            )
        return gradients


def _fill(targets: Tensors, values: Tensors) -> None:
    for target, value in zip(targets, values, strict=True):
        if target is not None:
            target.copy_(0 if value is None else value)  # type: ignore[arg-type]
