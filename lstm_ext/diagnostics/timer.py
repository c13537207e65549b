"""Adds up the time that calls take, in the forward pass and later in the backward pass."""

from collections import deque
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lstm_ext.core import torch_private


class Timer:
    """On a GPU it records events, so that the program never has to wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self._gpu, self._seconds = device if device.type == "cuda" else None, 0.0
        self._pending: deque[tuple[Any, Any]] = deque()

    def now(self) -> Any:
        if self._gpu is None:
            return perf_counter()
        if torch.cuda.is_current_stream_capturing():  # nothing runs until the graph is replayed
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event

    def add(self, start: Any, earlier_seconds: float = 0.0) -> Any:
        """Count the time since `start`, which came from `now`, and return the present."""
        end = self.now()
        self._seconds += earlier_seconds
        if isinstance(end, float):
            self._seconds += end - start
        elif start is not None and end is not None:
            self._pending.append((start, end))
            if len(self._pending) > 4096:  # far more than a stream queues, so this seldom waits
                self._resolve_oldest()
        return end

    def _resolve_oldest(self) -> None:
        start, end = self._pending.popleft()
        end.synchronize()
        self._seconds += start.elapsed_time(end) / 1e3

    def seconds(self) -> float:
        while self._pending:
            self._resolve_oldest()
        return self._seconds

    def add_backward(self, results: Any, first_node: int) -> None:
        """Time the autograd nodes behind `results` that are numbered `first_node` or later.

        The engine runs those one after another. torch's layers can have thousands of them, so only
        the first and the last to run get hooks.
        """
        own = range(first_node, torch_private.next_node_number())
        if not own:
            return
        nodes = {t.grad_fn for t in tree_leaves(results) if isinstance(t, Tensor)}
        entries = {node for node in nodes if node and torch_private.node_number(node) in own}
        backward, mark = None, None

        def start(*_: Any) -> None:
            nonlocal backward, mark
            if backward != torch_private.backward_id():
                backward, mark = torch_private.backward_id(), self.now()

        def extend(*_: Any) -> None:
            nonlocal mark
            if backward == torch_private.backward_id():
                mark = self.add(mark)

        for node in entries:
            node.register_prehook(start)
        for node in _exits(entries, own):
            node.register_hook(extend)


def _exits(entries: set[Any], own: range) -> set[Any]:
    """For each of a call's inputs, the last of its nodes to send that input a gradient."""
    number = torch_private.node_number
    last: dict[Any, Any] = {}
    seen, unvisited = set(entries), list(entries)
    while unvisited:
        node = unvisited.pop()
        for target, _ in node.next_functions:
            if target is None or target in seen:
                continue
            if number(target) in own:
                seen.add(target)
                unvisited.append(target)
            elif target not in last or number(node) < number(last[target]):
                last[target] = node
    return set(last.values())
