"""What torch.autocast asks of a recurrent layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lstm_ext.core import torch_private
from lstm_ext.core.cells import GRU, LSTM
from lstm_ext.core.config import Config


def is_on(x: Tensor) -> bool:
    return (
        torch_private.any_autocast_enabled()
        and not x.is_meta
        and torch.is_autocast_enabled(x.device.type)
    )


def setting(input: Any) -> torch.dtype | None:
    """The dtype that autocast asks for on the input's device."""
    is_asked = isinstance(input, Tensor) and is_on(input)
    return torch.get_autocast_dtype(input.device.type) if is_asked else None


def applies(tensor: Tensor) -> bool:
    return is_on(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64


def result_dtype(config: Config, state: Tensor) -> torch.dtype:
    """`state` is the one that the layer carries, or the input if none is given."""
    asked = torch.get_autocast_dtype(state.device.type)
    # On the CPU, torch's GRUs and its LSTM cell add the old state to the new one in its own dtype.
    if state.is_cpu and (config.kind == GRU or (config.kind == LSTM and config.is_cell)):
        return torch.promote_types(asked, state.dtype)
    return asked


def cast(tensors: Sequence[Tensor | None], dtype: torch.dtype) -> Any:
    return tuple([t if t is None or t.dtype is dtype else t.to(dtype) for t in tensors])


def cast_weight(config: Config, weight: Tensor, dtype: torch.dtype) -> Tensor:
    # A loop over a cell should share one cast copy, as torch's does. Autocast caches the operands
    # of any GEMM, and this einsum is one that computes nothing.
    if config.is_cell and weight.is_cuda and weight.dtype != dtype:
        weight = torch.einsum("...", weight)
    return weight.to(dtype)
