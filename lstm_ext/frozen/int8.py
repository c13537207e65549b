"""Which weight matrices 8 bits can hold, and their codes, with a scale for each output."""

import copy
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lstm_ext.core.cells import RNN_RELU
from lstm_ext.core.config import Config, weight_shapes

_LARGEST_CODE = 127
_MOST_COLUMNS = 1 << 16  # so that 32 bits hold any sum of products
# How far rounding may move a gate's pre-activation, for inputs of unit size. Weights that exceed
# it are large, and so magnify the rounding of their inputs as well.
_MOST_GATE_ERROR = 0.15
# How much of one feature's weights rounding may lose. A feature in other units than the rest
# exceeds it, or makes the rest do so; inputs that share one scale would lose as much again.
_MOST_FEATURE_ERROR = 0.02


class Quantized(NamedTuple):
    codes: Tensor  # int8
    scales: Tensor  # float32, with a last axis of 1

    def values(self, like: Tensor) -> Tensor:
        return (self.codes * self.scales).to(like)

    def native_form(self) -> Tensor:
        """As csrc/cpu/int8.h reads it: each row's codes, four to a float, and then its scale."""
        words = F.pad(self.codes, (0, -self.codes.shape[1] % 4)).flatten().view(torch.float32)
        return torch.cat([words.view(len(self.scales), -1), self.scales], 1)


def why_unfit(weight: Tensor) -> str | None:
    if weight.shape[1] > _MOST_COLUMNS:
        return f"int8 serves up to {_MOST_COLUMNS} features, got {weight.shape[1]}"
    if not (weight.is_floating_point() and (weight.is_meta or weight.isfinite().all())):
        return "int8 cannot hold weights that are complex, NaN or infinite"
    return None


def quantize(weight: Tensor) -> Quantized:
    """Quantizing the result's values again changes nothing."""
    weight = weight.detach().to("cpu", torch.float32)
    peaks = F.pad(weight.abs(), (0, 1)).amax(1, keepdim=True)
    # Without its last seven bits, a scale times a code is exact.
    scales = ((peaks / _LARGEST_CODE).view(torch.int32) & ~0x7F).view(torch.float32)
    codes = (weight / scales.where(scales > 0, 1)).round().clamp(-_LARGEST_CODE, _LARGEST_CODE)
    return Quantized(codes.to(torch.int8, memory_format=torch.contiguous_format), scales)


def chosen(config: Config, weights: Sequence[Tensor]) -> list[bool]:
    """Whether each flat weight runs in int8. Rounding a chosen one does not change the answer."""
    h_has_any_scale = config.proj_size > 0 or config.kind == RNN_RELU
    first_layer = "weight_ih", "weight_ih_l0", "weight_ih_l0_reverse"
    return [
        weight.dim() == 2 and _survives(weight, h_has_any_scale or name in first_layer)
        for name, weight in zip(weight_shapes(config), weights, strict=True)
    ]


def _survives(weight: Tensor, features_have_any_scale: bool) -> bool:
    if why_unfit(weight) or weight.is_meta:
        return weight.is_meta
    weight = weight.detach().cpu()
    error = quantize(weight).values(weight).float() - weight.float()
    if (error.norm(dim=1) > _MOST_GATE_ERROR).any():
        return False
    losses = error.double().norm(dim=0) > _MOST_FEATURE_ERROR * weight.double().norm(dim=0)
    return not (features_have_any_scale and losses.any())


def describe(config: Config, weights: Sequence[Tensor]) -> str:
    named = zip(weight_shapes(config), weights, chosen(config, weights), strict=True)
    kept = [name for name, weight, is_int8 in named if weight.dim() == 2 and not is_int8]
    return f"int8 except {' and '.join(kept)}" if kept else "int8"


def is_rounded(weight: Any) -> bool:
    """Whether it is a matrix that its codes and scales give back exactly."""
    if not isinstance(weight, nn.Parameter) or weight.dim() != 2 or weight.is_meta:
        return False
    return not why_unfit(weight) and torch.equal(quantize(weight).values(weight), weight)


class Stored:
    """Stands for a rounded weight in a pickle, which holds its codes and opens as the weight."""

    _by_weight: ClassVar["weakref.WeakValueDictionary[int, Stored]"] = weakref.WeakValueDictionary()

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    @classmethod
    def of(cls, weight: Tensor) -> "Stored":
        """Layers that share a weight share this too, and so still share it when opened."""
        return cls._by_weight.setdefault(id(weight), cls(weight))

    def __reduce__(self) -> Any:
        return stored_weight, (*quantize(self.weight), self.weight.new_empty(0))

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self.weight, memo)


def stored_weight(codes: Tensor, scales: Tensor, like: Tensor) -> nn.Parameter:
    """Stored layers name this function."""
    return nn.Parameter(Quantized(codes, scales).values(like), requires_grad=False)
