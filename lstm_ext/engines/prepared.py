"""The one route from a call to what runs it: validation, routing, and results in torch's form."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from lstm_ext._native import signature
from lstm_ext.backends import cpu
from lstm_ext.backends.cuda.verdicts import NoKernelError
from lstm_ext.backends.passes import NO_ROWS, backend_for
from lstm_ext.core import autocast, checks, torch_private
from lstm_ext.core.bounded import remember
from lstm_ext.core.call import BoundEngine, Call, Outputs, Route, Rows, Tensors
from lstm_ext.core.cells import KINDS
from lstm_ext.core.config import Config
from lstm_ext.engines import aten, eager, observer, routing
from lstm_ext.engines.rows import has_rows, rows_of, with_dropout_between_layers

Cache = dict[Any, "PreparedCall"]
_cache: Cache = {}  # of all layers that are not frozen


class Frozen(Protocol):
    """What the route asks of a frozen layer's weights."""

    describe: Callable[[Call, Sequence[Tensor]], str]

    def cache(self, weights: Sequence[Tensor]) -> tuple[Cache, Sequence[Tensor] | None]:
        """Its prepared calls, and the weights again unless those calls hold them, packed."""

    def engine(self, call: Call, inputs: Any, bind: Callable[[], BoundEngine]) -> BoundEngine:
        """`bind` gives the usual engine, which serves where the weights cannot be packed."""


def run(
    config: Config,
    weights: Sequence[Tensor],
    input: Any,
    hx: Any,
    lengths: Any = None,
    resets: Any = None,
    frozen: Frozen | None = None,
) -> Any:
    """Return what torch's layer or cell would."""
    if lengths is not None or resets is not None:
        lengths, resets = checks.as_tensors(lengths, resets)
    prepared = prepare(config, weights, input, hx, lengths, resets, frozen)
    try:
        return prepared.run(weights, input, hx, lengths, resets)
    except NoKernelError:
        assert prepared.call is not None
        route = routing.SET_ASIDE[bool(routing.in_use(config, lengths, resets))]
    inputs = _flatten(config, weights, input, hx)
    return _along(route, prepared.call, inputs, None).run(weights, input, hx, lengths, resets)


def prepare(
    config: Config,
    weights: Sequence[Tensor],
    input: Any,
    hx: Any,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    frozen: Frozen | None = None,
) -> "PreparedCall":
    """Validate and route a call, unless one of the same shapes, dtypes and devices came before."""
    key = None
    if routing.is_plain_eager():
        cache, unchecked = (_cache, weights) if frozen is None else frozen.cache(weights)
        if shapes := signature(input, hx, unchecked, lengths, resets):
            casting = torch_private.any_autocast_enabled() and autocast.setting(input)
            key = config, shapes, casting, cpu.has_amx and cpu.settings()
            if prepared := cache.get(key):
                return prepared
    if route := routing.before_validation(config, lengths, resets):
        return TorchCall(config, route)
    call = checks.describe(config, weights, input, hx, lengths, resets)
    inputs = _flatten(call.config, weights, input, hx)
    route = routing.choose(call, inputs)
    if route is routing.AMX and frozen is not None:  # whose weights torch would pack on each call
        route = routing.KERNELS
    prepared = _along(route, call, inputs, frozen if route.fused else None)
    return prepared if key is None else remember(cache, key, prepared)


def _along(route: Route, call: Call, inputs: Any, frozen: Frozen | None) -> "PreparedCall":
    if route.engine is None:
        return TorchCall(call.config, route, call)
    return EngineCall(call, route, inputs, frozen)


class PreparedCall:
    """Serves any arguments that have the shapes, dtypes and devices of those it was made for."""

    def __init__(self, config: Config, route: Route, call: Call | None = None) -> None:
        self.config, self.route, self.call = config, route, call

    def run(self, weights: Sequence[Tensor], input: Any, hx: Any, lengths: Any, resets: Any) -> Any:
        if is_dynamo_compiling() or not observer.observers:
            return self._run(weights, input, hx, lengths, resets)
        details = partial(self._details, weights)
        event = observer.Event(self.route, weights, input, self.config, self.call, details)
        return observer.observe(event, partial(self._run, weights, input, hx, lengths, resets))

    def _run(self, weights: Any, input: Any, hx: Any, lengths: Any, resets: Any) -> Any:
        raise NotImplementedError

    def _details(self, weights: Sequence[Tensor]) -> list[str]:
        return []


class TorchCall(PreparedCall):
    def _run(self, weights: Any, input: Any, hx: Any, lengths: Any, resets: Any) -> Any:
        if self.route is routing.EXPORTED:
            return aten.export(self.config, weights, input, hx, lengths, resets)
        return aten.run(self.config, weights, input, hx, torch.is_grad_enabled())


class EngineCall(PreparedCall):
    call: Call

    def __init__(self, call: Call, route: Route, inputs: Any, frozen: Frozen | None) -> None:
        super().__init__(call.config, route, call)
        self.describe_weights = None if frozen is None else frozen.describe
        self.has_rows = has_rows(call) or call.config.dropout > 0
        self.is_cell, self.is_packed = call.config.is_cell, call.packed
        self.has_cell_state = KINDS[call.config.kind].has_cell_state
        bind = partial(_bind, call, route, inputs)
        self.engine = bind() if frozen is None else frozen.engine(call, inputs, bind)

    def _run(self, weights: Any, input: Any, hx: Any, lengths: Any, resets: Any) -> Any:
        call, rows = self.call, NO_ROWS
        if self.has_rows:
            rows = rows_of(call, input, lengths, resets, self.route is routing.KERNELS)
            rows = with_dropout_between_layers(call, rows) if self.route.fused else rows
        outputs = self.engine(rows, _flatten(self.config, weights, input, hx))
        y, h_n, c_n, _ = _repack(input, outputs) if self.is_packed else outputs
        if self.is_cell:
            return (y, c_n) if self.has_cell_state else y
        return y, (h_n, c_n) if self.has_cell_state else h_n

    def _details(self, weights: Sequence[Tensor]) -> list[str]:
        call = self.call
        lines = [self.describe_weights(call, weights)] if self.describe_weights else []
        if call.batch and self.route is routing.KERNELS and (backend := backend_for(call)):
            lines += backend.describe(call)
        return lines


def engine_arguments(
    prepared: PreparedCall, weights: Any, input: Any, hx: Any, lengths: Any, resets: Any
) -> tuple[Call, Rows, Tensors]:
    """For a caller that runs an engine itself, one layer at a time."""
    call = prepared.call or checks.describe(prepared.config, weights, input, hx, lengths, resets)
    rows = rows_of(call, input, lengths, resets, prepared.route is routing.KERNELS)
    inputs = _flatten(call.config, weights, input, hx)
    return call, rows, torch_private.unwrap_dead(_cast(call, inputs))


def _bind(call: Call, route: Route, inputs: Any) -> BoundEngine:
    assert route.engine is not None
    engine: BoundEngine = partial(route.engine, call)
    if route is routing.KERNELS:
        engine = eager.passes_for(call).run  # which spares each call that lookup
        if signature(*inputs) is None:  # as for a tensor that has outlived a torch.func transform
            engine = partial(_converting, torch_private.unwrap_dead, engine)
    if autocast.is_on(inputs[0]):
        engine = partial(_converting, partial(_cast, call), engine)
    return engine


def _converting(convert: Callable[..., Any], engine: BoundEngine, rows: Rows, inputs: Any) -> Any:
    return engine(rows, convert(inputs))


def _flatten(config: Config, weights: Any, input: Any, hx: Any) -> tuple[Any, ...]:
    x = input.data if isinstance(input, PackedSequence) else input
    if hx is not None and KINDS[config.kind].has_cell_state:
        return x, hx[0], hx[1], *weights
    return x, hx, None, *weights


def _cast(call: Call, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if not autocast.is_on(inputs[0]):
        return inputs
    weights = [autocast.cast_weight(call.config, weight, call.dtype) for weight in inputs[3:]]
    return *autocast.cast(inputs[:3], call.dtype), *weights


def _repack(input: PackedSequence, outputs: Outputs) -> Any:
    (y, *states), (_, batch_sizes, order, inverse) = outputs, input
    if order is None and inverse is not None:  # built by hand
        states = [t if t is None else t.index_select(1, inverse) for t in states]
    return PackedSequence(y, batch_sizes, order, inverse), *states
