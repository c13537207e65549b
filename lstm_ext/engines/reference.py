"""The reference as an engine: for any device, any transform and derivatives of any order."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from lstm_ext import reference
from lstm_ext.core import autocast
from lstm_ext.core.call import Call, Outputs, Rows, state_shapes
from lstm_ext.core.config import group_weights
from lstm_ext.engines import layouts
from lstm_ext.engines.layers import layer_by_layer

OnSteps = Callable[[list[reference.Gates]], None]


def run(
    call: Call,
    rows: Rows,
    inputs: Any,
    on_steps: OnSteps | None = None,
    linear: reference.Linear = F.linear,
) -> Outputs:
    """`on_steps` is shown each direction's steps."""
    x, wide = inputs[0], torch.promote_types(call.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False) if autocast.is_on(x) else nullcontext():
        layer = partial(_layer, on_steps, linear)
        outputs = layer_by_layer(layer, call, rows, autocast.cast(inputs, wide))
    return autocast.cast(outputs, call.dtype)


def _layer(
    on_steps: OnSteps | None, linear: reference.Linear, call: Call, rows: Rows, inputs: Any
) -> Outputs:
    config, (x, h0, c0, *flat) = call.config, inputs
    weights = group_weights(config, flat)
    kept, mask, cells = 1 - config.recurrent_dropout, rows.recurrent_mask, []

    def record(steps: list[reference.Gates]) -> None:
        if call.every_step:
            cells.append(torch.stack([step.c for step in steps]))
        if on_steps:
            on_steps(steps)

    y, last = reference.stack(
        config.kind,
        layouts.to_padded(call, rows, x),
        weights,
        [t.reshape(len(weights), call.batch, t.shape[-1]) for t in (h0, c0) if t is not None],
        layouts.lengths_of(call, rows),
        rows.resets,
        bidirectional=config.bidirectional,
        reverse=config.reverse,
        forget_gate=config.forget_gate,
        masks=None if mask is None else mask.to(x.dtype) / (kept or 1),
        linear=linear,
        observe=record,
    )
    h_n, c_n, *_ = *(t.reshape(s) for t, s in zip(last, state_shapes(call), strict=True)), None
    c_steps = None
    if cells:
        c_steps = layouts.from_padded(layouts.time_major(call), rows, torch.cat(cells, -1))
    return layouts.from_padded(call, rows, y), None if config.is_cell else h_n, c_n, c_steps
