"""Swaps the LSTMs of a model between torch's classes and the fused ones."""

from types import ModuleType
from typing import Any, TypeVar

import wrapt
from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from lstm_ext.modules import FusedGRU, FusedGRUCell, FusedLSTM, FusedLSTMCell

_Model = TypeVar("_Model", bound=nn.Module)
_FUSED: dict[type, Any] = {
    fused.stock_class: fused for fused in (FusedLSTM, FusedLSTMCell, FusedGRU, FusedGRUCell)
}


def fuse(model: _Model) -> _Model:
    """Convert every nn.LSTM and nn.LSTMCell in `model`, in place, and return it.

    Only each layer's class changes, so parameters, hooks and optimizers stay as they are.
    Subclasses of the two are left alone.
    """
    layers = [
        (name, module, _FUSED[kind])
        for name, module in model.named_modules()
        if (kind := type_before_parametrizations(module)) in _FUSED
    ]
    for name, module, fused_class in layers:
        if taken := [option for option in fused_class.extra_options if hasattr(module, option)]:
            raise ValueError(f"cannot fuse '{name}': its own attributes {taken} would be replaced")
    for _, module, fused_class in layers:
        vars(module).update(fused_class.extra_options)
        _change_class(module, fused_class)
    return model


def unfuse(model: _Model) -> _Model:
    """Undo `fuse`. If a layer uses an option that torch lacks, raise and change nothing."""
    layers: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if type_before_parametrizations(module) in _FUSED.values()
    }
    for name, layer in layers.items():
        layer.refuse_extensions(f"unfused (found at '{name or type(layer).__name__}')")
    for layer in layers.values():
        for option in layer.extra_options:
            delattr(layer, option)
        _change_class(layer, layer.stock_class)
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()
    return model


def _change_class(module: nn.Module, cls: type) -> None:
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
