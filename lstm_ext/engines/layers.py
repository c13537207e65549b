"""A stack as one call for each layer, for engines that must see what passes between them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lstm_ext.core.call import Call, Engine, Outputs, Rows, one_layer
from lstm_ext.core.config import directions


def layer_by_layer(
    engine: Engine,
    call: Call,
    rows: Rows,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
) -> Outputs:
    config = call.config
    if config.num_layers == 1:
        return engine(call, rows, x, h0, c0, weights)
    sides, count = directions(config), len(weights) // config.num_layers
    last_h, last_c = [], []
    for layer in range(config.num_layers):
        h, c, keep = (
            t if t is None else t.narrow(0, layer * sides, sides) for t in (h0, c0, rows.keep)
        )
        x, h_n, c_n, _ = engine(
            one_layer(call, layer),
            rows._replace(keep=keep, passed=None),
            _drop(call, rows, x, layer - 1) if layer and config.dropout > 0 else x,
            h,
            c,
            weights[layer * count : (layer + 1) * count],
        )
        last_h += [] if h_n is None else [h_n]
        last_c += [] if c_n is None else [c_n]
    return x, torch.cat(last_h), torch.cat(last_c) if last_c else None, None


def _drop(call: Call, rows: Rows, y: Tensor, layer: int) -> Tensor:
    rate, axis = call.config.dropout, int(call.batch_first)
    y = y.transpose(0, axis)  # torch draws its masks time-major
    if rows.passed is None:
        return F.dropout(y, rate).transpose(0, axis)
    return (y * rows.passed[layer].view(y.shape) / (1 - rate or 1)).transpose(0, axis)
