"""compare. Nothing here depends on how fast anything runs."""

import dataclasses
import itertools
import math
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from lstm_ext import FusedLSTM, compare, disable, enable, explain, freeze, fuse
from lstm_ext.diagnostics import replay, timer
from tests.tools import counting_passes

Output = dataclasses.make_dataclass("Output", ["logits"])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell, self.head = nn.LSTM(4, 8), nn.GRUCell(8, 8), nn.Linear(8, 1)

    def forward(self, x):
        h = None
        for step in self.lstm(x)[0]:
            h = self.cell(step, h)
        return self.head(nn.functional.dropout(h, training=self.training)).square().mean()


def is_enabled():
    return "fused kernels" in explain(nn.GRU(2, 2), torch.ones(1, 2))


@pytest.mark.parametrize("convert", [lambda model: model, fuse], ids=["stock", "fused"])
def test_a_training_step_takes_turns_and_starts_both_sides_alike(real_device, convert):
    model, on_kernels = convert(Model().to(real_device)), []
    optimizer = torch.optim.Adam(model.parameters(), 0.05)

    def two_steps():
        with counting_passes() as passes:
            for _ in range(2):
                optimizer.zero_grad()
                x = torch.randn(5, 2, 4, device=real_device) * random.random() + np.random.rand()
                (loss := model(x)).backward()
                optimizer.step()
        on_kernels.append(bool(passes))
        return {"loss": loss, "step": "done"}

    found = compare(two_steps, seconds=0)
    assert found.runs == len(on_kernels) == 13 and "run 13 times" in str(found)
    assert on_kernels[5:] == [False, True] * 4
    assert found.difference < (1e-5 if real_device == "cpu" else 1e-2)
    assert "does not repeat" not in str(found)
    assert [layer.name for layer in found.layers] == ["Model.lstm", "Model.cell"]
    assert 0 < found.recurrent_share <= 1 and f"{found.speedup:.2f}x as fast" in repr(found)
    assert (found.peak_bytes is not None) >= (real_device == "cuda")
    assert f"{found.layers[1].speedup:.2f}x</td>" in found._repr_html_()


def test_the_difference_is_that_of_the_results():
    stock, x = nn.LSTM(32, 32), torch.randn(5, 2, 32)
    frozen = freeze(stock, int8=True)
    found = compare(lambda: frozen(x)[0], seconds=0)
    assert 0.2 < found.difference / (frozen(x)[0] - stock(x)[0]).abs().max() < 2


@pytest.mark.parametrize("setting", [enable, disable])
@pytest.mark.parametrize("failing_run", [1, 4, 8, 13, None])
def test_it_leaves_everything_as_it_was(setting, failing_run):
    runs, lstm, x = itertools.count(1), FusedLSTM(2, 2), torch.ones(1, 2)

    def job():
        if next(runs) == failing_run:
            raise KeyError
        return lstm(x)

    with setting():
        with pytest.raises(KeyError) if failing_run else nullcontext():
            compare(job, seconds=0)
        assert is_enabled() == (setting is enable) and "fused kernels" in explain(lstm, x)


def test_it_says_what_makes_a_comparison_mean_less():
    x, runs = torch.randn(5, 2, 4), itertools.count()
    text = str(compare(lambda: next(runs), seconds=0))
    assert "None of torch's recurrent layers ran" in text and "does not repeat" in text
    peepholes, complex_ = FusedLSTM(4, 4, peephole=True), nn.GRU(4, 4, dtype=torch.cfloat)
    assert "a Python loop" in str(compare(lambda: peepholes(x), seconds=0))
    assert "no kernel serves" in str(compare(lambda: complex_(x.cfloat()), seconds=0))
    dropping = nn.LSTM(4, 4, 2, dropout=0.5)
    found = compare(lambda: dropping(x), seconds=0)
    assert found.difference < 1e-5 or "other masks" in str(found)
    assert compare(lambda: None, seconds=0).difference is None


def test_bad_arguments():
    with pytest.raises(TypeError, match="function"):
        compare(torch.ones(2))
    with pytest.raises(ValueError, match="seconds"):
        compare(int, seconds=math.nan)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((1.0, np.array([2, 5])), (1.5, np.array([2, 3])), 2),
        ([math.nan, math.inf], [math.nan, math.inf], 0),
        (math.nan, 1.0, math.inf),
        (torch.ones(2), torch.ones(3), math.inf),
        (["cat", 1], ["cat", 1.25], 0.25),
        (np.array(["cat"]), np.array(["cut"]), math.inf),
        (Output(torch.ones(2)), Output(torch.zeros(2)), 1),
        (torch.ones(0), torch.ones(0), None),
    ],
)
def test_differences(first, second, expected):
    assert replay.largest_difference(replay.values_in(first), replay.values_in(second)) == expected


def test_a_backward_pass_is_charged_with_the_calls_own_nodes_alone(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timer, "perf_counter", lambda: clock[0])

    class Taking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, seconds):
            ctx.seconds = seconds
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            clock[0] += ctx.seconds
            return dy, None

    x, weight = Taking.apply(torch.ones(1, requires_grad=True), 100), torch.ones(1).requires_grad_()
    first, watch = timer.torch_private.next_node_number(), timer.Timer(x.device)
    state = Taking.apply(Taking.apply(weight, 1) * Taking.apply(x, 2), 4)
    results = Taking.apply(state, 8), state
    watch.add_backward(results, first)
    loss = Taking.apply(sum(results), 1000)
    for passes in 1, 2:
        loss.backward(retain_graph=True)
        assert watch.seconds() == 15 * passes
