"""A weight matrix as int8 codes, with a scale for each output."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LARGEST_CODE = 127
_MOST_COLUMNS = 1 << 16  # so that 32 bits hold any sum of products


class Quantized(NamedTuple):
    codes: Tensor  # int8
    scales: Tensor  # float32, with a last axis of 1

    def values(self, like: Tensor) -> Tensor:
        return (self.codes * self.scales).to(like)

    def native_form(self) -> Tensor:
        """As csrc/cpu/bytes.h reads it: each row's codes, four to a float, and then its scale."""
        words = F.pad(self.codes, (0, -self.codes.shape[1] % 4)).flatten().view(torch.float32)
        return torch.cat([words.view(len(self.scales), -1), self.scales], 1)


def quantize(weight: Tensor) -> Quantized:
    """Quantizing the result's values again changes nothing."""
    weight = weight.detach().to("cpu", torch.float32)
    if weight.shape[1] > _MOST_COLUMNS:
        raise ValueError(f"int8 serves up to {_MOST_COLUMNS} features, got {weight.shape[1]}")
    peaks = F.pad(weight.abs(), (0, 1)).amax(1, keepdim=True)
    if not peaks.isfinite().all():
        raise ValueError("int8 cannot hold weights that are NaN or infinite")
    # Without its last seven bits, a scale times a code is exact.
    scales = ((peaks / _LARGEST_CODE).view(torch.int32) & ~0x7F).view(torch.float32)
    codes = (weight / scales.where(scales > 0, 1)).round().clamp(-_LARGEST_CODE, _LARGEST_CODE)
    return Quantized(codes.to(torch.int8, memory_format=torch.contiguous_format), scales)


class Stored:
    """Stands for a weight in a pickle, which holds its codes and opens as the weight."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __reduce__(self) -> Any:
        return stored_weight, (*quantize(self.weight), self.weight.new_empty(0))


def stored_weight(codes: Tensor, scales: Tensor, like: Tensor) -> nn.Parameter:
    """Stored layers name this function."""
    return nn.Parameter(Quantized(codes, scales).values(like), requires_grad=False)
