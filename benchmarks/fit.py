"""Fit the persistent kernels' cost model to a table from `benchmarks.plans`. It needs no GPU.

It first reports how well the model chooses for each hidden size when that is left out of the fit.
"""

import argparse
from collections.abc import Mapping
from math import log
from pathlib import Path
from statistics import median

import torch

from benchmarks import plan_table
from benchmarks.plan_table import Timing
from lstm_ext.backends.cuda.cost import CYCLES_PER_MICROSECOND
from lstm_ext.backends.cuda.families import persistent_cost as model
from lstm_ext.backends.cuda.families import persistent_weights
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.plan import Gpu

# Errors in log time count as squares up to this, and in proportion beyond it.
OUTLIER = 0.1
# A patch holds the tensor cores for this long. Other counts grow with it in any table, and would
# hide it from plans and GPUs on which it is what matters.
LEAST_WEIGHTS = {"mmas": 6 / CYCLES_PER_MICROSECOND}


def _columns(rows: list[dict[str, float]]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor([float(row[name]) for row in rows]).double() for name in rows[0]}


class Counts:
    """The model's counts for many timings of one pass."""

    def __init__(self, timings: list[Timing], gpu: Gpu) -> None:
        self.step = _columns([model.step_counts(t.plan, gpu) for t in timings])
        self.sharing = _columns([model.sharing_counts(t.plan, gpu) for t in timings])
        batches = [model.batch_counts(t.plan, gpu, t.batch) for t in timings]
        self.batch = torch.tensor(batches).double().unbind(1)

    def predict(self, weights: Mapping[str, float | torch.Tensor]) -> torch.Tensor:
        step, sharing = (model.weighted(weights, counts) for counts in (self.step, self.sharing))
        return torch.as_tensor(model.microseconds(weights, step, sharing, self.batch))


def fit(timings: list[Timing], gpu: Gpu) -> dict[str, float]:
    """No weight is negative: each is a square. Plans count for less the slower they are."""
    counts = Counts(timings, gpu)
    measured = torch.tensor([t.microseconds for t in timings]).double().log()
    slowness = torch.tensor(plan_table.over_the_best(timings))
    columns = counts.step | counts.sharing
    units = {name: 0.05 / float(column.mean().clamp_min(1e-3)) for name, column in columns.items()}
    units |= {"exchange_megabytes": 0.1, "traffic": 1.0}
    roots = torch.ones(len(units), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([roots], max_iter=300, line_search_fn="strong_wolfe")

    def weights() -> dict[str, torch.Tensor]:
        squares = zip(units, roots**2, strict=True)
        return {name: LEAST_WEIGHTS.get(name, 0) + units[name] * s for name, s in squares}

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        errors = (counts.predict(weights()).log() - measured) / slowness
        error = torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), delta=OUTLIER)
        error.backward()  # type: ignore[no-untyped-call]
        return error

    optimizer.step(loss)  # type: ignore[no-untyped-call]
    return {name: round(weight.item(), 5) for name, weight in weights().items()}


def held_out(timings: list[Timing], gpu: Gpu) -> dict[Timing, float]:
    """Each timing of one pass, as predicted by a fit to the other hidden sizes."""
    predicted: dict[Timing, float] = {}
    for hidden in {t.plan.problem.hidden for t in timings}:
        left_out = [t for t in timings if t.plan.problem.hidden == hidden]
        weights = fit([t for t in timings if t.plan.problem.hidden != hidden], gpu)
        predicted |= zip(left_out, Counts(left_out, gpu).predict(weights).tolist(), strict=True)
    return predicted


def by_pass(timings: list[Timing]) -> dict[str, list[Timing]]:
    return {
        name: [t for t in timings if t.plan.problem.backward == backward]
        for name, backward in (("FORWARD", False), ("BACKWARD", True))
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fit", description=__doc__)
    parser.add_argument("table", type=Path, nargs="?", default=plan_table.H100_TABLE)
    parser.add_argument("--gpu", choices=GPUS, default="H100", help="that the table is from")
    parser.add_argument("--write", action="store_true", help="replace the package's weights")
    arguments = parser.parse_args()
    gpu, passes = GPUS[arguments.gpu], by_pass(plan_table.read(arguments.table))

    predicted = {t: p for timings in passes.values() for t, p in held_out(timings, gpu).items()}
    regrets = plan_table.regrets(predicted, predicted.__getitem__)
    mean, close = plan_table.summary(regrets)
    error = median(abs(log(time / t.microseconds)) for t, time in predicted.items())
    print(f"On hidden sizes left out, {len(predicted)} times are off by {error:.1%} in the median.")
    print(
        f"The choice takes {mean:.3f} of the best plan's time in geometric mean, and "
        f"{max(regrets):.2f} at worst. It is within 25% on {close:.1%} of {len(regrets)} cases."
    )

    source = '"""The weights of persistent_cost, in microseconds. Written by benchmarks.fit."""\n'
    for name, timings in passes.items():
        lines = (f'    "{key}": {weight},\n' for key, weight in fit(timings, gpu).items())
        source += f"\n{name} = {{\n{''.join(lines)}}}\n"
    print(source)
    if arguments.write:
        Path(persistent_weights.__file__).write_text(source)


if __name__ == "__main__":
    main()
