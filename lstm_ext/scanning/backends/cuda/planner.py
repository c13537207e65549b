"""Ranks the kernels that can run one pass of a step program, as a pure function."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch

from lstm_ext.backends.cuda.plan import Cost, Dtype, Gpu, Plan, Problem
from lstm_ext.scanning.backends.cuda import stepwise, units
from lstm_ext.scanning.backends.cuda.layout import Layout
from lstm_ext.scanning.program.ir import Program


class Task(NamedTuple):
    """One pass of a program. The sizes of `problem` are left to the plans."""

    program: Program
    problem: Problem
    saves_wide: bool  # whether the saved values have the arithmetic's dtype


class Candidate(NamedTuple):
    plan: Plan
    layout: Layout


class Ranking(NamedTuple):
    candidates: list[Candidate]  # the best first, then those to fall back on
    reason: str  # why none is persistent, or why there is none at all


@lru_cache(1024)
def task_of(program: Program, backward: bool, saves_wide: bool, **options: Any) -> Task:
    dtype = cast(Dtype, str(program.weight_dtype).removeprefix("torch."))
    return Task(program, Problem(backward, dtype, 0, 0, 0, **options), saves_wide)


def ranked(task: Task, batch: int, gpu: Gpu) -> Ranking:
    """The best plan of each family, as far as the stepwise kernel, which serves every cell."""
    candidates, reason = all_candidates(task, batch, gpu)
    leaders: dict[str, Candidate] = {}
    for candidate in candidates:
        leaders.setdefault(candidate.plan.family, candidate)
        if not candidate.plan.persistent:
            break
    if len(leaders) == 1 and not reason:
        reason = "a step's GEMM fills the GPU by itself"
    return Ranking([*leaders.values()], reason)


def all_candidates(task: Task, batch: int, gpu: Gpu) -> Ranking:
    dtype, weight_dtype = task.program.dtype, task.program.weight_dtype
    if dtype not in (weight_dtype, torch.promote_types(weight_dtype, torch.float32)):
        return Ranking([], f"no CUDA kernel has {dtype} states with {weight_dtype} weights")
    general = _stepwise(task)
    if reason := general.layout.obstacle(task.problem.directions):
        return Ranking([], reason)
    layout, plans, reason = _persistent(task, gpu)
    times = [(Candidate(plan, layout), cost(batch)) for plan, cost in plans]
    times.append((general, general.plan.cost(gpu)(batch) if plans else 0))
    return Ranking([candidate for candidate, _ in sorted(times, key=lambda pair: pair[1])], reason)


def describe(task: Task, batch: int, gpu: Gpu, why_set_aside: Callable[[Plan], str | None]) -> str:
    candidates, reason = ranked(task, batch, gpu)
    notes = [f"No persistent kernel: {reason}."] * bool(reason and candidates)
    for plan, _ in candidates:
        if not (fault := why_set_aside(plan)):
            text = f"generated {plan.family} kernel for sm_{gpu.arch}, {plan.describe()}"
            return " ".join([f"{text}{', in true float32' * task.problem.exact}.", *notes])
        notes.append(f"The {plan.family} kernel was set aside: {fault}.")
    return " ".join(notes) or reason


@lru_cache(256)
def _stepwise(task: Task) -> Candidate:
    layout = Layout(task.program, task.problem.backward, task.saves_wide)
    problem = task.problem._replace(hidden=layout.units, output=layout.units)
    return Candidate(stepwise.plan(layout, problem), layout)


@lru_cache(256)
def _persistent(task: Task, gpu: Gpu) -> tuple[Layout, list[tuple[Plan, Cost]], str]:
    layout = Layout(task.program, task.problem.backward, task.saves_wide)
    try:
        plans = units.plans(layout, task.program.step, task.problem, gpu)
    except units.NotPersistentError as reason:
        return layout, [], str(reason)
    return layout, [(plan, plan.cost(gpu)) for plan in plans], ""
