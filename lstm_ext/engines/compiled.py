"""The kernels as torch.library operators: the engine for torch.compile and the meta device.

Dynamo records `layers`. Tracing opens it into the autograd Function over `forward` and `backward`,
so a compiled graph calls those two with no autograd wrapper in Python.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lstm_ext.backends.passes import NO_ROWS, Layout, Passes, own_rows
from lstm_ext.core import checks, torch_private
from lstm_ext.core.call import Call, Outputs, Rows, Tensors
from lstm_ext.core.config import Config
from lstm_ext.core.version import __version__
from lstm_ext.engines import autograd, eager

# A Call travels as the fields of its Config, then those after its dtype and device.
CALL_SCHEMA = "Scalar[] call, Tensor?[] rows, Tensor?[] inputs"

library = torch.library.Library("lstm_ext", "FRAGMENT")
# torch keeps compiled graphs on disk, by their arguments, and a release may change what is saved.
library.define(f"layers({CALL_SCHEMA}, str release) -> Tensor[]")
library.define(f"forward({CALL_SCHEMA}, bool save, bool copy_input) -> Tensor[]")
library.define(
    f"backward({CALL_SCHEMA}, Tensor saved, Tensor?[] incoming, bool[] needed) -> Tensor[]"
)


def flatten(call: Call, rows: Rows, inputs: Tensors) -> list[list[Any]]:
    config, _, _, *rest = call
    return [[*config, *rest], list(rows) if present(rows) else [], list(inputs)]


def unflatten(dtype: torch.dtype, device: torch.device, *fields: Any) -> Call:
    count = len(Config._fields)
    return Call(Config(*fields[:count]), dtype, device, *fields[count:])


def unflatten_rows(tensors: Tensors) -> Rows:
    return Rows._make(tensors) if tensors else NO_ROWS


def present(tensors: Tensors) -> list[Tensor]:
    """An operator cannot return None."""
    return [tensor for tensor in tensors if tensor is not None]


def _spread(tensors: Sequence[Tensor], places: Sequence[bool]) -> list[Any]:
    found = iter(tensors)
    return [next(found) if is_present else None for is_present in places]


def spread_outputs(call: Call, tensors: Sequence[Tensor]) -> Any:
    config = call.config
    return tuple(_spread(tensors, [True, not config.is_cell, not config.is_gru, call.every_step]))


def _copies(kept: Rows, given: Rows) -> list[Tensor]:
    return present([ours for ours, theirs in zip(kept, given, strict=True) if ours is not theirs])


@lru_cache(maxsize=1024)
def _passes(*call: Any) -> Passes:
    return eager.passes_for(unflatten(*call))


def _forward(call: Any, rows: Any, inputs: Any, save: bool, copy_input: bool) -> list[Tensor]:
    x, rows, inputs = inputs[0], unflatten_rows(rows), tuple(inputs)
    passes = _passes(x.dtype, x.device, *call)
    if rows.batch_sizes is not None:
        checks.packing(rows.batch_sizes, passes.call.tokens, passes.call.batch, rows.order)
    if not save:
        return present(passes.forward(rows, inputs))
    outputs, saved, kept = passes.forward_and_save(rows, inputs, copy_input)
    return [*present(outputs), saved, *_copies(kept, rows)]


def _forward_shapes(
    call: Any, rows: Any, inputs: Any, save: bool, copy_input: bool
) -> list[Tensor]:
    x = inputs[0]
    layout, rows = Layout(unflatten(x.dtype, x.device, *call)), unflatten_rows(rows)
    kept = [layout.allocate_saved(x, copy_input), *_copies(own_rows(rows), rows)] if save else []
    return present(layout.allocate_results(x)) + kept


def _backward(
    call: Any, rows: Any, inputs: Any, saved: Tensor, incoming: Any, needed: Any
) -> list[Tensor]:
    passes = _passes(saved.dtype, saved.device, *call)
    return present(
        passes.backward(unflatten_rows(rows), tuple(inputs), saved, tuple(incoming), needed)
    )


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    call, _, _, saved, _, needed = arguments
    layout = Layout(unflatten(saved.dtype, saved.device, *call))
    return present(layout.allocate_gradients(saved, needed))


class _Operators(Layout):
    """Stands for Passes in the autograd Function."""

    @staticmethod
    def can_differentiate(incoming: Tensors) -> bool:
        has_storage = all(map(torch_private.has_storage, present(incoming)))
        return has_storage and not torch_private.in_transform()

    def forward_and_save(
        self, rows: Rows, inputs: Tensors, copy_input: bool
    ) -> tuple[Outputs, Tensor, Rows]:
        found = torch.ops.lstm_ext.forward(*flatten(self.call, rows, inputs), True, copy_input)
        outputs = spread_outputs(self.call, found)
        saved, *copies = found[len(present(outputs)) :]
        return outputs, saved, own_rows(rows, copies)

    def backward(
        self,
        rows: Rows,
        inputs: Tensors,
        saved: Tensor,
        incoming: Tensors,
        needed: Sequence[bool],
        last_use: bool,
    ) -> list[Tensor | None]:
        call = flatten(self.call, rows, inputs)
        return _spread(torch.ops.lstm_ext.backward(*call, saved, incoming, needed), needed)


def _layers(call: Any, rows: Any, inputs: Any, release: str) -> list[Tensor]:
    if not autograd.needs_gradients(inputs):
        return list(torch.ops.lstm_ext.forward(call, rows, inputs, False, False))
    operators = _Operators(unflatten(inputs[0].dtype, inputs[0].device, *call))
    return present(autograd.run(operators, unflatten_rows(rows), inputs))


library.impl("layers", _layers, "CompositeImplicitAutograd")
for _name, _kernel, _shapes in (
    ("forward", _forward, _forward_shapes),
    ("backward", _backward, _backward_shapes),
):
    library.impl(_name, _kernel, "CPU")
    library.impl(_name, _kernel, "CUDA")
    torch.library.register_fake(f"lstm_ext::{_name}", _shapes, lib=library)


def run(
    call: Call,
    rows: Rows,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
) -> Outputs:
    found = torch.ops.lstm_ext.layers(*flatten(call, rows, [x, h0, c0, *weights]), __version__)
    return spread_outputs(call, found)
