"""The observer that `explain`, `compare` and `--report` share."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves

from lstm_ext.convert import dispatch
from lstm_ext.core import torch_private
from lstm_ext.core.call import Route
from lstm_ext.core.config import Config
from lstm_ext.diagnostics.layers import Layer, Namer
from lstm_ext.diagnostics.timer import Timer
from lstm_ext.engines import observer
from lstm_ext.engines.observer import Event

QUANTIZED = Route(
    None,
    "torch's own operator, since torch has quantized it",
    advice="leave the model unquantized (in easyocr, quantize=False), and for int8 use "
    "lstm_ext.freeze(model, int8=True)",
)
HAND_WRITTEN = "If a cell is written by hand, lstm_ext.scan(cell, input, state) can fuse its loop."


@dataclass
class Usage:
    """A layer's calls that took one route."""

    layer: Layer
    route: Route
    tensors: str  # their dtype and device
    details: tuple[str, ...]
    timer: Timer
    least: tuple[int, ...]  # of each size of the input
    most: tuple[int, ...]
    calls: int = 0
    draws_masks: bool = False

    def cells(self) -> dict[str, str]:
        sizes = zip(self.least, self.most, strict=True)
        shape = " x ".join(f"{low}-{high}" if low < high else f"{low}" for low, high in sizes)
        return self.layer.cells() | {
            "input": f"{shape}, {self.tensors}",
            "calls": f"{self.calls:,}",
        }

    def notes(self) -> list[str]:
        advice = [f"To change that, {self.route.advice}."] * bool(self.route.advice)
        return [f"runs {self.route.description}.", *advice, *self.details]


class Recorder:
    """Counts and times the recurrent calls of every thread, while it is `recording`."""

    def __init__(self, model: nn.Module | None = None, detailed: bool = False) -> None:
        self.usages: dict[Any, Usage] = {}
        self.overhead = 0.0  # the seconds that recording has added
        self._namer, self._detailed = Namer(model), detailed

    def __call__(self, event: Event, run: Callable[[], Any]) -> Any:
        begun = time.perf_counter()
        if (usage := self.count(event)) is None:
            return run()
        first_node, start = torch_private.next_node_number(), usage.timer.now()
        self.overhead += time.perf_counter() - begun
        results = run()
        usage.timer.add(start, event.seconds_before)
        begun = time.perf_counter()
        usage.timer.add_backward(results, first_node)
        self.overhead += time.perf_counter() - begun
        return results

    def count(self, event: Event) -> Usage | None:
        """A call that a tracer makes is not counted, and neither is one that is bound to raise."""
        packed = isinstance(event.input, PackedSequence)
        x = event.input if type(event.input) is Tensor else tree_leaves(event.input)[0]
        if not isinstance(x, Tensor) or torch.jit.is_tracing() or torch.compiler.is_compiling():
            return None
        shape = tuple(x.shape)
        if packed:
            shape = len(event.input.batch_sizes), int(event.input.batch_sizes[0]), *shape[1:]
        dtype, device = event.call.dtype if event.call else x.dtype, x.device
        details = tuple(event.details()) if self._detailed else ()
        layer, route = self._namer.layer_of(event), event.route
        key = layer, route.description, packed, dtype, device, details, len(shape)
        if (usage := self.usages.get(key)) is None:
            tensors = "packed " * packed + f"{str(dtype).removeprefix('torch.')} on {device}"
            usage = Usage(layer, route, tensors, details, Timer(device), shape, shape)
            usage = self.usages.setdefault(key, usage)
        usage.calls += 1
        if not usage.least == shape == usage.most:
            usage.least = tuple(map(min, usage.least, shape))
            usage.most = tuple(map(max, usage.most, shape))
        if config := event.config:
            usage.draws_masks |= config.dropout > 0 and config.num_layers > 1
        return usage


@contextmanager
def recording(listener: observer.Observer) -> Iterator[None]:
    """Let it hear every recurrent call, whether or not the kernels could serve it."""
    with dispatch.watched(), _quantized_layers_observed(), observer.observing(listener):
        yield


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled code has its routes built in, so it runs as eager code meanwhile."""
    compiled = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if compiled else nullcontext()


@contextmanager
def _quantized_layers_observed() -> Iterator[None]:
    """They have operators of their own, so their classes report the calls."""
    module = sys.modules.get("torch.ao.nn.quantized.dynamic.modules.rnn")
    with ExitStack() as undo:
        for cls in (module.RNNBase, module.RNNCellBase) if module else ():
            if "__call__" not in vars(cls):  # or an outer recording has set it
                cls.__call__ = _call_quantized
                undo.callback(delattr, cls, "__call__")
        yield


def _call_quantized(self: Any, *arguments: Any, **options: Any) -> Any:
    run = partial(nn.Module.__call__, self, *arguments, **options)
    if torch.compiler.is_dynamo_compiling():
        return run()
    config = Config(
        self.input_size,
        self.hidden_size,
        num_layers=getattr(self, "num_layers", 1),
        bidirectional=getattr(self, "bidirectional", False),
    )
    input = arguments[0] if arguments else options.get("input")
    return observer.observe(Event(QUANTIZED, (), input, config), run)
