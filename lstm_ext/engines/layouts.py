"""Between a call's layout and (T, B, width), with zeros in the padding and rows as they came."""

import torch
from torch import Tensor

from lstm_ext.core.call import Call, Rows, token_shape


def time_major(call: Call) -> Call:
    return call._replace(batch_first=False)


def to_padded(call: Call, rows: Rows, x: Tensor) -> Tensor:
    if call.packed:
        padded = x.new_zeros(call.steps * call.batch, x.shape[-1])
        x = padded.index_copy(0, _packed_places(call, rows), x)
    x = x.transpose(0, 1) if call.batch_first else x
    return x.reshape(call.steps, call.batch, x.shape[-1])


def from_padded(call: Call, rows: Rows, y: Tensor) -> Tensor:
    if call.packed:
        return y.flatten(0, 1)[_packed_places(call, rows)]
    return y.transpose(0, 1) if call.batch_first else y.reshape(*token_shape(call), y.shape[-1])


def lengths_of(call: Call, rows: Rows) -> Tensor | None:
    if not call.packed:
        return rows.lengths
    lengths = _is_stored(call, rows).sum(0).to(call.device)
    return lengths if rows.order is None else lengths[rows.order.argsort()]


def _packed_places(call: Call, rows: Rows) -> Tensor:
    steps, places = _is_stored(call, rows).nonzero().to(call.device).unbind(1)
    return steps * call.batch + (places if rows.order is None else rows.order[places])


def _is_stored(call: Call, rows: Rows) -> Tensor:
    assert rows.batch_sizes is not None
    return torch.arange(call.batch, device="cpu") < rows.batch_sizes[:, None]
