"""Times several calls in turn, so that a slow spell of the machine hits them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

USUAL_TURNS = 5


def seconds_of(call: Callable[[], Any], device: str) -> float:
    """One call, up to the end of the work that it gave the device."""
    start = time.perf_counter()
    call()
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(
    calls: Mapping[str, Callable[[], Any]],
    device: str,
    seconds_each: float,
    surroundings: Mapping[str, Callable[[], AbstractContextManager[Any]]] | None = None,
    warm_up_calls: int = 3,
    least_turns: int = USUAL_TURNS,
) -> dict[str, float]:
    """Each call's median seconds. `surroundings` are entered for a call's turns, untimed."""

    def take_turn(name: str, seconds: float) -> list[float]:
        """Short calls are repeated, as they would be in a loop."""
        with (surroundings or {}).get(name, nullcontext)():
            end = time.perf_counter() + seconds
            found = [seconds_of(calls[name], device)]
            while time.perf_counter() < end:
                found.append(seconds_of(calls[name], device))
        return found[1:] or found  # the first finds caches and heap as the other call left them

    for name in [*calls] * warm_up_calls:
        take_turn(name, 0)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    turns, deadline = 0, time.perf_counter() + seconds_each * len(calls)
    while turns < least_turns or time.perf_counter() < deadline:
        turns += 1
        for name in calls:
            samples[name] += take_turn(name, seconds_each / USUAL_TURNS)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
