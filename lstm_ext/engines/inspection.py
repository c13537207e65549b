"""Records the gates or the states of each layer as a call runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext import reference
from lstm_ext.backends.cuda import backend as cuda
from lstm_ext.backends.passes import backend_for
from lstm_ext.core import checks
from lstm_ext.core.call import Call, Engine, Outputs, Rows
from lstm_ext.core.config import Config, group_weights
from lstm_ext.engines import eager, fallback, layouts, routing, stack
from lstm_ext.engines.layers import layer_by_layer
from lstm_ext.engines.rows import rows_of
from lstm_ext.reference import Gates

# Takes the route, then an engine's arguments.
_Visitor = Callable[..., Outputs]


def _visit_layers(
    visit: _Visitor,
    config: Config,
    weights: list[Tensor],
    input: Any,
    hx: Any,
    lengths: Any,
    resets: Any,
) -> None:
    lengths, resets = checks.as_tensor("lengths", lengths), checks.as_tensor("resets", resets)
    call = checks.describe(config, weights, input, hx, lengths, resets)
    inputs = stack.inputs_of(call, weights, input, hx)
    route = routing.choose(call, inputs)
    rows = rows_of(call, input, lengths, resets, route is routing.KERNELS)
    x, h0, c0, *weights = stack.cast(call, inputs)
    layer_by_layer(lambda *arguments: visit(route, *arguments), call, rows, x, h0, c0, weights)


def record_states(
    config: Config, weights: list[Tensor], input: Any, hx: Any, lengths: Any, resets: Any
) -> list[Tensor]:
    """h and, unless this is a GRU, c: each of shape (layers * directions, T, B, size)."""
    arguments = weights, input, hx, lengths, resets
    if lengths is None and _is_one_step(config, input):  # whose states are the last ones
        last = stack.run(config, *arguments)[1]
        return [state.unsqueeze(1) for state in ([last] if config.is_gru else last)]
    layers: list[list[Tensor]] = []

    def visit(route: routing.Route, call: Call, rows: Rows, *inputs: Any) -> Outputs:
        engine: Engine = route.engine or fallback.run
        outputs = engine(call._replace(every_step=not config.is_gru), rows, *inputs)
        h, c = outputs[0], outputs[3]
        states = [_by_direction(call, rows, h)]
        if c is not None:
            states.append(_by_direction(layouts.time_major(call), rows, c))
        layers.append(states)
        return outputs

    _visit_layers(visit, config, *arguments)
    return [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*layers, strict=True)]


def _is_one_step(config: Config, input: Any) -> bool:
    if not isinstance(input, Tensor) or input.is_nested or input.dim() not in (2, 3):
        return False
    return input.shape[int(config.batch_first and input.dim() == 3)] == 1


def _by_direction(call: Call, rows: Rows, values: Tensor) -> Tensor:
    if call.packed or call.batch_first:
        values = layouts.to_padded(call, rows, values)
    if not call.config.bidirectional:
        return values.unsqueeze(0)
    return values.unflatten(-1, (2, values.shape[-1] // 2)).movedim(-2, 0)


@torch.no_grad()
def record_gates(config: Config, weights: list[Tensor], input: Any, *arguments: Any) -> list[Gates]:
    layers: list[Gates] = []

    def visit(route: routing.Route, call: Call, rows: Rows, *inputs: Any) -> Outputs:
        run = _from_kernels if route is routing.KERNELS else _from_reference
        outputs, sides = run(call, rows, *inputs)
        ifgoc = [torch.cat(parts, -1).to(call.dtype) for parts in zip(*sides, strict=True)]
        fields = [*(layouts.from_padded(call, rows, values) for values in ifgoc), outputs[0]]
        layers.append(Gates(*(_like(input, values) for values in fields)))
        return outputs

    _visit_layers(visit, config._replace(save_memory=False), weights, input, *arguments)
    return layers


def _from_kernels(
    call: Call, rows: Rows, x: Tensor, h0: Any, c0: Any, weights: Sequence[Tensor]
) -> tuple[Outputs, list[Sequence[Tensor]]]:
    passes, wide = eager.passes_for(call), torch.promote_types(call.dtype, torch.float32)
    outputs, saved, _ = passes.forward_and_save(rows, (x, h0, c0, *weights), False)
    lengths = layouts.lengths_of(call, rows)
    products, cells = (passes.saved_part(saved, name) for name in ("gates", "cells"))
    if backend_for(call) is cuda:
        products = cuda.by_direction(products)
    sides: list[Sequence[Tensor]] = []
    for side, w in enumerate(group_weights(call.config, weights)):
        z, c = (
            layouts.to_padded(layouts.time_major(call), rows, values[side])
            for values in (products, cells)
        )
        z, w = z.to(wide), w._replace(weight_hr=None)
        if call.config.layer_norm:
            z = reference.add_products(*z.chunk(2, -1), w)  # type: ignore[call-arg, arg-type]
        gates: Sequence[Tensor] = reference.update(z, c.to(wide), w, call.config.forget_gate)[:5]
        if lengths is not None:
            active = (torch.arange(call.steps, device=x.device)[:, None] < lengths)[..., None]
            gates = [torch.where(active, values, 0) for values in gates]
        sides.append(gates)
    return outputs, sides


def _from_reference(
    call: Call, rows: Rows, x: Tensor, h0: Any, c0: Any, weights: Sequence[Tensor]
) -> tuple[Outputs, list[Sequence[Tensor]]]:
    sides: list[Sequence[Tensor]] = []

    def observe(steps: list[Gates]) -> None:
        sides.append([torch.stack(part) for part in list(zip(*steps, strict=True))[:5]])

    return fallback.run(call, rows, x, h0, c0, weights, observe), sides


def _like(input: Any, values: Tensor) -> Any:
    return PackedSequence(values, *input[1:]) if isinstance(input, PackedSequence) else values
