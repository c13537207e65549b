"""Autotuning: under torch.backends.cudnn.benchmark, times the planner's leading plans."""

from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import NamedTuple

import torch

from lstm_ext import _native
from lstm_ext.backends.cuda import cache, planner
from lstm_ext.backends.cuda.plan import Gpu, Plan, Problem
from lstm_ext.core import torch_private

LEADING_PLANS, TIMED_RUNS = 6, 3
# Plans that are modelled as this much slower than the first are not worth compiling.
HOPELESS = 2.5
# Less than this gain over the planner's choice may be noise.
LEAST_GAIN = 0.03


class Shape(NamedTuple):
    """What one measurement stands for."""

    problem: Problem
    batch: int
    length_bits: int  # a launch's fixed cost matters more to a short sequence
    gpu: Gpu


def is_wanted() -> bool:
    """Not under determinism: plans round differently, and timings may pick another next time."""
    return torch_private.cudnn_benchmark() and not (
        torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    )


def leading_plans(shape: Shape) -> list[Plan]:
    """The planner's choice comes first."""
    ranking = planner.ranked(shape.problem, shape.batch, shape.gpu)
    leaders = ranking[:LEADING_PLANS] + planner.family_leaders(ranking)
    return list({plan: None for plan, time in leaders if time <= HOPELESS * ranking[0][1]})


def remembered(shape: Shape) -> Plan | None:
    if (stored := cache.read(_path(shape))) is None:
        return None
    plans = (plan for plan, _ in planner.candidates(shape.problem, shape.gpu))
    return next((plan for plan in plans if repr(plan).encode() == stored), None)


def measure(shape: Shape, attempts: dict[Plan, Callable[[], object]]) -> Plan:
    """Return the fastest, and remember it on disk. The planner's choice must come first."""
    times = dict.fromkeys(attempts, inf)
    for plan, attempt in attempts.items():
        with suppress(torch.OutOfMemoryError, _native.LaunchRefused):  # such a plan just loses
            attempt()
            times[plan] = min(milliseconds(attempt) for _ in range(TIMED_RUNS))
    times[next(iter(times))] *= 1 - LEAST_GAIN
    best = min(times, key=times.__getitem__)
    if times[best] < inf:
        cache.store(_path(shape), repr(best).encode())
    return best


def milliseconds(attempt: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    attempt()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def _path(shape: Shape) -> Path:
    return cache.path_for(shape, "plan")
