"""One call from start to end: validation, routing, autocast, and results in torch's form."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext import _native
from lstm_ext.backends.passes import NO_ROWS
from lstm_ext.core import autocast, checks, torch_private
from lstm_ext.core.call import Call, Outputs
from lstm_ext.core.config import Config
from lstm_ext.engines import eager, routing, stock
from lstm_ext.engines.rows import rows_of, with_dropout_between_layers

# Calls that were valid and went to the kernels as they came, by their Config and signature.
repeated: dict[tuple[Config, bytes | None], eager.EagerPasses] = {}
_MOST_REPEATED = 1024


def run(
    config: Config,
    weights: list[Tensor],
    input: Any,
    hx: Any,
    lengths: Any = None,
    resets: Any = None,
    store: _native.WeightStore | None = None,
) -> Any:
    """Return what torch's layer or cell would. `store` keeps weights that never change, packed."""
    key = None
    inputs: Sequence[Any]
    if lengths is None and resets is None and routing.is_plain_eager():
        key = config, _native.signature(input, hx, weights)
        if passes := repeated.get(key):
            inputs = input, *states_of(config, hx), *weights
            return _results(config, passes.run(NO_ROWS, inputs, store))

    # A trace would record the checks, with a warning for each.
    if torch.jit.is_tracing():
        return _run_exported(config, weights, input, hx, lengths, resets)
    lengths, resets = checks.as_tensor("lengths", lengths), checks.as_tensor("resets", resets)
    call = checks.describe(config, weights, input, hx, lengths, resets)
    inputs = inputs_of(call, weights, input, hx)
    route = routing.choose(call, inputs)
    if route is routing.EXPORTED:
        return _run_exported(config, weights, input, hx, lengths, resets)
    if route.engine is None:
        return _run_stock(config, weights, input, hx)

    rows = rows_of(call, input, lengths, resets, route is routing.KERNELS)
    if route is routing.KERNELS or route is routing.OPERATOR:
        rows = with_dropout_between_layers(call, rows)
    x, h0, c0, *weights = cast(call, inputs)
    if route is not routing.KERNELS:
        outputs = route.engine(call, rows, x, h0, c0, weights)
    else:
        outputs = eager.run(call, rows, x, h0, c0, weights, store)
        if key and key[1] and rows is NO_ROWS:
            if len(repeated) >= _MOST_REPEATED:
                repeated.clear()
            repeated[key] = eager.passes_for(call)
    return _results(config, _repack(input, outputs) if call.packed else outputs)


def states_of(config: Config, hx: Any) -> tuple[Any, Any]:
    """h_0 and c_0."""
    if hx is None or config.is_gru:
        return hx, None
    return hx[0], hx[1]


def inputs_of(call: Call, weights: Sequence[Tensor], input: Any, hx: Any) -> Sequence[Any]:
    return input.data if call.packed else input, *states_of(call.config, hx), *weights


def cast(call: Call, inputs: Sequence[Any]) -> Sequence[Any]:
    if not autocast.is_on(inputs[0]):
        return inputs
    weights = [autocast.cast_weight(call.config, weight, call.dtype) for weight in inputs[3:]]
    return [None if tensor is None else tensor.to(call.dtype) for tensor in inputs[:3]] + weights


def _repack(input: PackedSequence, outputs: Outputs) -> Any:
    y, *states = outputs
    if input.sorted_indices is None and input.unsorted_indices is not None:  # built by hand
        states = [t if t is None else t.index_select(1, input.unsorted_indices) for t in states]
    return PackedSequence(
        y, input.batch_sizes, input.sorted_indices, input.unsorted_indices
    ), *states


def _results(config: Config, outputs: Outputs) -> Any:
    y, h_n, c_n, _ = outputs
    if config.is_cell:
        return y if config.is_gru else (y, c_n)
    return y, h_n if config.is_gru else (h_n, c_n)


def _run_exported(
    config: Config, weights: list[Tensor], input: Any, hx: Any, lengths: Any, resets: Any
) -> Any:
    routing.refuse_extensions("exported or traced", config, lengths, resets)
    return _run_stock(config, weights, input, hx)


def _run_stock(config: Config, weights: list[Tensor], input: Any, hx: Any) -> Any:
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
    training = config.dropout > 0 or (not weights[0].is_cpu and torch.is_grad_enabled())
    if torch.compiler.is_dynamo_compiling():
        return operator(config, weights, input, state, training)
    exporting = torch_private.is_exporting()
    with (
        warnings.catch_warnings(),
        torch_private.layers_of_any_length(config.is_gru) if exporting else nullcontext(),
    ):
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        return operator(config, weights, input, state, training)
