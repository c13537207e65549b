"""FusedRNN's step program in the native loop over layers, against nn.RNN."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import lstm_ext


def values_and_gradients(layer, x, h, lengths=None):
    input = x if lengths is None else pack_padded_sequence(x, lengths, layer.batch_first, False)
    torch.manual_seed(1)
    returned = layer(input, h)
    results = [returned] if isinstance(returned, torch.Tensor) else list(returned)
    results[0] = results[0] if lengths is None else results[0].data
    loss = sum(t.sin().sum() for t in results)
    leaves = [t for t in (x, h, *layer.parameters()) if t is not None]
    return results, torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False, "batch_first": True},
        {"num_layers": 3, "bidirectional": True, "dropout": 0.3},
    ],
)
def test_a_layer(options, packed, nonlinearity):
    options = options | {"nonlinearity": nonlinearity, "dtype": torch.float64}
    stock, layer = nn.RNN(7, 19, **options), lstm_ext.FusedRNN(7, 19, **options)
    layer.load_state_dict(stock.state_dict())
    x = torch.randn(6, 6, 7, dtype=torch.float64, requires_grad=True)
    count = stock.num_layers * (1 + stock.bidirectional)
    lengths = [2, 6, 1, 4, 4, 3] if packed else None
    assert "the fused kernels" in lstm_ext.explain(layer, x)
    for h in None, torch.randn(count, 6, 19, dtype=torch.float64, requires_grad=True):
        expected = values_and_gradients(stock, x, h, lengths)
        torch.testing.assert_close(values_and_gradients(layer, x, h, lengths), expected)


def test_a_cell():
    stock, cell = nn.RNNCell(7, 19), lstm_ext.FusedRNNCell(7, 19)
    cell.load_state_dict(stock.state_dict())
    x, h = torch.randn(3, 7, requires_grad=True), torch.randn(3, 19, requires_grad=True)
    torch.testing.assert_close(values_and_gradients(cell, x, h), values_and_gradients(stock, x, h))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_options_and_double_backward_follow_the_reference(dtype):
    layer = lstm_ext.FusedRNN(7, 19, 2, bidirectional=True, recurrent_dropout=0.3, dtype=dtype)
    x = torch.randn(6, 3, 7, dtype=dtype, requires_grad=True)
    h = torch.randn(4, 3, 19, dtype=dtype, requires_grad=True)
    output, _ = layer(x, h, lengths=[6, 0, 3], resets=torch.rand(6, 3) < 0.2)
    leaves, dy = [x, h, *layer.parameters()], torch.randn_like(output)
    expected = torch.autograd.grad(output, leaves, dy, create_graph=True)
    for found, wanted in zip(torch.autograd.grad(output, leaves, dy), expected, strict=True):
        assert (found - wanted).norm() <= 16 * torch.finfo(dtype).eps * wanted.norm()


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-5), (True, 0.03)])
def test_frozen(int8, tolerance):
    layer, x = lstm_ext.FusedRNN(64, 96, 2, bidirectional=True), torch.randn(5, 3, 64)
    expected = layer(x)[0].detach()
    layer = lstm_ext.freeze(layer, int8=int8)
    for _ in range(2):
        error = (layer(x)[0] - expected).norm() / expected.norm()
        assert (error > 1e-4) == int8 and error < tolerance
