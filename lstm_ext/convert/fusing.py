"""Swaps the recurrent layers of a model between torch's classes and the fused ones."""

import warnings
from types import ModuleType
from typing import Any, TypeVar

import torch
import wrapt
from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from lstm_ext.engines import routing
from lstm_ext.modules import FUSED_CLASSES, flat_weights
from lstm_ext.modules.base import Fused
from lstm_ext.modules.settings import config_of
from lstm_ext.subclasses import FusedSubclass, fused_subclass
from lstm_ext.subclasses.reading import may_call_an_operator

_Model = TypeVar("_Model", bound=nn.Module)


def fuse(model: _Model) -> _Model:
    """Convert every recurrent layer and cell in `model`, in place, and return it.

    Only each layer's class changes, so parameters, hooks and optimizers stay as they are. A
    subclass gets a class that derives from it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not convert(model):
        warn_of_nothing("fuse", model)
    return model


def convert(model: nn.Module) -> list[Any]:
    """Return the modules that are now fused."""
    exact, derived = [], []
    for name, module in model.named_modules():
        kind: Any = type_before_parametrizations(module)
        if kind in FUSED_CLASSES:
            if taken := [
                option for option in FUSED_CLASSES[kind].extra_options if hasattr(module, option)
            ]:
                raise ValueError(
                    f"cannot fuse '{name}': its own attributes {taken} would be replaced"
                )
            exact.append((module, FUSED_CLASSES[kind]))
        elif _is_unfused_subclass(kind) and may_call_an_operator(kind):
            derived.append((module, fused_subclass(kind)))
    for module, fused_class in exact:
        vars(module).update(fused_class.extra_options)
        flat_weights.drop(module)
    for module, fused_class in exact + derived:
        _change_class(module, fused_class)
    return [module for module in model.modules() if isinstance(module, (Fused, FusedSubclass))]


def _is_unfused_subclass(kind: type) -> bool:
    return issubclass(kind, tuple(FUSED_CLASSES)) and not issubclass(kind, (Fused, FusedSubclass))


def warn_of_nothing(function: str, model: nn.Module) -> None:
    reasons = dict.fromkeys(filter(None, map(_why_left_alone, model.modules())))
    reason = "; ".join(reasons) or (
        "it has none of torch's recurrent layers. For a cell of your own, see lstm_ext.scan"
    )
    warnings.warn(f"lstm_ext.{function} found nothing to convert: {reason}", stacklevel=3)


def _why_left_alone(module: nn.Module) -> str | None:
    kind, names = type(module), {stock.__name__ for stock in FUSED_CLASSES}
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript's layers cannot be changed, but lstm_ext.enable() reaches them"
    if isinstance(getattr(module, "graph", None), torch.fx.Graph):
        return "an exported graph calls operators, not layers. Try lstm_ext.enable()"
    if kind.__module__.startswith("torch.ao.") and kind.__name__ in names:
        return "torch has already quantized its layers. Use lstm_ext.freeze(int8=True) instead"
    if _is_unfused_subclass(kind):
        return f"{kind.__name__} has arithmetic of its own, which lstm_ext.scan can run"
    return None


def unfuse(model: _Model) -> _Model:
    """Undo `fuse`. If a layer uses an option that torch lacks, raise and change nothing."""
    layers: dict[str, Any] = {name: m for name, m in model.named_modules() if _can_go_back(m)}
    for name, layer in layers.items():
        fate = f"unfused (found at '{name or type(layer).__name__}')"
        if not isinstance(layer, FusedSubclass):  # in eval mode too, since it may yet be trained
            routing.refuse_extensions(fate, config_of(layer, True, layer.extra_options))
    for layer in layers.values():
        if isinstance(layer, FusedSubclass):
            _change_class(layer, layer.unfused_class)
        else:
            for option in layer.extra_options:
                delattr(layer, option)
            _change_class(layer, layer.stock_class)
        flat_weights.store(layer)
    return model


def _can_go_back(module: Any) -> bool:
    exact = type_before_parametrizations(module) in FUSED_CLASSES.values()
    return (exact or isinstance(module, FusedSubclass)) and module._frozen_weights is None


def _change_class(module: Any, cls: type) -> None:
    if is_parametrized(module):  # torch keeps the parametrized weights on a class of their own
        cls = type(cls)(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(module))))
    module.__class__ = cls


def _register_with_quantization(mappings: ModuleType) -> None:
    """quantize_dynamic looks a layer up by its exact class."""
    table = mappings.DEFAULT_DYNAMIC_QUANT_MODULE_MAPPINGS

    class QuantizedAsStock:
        @staticmethod
        def from_float(layer: Any, **options: Any) -> nn.Module:
            layer.refuse_extensions("quantized")
            return table[layer.stock_class].from_float(layer.stock, **options)

    table |= {fused: QuantizedAsStock for stock, fused in FUSED_CLASSES.items() if stock in table}


wrapt.register_post_import_hook(
    _register_with_quantization, "torch.ao.quantization.quantization_mappings"
)
