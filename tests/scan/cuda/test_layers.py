"""FusedRNN on the generated kernels."""

from functools import partial

import pytest
import torch
from torch import nn

import lstm_ext
from lstm_ext.check import accuracy, trial
from lstm_ext.core.call import Call
from lstm_ext.scanning import elman
from lstm_ext.scanning.backends.cuda.trial import LayerTrial
from tests.scan.cuda.checks import forcing
from tests.scan.test_elman import values_and_gradients

slow = partial(pytest.param, marks=pytest.mark.slow)
BOTH_WAYS = {"bidirectional": True, "recurrent_dropout": 0.25}
ROWS = {
    "plain": ({}, {}),
    "packed": (BOTH_WAYS, {"packed": True, "has_state": True}),
    "ragged": (BOTH_WAYS, {"has_lengths": True, "has_resets": True, "batch_first": True}),
}


@pytest.mark.parametrize(
    ("family", "nonlinearity", "mode", "rows"),
    [
        ("cluster", "relu", "tf32", "packed"),
        ("block", "tanh", "float16", "ragged"),
        ("stepwise", "tanh", "float32", "ragged"),
        ("stepwise", "relu", "bfloat16", "packed"),
        slow("grid", "tanh", "float32", "packed"),
        slow("grid", "relu", "float16", "ragged"),
        slow("grid", "relu", "tf32", "plain"),
        slow("block", "tanh", "tf32", "plain"),
        slow("cluster", "tanh", "bfloat16", "plain"),
        slow("stepwise", "relu", "float64", "plain"),
    ],
)
def test_the_accuracy_rule(family, nonlinearity, mode, rows, cuda):
    options, of_call = ROWS[rows]
    config = lstm_ext.FusedRNN(7, 70, nonlinearity=nonlinearity, **options).fused_config()
    place = torch.empty(0, device=cuda).device
    call = trial.small_call(Call(config, accuracy.MODES[mode], place, 5, 0, 0, **of_call), 0)
    with forcing(family):
        errors, limits = accuracy.measure([LayerTrial(call, mode == "float32", elman.run)], cuda)
        assert not {name: error for name, error in errors.items() if not error <= limits[name]}
        if nonlinearity == "relu":  # forward also on data that crosses the kink
            sample = trial.Trial(call, mode == "float32", elman.run, backward=False)
            errors, limits = accuracy.measure([sample], cuda)
            assert not {name: error for name, error in errors.items() if not error <= limits[name]}


@pytest.mark.sampled(0)
@pytest.mark.parametrize("packed", [slow(False), True])
def test_a_stack_gives_what_torch_does(packed, cuda):
    options = {"num_layers": 3, "bidirectional": True, "bias": packed, "batch_first": True}
    stock, layer = (kind(7, 19, **options).to(cuda) for kind in (nn.RNN, lstm_ext.FusedRNN))
    layer.load_state_dict(stock.state_dict())
    x = torch.randn(6, 6, 7, device=cuda, requires_grad=True)
    lengths = [2, 6, 1, 4, 4, 3] if packed else None
    with accuracy.precision("float32"):
        for h in None, torch.randn(6, 6, 19, device=cuda, requires_grad=True):
            expected = values_and_gradients(stock, x, h, lengths)
            found = values_and_gradients(layer, x, h, lengths)
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.sampled(0)
def test_a_cell_with_only_some_gradients(cuda):
    stock, cell = nn.RNNCell(7, 19).to(cuda), lstm_ext.FusedRNNCell(7, 19).to(cuda)
    cell.load_state_dict(stock.state_dict())
    x, h = torch.randn(3, 7, device=cuda), torch.randn(3, 19, device=cuda)
    for module in stock, cell:
        module.weight_hh.requires_grad_(False)
        module(x, module(x, h)).sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (cell, stock)))


@pytest.mark.sampled(0)
def test_a_layer_follows_cudnns_switch_and_a_cell_the_matmul_one(cuda):
    x = torch.randn(3, 2, 7, device=cuda)
    layer, cell = lstm_ext.FusedRNN(7, 19).to(cuda), lstm_ext.FusedRNNCell(7, 19).to(cuda)
    with torch.no_grad(), accuracy.precision("tf32"):
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        of_layer, of_cell = lstm_ext.explain(layer, x), lstm_ext.explain(cell, x[0])
    assert "generated" in of_layer and "true float32" not in of_layer
    assert "stepwise" in of_cell and "true float32" in of_cell


def test_an_empty_batch(cuda):
    layer = lstm_ext.FusedRNN(7, 19).to(cuda)
    layer(torch.randn(3, 0, 7, device=cuda))[0].sum().backward()
    assert not layer.weight_hh_l0.grad.any()
