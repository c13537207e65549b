"""torch's own LSTM operators, for artefacts that must run without this package.

TorchScript compiles these functions too, which limits the Python that they use.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.core.config import Config, State, directions, output_size


def _zeros(config: Config, x: Tensor, batch: int) -> State:
    count = config.num_layers * directions(config)
    h = torch.zeros(count, batch, output_size(config), dtype=x.dtype, device=x.device)
    return h, torch.zeros(count, batch, config.hidden_size, dtype=x.dtype, device=x.device)


def _permute(state: State, order: Tensor | None) -> State:
    if order is None:
        return state
    return state[0].index_select(1, order), state[1].index_select(1, order)


def dense(
    config: Config, weights: list[Tensor], x: Tensor, hx: State | None, training: bool
) -> tuple[Tensor, State]:
    batch_axis = 0 if config.batch_first else 1
    unbatched = x.dim() == 2
    if unbatched:
        x = x.unsqueeze(batch_axis)
    if hx is None:
        hx = _zeros(config, x, x.size(batch_axis))
    elif unbatched:
        hx = hx[0].unsqueeze(1), hx[1].unsqueeze(1)
    y, h, c = torch.lstm(
        x, hx, weights, config.bias, config.num_layers, config.dropout, training,
        config.bidirectional, config.batch_first,
    )  # fmt: skip
    if unbatched:
        return y.squeeze(batch_axis), (h.squeeze(1), c.squeeze(1))
    return y, (h, c)


def packed(
    config: Config, weights: list[Tensor], x: PackedSequence, hx: State | None, training: bool
) -> tuple[PackedSequence, State]:
    data, batch_sizes, order, inverse = x
    # Left a tensor, so that a trace follows the batch size.
    hx = _zeros(config, data, batch_sizes[0]) if hx is None else _permute(hx, order)  # type: ignore[arg-type]
    y, h, c = torch.lstm(
        data, batch_sizes, hx, weights, config.bias, config.num_layers, config.dropout, training,
        config.bidirectional,
    )  # fmt: skip
    return PackedSequence(y, batch_sizes, order, inverse), _permute((h, c), inverse)


def cell(
    x: Tensor,
    hx: State | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> State:
    unbatched = x.dim() == 1
    if unbatched:
        x = x.unsqueeze(0)
    if hx is None:
        zeros = torch.zeros(x.size(0), weight_hh.size(1), dtype=x.dtype, device=x.device)
        hx = zeros, zeros
    elif unbatched:
        hx = hx[0].unsqueeze(0), hx[1].unsqueeze(0)
    h, c = torch.lstm_cell(x, hx, weight_ih, weight_hh, bias_ih, bias_hh)
    return (h.squeeze(0), c.squeeze(0)) if unbatched else (h, c)
