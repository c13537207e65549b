"""The block, cluster and grid families, in each arrangement of their warps and rows."""

import csv
from pathlib import Path

import pytest
import torch

from lstm_ext.backends.cuda import calls, planner
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.core.config import Config
from tests import accuracy, emulator
from tests.backends.cuda.assembler import compile_cleanly
from tests.cases import Case

pytestmark = pytest.mark.usefixtures("poisoned_memory")

H100 = GPUS["H100"]
RAGGED = {"bidirectional": True, "resets": True, "recurrent_dropout": 0.3}


@pytest.fixture
def use(force_plan, force_family):
    """Run on the family's best plan with these choices. Backward has no input to fuse."""

    def force(family, **choices):
        def suits(plan):
            wanted = choices | {"fuses_input": False} if plan.problem.backward else choices
            return plan.family == family and all(
                (bool(plan.producer_width) if name == "producers" else getattr(plan, name)) == value
                for name, value in wanted.items()
            )

        force_family(family)  # which skips on a GPU that lacks it
        force_plan(lambda plans: next(filter(suits, plans)))

    return force


@pytest.mark.parametrize("family", ["block", "cluster", "grid"])
@pytest.mark.parametrize(
    ("case", "choices"),
    [
        (
            Case("tf32", hidden=45, packed=True, peephole=True, **RAGGED),
            {"rows": 2, "producers": True, "fuses_input": True},
        ),
        (
            Case("float16", hidden=40, batch=3, gru=True, lengths=True, batch_first=True),
            {"rows": 1, "producers": True, "fuses_input": False},
        ),
        (
            Case("float32", hidden=33, batch=9, every_step=True, lengths=True, **RAGGED),
            {"rows": 4, "producers": False},
        ),
        (
            Case("bfloat16", hidden=30, batch=37, proj=11, reverse=True, save_memory=True),
            {"rows": 16, "warps": 8},
        ),
    ],
    ids=str,
)
def test_arrangements(use, cuda, family, case, choices):
    use(family, **choices)
    accuracy.check(case, cuda, seeds=2)


@pytest.mark.parametrize("family", ["cluster", "grid"])
@pytest.mark.parametrize("mode", ["tf32", "float32", "float16", "bfloat16"])
def test_a_large_first_state_of_a_gru_stays_exact(use, cuda, family, mode):
    use(family)
    accuracy.check(Case(mode, steps=5, batch=16, hidden=24, gru=True, state_scale=300.0), cuda)


FOLDER = "cuda/kernels/persistent"
BREAKAGES = {
    "forward barrier": ("cluster", "forward.cu", "    sync_handoff();\n", ""),
    "backward barrier": ("block", "backward.cu", "    sync_handoff();\n    rec", "rec"),
    "staging barrier": ("cluster", "all_gather.cuh", "sync_cell_warps();", "{}"),
    "barrier of a grid's readers": ("grid", "all_gather.cuh", "sync_consumers();", ""),
    "cluster wait": ("cluster", "transport.cuh", "barrier_wait(full + slot_of(step),", "(0,"),
    "byte count": ("cluster", "transport.cuh", "(step), Bytes);", "(step), Bytes + 16);"),
    "grid tag": ("grid", "transport.cuh", "!(in_register(stale) & Format::kMark)", "true"),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_the_emulator_catches_a_broken(use, monkeypatch, name):
    family, file, old, new = BREAKAGES[name]
    emulator.install(monkeypatch, H100, (f"{FOLDER}/{file}", old, new))
    use(family, rows=8, producers=False, width=1 + (family == "block"))
    with pytest.raises((AssertionError, RuntimeError), match=r"'d?[xy]'|could not launch"):
        accuracy.check(Case("tf32", batch=8, hidden=48), "cpu")


def test_the_emulator_catches_producers_that_do_not_wait(use, monkeypatch):
    emulator.install(monkeypatch, H100, (f"{FOLDER}/fused_input.cuh", "sync_producers();", ""))
    use("block", rows=8, fuses_input=True)
    with pytest.raises(AssertionError, match="'y'"):
        accuracy.check(Case("tf32", batch=8, hidden=48), "cpu")


def planned(config, dtype, batch, training=True, one_step=False, extra=""):
    for backward in range(1 + training):
        rows = extra == "packed", False, extra == "resets"
        for problem in calls.problems(config, dtype, bool(backward), False, one_step, *rows):
            yield planner.choose(problem, batch, H100)


with (Path(__file__).parents[3] / "benchmarks/workloads-cuda.csv").open() as file:
    WORKLOADS = {row["name"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize("name", WORKLOADS)
def test_no_plan_for_a_workload_spills(name):
    row = WORKLOADS[name]
    sizes = (int(row[column]) for column in ("input", "hidden", "proj", "layers"))
    config, dtype = Config(*sizes, row["bidirectional"] == "1"), getattr(torch, row["dtype"])
    call = int(row["batch"]), row["mode"] == "train", row["steps"] == "1", row["extra"]
    for plan in set(planned(config, dtype, *call)):
        compile_cleanly(plan, H100)


@pytest.mark.parametrize("hidden", [64, 128, 256, 512, 1024, 2048])
@pytest.mark.parametrize(
    "dtype", ["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.slow)]
)
@pytest.mark.sampled(0)
def test_no_plan_for_the_sweep_spills(dtype, hidden):
    config, dtype = Config(hidden, hidden), getattr(torch, dtype)
    for plan in {plan for batch in (16, 64, 256) for plan in planned(config, dtype, batch)}:
        compile_cleanly(plan, H100)
