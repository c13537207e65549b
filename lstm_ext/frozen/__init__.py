"""freeze(): a copy of a model for serving, whose recurrent layers pack their weights once."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lstm_ext.convert.fusing import fuse
from lstm_ext.core import torch_private
from lstm_ext.frozen.int8 import quantize
from lstm_ext.frozen.layers import Frozen, frozen_class, matrices, weights_of
from lstm_ext.frozen.weights import FrozenWeights
from lstm_ext.subclasses import FusedSubclass

_Model = TypeVar("_Model", bound=nn.Module)
_RECURRENT = nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell


def freeze(model: _Model, int8: bool = False) -> _Model:
    """Return a copy of `model`, in eval mode, with every LSTM and GRU layer and cell frozen.

    A frozen layer is called as before, from any number of threads, and has no gradients.

    Args:
        int8: Round the weight matrices to 8 bits, and on the CPU their inputs too.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(int8, bool):
        raise TypeError(f"int8 must be True or False, got {int8!r}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript model cannot be frozen: run it under lstm_ext.enable()")
    with torch.inference_mode(False), torch.no_grad():
        frozen = _copy(model).eval()
        layers = [module for module in frozen.modules() if isinstance(module, _RECURRENT)]
        for layer in layers:
            _settle_weights(layer)
        fuse(frozen)
        for layer in layers:
            _freeze_layer(layer, int8)
    return frozen


def _copy(model: _Model) -> _Model:
    """deepcopy refuses computed tensors, such as a pruned weight or a state that a module keeps."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in *vars(module).values(), *module.buffers(recurse=False):
            for item in value if isinstance(value, (list, tuple)) else [value]:
                if isinstance(item, Tensor) and not item.is_leaf:
                    memo[id(item)] = item.detach().clone()
    return copy.deepcopy(model, memo)


def _settle_weights(layer: Any) -> None:
    """Make parameters of the weights that torch's utilities compute for each call."""
    for hook in torch_private.pre_hooks(layer):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(layer, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(layer, hook.name)
        elif isinstance(hook, prune.BasePruningMethod):
            prune.remove(layer, torch_private.pruned_name(hook))
    if parametrize.is_parametrized(layer):
        # remove_parametrizations edits a class that the original shares, so the copy gets its own.
        shared = type(layer)
        layer.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
        for name in list(layer.parametrizations):
            parametrize.remove_parametrizations(layer, name)


def _freeze_layer(layer: Any, as_int8: bool) -> None:
    if not isinstance(layer, Frozen):
        original: Any = layer.unfused_class if isinstance(layer, FusedSubclass) else type(layer)
        layer.__class__ = frozen_class(original)
    layer._frozen_weights = FrozenWeights(as_int8)
    rounded = matrices(layer) if as_int8 else {}
    for name, weight in weights_of(layer).items():  # new parameters, since others may share the old
        values = quantize(weight).values(weight) if name in rounded else weight.detach()
        setattr(layer, name, nn.Parameter(values, requires_grad=False))
