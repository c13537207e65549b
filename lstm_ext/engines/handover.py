"""Hands a call to torch's own operator, or to an exporter."""

import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.core import torch_private
from lstm_ext.core.config import Config
from lstm_ext.engines import onnx, routing, stock


def to_exporter(
    config: Config,
    weights: list[Tensor],
    input: Any,
    hx: Any,
    lengths: Any,
    resets: Any,
    training: bool,
) -> Any:
    if torch.onnx.is_in_onnx_export() and routing.in_use(config, lengths, resets):
        return onnx.run(config, weights, input, hx, lengths, resets)
    routing.refuse_extensions("exported or traced", config, lengths, resets)
    return to_torch(config, weights, input, hx, training)


def to_torch(config: Config, weights: list[Tensor], input: Any, hx: Any, backward: bool) -> Any:
    state = None if hx is None else hx if config.is_gru else (hx[0], hx[1])
    operator: Any
    if config.is_cell:
        operator = stock.gru_cell if config.is_gru else stock.lstm_cell
        return operator(input, state, *weights)
    if isinstance(input, PackedSequence):
        operator = stock.packed_gru if config.is_gru else stock.packed_lstm
    else:
        operator = stock.dense_gru if config.is_gru else stock.dense_lstm
    # cuDNN allows backward only in training mode, which is harmless at a dropout rate of zero.
    training = config.dropout > 0 or (backward and not weights[0].is_cpu)
    if torch.compiler.is_dynamo_compiling():
        return operator(config, weights, input, state, training)
    exporting = torch_private.is_exporting()
    with (
        warnings.catch_warnings(),
        torch_private.layers_of_any_length(config.is_gru) if exporting else nullcontext(),
    ):
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        return operator(config, weights, input, state, training)
