"""torch's own operators, for artefacts that must run without this package.

TorchScript compiles these functions too, which limits the Python that they use.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.core.config import Config, State, directions, output_size


def _zeros(config: Config, x: Tensor, batch: int, width: int) -> Tensor:
    count = config.num_layers * directions(config)
    return torch.zeros(count, batch, width, dtype=x.dtype, device=x.device)


def _permute(state: Tensor, order: Tensor | None) -> Tensor:
    return state if order is None else state.index_select(1, order)


def _batch_axis(config: Config) -> int:
    return 0 if config.batch_first else 1


def _dense_state(config: Config, x: Tensor, state: Tensor | None, width: int) -> Tensor:
    if state is None:
        return _zeros(config, x, 1 if x.dim() == 2 else x.size(_batch_axis(config)), width)
    return state.unsqueeze(1) if x.dim() == 2 else state


def _packed_state(config: Config, x: PackedSequence, state: Tensor | None, width: int) -> Tensor:
    if state is None:  # the batch size is left a tensor, so that a trace follows it
        return _zeros(config, x.data, x.batch_sizes[0], width)  # type: ignore[arg-type]
    return _permute(state, x.sorted_indices)


def _cell_state(x: Tensor, state: Tensor | None, weight_hh: Tensor) -> Tensor:
    if state is None:
        batch = 1 if x.dim() == 1 else x.size(0)
        return torch.zeros(batch, weight_hh.size(1), dtype=x.dtype, device=x.device)
    return state.unsqueeze(0) if x.dim() == 1 else state


def dense_lstm(
    config: Config, weights: list[Tensor], x: Tensor, hx: State | None, training: bool
) -> tuple[Tensor, State]:
    h = _dense_state(config, x, None if hx is None else hx[0], output_size(config))
    c = _dense_state(config, x, None if hx is None else hx[1], config.hidden_size)
    unbatched, axis = x.dim() == 2, _batch_axis(config)
    y, h, c = torch.lstm(
        x.unsqueeze(axis) if unbatched else x, (h, c), weights, config.bias, config.num_layers,
        config.dropout, training, config.bidirectional, config.batch_first,
    )  # fmt: skip
    return (y.squeeze(axis), (h.squeeze(1), c.squeeze(1))) if unbatched else (y, (h, c))


def dense_gru(
    config: Config, weights: list[Tensor], x: Tensor, hx: Tensor | None, training: bool
) -> tuple[Tensor, Tensor]:
    h = _dense_state(config, x, hx, config.hidden_size)
    unbatched, axis = x.dim() == 2, _batch_axis(config)
    y, h = torch.gru(
        x.unsqueeze(axis) if unbatched else x, h, weights, config.bias, config.num_layers,
        config.dropout, training, config.bidirectional, config.batch_first,
    )  # fmt: skip
    return (y.squeeze(axis), h.squeeze(1)) if unbatched else (y, h)


def packed_lstm(
    config: Config, weights: list[Tensor], x: PackedSequence, hx: State | None, training: bool
) -> tuple[PackedSequence, State]:
    data, batch_sizes, order, inverse = x
    h = _packed_state(config, x, None if hx is None else hx[0], output_size(config))
    c = _packed_state(config, x, None if hx is None else hx[1], config.hidden_size)
    y, h, c = torch.lstm(
        data, batch_sizes, (h, c), weights, config.bias, config.num_layers, config.dropout,
        training, config.bidirectional,
    )  # fmt: skip
    state = _permute(h, inverse), _permute(c, inverse)
    return PackedSequence(y, batch_sizes, order, inverse), state


def packed_gru(
    config: Config, weights: list[Tensor], x: PackedSequence, hx: Tensor | None, training: bool
) -> tuple[PackedSequence, Tensor]:
    data, batch_sizes, order, inverse = x
    y, h = torch.gru(
        data, batch_sizes, _packed_state(config, x, hx, config.hidden_size), weights, config.bias,
        config.num_layers, config.dropout, training, config.bidirectional,
    )  # fmt: skip
    return PackedSequence(y, batch_sizes, order, inverse), _permute(h, inverse)


def lstm_cell(
    x: Tensor,
    hx: State | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> State:
    h = _cell_state(x, None if hx is None else hx[0], weight_hh)
    c = _cell_state(x, None if hx is None else hx[1], weight_hh)
    unbatched = x.dim() == 1
    x = x.unsqueeze(0) if unbatched else x
    h, c = torch.lstm_cell(x, (h, c), weight_ih, weight_hh, bias_ih, bias_hh)
    return (h.squeeze(0), c.squeeze(0)) if unbatched else (h, c)


def gru_cell(
    x: Tensor,
    hx: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Tensor:
    h, unbatched = _cell_state(x, hx, weight_hh), x.dim() == 1
    x = x.unsqueeze(0) if unbatched else x
    h = torch.gru_cell(x, h, weight_ih, weight_hh, bias_ih, bias_hh)
    return h.squeeze(0) if unbatched else h
