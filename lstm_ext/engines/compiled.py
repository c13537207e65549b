"""The kernels as torch.library operators: the engine for torch.compile and the meta device.

Dynamo records `layers`. Tracing opens it into the autograd Function over `forward` and `backward`,
so a compiled graph calls those two with no autograd wrapper in Python.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from lstm_ext.backends.cuda.verdicts import NoKernelError
from lstm_ext.backends.passes import NO_ROWS, Layout, Passes, own_rows
from lstm_ext.core import checks, torch_private
from lstm_ext.core.call import Call, Outputs, Route, Rows, Tensors
from lstm_ext.core.config import Config, cell_kind
from lstm_ext.core.version import __version__
from lstm_ext.engines import autograd, eager, observer
from lstm_ext.engines.stand_in import ReferencePasses

# A Call travels as the fields of its Config, then those after its dtype and device.
CALL_SCHEMA = "Scalar[] call, Tensor?[] rows, Tensor?[] inputs"

library = torch.library.Library("lstm_ext", "FRAGMENT")


def define(
    schema: str, kernel: Callable[..., Any], shapes: Callable[..., Any], reads_the_cpu: bool = False
) -> None:
    """An operator that reads a CPU tensor on every call cannot be part of a CUDA graph."""
    name = schema.partition("(")[0]
    library.define(schema, tags=(torch.Tag.cudagraph_unsafe,) * reads_the_cpu)
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lstm_ext::{name}", shapes, lib=library)


def flatten(call: Call, rows: Rows, inputs: Tensors) -> list[list[Any]]:
    config, _, _, *rest = call
    return [[*config, *rest], list(rows) if present(rows) else [], list(inputs)]


def unflatten(dtype: torch.dtype, device: torch.device, *fields: Any) -> Call:
    count = len(Config._fields)
    return Call(Config(*fields[:count]), dtype, device, *fields[count:])


def unflatten_rows(tensors: Tensors) -> Rows:
    return Rows._make(tensors) if tensors else NO_ROWS


def checked(call: Call, tensors: Tensors) -> Rows:
    """Tracing could not read the values of packed input's tables."""
    rows = unflatten_rows(tensors)
    if rows.batch_sizes is not None:
        checks.packing(rows.batch_sizes, call.tokens, call.batch, rows.order)
    return rows


def observed(call: Call, engine: Callable[..., Any], rows: Rows, inputs: Any) -> Any:
    if not observer.observers:
        return engine(rows, tuple(inputs))
    event = observer.Event(ROUTE, inputs[3:], inputs[0], call.config, call)
    return observer.observe(event, partial(engine, rows, tuple(inputs)))


def present(tensors: Tensors) -> list[Tensor]:
    """An operator cannot return None."""
    return [tensor for tensor in tensors if tensor is not None]


def _spread(tensors: Sequence[Tensor], places: Sequence[bool]) -> list[Any]:
    found = iter(tensors)
    return [next(found) if is_present else None for is_present in places]


def spread_outputs(call: Call, tensors: Sequence[Tensor]) -> Any:
    has_c = cell_kind(call.config).has_cell_state
    return tuple(_spread(tensors, [True, not call.config.is_cell, has_c, call.every_step]))


def _copies(kept: Rows, given: Rows) -> list[Tensor]:
    return present([ours for ours, theirs in zip(kept, given, strict=True) if ours is not theirs])


@lru_cache(maxsize=1024)
def _passes(*call: Any) -> Passes:
    return eager.passes_for(unflatten(*call))


def forward(call: Any, rows: Any, inputs: Any, save: bool, copy_input: bool) -> list[Tensor]:
    passes = _passes(inputs[0].dtype, inputs[0].device, *call)
    arguments = checked(passes.call, rows), inputs, save, copy_input
    try:
        return _forward_on(passes, *arguments)
    except NoKernelError:
        return _forward_on(ReferencePasses(passes.call), *arguments)


def _forward_on(
    passes: Passes, rows: Rows, inputs: Any, save: bool, copy_input: bool
) -> list[Tensor]:
    if not save:
        return present(observed(passes.call, passes.forward, rows, inputs))
    engine = partial(passes.forward_and_save, copy_input=copy_input)
    outputs, saved, kept = observed(passes.call, engine, rows, inputs)
    return [*present(outputs), saved, *_copies(kept, rows)]


def forward_shapes(call: Any, rows: Any, inputs: Any, save: bool, copy_input: bool) -> list[Tensor]:
    x = inputs[0]
    layout, rows = Layout(unflatten(x.dtype, x.device, *call)), unflatten_rows(rows)
    kept = [layout.allocate_saved(x, copy_input), *_copies(own_rows(rows), rows)] if save else []
    return present(layout.allocate_results(x)) + kept


def _backward(
    call: Any, rows: Any, inputs: Any, saved: Tensor, incoming: Any, needed: Any
) -> list[Tensor]:
    passes = _passes(saved.dtype, saved.device, *call)
    arguments = unflatten_rows(rows), tuple(inputs), saved, tuple(incoming), needed
    try:
        return present(passes.backward(*arguments))
    except NoKernelError:  # which it raises too if forward did, and so saved no gates
        return present(ReferencePasses(passes.call).backward(*arguments))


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
        operator = _operator("forward", self.call)
        found = operator(*flatten(self.call, rows, inputs), True, copy_input)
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
        return _spread(_operator("backward", self.call)(*call, saved, incoming, needed), needed)


def _operator(name: str, call: Call) -> Any:
    return getattr(torch.ops.lstm_ext, name + "_packed" * bool(call.packed))


def _layers(fields: Any, rows: Any, inputs: Any, release: str) -> list[Tensor]:
    call = unflatten(inputs[0].dtype, inputs[0].device, *fields)
    if not autograd.needs_gradients(inputs):
        return list(_operator("forward", call)(fields, rows, inputs, False, False))
    return present(autograd.run(_Operators(call), unflatten_rows(rows), inputs))


# torch keeps compiled graphs on disk, by their arguments, and a release may change what is saved.
library.define(f"layers({CALL_SCHEMA}, str release) -> Tensor[]")
library.impl("layers", _layers, "CompositeImplicitAutograd")
for _suffix in "", "_packed":  # packed input's batch_sizes is on the CPU
    _arguments = f"{CALL_SCHEMA}, bool save, bool copy_input"
    define(f"forward{_suffix}({_arguments}) -> Tensor[]", forward, forward_shapes, bool(_suffix))
    _arguments = f"{CALL_SCHEMA}, Tensor saved, Tensor?[] incoming, bool[] needed"
    define(
        f"backward{_suffix}({_arguments}) -> Tensor[]", _backward, _backward_shapes, bool(_suffix)
    )


def run(call: Call, rows: Rows, inputs: Tensors) -> Outputs:
    found = torch.ops.lstm_ext.layers(*flatten(call, rows, inputs), __version__)
    return spread_outputs(call, found)


ROUTE = Route(run, "the fused kernels, as a torch.library operator", fused=True)
