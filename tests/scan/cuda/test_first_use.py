"""The check at first use of generated kernels, in the emulator."""

import pytest
import torch
from torch import nn

import lstm_ext
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.verdicts import KernelWarning
from lstm_ext.scanning.backends.cuda import trial
from tests import emulator
from tests.conftest import HAS_GPU
from tests.scan.cells import loop, results
from tests.scan.checks import fused
from tests.scan.cuda.cells import CELLS
from tests.scan.cuda.checks import row_options
from tests.scan.test_random_cells import random_sample

pytestmark = pytest.mark.skipif(HAS_GPU, reason="it breaks the emulator's kernels")

# Backward's carry in the persistent kernels, in one row; and every kernel's tanh.
CARRY = "cuda/kernels/scan/backward_cells.cuh", "= inputs.reset;", "= units_.row.row == 9;"
TANH = "scan/operations.h", "Math::tanh(a))", "Math::sigmoid(a))"


@pytest.fixture
def start(cuda, monkeypatch, tmp_path):
    """Starts an emulated card as a new process would find it. The cache stays."""
    monkeypatch.setenv("LSTM_EXT_CACHE", str(tmp_path))

    def start(edit=None, card="A100"):
        device = emulator.install(monkeypatch, GPUS[card], edit)
        device.verdicts.runs_trials = True
        return device

    return start


def train(sample):
    torch.testing.assert_close(results(lstm_ext.scan, sample), results(loop, sample))


def test_a_kernel_is_tried_once_and_leaves_the_generator_alone(start, monkeypatch):
    tried, faults = [], trial.Trial.faults
    monkeypatch.setattr(trial.Trial, "faults", lambda *a: tried.append(1) or faults(*a))
    sample = CELLS["ligru"](4, 3, 3, 8).to("cpu", torch.float32)
    for _ in range(2):
        start()
        with fused():
            train(sample)
    assert len(tried) == 2


@pytest.mark.sampled(0)
def test_the_stepwise_kernel_takes_over_from_a_wrong_one(start):
    start(CARRY)
    sample = CELLS["elman"](4, 3, 3, 8).to("cpu", torch.float32)
    with pytest.warns(KernelWarning, match="lstm_ext_scan_block_backward.*wrong values"):
        train(sample)
    explanation = lstm_ext.explain(lambda: lstm_ext.scan(*sample))
    assert "backward: generated stepwise" in explanation and "was set aside" in explanation


@pytest.mark.sampled(0)
def test_the_loop_takes_over_from_them_all(start):
    start(TANH, "T4")
    with pytest.warns(KernelWarning), pytest.warns(UserWarning, match="runs the Python loop"):
        train(CELLS["elman"](4, 3, 3, 8).to("cpu", torch.float32))


@pytest.mark.sampled(0)
def test_a_layer_is_tried_too(start):
    start(CARRY)
    stock, x = nn.RNN(3, 8), torch.randn(4, 11, 3, requires_grad=True)
    expected = torch.autograd.grad(stock(x)[0].sum(), x)
    with pytest.warns(KernelWarning, match="lstm_ext_scan_block_backward"):
        found = torch.autograd.grad(lstm_ext.fuse(stock)(x)[0].sum(), x)
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", CELLS)
def test_no_false_alarm_on_real_cells(name, dtype, start):
    start()
    with fused():
        lstm_ext.scan(*CELLS[name](5, 4, 3, 38).to("cpu", dtype), **row_options(5, 4))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_no_false_alarm_on_random_cells(seed, start):
    start()
    sample, options = random_sample(seed)
    dtype = [torch.float32, torch.float16, torch.bfloat16][seed % 3]
    with fused():
        lstm_ext.scan(*sample.to("cpu", dtype), **options)
