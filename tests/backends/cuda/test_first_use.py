"""The check at first use, in the emulator, with broken kernels and refused launches."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lstm_ext import explain, fuse
from lstm_ext.backends.cuda import autotuning, planner
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.verdicts import KernelWarning
from lstm_ext.check import trial
from lstm_ext.diagnostics import demo
from tests import accuracy, emulator
from tests.cases import Sample, random_case

pytestmark = pytest.mark.filterwarnings("error::lstm_ext.backends.cuda.verdicts.KernelWarning")

FORWARD, BACKWARD = (f"cuda/kernels/persistent/{way}_cells.cuh" for way in ("forward", "backward"))
IN_BLOCK = "kExchange == Exchange::kBlock && "
# Each breaks the block family alone: one unit of one row of the second CTA group, or the carry.
BREAKAGES = {
    "forward": (
        FORWARD,
        "results.c_prev = c_;",
        f"results.c_prev = c_; if ({IN_BLOCK}block_index() == 1 && !unit_) results.z[2][0] += 1;",
    ),
    "backward": (BACKWARD, "reset_ = inputs.reset;", f"reset_ = {IN_BLOCK}step == 3;"),
}


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("cases") or 6))


@pytest.fixture
def start(cuda, monkeypatch, tmp_path):
    """Starts an emulated card as a new process would find it. The cache stays."""
    monkeypatch.setenv("LSTM_EXT_CACHE", str(tmp_path))

    def start(edit=None, card="H100"):
        device = emulator.install(monkeypatch, GPUS[card], edit)
        device.verdicts.runs_trials = True
        return device

    return start


@pytest.fixture
def trials(monkeypatch):
    """Lists whether each trial was of a backward kernel."""
    run, faults = [], trial.Trial.faults
    monkeypatch.setattr(trial.Trial, "faults", lambda t: run.append(t._backward) or faults(t))
    return run


class Layer:
    """A small layer, for which the planner chooses the block family."""

    def __init__(self, hidden=16, batch=3):
        self.stock, self.x = nn.LSTM(5, hidden), torch.randn(6, batch, 5, requires_grad=True)
        self.fused = fuse(copy.deepcopy(self.stock))

    def train(self, between=lambda: None):
        results = []
        for module in self.fused, self.stock:
            y = module(self.x)[0]
            between()
            results.append([y, *torch.autograd.grad(y.sum(), [self.x, *module.parameters()])])
        torch.testing.assert_close(*results, atol=2e-2, rtol=5e-3)

    @torch.no_grad()
    def infer(self):
        torch.testing.assert_close(self.fused(self.x)[0], self.stock(self.x)[0], atol=2e-3, rtol=0)


def families(device):
    return {plans[0].problem.backward: plans[0].family for _, plans in device.targets.values()}


def test_a_kernel_is_tried_once_for_each_card_and_driver(start, trials):
    layer, device = Layer(), start()
    layer.train()
    assert trials == [False, True] and families(device) == {False: "block", True: "block"}
    waits = emulator.runtime().count_waits()
    layer.train()
    start()
    layer.train()
    assert len(trials) == 2 and emulator.runtime().count_waits() == waits
    start()
    emulator.runtime().emulate_driver(99_000)
    layer.infer()
    assert trials[2:] == [False]


def test_the_callers_state_neither_changes_nor_reaches_the_trial(start, trials):
    layer, saved = Layer(), []
    start()
    before = torch.get_rng_state()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    counts = []
    for _ in range(2):
        with hooks, torch.device("meta"):
            first = torch.autograd._get_sequence_nr()
            layer.fused(layer.x)
        counts.append((len(saved), torch.autograd._get_sequence_nr() - first))
        saved.clear()
    assert trials == [False, True] and counts[0] == counts[1]
    assert torch.equal(torch.get_rng_state(), before)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        layer.fused(layer.x)
    assert len(trials) == 3


@pytest.mark.parametrize("broken", BREAKAGES)
def test_a_wrong_kernel_is_set_aside_for_good(start, trials, broken):
    layer = Layer()
    for _ in range(2):
        device, count = start(BREAKAGES[broken]), len(trials)
        with pytest.warns(KernelWarning, match=f"(?s)block_{broken}.*wrong values.*report") as seen:
            layer.train()
            layer.train()
        assert len(seen) == 1
        assert [f == "block" for _, f in sorted(families(device).items())] == [
            broken != "forward",
            broken != "backward",
        ]
    assert len(trials) == count  # the second process read every verdict
    (line,) = (line for line in explain(layer.fused, layer.x).splitlines() if "Set aside" in line)
    assert broken in line and "the block kernel, because it gave wrong values" in line


def test_as_an_error_the_warning_comes_at_every_call(start):
    start(BREAKAGES["forward"])
    for _ in range(2):
        with pytest.raises(KernelWarning):
            Layer().infer()


@pytest.mark.parametrize("failure", ["compile", "load"])
def test_a_kernel_that_cannot_be_built_is_set_aside_for_this_process(start, monkeypatch, failure):
    layer, device = Layer(), start()
    build = device._build

    def failing(kernel, arch):
        if "block" in kernel.name and failure == "compile":
            raise RuntimeError("NVRTC could not compile it")
        return b"no image" if "block" in kernel.name else build(kernel, arch)

    monkeypatch.setattr(device, "_build", failing)
    with pytest.warns(KernelWarning, match=f"could not {failure}"):
        layer.infer()
    device = start()
    layer.infer()
    assert families(device) == {False: "block"}


@pytest.mark.parametrize("when", ["in its trial", "in forward", "in backward"])
def test_a_refused_launch_goes_to_the_next_family(start, monkeypatch, when):
    layer, device = Layer(), start()
    offered = device.plans

    def grid_first(*arguments):
        return sorted(offered(*arguments), key=lambda plan: plan.family != "grid")

    def refuse():
        emulator.runtime().emulate_cooperative_limit(1)

    monkeypatch.setattr(device, "plans", grid_first)
    if when == "in forward":
        layer.train()
    with pytest.warns(KernelWarning, match="(?s)grid.*too many blocks") as seen:
        if when != "in backward":
            refuse()
        layer.train(between=refuse)
    assert len(seen) == 2
    assert families(device)[True] == "block"


@pytest.mark.parametrize("lost", ["support", "forward", "backward"])
def test_torch_serves_when_no_kernel_is_left(start, monkeypatch, lost):
    layer, device = Layer(), start()
    build = device._build
    monkeypatch.setattr(device, "_build", lambda k, a: b"" if lost in k.source else build(k, a))
    with pytest.warns(KernelWarning):
        layer.train()
    layer.train()
    assert "no kernel" in explain(layer.fused, layer.x)


def test_running_out_of_memory_is_no_verdict(start, monkeypatch, trials):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(trial.Trial, "reference", exhausted)
        device = start()
        Layer().infer()
    assert families(device) == {False: "block"}
    start()
    Layer().infer()
    assert len(trials) == 2


def test_a_fault_that_ends_this_process_spares_the_next(start, monkeypatch):
    device, errors = start(), []

    def fault(_):
        errors.append(RuntimeError("an illegal memory access was encountered"))
        raise errors[0]

    def wait_for(_):
        if errors:
            raise errors[0]

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="illegal"):
        native = {name: getattr(device.native, name) for name in ("identity", "is_capturing")}
        patch.setattr(device.verdicts, "_device", SimpleNamespace(wait_for=wait_for, **native))
        patch.setattr(trial.Trial, "faults", fault)
        with pytest.warns(KernelWarning):
            Layer().infer()
    start()
    with pytest.warns(KernelWarning, match="faulted in its trial"):
        Layer().infer()


def test_a_capture_puts_the_trial_off(start, trials):
    layer = Layer()
    start()
    emulator.runtime().emulate_capture(True)
    layer.train()
    assert not trials
    emulator.runtime().emulate_capture(False)
    layer.train()
    assert trials == [False, True]


@pytest.mark.sampled(0)
def test_autotuning_times_no_wrong_kernel(start, monkeypatch):
    device = start(BREAKAGES["forward"])
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(autotuning, "LEADING_PLANS", 1)
    monkeypatch.setattr(autotuning, "HOPELESS", 1.5)
    monkeypatch.setattr(autotuning, "measure", lambda _, plans: min(plans, key=lambda p: p.family))
    with pytest.warns(KernelWarning):
        Layer().infer()
    assert families(device)[False] != "block"


def test_no_false_alarm(start, trials, seed):
    generator, device = random.Random(seed), start()

    def any_family(problem, batch, gpu):
        return generator.choice(planner.family_leaders(planner.ranked(problem, batch, gpu)))[0]

    with device.choosing(any_family), accuracy.precision((case := random_case(seed)).mode):
        Sample(case, seed).fused("cpu")
    assert set(trials) == {False, True}


@pytest.mark.sampled(0)
def test_a_training_step_of_the_demo(start, trials, monkeypatch):
    monkeypatch.setattr(demo, "BATCH", 6)
    batch, stock = demo.draw_batch([b"import lstm_ext", b"fused cells"], "cpu"), demo.Tagger()
    trainees = [demo.Trainee(model) for model in (fuse(copy.deepcopy(stock)), stock)]
    device = start()
    for trainee in trainees:
        trainee.update(batch)
    assert trials == [False, False, True]
    assert all(plan.persistent for choice in device.targets.values() for plan in choice.plans)
    found, expected = (
        torch.cat([weight.grad.flatten() for weight in trainee.model.parameters()])
        for trainee in trainees
    )
    assert (found - expected).norm() < 2e-3 * expected.norm()
