"""One call from start to end: validation, routing, autocast, and results in torch's form."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext import _native
from lstm_ext.backends.passes import NO_ROWS
from lstm_ext.core import autocast, checks
from lstm_ext.core.call import Call, Outputs, Rows
from lstm_ext.core.config import Config
from lstm_ext.engines import eager, handover, routing, watching
from lstm_ext.engines.rows import rows_of, with_dropout_between_layers

Frozen = Callable[[Call, Rows, Sequence[Any]], Outputs]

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
    frozen: Frozen | None = None,
    training: bool = True,
    kernels_only: bool = False,
    is_plain: bool = False,
) -> Any:
    """Return what torch's layer or cell would.

    Args:
        frozen: Stands in for the kernels, eager or compiled, and takes the inputs uncast.
        training: The mode that an exported or traced operator records.
        kernels_only: Return None instead of running anything but the eager kernels.
        is_plain: The caller has just found `routing.is_plain_eager()` to be true.
    """
    key = None
    if frozen is None and (is_plain or routing.is_plain_eager()):
        key = config, _native.signature(input, hx, weights, lengths, resets)
        if passes := repeated.get(key):
            rows = NO_ROWS
            if passes.has_rows:
                rows = rows_of(passes.call, input, lengths, resets, True)
                rows = with_dropout_between_layers(passes.call, rows)
            return results(config, passes.run(rows, (input, *states_of(config, hx), *weights)))

    # A trace would record the checks, with a warning for each.
    if torch.jit.is_tracing():
        arguments = config, weights, input, hx, lengths, resets, training
        return handover.to_exporter(*arguments)
    if isinstance(lengths, (list, tuple)) or isinstance(resets, (list, tuple)):
        key = None
    lengths, resets = checks.as_tensor("lengths", lengths), checks.as_tensor("resets", resets)
    call = checks.describe(config, weights, input, hx, lengths, resets)
    inputs, weights = inputs_of(call, weights, input, hx), list(weights)
    route = routing.choose(call, inputs)
    declined = kernels_only and route is not routing.KERNELS
    if watching.watchers and not torch.compiler.is_dynamo_compiling():
        watching.report(weights, call, routing.DECLINED if declined and route.engine else route)
    if declined:
        return None
    if route is routing.EXPORTED:
        return handover.to_exporter(config, weights, input, hx, lengths, resets, training)
    if route.engine is None:
        return handover.to_torch(config, weights, input, hx, torch.is_grad_enabled())

    rows = rows_of(call, input, lengths, resets, route is routing.KERNELS)
    if route is routing.KERNELS or route is routing.OPERATOR:
        rows = with_dropout_between_layers(call, rows)
        if frozen is not None:
            outputs = frozen(call, rows, inputs)
            return results(config, _repack(input, outputs) if call.packed else outputs)
    x, h0, c0, *weights = cast(call, inputs)
    if route is not routing.KERNELS:
        outputs = route.engine(call, rows, x, h0, c0, weights)
    else:
        outputs = eager.run(call, rows, x, h0, c0, weights)
        if key and key[1]:
            if len(repeated) >= _MOST_REPEATED:
                repeated.clear()
            repeated[key] = eager.passes_for(call)
    return results(config, _repack(input, outputs) if call.packed else outputs)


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
    (y, *states), (_, batch_sizes, order, inverse) = outputs, input
    if order is None and inverse is not None:  # built by hand
        states = [t if t is None else t.index_select(1, inverse) for t in states]
    return PackedSequence(y, batch_sizes, order, inverse), *states


def results(config: Config, outputs: Outputs) -> Any:
    y, h_n, c_n, _ = outputs
    if config.is_cell:
        return y if config.is_gru else (y, c_n)
    return y, h_n if config.is_gru else (h_n, c_n)
