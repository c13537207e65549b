"""One call from start to end: validation, routing, layouts, autocast and dropout."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.core import checks, torch_private
from lstm_ext.core.config import (
    Config,
    Engine,
    Outputs,
    Rows,
    State,
    count_steps,
    directions,
    layer_input_size,
    output_size,
)
from lstm_ext.engines import routing, stock


def run(
    config: Config,
    weights: list[Tensor],
    input: Any,
    hx: Any,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    each_layer: Engine | None = None,
) -> tuple[Any, State]:
    """Return the output and the last state. `each_layer` replaces the routed engine."""
    # A trace would record the checks, with a warning for each.
    tracing = torch.jit.is_tracing()
    batch = 0 if tracing else checks.call(config, weights, input, hx, lengths, resets)
    packed = isinstance(input, PackedSequence)
    x = input.data if packed else input
    state: Any = (None, None) if hx is None else hx
    h0, c0 = state
    route = routing.choose(config, x, (h0, c0, *weights), lengths, resets)
    engine = each_layer or route.engine
    if engine is None:
        return _run_stock(config, weights, input, None if h0 is None else (h0, c0))

    if torch_private.any_autocast_enabled():
        x = x.to(checks.compute_dtype(config, x, c0))
    unbatched = not packed and x.dim() + config.is_cell == 2
    batch_first = config.batch_first and not (packed or unbatched)
    transposed = batch_first
    if config.batch_first and (transposed or not batch_first):
        config = config._replace(batch_first=False)
    if transposed:
        x = x.transpose(0, 1)
    elif unbatched:
        x = x.unsqueeze(-2)
        if h0 is not None:
            h0, c0 = h0.unsqueeze(-2), c0.unsqueeze(-2)
    order = input.sorted_indices if packed else None
    if order is not None and h0 is not None:
        h0, c0 = h0.index_select(1, order), c0.index_select(1, order)

    rows = Rows(input.batch_sizes.contiguous() if packed else None, None, None, None, batch)
    if lengths is not None or resets is not None or config.recurrent_dropout > 0:
        if resets is not None:
            resets = resets[:, None] if unbatched else resets.t() if batch_first else resets
        rows = _add_row_options(config, rows, x, lengths, resets, order, route is routing.KERNELS)

    if each_layer or (config.dropout > 0 and config.num_layers > 1):
        y, h_n, c_n = _run_layers(engine, config, rows, x, h0, c0, weights)
    else:
        y, h_n, c_n = engine(config, rows, x, h0, c0, weights)

    if packed:
        inverse = input.unsorted_indices
        if inverse is not None:
            h_n, c_n = h_n.index_select(1, inverse), c_n.index_select(1, inverse)
        return PackedSequence(y, input.batch_sizes, order, inverse), (h_n, c_n)
    if unbatched:
        return y.squeeze(-2), (h_n.squeeze(-2), c_n.squeeze(-2))
    return y.transpose(0, 1) if transposed else y, (h_n, c_n)


def _add_row_options(
    config: Config,
    rows: Rows,
    x: Tensor,
    lengths: Tensor | None,
    resets: Tensor | None,
    order: Tensor | None,
    eager: bool,
) -> Rows:
    """`resets` is time-major. `order` sorts the rows of packed input."""
    keep = None
    if lengths is not None:
        lengths = lengths.reshape(rows.batch).to(torch.int64)
        checks.length_values(lengths, count_steps(config, rows, x), readable=eager)
        lengths = _move(lengths, x).contiguous()
    if resets is not None:
        resets = _move(resets, x)
    if config.recurrent_dropout > 0:
        shape = config.num_layers * directions(config), rows.batch, output_size(config)
        keep = torch.rand(shape, dtype=torch.float32, device=x.device) >= config.recurrent_dropout
    if order is not None:
        resets, keep = (t if t is None else t.index_select(1, order) for t in (resets, keep))
    return Rows(rows.batch_sizes, lengths, resets, keep, rows.batch)


def _move(tensor: Tensor, x: Tensor) -> Tensor:
    # An asynchronous copy reads pinned memory later, when the caller may have reused it.
    if tensor.is_cpu and not x.is_cpu:
        return tensor.clone().to(x.device, non_blocking=True)
    return tensor.to(x.device)


def _run_layers(
    engine: Engine,
    config: Config,
    rows: Rows,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
) -> Outputs:
    sides, count = directions(config), len(weights) // config.num_layers
    last_h, last_c = [], []
    for layer in range(config.num_layers):
        h, c, keep = (
            t if t is None else t.narrow(0, layer * sides, sides) for t in (h0, c0, rows.keep)
        )
        x, h_n, c_n = engine(
            config._replace(num_layers=1, input_size=layer_input_size(config, layer)),
            rows._replace(keep=keep),
            F.dropout(x, config.dropout) if layer else x,
            h,
            c,
            weights[layer * count : (layer + 1) * count],
        )
        last_h.append(h_n)
        last_c.append(c_n)
    return x, torch.cat(last_h), torch.cat(last_c)


def _run_stock(
    config: Config, weights: list[Tensor], input: Any, hx: State | None
) -> tuple[Any, State]:
    if config.is_cell:
        state = stock.cell(input, hx, *weights)
        return state[0], state
    operator: Any = stock.packed if isinstance(input, PackedSequence) else stock.dense
    # cuDNN allows backward only in training mode, which is harmless at a dropout rate of zero.
    training = config.dropout > 0 or (weights[0].is_cuda and torch.is_grad_enabled())
    if torch.compiler.is_dynamo_compiling():
        return operator(config, weights, input, hx, training)
    exporting = torch_private.is_exporting()
    with (
        warnings.catch_warnings(),
        torch_private.lstm_of_any_length() if exporting else nullcontext(),
    ):
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        return operator(config, weights, input, hx, training)
