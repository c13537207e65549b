"""Where every kernel was set aside, each interface still gives the right results."""

import pytest
import torch
from torch import nn

import lstm_ext
from lstm_ext.backends import cpu
from lstm_ext.backends.cuda.verdicts import NoKernelError
from tests.helpers import pair, randn, values_and_gradients


def compiled(layer):
    return torch.compile(layer, fullgraph=True, backend="aot_eager")


def enabled(layer):
    def call(*arguments):
        with lstm_ext.enable():
            return nn.LSTM.forward(layer, *arguments)

    return call


def with_lengths(layer):
    return lambda *arguments: layer(*arguments, lengths=[4, 1, 3])


def lose(monkeypatch, passes):
    run = cpu.run

    def refuse(call, backward, *arguments):
        if backward or passes == "both":
            raise NoKernelError
        return run(call, backward, *arguments)

    monkeypatch.setattr(cpu, "run", refuse)


@pytest.mark.parametrize("lost", ["both", "backward"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "way", [lambda layer: layer, compiled, enabled, with_lengths, lambda layer: layer.states]
)
def test_training(way, batch_first, lost, monkeypatch):
    layer, _ = pair(5, 6, 2, batch_first=batch_first)
    arguments = randn(*(3, 4) if batch_first else (4, 3), 5), (randn(2, 3, 6), randn(2, 3, 6))
    expected = values_and_gradients(layer, *arguments, call=way(layer))
    lose(monkeypatch, lost)
    torch.testing.assert_close(values_and_gradients(layer, *arguments, call=way(layer)), expected)


@pytest.mark.parametrize("way", [lambda layer: layer, compiled, lambda layer: layer.gates])
def test_serving(way, monkeypatch):
    frozen, x = lstm_ext.freeze(nn.LSTM(5, 6, 2)), torch.randn(4, 3, 5)
    expected = way(frozen)(x)
    lose(monkeypatch, "both")
    torch.testing.assert_close(way(frozen)(x), expected)
