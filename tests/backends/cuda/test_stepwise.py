"""The kernels that take a launch for each step: every cell, option and shape of tile."""

import pytest

from lstm_ext.backends.cuda import backend, planner
from lstm_ext.backends.cuda.families import normalized, stepwise
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.plan import Problem
from lstm_ext.core import cells
from tests import accuracy
from tests.backends.cuda.assembler import compile_cleanly
from tests.cases import Case

pytestmark = pytest.mark.usefixtures("poisoned_memory")

RAGGED = {"bidirectional": True, "resets": True, "recurrent_dropout": 0.3, "batch": 19}


def check_with_either_gemm(case, device, monkeypatch):
    for cycles in backend.OWN_GEMM_CYCLES, 0:
        monkeypatch.setattr(backend, "OWN_GEMM_CYCLES", cycles)
        backend.open_device(0).forget_choices()
        accuracy.check(case, device, seeds=2)


@pytest.mark.parametrize("family", ["cell", "cell+cublas"])
@pytest.mark.parametrize(
    "case",
    [
        Case("float64", lengths=True, peephole=True, every_step=True, hidden=35, **RAGGED),
        Case("float16", gru=True, packed=True, hidden=21, save_memory=True, **RAGGED),
        Case("float32", gru=True, steps=1, layers=2, batch_first=True, batch=3, hidden=40),
    ],
    ids=str,
)
def test_cells_and_options(case, family, cuda, force_family, monkeypatch):
    force_family(family)
    monkeypatch.setattr(backend, "CHUNK_BYTES", 1)
    check_with_either_gemm(case, cuda, monkeypatch)


@pytest.mark.parametrize(
    "case",
    [
        Case("float64", proj=9, lengths=True, save_memory=True, **RAGGED),
        Case("float64", proj=9, steps=9, hidden=21, reverse=True),
    ],
    ids=str,
)
def test_projections(case, cuda, force_family, monkeypatch):
    force_family("cell+cublas")
    monkeypatch.setattr(backend, "CHUNK_BYTES", 1)
    check_with_either_gemm(case, cuda, monkeypatch)


@pytest.mark.parametrize("mode", ["tf32", "float32", "bfloat16", "float64"])
def test_the_largest_tile_with_more_rounds_than_are_in_flight(mode, cuda, force_plan):
    force_plan(
        lambda plans: max(
            (plan for plan in plans if isinstance(plan, stepwise.CellPlan)),
            key=lambda plan: (plan.units, plan.rows),
        )
    )
    accuracy.check(Case(mode, steps=2, batch=33, hidden=300, state=True), cuda, seeds=1)


@pytest.mark.parametrize(
    "case",
    [
        Case("float64", packed=True, proj=9, peephole=True, save_memory=True, **RAGGED),
        Case("float64", lengths=True, every_step=True, forget_gate=False, layers=2, **RAGGED),
        Case("float32", steps=1, hidden=70),
        Case("float16", steps=8, batch=8, hidden=7, layers=3, state=False, forget_gate=False),
        Case("tf32", steps=2, batch=2, hidden=530, state=False),  # several cells to a thread
    ],
    ids=str,
)
def test_layer_norm(case, cuda, monkeypatch):
    monkeypatch.setattr(backend, "CHUNK_BYTES", 1)
    check_with_either_gemm(Case(**vars(case) | {"layer_norm": True}), cuda, monkeypatch)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("batch", "dtype", "hidden", "facts"),
    [
        (16, "float32", 640, {"one_step": True, "exact": True}),
        (64, "float32", 1024, {"one_step": True, "kind": cells.GRU}),
        (90, "float64", 330, {}),
        (64, "bfloat16", 2560, {"ragged": True, "resets": True, "dropout": True}),
        (32, "float32", 1024, {"layer_norm": True}),
    ],
)
def test_usual_plans_do_not_spill(batch, dtype, hidden, facts, backward):
    problem = Problem(backward, dtype, hidden, hidden, hidden, fills_h_prev=backward, **facts)
    plan = planner.choose(problem, batch, GPUS["H100"])
    assert isinstance(plan, stepwise.StepPlan)
    assert isinstance(plan, normalized.NormalizedPlan) == problem.layer_norm
    compile_cleanly(plan, GPUS["H100"])
