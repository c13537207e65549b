"""The reference as an engine: for any device, any transform and derivatives of any order."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from lstm_ext import reference
from lstm_ext.core import checks
from lstm_ext.core.config import Config, Outputs, Rows, group_weights


def to_padded(config: Config, rows: Rows, x: Tensor) -> Tensor:
    """From the call's layout to (T, B, width)."""
    if rows.batch_sizes is not None:
        padded = x.new_zeros(len(rows.batch_sizes) * rows.batch, x.shape[-1])
        padded = padded.index_copy(0, _packed_places(rows.batch_sizes, rows.batch).to(x.device), x)
        return padded.unflatten(0, (-1, rows.batch))
    return x[None] if config.is_cell else x.transpose(0, int(config.batch_first))


def from_padded(config: Config, rows: Rows, y: Tensor) -> Tensor:
    if rows.batch_sizes is not None:
        return y.flatten(0, 1)[_packed_places(rows.batch_sizes, rows.batch)]
    return y[0] if config.is_cell else y.transpose(0, int(config.batch_first)).contiguous()


def _packed_places(batch_sizes: Tensor, batch: int) -> Tensor:
    return _is_stored(batch_sizes, batch).flatten().nonzero()[:, 0]


def _is_stored(batch_sizes: Tensor, batch: int) -> Tensor:
    return torch.arange(batch, device="cpu") < batch_sizes[:, None]


def run(
    config: Config,
    rows: Rows,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    observe: Callable[[list[reference.Gates]], None] | None = None,
) -> Outputs:
    wide = torch.promote_types(x.dtype, torch.float32)

    def widen(tensor: Tensor) -> Tensor:
        return tensor.to(x.dtype).to(wide)

    hx = None if h0 is None or c0 is None else (widen(h0), widen(c0))
    if hx is not None and config.is_cell:
        hx = hx[0][None], hx[1][None]
    lengths = rows.lengths
    if rows.batch_sizes is not None:
        lengths = _is_stored(rows.batch_sizes, rows.batch).sum(0).to(x.device)
    kept = 1 - config.recurrent_dropout
    with (
        torch.autocast(x.device.type, enabled=False) if checks.autocast_is_on(x) else nullcontext()
    ):
        y, (h_n, c_n) = reference.lstm(
            widen(to_padded(config, rows, x)),
            group_weights(config, [widen(weight) for weight in weights]),
            hx,
            lengths,
            rows.resets,
            bidirectional=config.bidirectional,
            reverse=config.reverse,
            forget_gate=config.forget_gate,
            masks=None if rows.keep is None else rows.keep.to(wide) / (kept or 1),
            observe=observe,
        )
    if config.is_cell:
        h_n, c_n = h_n[0], c_n[0]
    return from_padded(config, rows, y).to(x.dtype), h_n.to(x.dtype), c_n.to(x.dtype)
