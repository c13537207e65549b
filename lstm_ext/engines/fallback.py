"""The reference as an engine: for any device, any transform and derivatives of any order."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lstm_ext import reference
from lstm_ext.core import autocast
from lstm_ext.core.call import Call, Outputs, Rows, state_shapes
from lstm_ext.core.config import group_weights
from lstm_ext.engines import layouts
from lstm_ext.engines.layers import layer_by_layer

Observer = Callable[[list[reference.Gates]], None]


def run(
    call: Call,
    rows: Rows,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    observe: Observer | None = None,
) -> Outputs:
    """`observe` is shown each direction's steps."""

    def run_layer(*arguments: Any) -> Outputs:
        return _run_layer(observe, *arguments)

    wide = torch.promote_types(call.dtype, torch.float32)
    h0, c0 = (None if state is None else state.to(wide) for state in (h0, c0))
    with torch.autocast(x.device.type, enabled=False) if autocast.is_on(x) else nullcontext():
        outputs = layer_by_layer(
            run_layer, call, rows, x.to(wide), h0, c0, [weight.to(wide) for weight in weights]
        )
    y, h_n, c_n, c_steps = (None if t is None else t.to(call.dtype) for t in outputs)
    assert y is not None
    return y, h_n, c_n, c_steps


def _run_layer(
    observe: Observer | None,
    call: Call,
    rows: Rows,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
) -> Outputs:
    config = call.config
    sides = group_weights(config, weights)
    states = [t.reshape(len(sides), call.batch, t.shape[-1]) for t in (h0, c0) if t is not None]
    kept, cells = 1 - config.recurrent_dropout, []

    def record(steps: list[reference.Gates]) -> None:
        if call.every_step:
            cells.append(torch.stack([step.c for step in steps]))
        if observe:
            observe(steps)

    arguments: dict[str, Any] = {
        "input": layouts.to_padded(call, rows, x),
        "weights": sides,
        "lengths": layouts.lengths_of(call, rows),
        "resets": rows.resets,
        "bidirectional": config.bidirectional,
        "reverse": config.reverse,
        "masks": None if rows.keep is None else rows.keep.to(x.dtype) / (kept or 1),
    }
    shapes, c_n = state_shapes(call), None
    if config.is_gru:
        y, h_n = reference.gru(hx=states[0] if states else None, **arguments)
    else:
        hx = (states[0], states[1]) if states else None
        y, (h_n, c_n) = reference.lstm(
            hx=hx, forget_gate=config.forget_gate, observe=record, **arguments
        )
    return (
        layouts.from_padded(call, rows, y),
        None if config.is_cell else h_n.reshape(shapes[0]),
        None if c_n is None else c_n.reshape(shapes[1]),
        layouts.from_padded(layouts.time_major(call), rows, torch.cat(cells, -1))
        if cells
        else None,
    )
