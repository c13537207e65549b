"""Says what each recurrent layer of a model runs, and why."""

import copy
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from lstm_ext.convert import dispatch
from lstm_ext.engines import observer
from lstm_ext.modules.base import Fused

_SERVED = nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNN, nn.RNNCell
_RECURRENT_NAMES = {f"{kind}{cell}" for kind in ("LSTM", "GRU", "RNN") for cell in ("", "Cell")}


def explain(module: nn.Module, *inputs: Any, **options: Any) -> str:
    """List each recurrent layer with what it runs in `module(*inputs, **options)`, and why.

    A fused layer or cell is not run. Any other model is run once, and its buffers, its attributes
    and the random number generators are then put back.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if isinstance(module, Fused) and type(module).forward.__module__.startswith("lstm_ext."):
        return f"{_class_name(module)} {_foresee(module, *inputs, **options)}"
    if isinstance(module, torch.jit.ScriptModule):  # whose attributes are out of reach
        module = copy.deepcopy(module)
    layers, heard = dict(module.named_modules()), _listen(module, inputs, options)
    lines = [
        f"{name}: " * bool(name) + f"{_class_name(layer)} {text}"
        for name, layer in layers.items()
        for text in heard.get(name) or _why_unheard(layer)
    ]
    lines += [f"A call on weights that no layer holds, {text}" for text in heard.get(None, [])]
    return "\n".join(lines) or f"{_class_name(module)} has no recurrent layer."


def _class_name(layer: nn.Module) -> str:
    return getattr(layer, "original_name", type(layer).__name__)  # a ScriptModule has one


def _foresee(layer: Fused, *inputs: Any, **options: Any) -> str:
    thread = threading.get_ident()

    def instead(event: observer.Event, run: Callable[[], Any]) -> Any:
        return _describe(event) if threading.get_ident() == thread else run()

    with observer.observing(instead):
        return str(layer.forward(*inputs, **options))


def _describe(event: observer.Event) -> str:
    subject = event.call or event.weights[0]
    first = f"in {subject.dtype} on {subject.device} runs {event.route.description}."
    return "\n  ".join([first, *event.details()])


def _listen(model: nn.Module, inputs: Any, options: Any) -> dict[str | None, list[str]]:
    """The different things that were run, by the name of the layer that holds the weights."""
    # Parametrized and pruned weights are made anew for each call, but seldom all of a layer's.
    parameters = [(n, p) for n, m in model.named_modules() for p in m.parameters(recurse=False)]
    heard: dict[str | None, dict[str, None]] = defaultdict(dict)
    thread = threading.get_ident()

    def hear(event: observer.Event, run: Callable[[], Any]) -> Any:
        if threading.get_ident() == thread:
            given = set(map(id, event.weights))
            holders = Counter(name for name, parameter in parameters if id(parameter) in given)
            heard[holders.most_common(1)[0][0] if holders else None][_describe(event)] = None
        return run()

    compiled = "torch._dynamo" in sys.modules
    with (
        _left_as_found(model),
        torch.compiler.set_stance("force_eager") if compiled else nullcontext(),
        dispatch.watched(),
        observer.observing(hear),
    ):
        model(*inputs, **options)
    return {name: list(routes) for name, routes in heard.items()}


def _why_unheard(layer: nn.Module) -> list[str]:
    if isinstance(layer, _SERVED):
        return ["was not called, or called no recurrent operator."]
    if isinstance(layer, (nn.RNNBase, nn.RNNCellBase)):
        return ["runs torch's own operator, since lstm_ext has no kernel for this cell."]
    if _class_name(layer) in _RECURRENT_NAMES and type(layer).__module__.startswith("torch."):
        return ["called none of the operators that lstm_ext serves."]  # quantized or scripted
    return []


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
