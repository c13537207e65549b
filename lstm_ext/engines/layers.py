"""A stack as one call for each layer, for engines that must see what passes between them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lstm_ext.core.call import Call, Engine, Outputs, Rows, one_layer
from lstm_ext.core.config import directions


def layer_by_layer(engine: Engine, call: Call, rows: Rows, inputs: Any) -> Outputs:
    config = call.config
    if config.num_layers == 1:
        return engine(call, rows, inputs)
    x, h0, c0, *weights = inputs
    width, count = directions(config), len(weights) // config.num_layers
    last_h, last_c = [], []
    for layer in range(config.num_layers):
        h, c, mask = (
            t if t is None else t.narrow(0, layer * width, width)
            for t in (h0, c0, rows.recurrent_mask)
        )
        x = _drop(call, rows, x, layer - 1) if layer and config.dropout > 0 else x
        x, h_n, c_n, _ = engine(
            one_layer(call, layer),
            rows._replace(recurrent_mask=mask, dropout_masks=None),
            (x, h, c, *weights[layer * count : (layer + 1) * count]),
        )
        last_h += [] if h_n is None else [h_n]
        last_c += [] if c_n is None else [c_n]
    return x, torch.cat(last_h), torch.cat(last_c) if last_c else None, None


def _drop(call: Call, rows: Rows, y: Tensor, layer: int) -> Tensor:
    rate, axis = call.config.dropout, int(call.batch_first)
    y = y.transpose(0, axis)  # torch draws its masks time-major
    if rows.dropout_masks is None:
        return F.dropout(y, rate).transpose(0, axis)
    return (y * rows.dropout_masks[layer].view(y.shape) / (1 - rate or 1)).transpose(0, axis)
