"""Bad input raises nn.LSTM's exception, names the argument, and never reaches native code."""

import pytest
import torch
from torch import nn, ones, tensor, zeros
from torch.nn.utils.rnn import PackedSequence

import lstm_ext
from lstm_ext import FusedLSTM, FusedLSTMCell, functional
from lstm_ext.backends import passes

X, H = zeros(4, 3, 5), zeros(1, 3, 6)


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(passes.Passes, "forward", lambda *_: pytest.fail("reached the kernels"))


def packed(lines, sizes, *indices, width=5):
    return PackedSequence(zeros(lines, width), tensor(sizes), *map(tensor, indices))


@pytest.mark.parametrize(
    ("kind", "arguments", "name"),
    [
        (nn.LSTM, (zeros(5),), "input"),
        (nn.LSTM, (zeros(1, 4, 3, 5),), "input"),
        (nn.LSTM, (zeros(4, 3, 7),), "input_size"),
        (nn.LSTM, (zeros(0, 3, 5),), "sequence length"),
        (nn.LSTM, (X.double(),), "input has dtype"),
        (nn.LSTM, (X.long(),), "input has dtype"),
        (nn.LSTM, (X, (zeros(1, 2, 6), H)), r"hx\[0\]"),
        (nn.LSTM, (X, (H, zeros(2, 3, 6))), r"hx\[1\]"),
        (nn.LSTM, (X, (H[0], H[0])), r"hx\[0\]"),
        (nn.LSTM, (X[:, 0], (H, H)), r"hx\[0\]"),
        (nn.LSTM, (X, (H, H.double())), r"hx\[1\]"),
        (nn.LSTM, (X, (H.to("meta"), H)), r"hx\[0\]"),
        (nn.LSTM, (X, (H, H, H)), "hx"),
        (nn.LSTMCell, (X,), "input"),
        (nn.LSTMCell, (zeros(3, 7),), "input_size"),
        (nn.LSTMCell, (X[0].double(),), "dtype"),
        (nn.LSTMCell, (X[0], (H, H)), r"hx\[0\]"),
        (nn.LSTMCell, (X[0], (H[0], zeros(2, 6))), r"hx\[1\]"),
    ],
)
def test_raises_what_stock_raises(no_kernels, kind, arguments, name):
    with pytest.raises((RuntimeError, ValueError)) as stock:
        kind(5, 6)(*arguments)
    with pytest.raises(stock.type, match=name):
        lstm_ext.fuse(kind(5, 6))(*arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input": [1.0]}, TypeError, "input must be a tensor"),
        ({"input": X, "hx": (H, None)}, TypeError, r"hx\[1\]"),
        ({"input": X, "hx": tensor(1.0)}, RuntimeError, "hx must be a pair"),
        ({"input": X.to("meta")}, RuntimeError, "weight_ih_l0 is on cpu"),
        ({"input": X.to_sparse()}, RuntimeError, "input must be a dense tensor"),
        ({"input": packed(6, [3, 2, 1], width=4)}, RuntimeError, "input_size"),
        ({"input": packed(5, [3, 2, 1])}, RuntimeError, "batch_sizes"),
        ({"input": packed(6, [1, 2, 3])}, RuntimeError, "batch_sizes"),
        ({"input": packed(2, [3, -1])}, RuntimeError, "batch_sizes"),
        ({"input": packed(3, [2.0, 1.0])}, RuntimeError, "batch_sizes"),
        ({"input": packed(6, [3, 2, 1], [1, 0])}, RuntimeError, "sorted_indices"),
        ({"input": packed(6, [3, 2, 1]), "hx": (H, zeros(1, 2, 6))}, RuntimeError, r"hx\[1\]"),
        ({"input": packed(6, [3, 2, 1]), "lengths": tensor([3, 2, 1])}, ValueError, "lengths"),
        ({"input": packed(6, [3, 2, 1], [1, 0, 1], [1, 0, 2])}, RuntimeError, "sorted_indices"),
        ({"input": packed(6, [3, 2, 1], [1, 2, 0], [1, 2, 0])}, RuntimeError, "unsorted_indices"),
        ({"input": X, "lengths": "123"}, TypeError, "lengths"),
        ({"input": X, "lengths": [1, [2], 3]}, TypeError, "lengths"),
        ({"input": X, "lengths": [1, 2.5, 3]}, ValueError, "lengths"),
        ({"input": X, "lengths": tensor([1, 2])}, RuntimeError, "lengths"),
        ({"input": X, "lengths": ones(3)}, ValueError, "lengths"),
        ({"input": X, "lengths": tensor([1, 5, 2])}, ValueError, "lengths"),
        ({"input": X, "lengths": tensor([1, -1, 2])}, ValueError, "lengths"),
        ({"input": X, "resets": zeros(3, 4, dtype=torch.bool)}, RuntimeError, "resets"),
        ({"input": X, "resets": ones(4, 3) / 2}, ValueError, "resets.*0.5"),
        ({"input": X, "resets": zeros(4, 3, 2)}, RuntimeError, "resets"),
    ],
)
def test_what_stock_lets_through_or_lacks(no_kernels, arguments, error, message):
    with pytest.raises(error, match=message):
        FusedLSTM(5, 6)(**arguments)


@pytest.mark.parametrize(
    "weight", [zeros(24, 5), zeros(24), zeros(24, 6).double(), zeros(24, 6, device="meta")]
)
def test_malformed_weights(no_kernels, weight):
    lstm = FusedLSTM(5, 6, 2)
    lstm.weight_hh_l1 = nn.Parameter(weight)
    with pytest.raises(RuntimeError, match="weight_hh_l1"):
        lstm(X)


def test_a_computed_weight_that_shrinks_before_backward():
    weight_ih, weight_hh = (2 * zeros(24, n, requires_grad=True) for n in (5, 6))
    y, _ = functional.lstm(X, [functional.Weights(weight_ih, weight_hh)])
    weight_hh.data = zeros(2, 2)
    with pytest.raises(RuntimeError, match="changed its shape"):
        y.sum().backward()


def test_a_weight_whose_storage_was_freed():
    lstm = FusedLSTM(5, 6)
    lstm.weight_hh_l0.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        lstm(X)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FusedLSTM(5, 6, reverse=True, bidirectional=True), "reverse"),
        (lambda: FusedLSTM(5, 6, recurrent_dropout=1.5), "recurrent_dropout"),
        (lambda: FusedLSTMCell(5, 6, recurrent_dropout=True), "recurrent_dropout"),
        (lambda: FusedLSTM(5, 6, proj_size=6), "proj_size"),
        (lambda: functional.lstm(X, []), "weights"),
        (
            lambda: functional.lstm(X, [functional.Weights(zeros(24, 5), zeros(24, 6), zeros(24))]),
            "bias_hh",
        ),
        (
            lambda: functional.lstm(
                X, [functional.Weights(zeros(24, 5), zeros(24, 6))], bidirectional=True
            ),
            "weights",
        ),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ValueError, match=message):
        make()
