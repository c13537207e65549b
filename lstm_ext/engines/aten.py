"""Hands a call to torch's own operator, or to an exporter."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.core import torch_patches, torch_private
from lstm_ext.core.call import as_hx, as_states
from lstm_ext.core.config import Config, cell_kind
from lstm_ext.engines import onnx, routing, stock


def export(
    config: Config, weights: Sequence[Tensor], input: Any, hx: Any, lengths: Any, resets: Any
) -> Any:
    # Only torch's own translation to ONNX can take a PackedSequence apart.
    is_for_torch = isinstance(input, PackedSequence) and not routing.in_use(config, lengths, resets)
    if torch.onnx.is_in_onnx_export() and not is_for_torch:
        return onnx.run(config, weights, input, hx, lengths, resets)
    routing.refuse_extensions("exported or traced", config, lengths, resets)
    return run(config, weights, input, hx, config.training)


def run(config: Config, weights: Sequence[Tensor], input: Any, hx: Any, backward: bool) -> Any:
    """`backward` says that gradients may be asked for."""
    mode, states = cell_kind(config).operator.upper(), as_states(config, hx)
    if config.is_cell:
        return as_hx(stock.cell(mode, input, states, *weights))
    operator: Any = stock.packed if isinstance(input, PackedSequence) else stock.dense
    # cuDNN allows backward only in training mode, which is harmless at a dropout rate of zero.
    training = config.dropout > 0 or (backward and not weights[0].is_cpu)
    arguments = mode, config, list(weights), input, states, training
    if torch.compiler.is_dynamo_compiling():
        y, states = operator(*arguments)
        return y, as_hx(states)
    with ExitStack() as stack:
        if not weights[0].is_cpu:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contig")
        if torch_private.is_exporting():
            stack.enter_context(torch_patches.layers_of_any_length(mode.lower()))
        y, states = operator(*arguments)
    return y, as_hx(states)
