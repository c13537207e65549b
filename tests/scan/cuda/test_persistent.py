"""Generated cells in the persistent kernels."""

from functools import partial

import pytest
import torch

import lstm_ext
from lstm_ext.check.accuracy import precision
from tests.scan.cells import loop
from tests.scan.cuda.cells import CELLS, PERSISTENT, RANDOM
from tests.scan.cuda.checks import assert_accurate, assert_equals_the_loop, forcing, row_options

slow = partial(pytest.param, marks=pytest.mark.slow)
HIDDEN = {"block": 38, "cluster": 70, "grid": 70}


def shaped(producers, width=1, rows=4):
    return lambda plan: (
        (bool(plan.producer_width), plan.width, plan.rows) == (producers, width, rows)
    )


@pytest.mark.parametrize(
    ("name", "family", "mode", "wanted"),
    [
        ("lstm", "cluster", "tf32", shaped(True)),
        ("decaying_gru", "grid", "float32", shaped(True)),
        ("attentive_gru", "block", "float16", shaped(False)),
        ("fast_rnn", "block", "float32", shaped(True, 2)),
        slow("torch_gru", "cluster", "float32", shaped(True, 2, 8)),
        slow("torch_gru", "cluster", "tf32", shaped(False, 4, 16)),
        slow("decaying_gru", "grid", "tf32", shaped(False, 2, 8)),
        slow("decaying_gru", "block", "bfloat16", shaped(True, 4, 8)),
        slow("torch_gru", "grid", "bfloat16", shaped(True, 1, 1)),
        slow("peephole_hard_lstm", "block", "float32", shaped(False, 2, 8)),
    ],
    ids=lambda value: "" if callable(value) else value,
)
def test_each_exchange_with_the_row_options(name, family, mode, wanted, cuda):
    with forcing(family, wanted):
        for reverse in False, True:
            sample = CELLS[name](6, 9, 3, HIDDEN[family])
            assert_accurate(sample, cuda, mode, reverse=reverse, **row_options(6, 9))


@pytest.mark.slow
@pytest.mark.parametrize("family", HIDDEN)
@pytest.mark.parametrize("name", PERSISTENT)
def test_every_cell(name, family, cuda):
    check = assert_equals_the_loop if name in RANDOM else assert_accurate
    with forcing(family):
        check(CELLS[name](5, 3, 3, HIDDEN[family]), cuda, "float32")


@pytest.mark.sampled(0)
@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("cluster", "float32"),
        *(slow(family, "tf32") for family in HIDDEN),
        *(slow(family, "float32") for family in ("block", "grid")),
    ],
)
def test_an_operand_of_any_size(family, mode, cuda):
    """Where the state starts at another size than the inputs, no one scale would do."""
    with forcing(family):
        for of_input, of_state in (1e4, 1e4), (1e-6, 1e-6), (1e4, 1e-6), (1e-6, 0), (1e12, 1):
            cell, (x,), h = CELLS["relu"](5, 3, 3, HIDDEN[family])
            sample = CELLS["relu"](5, 3, 3, 1)._replace(cell=cell, input=(x * of_input,))
            assert_accurate(sample._replace(state=h * of_state), cuda, mode)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "torch_gru"])
def test_autocast(name, cuda):
    with forcing("cluster"):
        autocast = partial(torch.autocast, cuda, torch.bfloat16)
        assert_accurate(CELLS[name](5, 3, 3, 64), cuda, "float32", autocast)


@pytest.mark.slow
def test_a_bounded_operand_may_start_at_any_size(cuda):
    sample = CELLS["elman"](5, 3, 3, 38)
    with forcing("block"):
        for size in 1e5, 1e-6:
            with torch.no_grad():
                sample.cell.hh.weight /= max(size, 1)
            assert_accurate(sample._replace(state=sample.state * size), cuda, "float32")


@pytest.mark.sampled(0)
def test_gradients_that_are_absent_expanded_or_not_wanted(cuda):
    cell, x, state = CELLS["lstm"](4, 3, 3, 8).to(cuda, torch.float32)
    cell.hh.requires_grad_(False)
    leaves = [x, *cell.ih.parameters()]
    for loss in lambda y, last: y.sum(), lambda y, last: last[1].square().sum():
        with forcing("block"):
            found = torch.autograd.grad(loss(*lstm_ext.scan(cell, x, state)), leaves)
        torch.testing.assert_close(found, torch.autograd.grad(loss(*loop(cell, x, state)), leaves))


@pytest.mark.sampled(0)
def test_float32_follows_the_matmul_switch(cuda):
    sample = CELLS["elman"](3, 2, 3, 8).to(cuda, torch.float32)
    with torch.no_grad(), precision("tf32"):
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        assert "true float32" in lstm_ext.explain(lambda: lstm_ext.scan(*sample))
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert "true float32" not in lstm_ext.explain(lambda: lstm_ext.scan(*sample))
