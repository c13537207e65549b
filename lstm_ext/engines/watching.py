"""Lets `explain` hear how each call of its own thread was routed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from torch import Tensor

from lstm_ext.core.call import Call

# Takes the weights, the Call unless torch's operator took it unseen, and the Route.
Watcher = Callable[[Sequence[Tensor], Call | None, Any], None]

watchers: dict[int, Watcher] = {}  # by thread


def report(weights: Sequence[Tensor], call: Call | None, route: Any) -> None:
    if watcher := watchers.get(get_ident()):
        watcher(weights, call, route)


@contextmanager
def watch(watcher: Watcher) -> Iterator[None]:
    watchers[get_ident()] = watcher
    try:
        yield
    finally:
        watchers.pop(get_ident(), None)
