"""The persistent kernels' cost model, held to the timings that it was fitted to."""

import pytest

from benchmarks import fit, plan_table, plans
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.plan import Problem

H100 = GPUS["H100"]


@pytest.fixture(scope="module")
def timings():
    return plan_table.read(plan_table.H100_TABLE)


def assert_chooses_well(timings, predict):
    mean, within_a_quarter = plan_table.summary(plan_table.regrets(timings, predict))
    assert mean <= 1.04 and within_a_quarter >= 0.95


def test_the_planner_picks_nearly_the_best_plan_timed(timings):
    assert_chooses_well(timings, lambda timing: timing.plan.cost(H100)(timing.batch))


@pytest.mark.sampled(0)
def test_so_does_a_fit_that_has_not_seen_the_hidden_size(timings):
    passes = fit.by_pass(timings).values()
    predicted = {t: time for part in passes for t, time in fit.held_out(part, H100).items()}
    assert_chooses_well(timings, predicted.__getitem__)


@pytest.mark.parametrize("backward", [False, True])
def test_the_script_that_times_plans_writes_what_the_fit_reads(
    cuda, backward, monkeypatch, tmp_path
):
    monkeypatch.setattr(plans, "LEADING", 1)
    monkeypatch.setattr(plans, "OTHERS", 0)
    if cuda == "cpu":
        monkeypatch.setattr(plans, "kernel_microseconds", lambda call: 6.0)
    problem = Problem(backward, "float32", 20 * (not backward), 20, 20, fills_h_prev=backward)
    (timed,) = plans.time_case(problem, 5, 3, cuda)
    plan_table.write(tmp_path / "plans.csv", [timed])
    (read,) = plan_table.read(tmp_path / "plans.csv")
    assert read.microseconds == pytest.approx(timed.microseconds, abs=1e-3) and read.microseconds
    assert fit.Counts([read], H100).step == fit.Counts([timed], H100).step
