"""Tables of the times of persistent plans: one layer and one direction, with no options."""

import csv
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from math import exp, log
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, cast

from lstm_ext.backends.cuda.families.persistent import PersistentPlan
from lstm_ext.backends.cuda.plan import Dtype, Problem

H100_TABLE = Path(__file__).parent / "plans-h100.csv"
# The last two follow from the others, but differ between versions of the kernels.
CHOICES = (
    *("units", "rows", "warps", "width", "producer_width", "split_k", "held", "blocks_at_once"),
    *("message_bytes", "lane_rows"),
)
COLUMNS = ["backward", "dtype", "hidden", "batch", "family", *CHOICES, "microseconds"]


@dataclass(frozen=True)
class TimedPlan(PersistentPlan):
    message_bytes: int = 0
    lane_rows: int = 0


class Timing(NamedTuple):
    plan: PersistentPlan
    batch: int
    microseconds: float  # of the recurrence alone, for a step


def read(path: Path) -> list[Timing]:
    timings = []
    with path.open() as file:
        for row in csv.DictReader(file):
            hidden = int(row["hidden"])
            problem = Problem(row["backward"] == "1", cast(Dtype, row["dtype"]), 0, hidden, hidden)
            choices: dict[str, Any] = {name: int(row[name]) for name in CHOICES}
            plan = TimedPlan(problem, row["family"], **choices)
            timings.append(Timing(plan, int(row["batch"]), float(row["microseconds"])))
    return timings


def write(path: Path, timings: Iterable[Timing]) -> None:
    with path.open("w") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(COLUMNS)
        for plan, batch, microseconds in timings:
            case = int(plan.problem.backward), plan.problem.dtype, plan.problem.hidden, batch
            choices = (getattr(plan, name) for name in CHOICES)
            table.writerow([*case, plan.family, *choices, f"{microseconds:.3f}"])


def _case(timing: Timing) -> tuple[Problem, int]:
    return timing.plan.problem, timing.batch


def _rivals(timings: Iterable[Timing]) -> dict[tuple[Problem, int], list[Timing]]:
    """By problem and batch, the fastest first."""
    ordered = sorted(timings, key=lambda timing: (_case(timing), timing.microseconds))
    return {case: list(group) for case, group in groupby(ordered, _case)}


def over_the_best(timings: list[Timing]) -> list[float]:
    rivals = _rivals(timings)
    return [t.microseconds / rivals[_case(t)][0].microseconds for t in timings]


def regrets(timings: Iterable[Timing], predict: Callable[[Timing], float]) -> list[float]:
    """For each problem and batch, the time of the plan that is predicted best over the best's."""
    return [
        min(reversed(rivals), key=predict).microseconds / rivals[0].microseconds  # a tie loses
        for rivals in _rivals(timings).values()
    ]


def summary(ratios: list[float]) -> tuple[float, float]:
    """The geometric mean, and the share that is within 25%."""
    return exp(fmean(map(log, ratios))), fmean(ratio <= 1.25 for ratio in ratios)
