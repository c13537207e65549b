"""Brings packing, `lengths` and `resets` into the form that engines take, and draws dropout."""

from typing import Any

import torch
from torch import Tensor

from lstm_ext.backends.passes import NO_ROWS
from lstm_ext.core import checks
from lstm_ext.core.call import Call, Rows
from lstm_ext.core.config import directions, output_size


def has_rows(call: Call) -> bool:
    return call.packed or call.has_lengths or call.has_resets or call.config.recurrent_dropout > 0


def rows_of(
    call: Call, input: Any, lengths: Tensor | None, resets: Tensor | None, readable: bool
) -> Rows:
    """`readable` says that the tensors have values, which tracing's do not."""
    config = call.config
    if not has_rows(call):
        return NO_ROWS
    batch_sizes = order = mask = None
    if call.packed:
        batch_sizes, order = input.batch_sizes.contiguous(), input.sorted_indices
        order = None if order is None else _move(_as_int64(order), call).contiguous()
    if lengths is not None:
        lengths = _as_int64(lengths if call.batched else lengths[None])
        checks.length_values(lengths, call.steps, readable)
        lengths = _move(lengths, call).contiguous()
    if resets is not None:
        resets = _move(_time_major_flags(call, resets, readable), call)
    if config.recurrent_dropout > 0:
        shape = config.num_layers * directions(config), call.batch, output_size(config)
        drawn = torch.rand(shape, dtype=torch.float32, device=call.device)
        mask = drawn >= config.recurrent_dropout
    return Rows(batch_sizes, order, lengths, resets, mask)


def with_dropout_between_layers(call: Call, rows: Rows) -> Rows:
    config = call.config
    if not (config.dropout > 0 and config.num_layers > 1):
        return rows
    shape = config.num_layers - 1, call.tokens, directions(config) * output_size(config)
    masks = torch.empty(shape, dtype=torch.bool, device=call.device)
    if call.device.type == "cpu":  # one draw for each layer gives the same masks as torch's layer
        for layer in range(config.num_layers - 1):
            masks[layer].bernoulli_(1 - config.dropout)
    else:
        masks.bernoulli_(1 - config.dropout)
    return rows._replace(dropout_masks=masks)


def _time_major_flags(call: Call, resets: Tensor, readable: bool) -> Tensor:
    if resets.dtype != torch.bool:
        numbers, resets = resets, resets != 0
        checks.reset_values(numbers, resets, readable)
    if resets.dim() != 2:  # unbatched, or with a last axis of 1
        resets = resets[:, None] if resets.dim() == 1 else resets[..., 0]
    return resets.t() if call.batch_first else resets


def _as_int64(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.int64 else tensor.long()


def _move(tensor: Tensor, call: Call) -> Tensor:
    if tensor.device == call.device:
        return tensor
    # An asynchronous copy reads pinned memory later, when the caller may have reused it.
    if tensor.is_cpu and call.device.type != "cpu":
        return tensor.clone().to(call.device, non_blocking=True)
    return tensor.to(call.device)
