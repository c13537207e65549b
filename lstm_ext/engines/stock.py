"""torch's own operators, for artefacts that must run without this package.

TorchScript compiles these functions too, so each operator is named outright, by the layer's `mode`.
`states` is h and any c, or empty for zeros.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.core.config import Config, directions, output_size


def _zeros(mode: str, config: Config, x: Tensor, batch: int) -> list[Tensor]:
    count = config.num_layers * directions(config)
    widths = [output_size(config), config.hidden_size] if mode == "LSTM" else [config.hidden_size]
    return [torch.zeros(count, batch, width, dtype=x.dtype, device=x.device) for width in widths]


def _permute(states: list[Tensor], order: Tensor | None) -> list[Tensor]:
    return [state if order is None else state.index_select(1, order) for state in states]


def dense(
    mode: str,
    config: Config,
    weights: list[Tensor],
    x: Tensor,
    states: list[Tensor],
    training: bool,
) -> tuple[Tensor, list[Tensor]]:
    unbatched, axis = x.dim() == 2, 0 if config.batch_first else 1
    if unbatched:
        x, states = x.unsqueeze(axis), [state.unsqueeze(1) for state in states]
    if len(states) == 0:
        states = _zeros(mode, config, x, x.size(axis))
    options = (
        weights, config.bias, config.num_layers, config.dropout, training, config.bidirectional,
        config.batch_first,
    )  # fmt: skip
    if mode == "LSTM":
        y, h, c = torch.lstm(x, states, *options)
        states = [h, c]
    else:
        if mode == "GRU":
            y, h = torch.gru(x, states[0], *options)
        elif mode == "RNN_TANH":
            y, h = torch.rnn_tanh(x, states[0], *options)
        else:
            y, h = torch.rnn_relu(x, states[0], *options)
        states = [h]
    return (y.squeeze(axis), [state.squeeze(1) for state in states]) if unbatched else (y, states)


def packed(
    mode: str,
    config: Config,
    weights: list[Tensor],
    x: PackedSequence,
    states: list[Tensor],
    training: bool,
) -> tuple[PackedSequence, list[Tensor]]:
    data, sizes, order, inverse = x
    states = _permute(states, order)
    if len(states) == 0:  # the batch size is left a tensor, so that a trace follows it
        states = _zeros(mode, config, data, sizes[0])  # type: ignore[arg-type]
    options = weights, config.bias, config.num_layers, config.dropout, training
    if mode == "LSTM":
        y, h, c = torch.lstm(data, sizes, states, *options, config.bidirectional)
        states = [h, c]
    else:
        if mode == "GRU":
            y, h = torch.gru(data, sizes, states[0], *options, config.bidirectional)
        elif mode == "RNN_TANH":
            y, h = torch.rnn_tanh(data, sizes, states[0], *options, config.bidirectional)
        else:
            y, h = torch.rnn_relu(data, sizes, states[0], *options, config.bidirectional)
        states = [h]
    return PackedSequence(y, sizes, order, inverse), _permute(states, inverse)


def cell(
    mode: str,
    x: Tensor,
    states: list[Tensor],
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> list[Tensor]:
    unbatched, weights = x.dim() == 1, (weight_ih, weight_hh, bias_ih, bias_hh)
    if unbatched:
        x, states = x.unsqueeze(0), [state.unsqueeze(0) for state in states]
    if len(states) == 0:
        zeros = torch.zeros(x.size(0), weight_hh.size(1), dtype=x.dtype, device=x.device)
        states = [zeros, zeros]
    if mode == "LSTM":
        h, c = torch.lstm_cell(x, states, *weights)
        states = [h, c]
    elif mode == "GRU":
        states = [torch.gru_cell(x, states[0], *weights)]
    elif mode == "RNN_TANH":
        states = [torch.rnn_tanh_cell(x, states[0], *weights)]
    else:
        states = [torch.rnn_relu_cell(x, states[0], *weights)]
    return [state.squeeze(0) for state in states] if unbatched else states
