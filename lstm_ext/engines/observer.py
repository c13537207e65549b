"""The hook through which `explain`, `compare` and `--report` see each recurrent call."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lstm_ext.core.call import Call, Route
from lstm_ext.core.config import Config


class Event(NamedTuple):
    route: Route
    weights: Sequence[Tensor]
    input: Any  # a tensor or a PackedSequence
    config: Config | None = None  # None for a cell of the user's own
    call: Call | None = None  # None if it went to torch's operator without validation
    details: Callable[[], list[str]] = list  # which kernels serve it, and on what weights
    owner: object = None  # a cell of the user's own
    seconds_before: float = 0.0  # that the call has already spent, on finding its route


# Takes the event and a function that makes the call, and returns that function's result.
Observer = Callable[[Event, Callable[[], Any]], Any]

observers: list[Observer] = []  # of every thread
# Sends every call to torch's operator, or to the reference if it uses an option that torch lacks.
use_torch = False
_thread = threading.local()


def observe(event: Event, run: Callable[[], Any]) -> Any:
    """A call that is made on behalf of another, as when torch's operator stands in, is no event."""
    if getattr(_thread, "is_in_a_call", False):
        return run()
    for observer in tuple(observers):
        run = partial(observer, event, run)
    with unobserved():
        return run()


@contextmanager
def unobserved() -> Iterator[None]:
    """The calls that this thread makes meanwhile are no events."""
    before, _thread.is_in_a_call = getattr(_thread, "is_in_a_call", False), True
    try:
        yield
    finally:
        _thread.is_in_a_call = before


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)
