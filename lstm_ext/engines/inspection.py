"""Records the gates or the states of each layer as a call runs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext import reference
from lstm_ext.backends.cuda.verdicts import NoKernelError
from lstm_ext.core import checks
from lstm_ext.core.call import Call, Outputs, Route, Rows, Tensors, as_states
from lstm_ext.core.config import Config, cell_kind, group_weights
from lstm_ext.engines import eager, layouts, observer, prepared, routing
from lstm_ext.engines import reference as reference_engine
from lstm_ext.engines.layers import layer_by_layer
from lstm_ext.reference import Gates

_Visitor = Callable[[Route, Call, Rows, Tensors], Outputs]


def _visit_layers(
    visit: _Visitor,
    config: Config,
    weights: list[Tensor],
    input: Any,
    hx: Any = None,
    lengths: Any = None,
    resets: Any = None,
) -> None:
    arguments = weights, input, hx, *checks.as_tensors(lengths, resets)
    found = prepared.prepare(config, *arguments)
    route = found.route if found.route.engine else routing.INSPECTED

    def visit_layer(call: Call, rows: Rows, inputs: Tensors) -> Outputs:
        try:
            return visit(route, call, rows, inputs)
        except NoKernelError:
            return visit(routing.SET_ASIDE[1], call, rows, inputs)

    run = partial(layer_by_layer, visit_layer, *prepared.engine_arguments(found, *arguments))
    if torch.compiler.is_dynamo_compiling() or not observer.observers:
        run()
    else:
        observer.observe(observer.Event(route, weights, input, config, found.call), run)


def record_states(
    config: Config,
    weights: list[Tensor],
    input: Any,
    hx: Any = None,
    lengths: Any = None,
    resets: Any = None,
) -> list[Tensor]:
    """h and any c, each of shape (layers * directions, T, B, size)."""
    arguments = weights, input, hx, lengths, resets
    if lengths is None and _is_one_step(config, input):  # whose states are the last ones
        last = as_states(config, prepared.run(config, *arguments)[1])
        return [state.unsqueeze(1) for state in last]
    layers: list[list[Tensor]] = []

    def visit(route: Route, call: Call, rows: Rows, inputs: Tensors) -> Outputs:
        assert route.engine is not None
        outputs = route.engine(
            call._replace(every_step=cell_kind(config).has_cell_state), rows, inputs
        )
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
def record_gates(
    config: Config, weights: list[Tensor], input: Any, *args: Any, **kwargs: Any
) -> list[Gates]:
    layers: list[Gates] = []

    def visit(route: Route, call: Call, rows: Rows, inputs: Tensors) -> Outputs:
        run = _from_kernels if route is routing.KERNELS else _from_reference
        outputs, directions = run(call, rows, inputs)
        ifgoc = [torch.cat(parts, -1).to(call.dtype) for parts in zip(*directions, strict=True)]
        fields = [*(layouts.from_padded(call, rows, values) for values in ifgoc), outputs[0]]
        layers.append(Gates(*(_like(input, values) for values in fields)))
        return outputs

    _visit_layers(visit, config._replace(save_memory=False), weights, input, *args, **kwargs)
    return layers


def _from_kernels(call: Call, rows: Rows, inputs: Any) -> tuple[Outputs, list[Sequence[Tensor]]]:
    passes, wide = eager.passes_for(call), torch.promote_types(call.dtype, torch.float32)
    outputs, saved, _ = passes.forward_and_save(rows, inputs, False)
    lengths = layouts.lengths_of(call, rows)
    gemms = passes.saved_part(saved, "gates")[0].movedim(-2, 0)
    cells = passes.saved_part(saved, "cells")
    directions: list[Sequence[Tensor]] = []
    for direction, w in enumerate(group_weights(call.config, inputs[3:])):
        z, c = (
            layouts.to_padded(layouts.time_major(call), rows, values[direction])
            for values in (gemms, cells)
        )
        z, w = z.to(wide), w._replace(weight_hr=None)
        if call.config.layer_norm:
            z = reference.add_products(*z.chunk(2, -1), w)  # type: ignore[call-arg, arg-type]
        gates: Sequence[Tensor] = reference.update(z, c.to(wide), w, call.config.forget_gate)[:5]
        if lengths is not None:
            active = (torch.arange(call.steps, device=call.device)[:, None] < lengths)[..., None]
            gates = [torch.where(active, values, 0) for values in gates]
        directions.append(gates)
    return outputs, directions


def _from_reference(call: Call, rows: Rows, inputs: Any) -> tuple[Outputs, list[Sequence[Tensor]]]:
    directions: list[Sequence[Tensor]] = []

    def observe(steps: list[Gates]) -> None:
        directions.append([torch.stack(part) for part in list(zip(*steps, strict=True))[:5]])

    return reference_engine.run(call, rows, inputs, observe), directions


def _like(input: Any, values: Tensor) -> Any:
    return PackedSequence(values, *input[1:]) if isinstance(input, PackedSequence) else values
