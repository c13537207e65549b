"""freeze(): a copy of a model for serving, whose recurrent layers pack their weights once."""

import copy
from collections import Counter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from lstm_ext.convert import fusing
from lstm_ext.frozen.int8 import chosen, quantize, why_unfit
from lstm_ext.frozen.layers import make_frozen, parameters_of
from lstm_ext.modules import FUSED_CLASSES, hooks

_Model = TypeVar("_Model", bound=nn.Module)


def freeze(model: _Model, int8: bool = False) -> _Model:
    """Return a copy of `model` for serving, with every recurrent layer and cell frozen.

    The copy is in eval mode and has no gradients. It is called as before, by any thread.

    Args:
        int8: Round the weight matrices to 8 bits, and on the CPU their inputs too. Those that
            8 bits would damage stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(int8, bool):
        raise TypeError(f"int8 must be True or False, got {int8!r}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript model cannot be frozen: run it under lstm_ext.enable()")
    with torch.inference_mode(False), torch.no_grad():
        with _DetachingCopies():
            frozen = copy.deepcopy(model)
        frozen.eval()
        for module in list(frozen.modules()):
            if isinstance(module, tuple(FUSED_CLASSES)):
                _settle_weights(module)
        for parameter in frozen.parameters():
            parameter.requires_grad = False  # unlike requires_grad_, this takes a lazy one too
        layers = fusing.convert(frozen)
        for layer in layers:
            make_frozen(layer, int8)
        if int8:
            _round_weights(frozen, layers)
    if not layers:
        fusing.warn_of_nothing("freeze", model)
    return frozen


class _DetachingCopies(TorchFunctionMode):
    """deepcopy refuses computed tensors, such as a pruned weight or a state that a module keeps."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def _settle_weights(layer: Any) -> None:
    """Make parameters of the weights that torch's utilities compute for each call."""
    for hook in hooks.pre_hooks(layer):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(layer, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(layer, hook.name)
        elif isinstance(hook, prune.BasePruningMethod):
            prune.remove(layer, hooks.pruned_name(hook))
    if parametrize.is_parametrized(layer):
        # remove_parametrizations edits a class that the original shares, so the copy gets its own.
        shared: Any = type(layer)
        layer.__class__ = type(shared)(shared.__name__, shared.__bases__, dict(vars(shared)))
        for name in list(layer.parametrizations):
            parametrize.remove_parametrizations(layer, name)
            if not isinstance(weight := getattr(layer, name), nn.Parameter):
                setattr(layer, name, nn.Parameter(weight))


def _round_weights(model: nn.Module, layers: list[Any]) -> None:
    """So that exports and GPUs use the same weights. One that another module shares stays exact."""
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    in_int8: Counter[Any] = Counter()
    for config, weights in filter(None, map(parameters_of, layers)):
        for reason in filter(None, (why_unfit(weight) for weight in weights if weight.dim() == 2)):
            raise ValueError(reason)
        in_int8.update(
            {w for w, is_int8 in zip(weights, chosen(config, weights), strict=True) if is_int8}
        )
    for weight, count in in_int8.items():
        if count == holders[weight] and not weight.is_meta:
            weight.data = quantize(weight).values(weight)  # a view may share the old memory
