"""Sizes past 65,535 and past 2^31, and memory over many calls."""

import os
import random
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from lstm_ext import FusedLSTM
from tests import accuracy
from tests.helpers import pair, randn, tensors_in, values_and_gradients


@pytest.mark.parametrize("shape", [(100_000, 1, 2), (2, 100_000, 2)], ids=["steps", "rows"])
def test_100_000(real_device, shape):
    ours, theirs = pair(2, 8, dtype=torch.float32)
    x = randn(*shape, dtype=torch.float32)
    with accuracy.precision("float32"):
        found = values_and_gradients(
            ours.to(real_device), x.detach().to(real_device).requires_grad_()
        )
    expected = values_and_gradients(theirs, x)
    for a, b in zip(tensors_in(found), tensors_in(expected), strict=True):
        assert (a.cpu() - b).norm() <= 1e-3 * b.norm()


@pytest.mark.slow
@pytest.mark.parametrize("save_memory", [False, True])
def test_gates_of_more_than_2_to_the_31_elements(real_device, save_memory):
    """The last rows lie past every 32-bit offset, and must match the same rows run alone."""
    lstm = FusedLSTM(1, 64, device=real_device, dtype=torch.bfloat16, save_memory=save_memory)
    x = torch.randn(130, 2**16, 1, device=real_device, dtype=torch.bfloat16)

    def last_rows(x):
        y, (h, _) = lstm(x.requires_grad_())
        (dx,) = torch.autograd.grad(h.sum(), x)
        return y[-3:, -8:].clone(), dx[-3:, -8:]

    torch.testing.assert_close(last_rows(x), last_rows(x[:, -8:].detach()), atol=4e-3, rtol=2e-2)


def bytes_in_use(device):
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_10_000_calls_of_changing_shape(real_device):
    lstm, generator, used = FusedLSTM(8, 24, 2, device=real_device), random.Random(0), []
    for call in range(10_000):
        x = torch.randn(generator.randint(1, 40), generator.randint(1, 40), 8, device=real_device)
        lstm(x)[0].sum().backward()
        if call in (2_000, 9_999):
            used.append(bytes_in_use(real_device))
    assert used[1] <= used[0] + (4 << 20)


def test_saved_memory_grows_linearly_and_is_under_stocks():
    def held(module, steps, batch):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes) or t, lambda t: t
        ):
            module(torch.randn(steps, batch, 16))
        return sum(sizes) - sum(weight.nbytes for weight in module.parameters())

    lstm = FusedLSTM(16, 32)
    assert held(lstm, 200, 4) == held(lstm, 20, 40) == 10 * held(lstm, 20, 4)
    assert held(lstm, 200, 4) < held(nn.LSTM(16, 32), 200, 4)
