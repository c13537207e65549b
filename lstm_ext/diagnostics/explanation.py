"""Says what each recurrent layer of a model runs, and why."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from threading import get_ident
from typing import Any

import torch
from torch import nn

from lstm_ext.diagnostics.layers import Layer, class_name, is_quantized
from lstm_ext.diagnostics.recorder import HAND_WRITTEN, Recorder, recording, uncompiled
from lstm_ext.diagnostics.table import Row, Table
from lstm_ext.engines.observer import Event
from lstm_ext.modules.base import Fused

_RECURRENT_NAMES = {f"{kind}{cell}" for kind in ("LSTM", "GRU", "RNN") for cell in ("", "Cell")}


class _Heard(Exception):
    """Ends a call once its route is known."""


def explain(module: Callable[..., Any], *inputs: Any, **options: Any) -> Table:
    """List each recurrent layer with what it runs in `module(*inputs, **options)`, and why.

    `module` is a module, one of its methods, or any other callable. A fused layer or cell is not
    run. Anything else is run once, and the random number generators and the module's buffers and
    attributes are then put back. The result is a string, which a notebook shows as a table.
    """
    if not callable(module):
        raise TypeError(f"explain takes a module or a method, got {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):  # whose attributes are out of reach
        module = copy.deepcopy(module)
    owner = module if isinstance(module, nn.Module) else getattr(module, "__self__", None)
    model = owner if isinstance(owner, nn.Module) else nn.Module()
    is_layer = isinstance(module, Fused) and type(module).forward.__module__.startswith("lstm_ext.")
    recorder, thread = Recorder(model, detailed=True), get_ident()

    def listen(event: Event, run: Callable[[], Any]) -> Any:
        if get_ident() == thread:
            recorder.count(event)
            if is_layer and event.call:
                raise _Heard
        return run()

    restored = nullcontext() if is_layer else _left_as_found(model)
    with restored, uncompiled(), recording(listen), suppress(_Heard):
        (model.forward if is_layer else module)(*inputs, **options)
    rows = [Row(usage.cells(), usage.notes()) for usage in recorder.usages.values()]
    heard = {usage.layer.name for usage in recorder.usages.values()}
    scans = any(usage.layer.sizes.startswith("scan") for usage in recorder.usages.values())
    for name, layer in model.named_modules():
        if name not in heard and _is_recurrent(layer):
            note = "was not called, or called none of the operators that lstm_ext can see."
            if scans:
                note = "was not called, unless by a cell under scan."
            rows.append(Row(Layer(name, class_name(layer)).cells(), [note]))
    if not rows:
        return Table([], ["Found none of torch's recurrent layers.", HAND_WRITTEN])
    return Table(rows)


def _is_recurrent(layer: nn.Module) -> bool:
    if isinstance(layer, (nn.RNNBase, nn.RNNCellBase, Fused)):
        return True
    stands_for_one = is_quantized(layer) or isinstance(layer, torch.jit.ScriptModule)
    return stands_for_one and class_name(layer).split()[-1] in _RECURRENT_NAMES


@contextmanager
def _left_as_found(model: nn.Module) -> Iterator[None]:
    modules = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    attributes = [dict(vars(module)) for module in modules]
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in modules
        for name, buffer in module.named_buffers(recurse=False)
        if not (nn.parameter.is_lazy(buffer) or buffer.is_meta) and buffer.layout is torch.strided
    ]
    gpus = {parameter.get_device() for parameter in model.parameters() if parameter.is_cuda}
    lazy = [isinstance(module, nn.modules.lazy.LazyModuleMixin) for module in modules]
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for module, saved, is_lazy in zip(modules, attributes, lazy, strict=True):
            if not is_lazy:  # its first call completes it
                for added in vars(module).keys() - saved.keys():
                    del vars(module)[added]
                vars(module).update(saved)
        for module, name, buffer, values in buffers:
            if buffer.shape == values.shape and not torch.equal(buffer, values):
                buffer.data.copy_(values)  # in place, since others may share its memory
            setattr(module, name, buffer)
