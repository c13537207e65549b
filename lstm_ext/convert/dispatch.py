"""enable() and disable(): the kernels behind torch's own recurrent operators.

Each operator is a composite of others. Replacing that one implementation covers every grad mode
and leaves the dispatcher's table as tracers and exporters expect it.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from lstm_ext.backends.cuda.verdicts import NoKernelError
from lstm_ext.core import autocast, torch_private
from lstm_ext.core.call import Route, as_states
from lstm_ext.core.cells import KINDS, LSTM
from lstm_ext.core.config import Config
from lstm_ext.engines import observer, prepared, routing

Arguments = tuple[Config, list[Tensor], Any, Any]  # of prepared.run, up to the input and the state
_BAD_ARGUMENTS = (IndexError, RuntimeError, TypeError, ValueError)

_lock = threading.RLock()
_library: torch.library.Library | None = None
_enabled = False
_watches = 0
_blocks: "weakref.WeakValueDictionary[int, _Block]" = weakref.WeakValueDictionary()  # in order
_numbers = count()


def enable() -> AbstractContextManager[None]:
    """Run torch's recurrent operators on the fused kernels, in the whole process.

    No module changes. As a context manager, the result restores the earlier setting on exit.
    Spawned processes are not reached: `python -m lstm_ext.run` enables those too.
    """
    return _Block(True)


def disable() -> AbstractContextManager[None]:
    """Undo `enable`. The result is a context manager too."""
    return _Block(False)


class _Block(AbstractContextManager[None]):
    """Blocks of several threads may end in any order. The last restores the first setting."""

    def __init__(self, enabled: bool) -> None:
        with _lock:
            self.number, self.earlier = next(_numbers), _switch(enabled)
            _blocks[self.number] = self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        with _lock:
            _blocks.pop(self.number, None)
            later = [block for number, block in _blocks.items() if number > self.number]
            if later:
                later[0].earlier = self.earlier
            else:
                _switch(self.earlier)


@contextmanager
def watched() -> Iterator[None]:
    """Let observers hear of calls to the operators, whether or not they are enabled."""
    _switch(watches=1)
    try:
        yield
    finally:
        _switch(watches=-1)


def _switch(enabled: bool | None = None, watches: int = 0) -> bool:
    global _enabled, _watches, _library
    with _lock:
        earlier = _enabled
        _enabled, _watches = earlier if enabled is None else enabled, _watches + watches
        if _enabled or _watches:
            _library = _library or _register()
        # torch would free a kernel that another thread is running, so it stays and passes calls on.
        elif threading.active_count() == 1:
            _library = None
    return earlier


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in _KERNELS.items():
            library.impl(name, kernel, "CompositeImplicitAutograd")
    return library


class Interception(TorchFunctionMode):
    """The same for one thread and a stretch of Python, at some microseconds for each operation."""

    def __init__(self, frozen: prepared.Frozen | None = None) -> None:
        super().__init__()
        self.frozen = frozen

    @torch_private.hidden_from_dynamo
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs or (kind := OPERATORS.get(function)) is None:
            return function(*args, **kwargs or {})
        read: Any = (
            _read_packed if len(args) > 3 and isinstance(args[3], (list, tuple)) else _read_dense
        )
        if function.__name__.endswith("_cell"):
            read, args = _read_cell, args[:4] if all(b is None for b in args[4:]) else args
        return _serve(partial(read, kind), function, self, *args)


@torch_private.hidden_from_dynamo
def _serve(
    read: Callable[..., Arguments],
    stock: Callable[..., Any],
    interception: Interception | None,
    *given: Any,
) -> Any:
    """Whatever the kernels do not take goes to torch, which thus raises its own errors too."""
    is_wanted = _enabled or interception or observer.observers
    if not is_wanted or torch_private.is_tracing():  # a trace would warn of every size that is read
        return stock(*given)
    try:
        arguments = read(*given)
    except _BAD_ARGUMENTS:
        return stock(*given)
    result: Any = routing.NOT_ENABLED
    if _enabled or interception:
        is_mixed = torch_private.any_autocast_enabled() and _keeps_a_float_state(*arguments)
        run = _run_in_float32 if is_mixed else _run
        result = run(*arguments, interception.frozen if interception else None)
    if not isinstance(result, Route):
        return result
    if not observer.observers:
        return stock(*given)
    config, weights, input, _ = arguments
    return observer.observe(observer.Event(result, weights, input, config), partial(stock, *given))


def _run(config: Config, weights: list[Tensor], input: Any, hx: Any, frozen: Any) -> Any:
    """The operator's results, or the Route that says why torch must give them."""
    try:
        call = prepared.prepare(config, weights, input, hx, None, None, frozen)
    except _BAD_ARGUMENTS:
        return routing.DECLINED
    if call.route is not routing.KERNELS:
        return routing.DECLINED if call.route.engine else call.route
    try:
        results = call.run(weights, input, hx, None, None)
    except NoKernelError:
        return routing.SET_ASIDE[0]
    if config.is_cell:
        return results
    y, state = results
    return y.data if type(y) is PackedSequence else y, *as_states(config, state)


def _keeps_a_float_state(config: Config, weights: list[Tensor], input: Any, hx: Any) -> bool:
    """Under the CPU's autocast, torch's packed and projected LSTMs do not narrow c."""
    if config.kind != LSTM or not (config.proj_size or type(input) is PackedSequence):
        return False
    return hx[-1].is_cpu and hx[-1].dtype == torch.float32 and autocast.applies(hx[-1])


def _run_in_float32(config: Config, weights: list[Tensor], input: Any, hx: Any, frozen: Any) -> Any:
    dtype = torch.get_autocast_dtype("cpu") if config.proj_size else torch.float32
    with torch.autocast("cpu", enabled=False):
        wide = [weight.float() for weight in weights], input.float(), tuple(t.float() for t in hx)
        result = _run(config, *wide, frozen)
    return result if isinstance(result, Route) else (*autocast.cast(result[:2], dtype), result[2])


@lru_cache(maxsize=256)
def _config(kind: int, ih: Sequence[int], hh: Sequence[int], *options: Any) -> Config:
    """From the shapes of the first two weights, and a layer operator's last arguments."""
    (_, input_size), (gates, output_size) = ih, hh
    hidden_size = gates // KINDS[kind].weight_blocks
    bias, num_layers, dropout, train, bidirectional, batch_first, is_cell = options
    projected = output_size < hidden_size and kind == LSTM and not is_cell
    if num_layers < 1 or not 0 <= dropout <= 1 or not output_size:
        raise ValueError("the kernels take no such layer")
    return Config(
        input_size=input_size,
        hidden_size=hidden_size,
        proj_size=output_size * projected,
        num_layers=num_layers,
        bidirectional=bidirectional,
        bias=bias,
        batch_first=batch_first,
        is_cell=is_cell,
        kind=kind,
        training=train,
        dropout=dropout * train,
    )


def _read_dense(kind: int, x: Tensor, hx: Any, weights: list[Tensor], *options: Any) -> Arguments:
    if x.dim() != 3:
        raise ValueError("the operator takes no unbatched input")
    config = _config(kind, weights[0].shape, weights[1].shape, *options, False)
    return config, weights, x, hx


def _read_packed(
    kind: int, data: Tensor, batch_sizes: Tensor, hx: Any, weights: list[Tensor], *options: Any
) -> Arguments:
    config = _config(kind, weights[0].shape, weights[1].shape, *options, False, False)
    return config, weights, PackedSequence(data, batch_sizes), hx


def _read_cell(kind: int, x: Tensor, hx: Any, ih: Tensor, hh: Tensor, *biases: Any) -> Arguments:
    if x.dim() != 2:
        raise ValueError("the operator takes no unbatched input")
    config = _config(kind, ih.shape, hh.shape, bool(biases), 1, 0.0, False, False, False, True)
    return config, [ih, hh, *biases], x, hx


def _kernel(name: str, read: Callable[..., Arguments]) -> Callable[..., Any]:
    # No operator can have a Meta kernel beside its composite, so this is torch's own composite.
    own: Any = torch.library.get_kernel(f"aten::{name}", "Meta")
    stock = partial(own.call_boxed, torch.DispatchKeySet(torch.DispatchKey.Undefined))
    return partial(_serve, read, stock, None)


_NAMES = {kind.operator: index for index, kind in enumerate(KINDS)}
OPERATORS = {
    getattr(torch, name + suffix): kind for name, kind in _NAMES.items() for suffix in ("", "_cell")
}
_KERNELS = {
    name + suffix: _kernel(name + suffix, partial(read, kind))
    for name, kind in _NAMES.items()
    for suffix, read in ((".input", _read_dense), (".data", _read_packed), ("_cell", _read_cell))
}
