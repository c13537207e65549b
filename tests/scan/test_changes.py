"""What changes between two calls takes effect, and what changes between the passes does no harm."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import lstm_ext
from lstm_ext.scanning.program.passes import program_of
from tests.scan.cells import CELLS, Cell, Sample, loop
from tests.scan.checks import assert_equals_the_loop, fused


def leaky(s, x, h):
    new = s.activation(s.dropout(s.ih(x) + s.hh(h)))
    return s.rate * h + (1 - s.rate) * new if s.leaks else new


def leaky_sample():
    members = {"ih": nn.Linear(3, 5), "hh": nn.Linear(5, 5), "dropout": nn.Dropout(0.2)}
    cell = Cell(leaky, activation=torch.tanh, rate=0.5, leaks=True, **members)
    return Sample(cell, torch.randn(4, 2, 3), torch.randn(2, 5))


CHANGES = {
    "a number": lambda cell: setattr(cell, "rate", 0.25),
    "a number to a tensor": lambda cell: setattr(cell, "rate", torch.tensor(0.1)),
    "a flag": lambda cell: setattr(cell, "leaks", False),
    "a function": lambda cell: setattr(cell, "activation", torch.relu),
    "the mode": lambda cell: cell.eval(),
    "a dropout rate": lambda cell: setattr(cell.dropout, "p", 0.6),
    "values through .data": lambda cell: cell.hh.weight.data.mul_(2),
    "a parameter": lambda cell: setattr(cell.hh, "weight", nn.Parameter(torch.randn(5, 5))),
    "no bias": lambda cell: setattr(cell.hh, "bias", None),
    "frozen weights": lambda cell: cell.hh.requires_grad_(False),
    "a hook": lambda cell: cell.hh.register_forward_hook(lambda module, args, y: y * 2),
    "a parametrization": lambda cell: parametrizations.orthogonal(cell.hh),
    "pruning": lambda cell: prune.l1_unstructured(cell.hh, "weight", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls(change):
    sample = leaky_sample()
    assert_equals_the_loop(sample)
    CHANGES[change](sample.cell)
    assert_equals_the_loop(sample)


def test_numbers_steps_and_rows_need_no_new_program():
    cell, x, h = leaky_sample()
    lstm_ext.scan(cell, x, h)
    programs = program_of.cache_info().misses
    cell.rate, cell.dropout.p = 0.123, 0.321
    with fused():
        lstm_ext.scan(cell, torch.randn(9, 7, 3), torch.randn(7, 5))
    assert program_of.cache_info().misses == programs


def test_a_closure_over_the_first_state_and_a_tensor_with_history():
    weight = torch.randn(5, 5, requires_grad=True)
    x, h0 = torch.randn(4, 2, 5), torch.randn(2, 5, requires_grad=True)

    def gradients(run):
        context = (h0 @ weight).tanh()
        output, _ = run(lambda x, s: (s[0] @ weight * h0 + context + x * s[1], s[0]), x, (h0, h0))
        return torch.autograd.grad(output.tanh().sum(), (weight, h0))

    with fused():
        torch.testing.assert_close(gradients(lstm_ext.scan), gradients(loop))


def overwrite(tensor):
    tensor.detach().numpy()[...] = 1  # which leaves no version


BETWEEN_THE_PASSES = {
    "the output": lambda t: t["output"].detach().zero_(),
    "the last state": lambda t: t["last"].detach().zero_(),
    "the state": lambda t: t["h"].detach().zero_(),
    "the input": lambda t: overwrite(t["x"]),
    "a vector": lambda t: overwrite(t["cell"].v),
    "a mask": lambda t: t["cell"].mask.zero_(),
    "lengths": lambda t: t["lengths"].zero_(),
    "resets": lambda t: t["resets"].fill_(True),
    "a number": lambda t: setattr(t["cell"], "rate", 7.0),
    "a weight's data": lambda t: setattr(t["cell"].w, "data", torch.zeros(2)),
    "another call": lambda t: lstm_ext.scan(t["cell"], t["x"] * 2, t["h"]),
}


@pytest.mark.parametrize("change", BETWEEN_THE_PASSES)
def test_a_change_between_the_passes(change):
    def step(s, x, h):
        return torch.tanh(torch.cat([x, h], 1) @ s.w + s.v + x) * s.mask * s.v * s.rate

    cell = Cell(step, w=(10, 5), v=(5,), mask=torch.rand(2, 5), rate=0.9)
    x, h = torch.randn(4, 2, 5, requires_grad=True), torch.randn(2, 5, requires_grad=True)
    rows = {"lengths": torch.tensor([4, 3]), "resets": torch.rand(4, 2) < 0.2}
    leaves = x, h, cell.v, cell.w
    expected = torch.autograd.grad(loop(cell, x, h, **rows)[0].sum(), leaves)
    with fused():
        output, last = lstm_ext.scan(cell, x, h, **rows)
    loss = output.sum()
    BETWEEN_THE_PASSES[change](locals() | rows)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected)


def test_a_step_of_the_optimizer_between_the_passes_raises():
    cell, x, h = CELLS["elman"](4, 2, 3, 5)
    output, _ = lstm_ext.scan(cell, x, h)
    with torch.no_grad():
        cell.hh.weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


def test_backward_twice_and_an_output_changed_in_place():
    cell, x, h = CELLS["elman"](4, 2, 3, 5)
    expected = torch.autograd.grad(loop(cell, x, h)[0].relu().sum(), cell.hh.weight)
    loss = lstm_ext.scan(cell, x, h)[0].relu_().sum()
    for _ in range(2):
        found = torch.autograd.grad(loss, cell.hh.weight, retain_graph=True)
        torch.testing.assert_close(found, expected)


def test_the_same_function_on_other_tensors():
    """Each of these makes the calls of the one before, at the same places of its recording."""
    a, b = (torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    steps = [
        lambda s, x, h: torch.addcmul(F.linear(h, a), s.u, s.v) * s.u + x,
        lambda s, x, h: torch.addcmul(F.linear(h, b), s.u, s.u) * s.u + x,
        lambda s, x, h: torch.addcmul(F.linear(h, b.t()), s.u, s.v) * s.v + x,
        lambda s, x, h: torch.clamp(h, 0.0, s.limit) + x,
        lambda s, x, h: h[:, : s.width].sum(1, keepdim=True) + x,
    ]
    for step in steps:
        for number in 1, 2:
            members = {"limit": torch.tensor(number / 4), "width": torch.tensor(number)}
            cell = Cell(step, u=(3,), v=(3,), **members)
            assert_equals_the_loop(Sample(cell, torch.randn(3, 2, 3), torch.randn(2, 3)))
