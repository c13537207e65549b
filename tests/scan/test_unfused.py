"""Cells that cannot be fused run as the loop, with one warning that says why."""

import copy
import inspect
import random
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lstm_ext
from tests.scan.cells import Cell, Sample, loop, results
from tests.scan.test_operations import StraightThrough, sample_of


def with_hook(h):
    h = h * 2
    h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return h


NAMED = [
    ("_local_scalar_dense", lambda s, x, h: h + x if h.sum() > 0 else h - x),
    ("_local_scalar_dense", lambda s, x, h: h * x.max().item()),
    ("tolist", lambda s, x, h: h * h[0].tolist()[0]),
    ("numpy", lambda s, x, h: h + torch.from_numpy(h.detach().numpy() ** 2)),
    ("mean", lambda s, x, h: h - h.mean(0) + x),
    ("add", lambda s, x, h: h.roll(1, 0) + h),
    ("flip", lambda s, x, h: (h + x).flip(0)),
    ("mm", lambda s, x, h: (h @ h.t()).softmax(1) @ x),
    ("mm", lambda s, x, h: s.blocks[0] @ h),
    ("bmm", lambda s, x, h: (s.mask[:, :, None] * s.w).bmm(h[..., None])[..., 0]),
    ("native_batch_norm", lambda s, x, h: F.batch_norm(h, None, None, training=True)),
    ("sort", lambda s, x, h: h.sort(1).values + x),
    ("argmax", lambda s, x, h: F.one_hot(h.argmax(1), 12) + x),
    ("index", lambda s, x, h: h + h[h > 0].sum()),
    ("bernoulli", lambda s, x, h: torch.bernoulli(h.sigmoid()) + x),
    ("_to_copy", lambda s, x, h: h.half().double() + x),
    ("mm", lambda s, x, h: h @ F.dropout(s.w, 0.5)),
    ("sign", lambda s, x, h: StraightThrough.apply(h) + x),
    ("sign", lambda s, x, h: StraightThrough.apply(x) + h),
    ("mul_", lambda s, x, h: h + s.mask.mul_(0.5).clone()),
]


def check_against_the_loop(sample, match):
    sample = sample.to("cpu", torch.float64)
    twin = copy.deepcopy(sample)
    for _ in range(2):
        with pytest.warns(UserWarning, match=match) as caught:
            found = results(lstm_ext.scan, sample)
        assert len(caught) == 1 and caught[0].filename.endswith("cells.py")
        torch.testing.assert_close(found, results(loop, twin), rtol=1e-12, atol=1e-12)
        torch.testing.assert_close(sample.cell.state_dict(), twin.cell.state_dict())


@pytest.mark.parametrize(("name", "step"), NAMED)
def test_the_warning_names_the_operation_and_its_line(name, step):
    code = StraightThrough.forward if name == "sign" else step
    line = inspect.getsourcelines(code)[1] + 2 * (name == "sign")
    check_against_the_loop(sample_of(step), rf"{name} at .*test_\w+\.py:{line} ")


def test_a_hook_on_a_gradient():
    check_against_the_loop(sample_of(lambda s, x, h: with_hook(h + x)), "register_hook")


def test_running_statistics():
    cell = Cell(lambda s, x, h: torch.tanh(s.norm(x) + h), norm=nn.BatchNorm1d(3))
    check_against_the_loop(Sample(cell, torch.randn(5, 4, 3), torch.zeros(4, 3)), "did not make")


def test_a_cell_that_counts_its_calls():
    def step(s, x, h):
        s.calls += 1
        return h * (1 / s.calls) + x

    sample = sample_of(step)
    sample.cell.calls = 0
    check_against_the_loop(sample, "first two steps differ")


def test_a_cell_that_takes_a_new_tensor_at_each_step():
    scales, steps = torch.rand(4, 12).double(), count()
    check_against_the_loop(sample_of(lambda s, x, h: h * scales[next(steps) % 4] + x), "differ")


def test_a_mask_that_is_drawn_at_the_first_step():
    masks = []

    def cell(x, h):
        if not masks:
            masks.append(torch.rand_like(h))
        return h * masks[0] + x

    with pytest.warns(UserWarning, match="keeps a tensor"):
        output, _ = lstm_ext.scan(cell, torch.zeros(3, 2, 4), torch.ones(2, 4))
    torch.testing.assert_close(output[-1], masks[0] ** 3)


def test_a_hook_that_collects_activations_sees_every_step():
    cell, seen = nn.GRUCell(3, 4), []
    x, h = torch.randn(5, 2, 3), torch.zeros(2, 4)
    lstm_ext.scan(cell, x, h)
    cell.register_forward_hook(lambda module, args, output: seen.append(output.detach()))
    with pytest.warns(UserWarning, match="keeps a tensor"):
        output, _ = lstm_ext.scan(cell, x, h)
    assert torch.equal(torch.stack(seen), output)


def test_a_state_of_integers():
    with pytest.warns(UserWarning, match="the state gives torch.int64"):
        output, _ = lstm_ext.scan(
            lambda x, n: n + x, torch.ones(3, 2, 1).long(), torch.zeros(2, 1).long()
        )
    assert output[:, 0, 0].tolist() == [1, 2, 3]


def test_lengths_and_resets_in_the_loop():
    sample = sample_of(lambda s, x, h: h.sort(1).values + x).to("cpu", torch.float64)
    options = {"lengths": torch.tensor([4, 0, 2, 3]), "resets": torch.rand(4, 4) < 0.4}
    for reverse in False, True:
        with pytest.warns(UserWarning, match="sort"):
            found = results(lstm_ext.scan, sample, reverse=reverse, **options)
        torch.testing.assert_close(found, results(loop, sample, reverse=reverse, **options))


class Model(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x, h):
        return lstm_ext.scan(self.cell, x, h)


@pytest.mark.filterwarnings("ignore:lstm_ext.scan")
def test_explain_says_the_same():
    cell, x, h = sample_of(lambda s, x, h: h.sort(1).values @ s.w)
    assert "the Python loop" in (text := lstm_ext.explain(Model(cell), x, h))
    assert "sort at" in text
    cell, x, h = sample_of(lambda s, x, h: h.tanh() @ s.w)
    assert "the fused kernels" in lstm_ext.explain(Model(cell), x, h)
    text = lstm_ext.explain(Model(nn.GRUCell(12, 12)), x, h)
    assert "the fused kernels" in text and "torch's own" not in text


def test_a_choice_made_by_pythons_generator():
    def cell(x, h):
        return h + x if random.random() < 0.999 else h

    with pytest.warns(UserWarning, match="random numbers from Python"):
        lstm_ext.scan(cell, torch.ones(3, 2, 1), torch.zeros(2, 1))


@pytest.mark.parametrize("forward", [torch.Tensor.detach, torch.zeros_like, lambda x: x])
def test_a_function_that_computes_nothing(forward):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: forward(x))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    check_against_the_loop(sample_of(lambda s, x, h: Reversed.apply(h) + x), "autograd.Function")


def test_steps_that_differ_only_on_the_input():
    steps = count()

    def step(s, x, h):
        return h + (x.cumsum(0) if next(steps) % 4 == 0 else x.cumprod(0))

    check_against_the_loop(sample_of(step), "differ")
