"""Finds the module that made a recurrent call, and its name in the model."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from lstm_ext.core.bounded import remember
from lstm_ext.core.config import Config
from lstm_ext.engines.observer import Event


class Layer(NamedTuple):
    name: str
    kind: str
    sizes: str = ""

    def cells(self) -> dict[str, str]:
        return {"layer": self.name, "class": self.kind, "sizes": self.sizes}


def class_name(module: Any) -> str:
    name = getattr(module, "original_name", type(module).__name__)  # a ScriptModule has one
    return f"quantized {name}" if is_quantized(module) else name


def is_quantized(module: Any) -> bool:
    return type(module).__module__.startswith("torch.ao.nn.quantized")


class Namer:
    """Names are paths in `model`, or else in the outermost module that has a method running."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._model = model
        self._known: dict[Any, tuple[weakref.ref[nn.Module], Layer]] = {}

    def layer_of(self, event: Event) -> Layer:
        caller = next(_running_modules(), None)
        if caller is None:
            return self._find(event, caller)
        # Parametrized and pruned weights are made anew for each call, but seldom all of a layer's.
        weight = next((w for w in event.weights if type(w) is nn.Parameter), None)
        key = id(caller), id(weight), event.config or _sizes(event)
        known = self._known.get(key)
        if not known or known[0]() is not caller:  # another module may have taken over its id
            known = remember(self._known, key, (weakref.ref(caller), self._find(event, caller)))
        return known[1]

    def _find(self, event: Event, caller: nn.Module | None) -> Layer:
        owner = event.owner if isinstance(event.owner, nn.Module) else None
        given = set(map(id, event.weights))
        roots = [self._model, *reversed(list(_running_modules())), owner]
        for root in (module for module in roots if module is not None):
            names = {id(module): (name, module) for name, module in root.named_modules()}
            holders = Counter(
                key
                for key, (_, module) in names.items()
                for parameter in module.parameters(recurse=False)
                if id(parameter) in given and event.config
            )
            # A weight that two layers share counts for the one that is running.
            by_weights = sorted(holders, key=lambda key: (-holders[key], key != id(caller)))
            for key in id(owner), *by_weights, id(caller):
                if key in names:
                    name, module = names[key]
                    prefix = "" if root is self._model else class_name(root)
                    path = ".".join(filter(None, (prefix, name))) if name else ""
                    return Layer(path, class_name(module), _sizes(event))
        return Layer("", "function", _sizes(event))


def _running_modules() -> Iterator[nn.Module]:
    """Those whose methods are on this thread's stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module
        frame = frame.f_back


def _sizes(event: Event) -> str:
    config: Config | None = event.config
    if config is None:
        code = getattr(event.owner, "__code__", None)
        return f"scan of {code.co_name}, line {code.co_firstlineno}" if code else "scan"
    stack = f"{config.num_layers} x " * (config.num_layers > 1) + f"{config.hidden_size} units"
    projected = f", projected to {config.proj_size}" * (config.proj_size > 0)
    return stack + projected + ", bidirectional" * config.bidirectional
