"""Swaps the recurrent layers of a model between torch's classes and the fused ones."""

from types import ModuleType
from typing import Any, TypeVar

import wrapt
from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from lstm_ext.core import torch_private
from lstm_ext.engines import routing
from lstm_ext.modules import FusedGRU, FusedGRUCell, FusedLSTM, FusedLSTMCell
from lstm_ext.modules.base import Fused
from lstm_ext.subclasses import FusedSubclass, fused_subclass

_Model = TypeVar("_Model", bound=nn.Module)
_FUSED: dict[type, Any] = {
    fused.stock_class: fused for fused in (FusedLSTM, FusedLSTMCell, FusedGRU, FusedGRUCell)
}


def fuse(model: _Model) -> _Model:
    """Convert every LSTM and GRU layer and cell in `model`, in place, and return it.

    Only each layer's class changes, so parameters, hooks and optimizers stay as they are. A
    subclass gets a class that derives from it.
    """
    exact, derived = [], []
    for name, module in model.named_modules():
        kind: Any = type_before_parametrizations(module)
        if kind in _FUSED:
            if taken := [
                option for option in _FUSED[kind].extra_options if hasattr(module, option)
            ]:
                raise ValueError(
                    f"cannot fuse '{name}': its own attributes {taken} would be replaced"
                )
            exact.append((module, _FUSED[kind]))
        elif issubclass(kind, tuple(_FUSED)) and not issubclass(kind, (Fused, FusedSubclass)):
            derived.append((module, fused_subclass(kind)))
    for module, fused_class in exact:
        vars(module).update(fused_class.extra_options)
        torch_private.drop_flat_weights(module)
    for module, fused_class in exact + derived:
        _change_class(module, fused_class)
    return model


def unfuse(model: _Model) -> _Model:
    """Undo `fuse`. If a layer uses an option that torch lacks, raise and change nothing."""
    layers: dict[str, Any] = {name: m for name, m in model.named_modules() if _can_go_back(m)}
    for name, layer in layers.items():
        fate = f"unfused (found at '{name or type(layer).__name__}')"
        if not isinstance(layer, FusedSubclass):  # in eval mode too, since it may yet be trained
            rate = layer.recurrent_dropout
            routing.refuse_extensions(fate, layer.fused_config()._replace(recurrent_dropout=rate))
    for layer in layers.values():
        if isinstance(layer, FusedSubclass):
            _change_class(layer, layer.unfused_class)
        else:
            for option in layer.extra_options:
                delattr(layer, option)
            _change_class(layer, layer.stock_class)
        torch_private.store_flat_weights(layer)
    return model


def _can_go_back(module: Any) -> bool:
    exact = type_before_parametrizations(module) in _FUSED.values()
    return (exact or isinstance(module, FusedSubclass)) and module._frozen_weights is None


def _change_class(module: Any, cls: type) -> None:
    if is_parametrized(module):  # torch keeps the parametrized weights on a class of their own
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(module))))
    module.__class__ = cls


def _register_with_quantization(mappings: ModuleType) -> None:
    """quantize_dynamic looks a layer up by its exact class."""
    table = mappings.DEFAULT_DYNAMIC_QUANT_MODULE_MAPPINGS

    class QuantizedAsStock:
        @staticmethod
        def from_float(layer: Any, **options: Any) -> nn.Module:
            layer.refuse_extensions("quantized")
            return table[layer.stock_class].from_float(layer.stock, **options)

    table.update(dict.fromkeys(_FUSED.values(), QuantizedAsStock))


wrapt.register_post_import_hook(
    _register_with_quantization, "torch.ao.quantization.quantization_mappings"
)
