"""What torch.autocast asks of a recurrent layer."""

import torch
from torch import Tensor

from lstm_ext.core import torch_private
from lstm_ext.core.config import Config


def is_on(x: Tensor) -> bool:
    return (
        torch_private.any_autocast_enabled()
        and not x.is_meta
        and torch.is_autocast_enabled(x.device.type)
    )


def applies(tensor: Tensor) -> bool:
    return is_on(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64


def result_dtype(config: Config, state: Tensor) -> torch.dtype:
    """`state` is the one that the layer carries, or the input if none is given."""
    asked = torch.get_autocast_dtype(state.device.type)
    if (config.is_cell or config.is_gru) and state.is_cpu:  # there torch never narrows it
        return torch.promote_types(asked, state.dtype)
    return asked


def cast_weight(config: Config, weight: Tensor, dtype: torch.dtype) -> Tensor:
    # A loop over a cell should share one copy, as torch's does. Autocast keeps it, and hands it to
    # any product: this one multiplies nothing.
    if config.is_cell and weight.is_cuda and weight.dtype != dtype:
        weight = torch.einsum("...", weight)
    return weight.to(dtype)
