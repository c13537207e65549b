"""python -m lstm_ext --check: every kernel family of this machine against the reference."""

import platform
import traceback
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from lstm_ext.backends import cpu
from lstm_ext.backends.cuda import backend, calls, compiler, planner
from lstm_ext.backends.cuda.plan import Gpu, Plan, Problem
from lstm_ext.backends.cuda.verdicts import KernelWarning
from lstm_ext.check import accuracy, cases
from lstm_ext.check.cases import Case
from lstm_ext.check.trial import Trial
from lstm_ext.core import system
from lstm_ext.core.version import __version__

# Each family gets the shape on which it comes nearest to being chosen.
GPU_SHAPES = [
    Case("tf32", 64, 64),
    Case("tf32", 256, 32),
    Case("tf32", 640, 16),
    Case("tf32", 1024, 96),
    Case("tf32", 1024, 256),
    Case("tf32", 2048, 16, proj=320),
    Case("tf32", 256, 32, layer_norm=True),
]
AS_PLANNED = [Case("float32", 200, 24), Case("bfloat16", 384, 40), Case("float64", 50, 20)]
CPU_CASES = [
    Case("float32", 100, 16),
    Case("bfloat16", 70, 16, gru=True, ragged=True),
    Case("float64", 50, 16, proj=20, layer_norm=True),
]
Row = tuple[str, Case, AbstractContextManager[Any]]  # the kernels' name, and what selects them

_COLUMNS = "{:14}{:42}{}".format
_FIGURES = "{:>9}{:>10}{:>10}  {}".format


def machine(device: str) -> str:
    if device == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    else:
        hardware = f"{system.processor_name()} ({cpu.instruction_set})"
    return f"{hardware}, torch {torch.__version__}"


def _problem(case: Case, backward: bool) -> Problem:
    config, dtype = case.layer("meta").fused_config(), accuracy.MODES[case.mode]
    rows = False, case.ragged, case.ragged
    return calls.problems(config, dtype, backward, case.mode == "float32", False, *rows)[0]


def leaders(case: Case, gpu: Gpu) -> dict[str, float]:
    """Each family that has a plan for the forward pass, with its time over the best one's."""
    best = planner.family_leaders(planner.ranked(_problem(case, False), case.batch, gpu))
    return {plan.family: time / best[0][1] for plan, time in best}


def _best_of(family: str, problem: Problem, batch: int, gpu: Gpu) -> Plan:
    """Or of all, if the family has no plan."""
    plans = [plan for plan, _ in planner.ranked(problem, batch, gpu)]
    return next((plan for plan in plans if plan.family == family), plans[0])


@contextmanager
def _forcing(family: str) -> Iterator[None]:
    with backend.open_device(0).choosing(partial(_best_of, family)):
        yield


def compile_ahead(rows: list[Row], gpu: Gpu) -> None:
    """Side by side, since compiling is most of the check's time."""
    plans = [
        _best_of(name, _problem(case, backward), case.batch, gpu)
        for (name, case, _), backward in product(rows, (False, True))
    ]
    with suppress(RuntimeError):  # its row will report it
        backend.open_device(0).load_all(plans, gpu)


def gpu_rows(gpu: Gpu) -> Iterator[Row]:
    offers = {case: leaders(case, gpu) for case in GPU_SHAPES}
    for family in dict.fromkeys(family for offer in offers.values() for family in offer):
        case = min(offers, key=lambda case: offers[case].get(family, torch.inf))
        yield family, case, _forcing(family)
        varied = replace(case, mode="float16", gru=not (case.proj or case.layer_norm), ragged=True)
        for other in varied, replace(varied, ragged=False):  # two directions may not fit
            if family in leaders(other, gpu):
                yield family, other, _forcing(family)
                break
    yield from (("as planned", case, nullcontext()) for case in AS_PLANNED)


def cpu_rows() -> Iterator[Row]:
    return ((cpu.instruction_set, case, nullcontext()) for case in CPU_CASES)


def run_row(row: Row, device: str) -> bool:
    """On a GPU the kernels first pass the check at first use, and then the accuracy rule itself."""
    name, case, selection = row
    run = cpu.run if name == cpu.instruction_set else backend.run
    print(_COLUMNS(name, str(case), ""), end="", flush=True)  # first, in case the row hangs
    try:
        with selection, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", KernelWarning)
            sample = Trial(case.call(device), case.mode == "float32", run)
            errors, limits = accuracy.measure([sample], device)
            speedup = cases.speedup(case, device)
    except Exception:
        print(f"FAILED\n{traceback.format_exc()}")
        return False
    shares = torch.tensor([errors[result] / limits[result] for result in errors])
    failed = [result for result, share in zip(errors, shares, strict=True) if not share <= 1]
    verdict = f"FAILED: {'; '.join(failed)}" if failed else "ok"
    print(_FIGURES(f"{errors['y']:.1e}", f"{shares.max():.0%}", f"{speedup:.2f}x", verdict))
    return not failed


def main() -> bool:
    """Print the report, and return whether all is well."""
    device = "cuda" if torch.cuda.is_available() and backend.supports(0) else "cpu"
    print(f"lstm_ext {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(machine(device))
    if device == "cuda":
        gpu = backend.properties(0, "float32")
        print(f"CUDA {torch.version.cuda}, NVRTC {'.'.join(map(str, compiler.version()))}, {gpu}")
        backend.open_device(0).verdicts.reads_cache = False
        compile_ahead(rows := list(gpu_rows(gpu)), gpu)
    else:
        print("There is no GPU that the kernels serve, so this checks those for the CPU.")
        rows = list(cpu_rows())
    print("\n" + _COLUMNS("kernels", "units x rows", _FIGURES("error", "of limit", "speed-up", "")))
    passed = [run_row(row, device) for row in rows]
    print(
        "\nThe error is the output's, against float64. 'Of limit' is the worst of all results and\n"
        "gradients under the accuracy rule. The speed-up is a training call's over torch's layer,\n"
        "and may be low where these kernels would not have been chosen.\n\n"
        f"{sum(passed)} of {len(passed)} passed. To report a failure or a slow layer, send all of\n"
        "this, and what lstm_ext.explain(model, *inputs) prints for your model."
    )
    return all(passed)
