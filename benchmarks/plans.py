"""Time many legal persistent plans on this GPU, and write the table that `benchmarks.fit` reads."""

import argparse
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import get_args

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import plan_table
from benchmarks.plan_table import Timing
from lstm_ext import FusedLSTM
from lstm_ext.backends.cuda import backend, planner
from lstm_ext.backends.cuda.families.persistent import PersistentPlan
from lstm_ext.backends.cuda.plan import Dtype, Gpu, Plan, Problem

HIDDEN = 16, 40, 64, 100, 128, 200, 256, 384, 512, 640, 768, 1024, 1536
BATCHES = 1, 8, 16, 64, 256, 1024
STEPS, RUNS = 100, 3
LEADING, OTHERS = 8, 8  # plans for each case: the model's best, and some at random


def rivals(problem: Problem, batch: int, gpu: Gpu) -> list[Plan]:
    ranking = (plan for plan, _ in planner.ranked(problem, batch, gpu))
    plans: list[Plan] = [p for p in ranking if isinstance(p, PersistentPlan) and not p.fuses_input]
    rest = plans[LEADING:]
    return plans[:LEADING] + random.sample(rest, min(OTHERS, len(rest)))


def kernel_microseconds(call: Callable[[], object]) -> float:
    """The mean time of the recurrence's launches alone."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(RUNS):
            call()
        torch.cuda.synchronize()
    ours = (e for e in profiler.events() if e.name.endswith(("_forward", "_backward")))
    return float(sum(event.device_time for event in ours)) / RUNS


def _only(plan: Plan, problem: Problem, batch: int, gpu: Gpu) -> Plan:
    """The trial of a backward kernel also asks for a forward one."""
    return plan if problem == plan.problem else planner.choose(problem, batch, gpu)


def time_case(problem: Problem, batch: int, steps: int, device_name: str) -> Iterator[Timing]:
    dtype, device = getattr(torch, problem.dtype), backend.open_device(0)
    layer = FusedLSTM(problem.hidden, problem.hidden, device=device_name, dtype=dtype)
    x = torch.randn(steps, batch, problem.hidden, device=device_name, dtype=dtype)
    y = layer(x)[0]

    def call() -> object:
        if problem.backward:
            return torch.autograd.grad(y, layer.get_parameter("weight_hh_l0"), x, retain_graph=True)
        return layer(x)

    gpu = device.gpu(problem.dtype)
    for plan in device.load_all(rivals(problem, batch, gpu), gpu):
        with device.choosing(partial(_only, plan)):
            call()
            microseconds = kernel_microseconds(call)
        assert isinstance(plan, PersistentPlan)
        yield Timing(plan, batch, microseconds / steps)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plans", description=__doc__)
    add = parser.add_argument
    add("--hidden", type=int, nargs="+", default=HIDDEN)
    add("--batch", type=int, nargs="+", default=BATCHES)
    add("--dtype", choices=get_args(Dtype), nargs="+", default=["float32", "bfloat16"])
    add("--seconds", type=float, default=float("inf"), help="start no case after this long")
    add("--out", type=Path, default=Path("plans.csv"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    cases = list(product(options.hidden, options.batch, options.dtype, (False, True)))
    random.seed(0)
    random.shuffle(cases)  # so that a short run still covers every size
    timings: list[Timing] = []
    deadline = time.monotonic() + options.seconds
    for hidden, batch, dtype, backward in cases:
        if time.monotonic() > deadline:
            break
        problem = Problem(backward, dtype, hidden * (not backward), hidden, hidden)
        timings += time_case(problem._replace(fills_h_prev=backward), batch, STEPS, "cuda")
        plan_table.write(options.out, timings)
    print(f"Wrote {len(timings)} timings to {options.out}.")


if __name__ == "__main__":
    main()
