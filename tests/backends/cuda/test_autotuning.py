"""The choice of a plan under torch.backends.cudnn.benchmark. A table stands in for the clock."""

import pytest
import torch

from lstm_ext import FusedLSTM, explain, freeze
from lstm_ext.backends.cuda import autotuning, backend
from tests import accuracy
from tests.cases import Case


@pytest.fixture
def clock(cuda, monkeypatch, tmp_path):
    """Lists the plans that were timed. Of each shape's, the last takes `last` ms and others 1."""
    monkeypatch.setenv("LSTM_EXT_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(autotuning, "LEADING_PLANS", 2)
    monkeypatch.setattr(autotuning, "HOPELESS", 1.2)
    measure = autotuning.measure

    class Clock(list):
        last = 0.5

    def recorded(shape, attempts):
        timed.append(list(attempts))
        last = attempts[timed[-1][-1]]
        monkeypatch.setattr(autotuning, "milliseconds", lambda a: timed.last if a is last else 1)
        return measure(shape, attempts)

    timed = Clock()
    monkeypatch.setattr(autotuning, "measure", recorded)
    backend.open_device(0).forget_choices()
    yield timed
    backend.open_device(0).forget_choices()


@pytest.fixture
def call(cuda):
    lstm = FusedLSTM(7, 20, device=cuda).requires_grad_(False)

    def run(steps=6, function=lambda model, x: model(x)[0]):
        return function(lstm, torch.ones(steps, 5, 7, device=cuda))

    return run


def is_in_use(plan):
    return any(plan in choice.plans for choice in backend.open_device(0).targets.values())


def test_trials_leave_the_results_and_gradients_right(clock, cuda):
    accuracy.check(Case("tf32", layers=2), cuda)
    assert [plans[0].problem.backward for plans in clock] == [False, False, True]
    assert all(len(plans) > 1 and is_in_use(plans[-1]) for plans in clock)


def test_a_choice_is_kept_for_like_lengths_and_on_disk(clock, call):
    call(), call(7)
    backend.open_device(0).forget_choices()
    call()
    assert len(clock) == 1 and is_in_use(clock[0][-1])
    assert f"{clock[0][-1].describe()}" in (text := call(function=explain))
    assert text.count("chosen by timing") == 1
    call(20)
    assert len(clock) == 2


def test_a_damaged_entry_is_timed_again(clock, call, tmp_path):
    call()
    (entry,) = tmp_path.glob("*.plan")
    entry.write_bytes(entry.read_bytes()[:-1])
    backend.open_device(0).forget_choices()
    call()
    assert len(clock) == 2


def test_a_gain_within_the_noise_keeps_the_planners_choice(clock, call):
    clock.last = 0.99
    call()
    assert is_in_use(clock[0][0])


def test_a_frozen_layer(clock, call):
    frozen = call(function=lambda model, x: freeze(model)(x)[0])
    assert len(clock) == 1 and torch.equal(frozen, call())


@pytest.mark.parametrize("reason", ["off", "cudnn", "algorithms", "capture"])
def test_nothing_is_timed(clock, call, monkeypatch, reason):
    owner, name, value = {
        "off": (torch.backends.cudnn, "benchmark", False),
        "cudnn": (torch.backends.cudnn, "deterministic", True),
        "algorithms": (torch, "are_deterministic_algorithms_enabled", lambda: True),
        "capture": (backend.open_device(0), "is_capturing", lambda: True),
    }[reason]
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        call()
        assert not clock
    call()
    assert len(clock) == 1


def test_trials_that_run_out_of_memory_leave_the_choice_to_the_planner(clock, call, tmp_path):
    def exhausted():
        raise torch.OutOfMemoryError

    call()
    (entry,) = tmp_path.glob("*.plan")
    entry.unlink()
    plans, (shape,) = clock[0], backend.open_device(0).measured
    assert autotuning.measure(shape, dict.fromkeys(plans, exhausted)) == plans[0]
    assert autotuning.remembered(shape) is None
