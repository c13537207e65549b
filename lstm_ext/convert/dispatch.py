"""enable() and disable(): the kernels behind torch's own recurrent operators.

Each operator is a composite of others. Replacing that one implementation covers every grad mode
and leaves the dispatcher's table as tracers and exporters expect it.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from lstm_ext.core import autocast, checks, torch_private
from lstm_ext.core.config import Config
from lstm_ext.engines import routing, stack, watching

Arguments = tuple[Config, list[Tensor], Any, Any]  # of stack.run, up to the input and the state
_BAD_ARGUMENTS = (IndexError, RuntimeError, TypeError, ValueError)

_lock = threading.Lock()
_library: torch.library.Library | None = None
_enabled = False
_watches = 0


def enable() -> AbstractContextManager[None]:
    """Run torch's LSTM and GRU operators on the fused kernels, in the whole process.

    No module changes. As a context manager, the result restores the earlier setting on exit.
    """
    return _Restore(_switch(True))


def disable() -> AbstractContextManager[None]:
    """Undo `enable`. The result is a context manager too."""
    return _Restore(_switch(False))


class _Restore(AbstractContextManager[None]):
    def __init__(self, earlier: bool) -> None:
        self.earlier = earlier

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _switch(self.earlier)


@contextmanager
def watched() -> Iterator[None]:
    """Let `watching` hear of calls to the operators, whether or not they are enabled."""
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
        # torch would free a kernel that another thread is running, so then it stays and stands by.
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

    def __init__(self, frozen: stack.Frozen | None = None) -> None:
        super().__init__()
        self.frozen = frozen

    @torch_private.hidden_from_dynamo
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs or function not in (torch.lstm, torch.gru, torch.lstm_cell, torch.gru_cell):
            return function(*args, **kwargs or {})
        read: Any = (
            _read_packed if len(args) > 3 and isinstance(args[3], (list, tuple)) else _read_dense
        )
        if function in (torch.lstm_cell, torch.gru_cell):
            read, args = _read_cell, args[:4] if all(b is None for b in args[4:]) else args
        return _serve(partial(read, function.__name__.startswith("gru")), function, self, *args)


@torch_private.hidden_from_dynamo
def _serve(
    read: Callable[..., Arguments],
    stock: Callable[..., Any],
    interception: Interception | None,
    *given: Any,
) -> Any:
    """Whatever the kernels do not take goes to torch, which thus raises its own errors too."""
    if torch_private.is_tracing():  # which would warn of every size that is read
        return stock(*given)
    try:
        config, weights, input, hx = arguments = read(*given)
    except _BAD_ARGUMENTS:
        return stock(*given)
    if not (_enabled or interception):
        watching.report(weights, None, routing.NOT_ENABLED)
        return stock(*given)
    frozen = interception.frozen if interception else None
    try:
        if torch_private.any_autocast_enabled() and _keeps_a_float_state(*arguments):
            results = _run_in_float32(*arguments, frozen)
        else:
            results = stack.run(config, weights, input, hx, None, None, frozen, kernels_only=True)
    except _BAD_ARGUMENTS:
        if _is_valid(*arguments):
            raise
        watching.report(weights, None, routing.DECLINED)
        results = None
    if results is None:
        return stock(*given)
    if config.is_cell:
        return results
    y, state = results
    y = y.data if type(y) is PackedSequence else y
    return (y, state) if config.is_gru else (y, *state)


def _is_valid(config: Config, weights: list[Tensor], input: Any, hx: Any) -> bool:
    try:
        checks.describe(config, weights, input, hx, None, None)
    except _BAD_ARGUMENTS:
        return False
    return True


def _keeps_a_float_state(config: Config, weights: list[Tensor], input: Any, hx: Any) -> bool:
    """Under the CPU's autocast, torch's packed and projected LSTMs do not narrow c."""
    if config.is_gru or not (config.proj_size or type(input) is PackedSequence):
        return False
    return hx[1].is_cpu and hx[1].dtype == torch.float32 and autocast.applies(hx[1])


def _run_in_float32(config: Config, weights: list[Tensor], input: Any, hx: Any, frozen: Any) -> Any:
    dtype = torch.get_autocast_dtype("cpu") if config.proj_size else torch.float32
    with torch.autocast("cpu", enabled=False):
        wide = [weight.float() for weight in weights], input.float(), tuple(t.float() for t in hx)
        results = stack.run(config, *wide, frozen=frozen, kernels_only=True)
    return results and (results[0].to(dtype), (results[1][0].to(dtype), results[1][1]))


@lru_cache(maxsize=256)
def _config(is_gru: bool, ih: Sequence[int], hh: Sequence[int], *options: Any) -> Config:
    """From the shapes of the first two weights, and a layer operator's last arguments."""
    (_, input_size), (gates, output_size) = ih, hh
    hidden_size = gates // (3 if is_gru else 4)
    bias, num_layers, dropout, train, bidirectional, batch_first, is_cell = options
    projected = output_size < hidden_size and not (is_gru or is_cell)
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
        kind=int(is_gru),
        dropout=dropout * train,
    )


def _read_dense(
    is_gru: bool, x: Tensor, hx: Any, weights: list[Tensor], *options: Any
) -> Arguments:
    if x.dim() != 3:
        raise ValueError("the operator takes no unbatched input")
    config = _config(is_gru, weights[0].shape, weights[1].shape, *options, False)
    return config, weights, x, hx if is_gru else tuple(hx)


def _read_packed(
    is_gru: bool, data: Tensor, batch_sizes: Tensor, hx: Any, weights: list[Tensor], *options: Any
) -> Arguments:
    config = _config(is_gru, weights[0].shape, weights[1].shape, *options, False, False)
    return config, weights, PackedSequence(data, batch_sizes), hx if is_gru else tuple(hx)


def _read_cell(is_gru: bool, x: Tensor, hx: Any, ih: Tensor, hh: Tensor, *biases: Any) -> Arguments:
    if x.dim() != 2:
        raise ValueError("the operator takes no unbatched input")
    config = _config(is_gru, ih.shape, hh.shape, bool(biases), 1, 0.0, False, False, False, True)
    return config, [ih, hh, *biases], x, hx if is_gru else tuple(hx)


def _kernel(name: str, read: Callable[..., Arguments]) -> Callable[..., Any]:
    # No operator can have a Meta kernel beside its composite, so this is torch's own composite.
    own: Any = torch.library.get_kernel(f"aten::{name}", "Meta")
    stock = partial(own.call_boxed, torch.DispatchKeySet(torch.DispatchKey.Undefined))
    return partial(_serve, partial(read, name.startswith("gru")), stock, None)


_KERNELS = {
    kind + suffix: _kernel(kind + suffix, read)
    for kind in ("lstm", "gru")
    for suffix, read in ((".input", _read_dense), (".data", _read_packed), ("_cell", _read_cell))
}
