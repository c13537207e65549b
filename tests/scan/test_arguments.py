"""The forms that scan's arguments may take, and the errors for those that they may not."""

from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import lstm_ext
from tests.scan.cells import loop
from tests.scan.checks import fused


def layer_and_cell(**options):
    layer, cell = lstm_ext.FusedLSTM(3, 4, **options), nn.LSTMCell(3, 4)
    cell.load_state_dict({name[:-3]: weight for name, weight in layer.state_dict().items()})
    return layer, cell


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("form", ["padded", "batch_first", "unbatched", "packed"])
def test_the_arguments_mean_what_they_do_for_a_layer(form, reverse):
    options = {"reverse": reverse, "batch_first": form in ("batch_first", "unbatched")}
    layer, cell = layer_and_cell(**options)
    x, state = torch.randn(6, 5, 3), (torch.randn(5, 4), torch.randn(5, 4))
    lengths, resets = [3, 6, 1, 6, 2], (torch.rand(6, 5) < 0.3).float()
    if form == "batch_first":
        x, resets = x.transpose(0, 1), resets.t()[..., None]
    elif form == "unbatched":
        x, state, lengths, resets = (
            x[:, 0],
            tuple(s[0] for s in state),
            torch.tensor(4),
            resets[:, 0],
        )
    elif form == "packed":
        x, lengths = pack_padded_sequence(x, lengths, enforce_sorted=False), None
    expected, last = layer(x, tuple(s[None] for s in state), lengths=lengths, resets=resets)
    with fused():
        found = lstm_ext.scan(cell, x, state, lengths, resets, **options)
    torch.testing.assert_close(found, (expected, tuple(s[0] for s in last)))


def test_our_own_cell_inside():
    cell, x, h = lstm_ext.FusedGRUCell(3, 4), torch.randn(6, 5, 3), torch.randn(5, 4)
    with fused():
        torch.testing.assert_close(lstm_ext.scan(cell, x, h), loop(cell, x, h))


def test_one_number_for_each_row():
    rewards, ends = torch.randn(6, 5), torch.rand(6, 5) < 0.3
    for rows in {}, {"resets": ends}:
        arguments = lambda r, total: r + 0.9 * total, rewards, torch.zeros(5)
        with fused():
            found = lstm_ext.scan(*arguments, reverse=True, **rows)
        torch.testing.assert_close(found, loop(*arguments, reverse=True, **rows))


def test_states_stacked_before_the_batch():
    weight, x, state = torch.randn(4, 4), torch.randn(6, 5, 4), torch.randn(2, 5, 4)

    def cell(x, state):
        return torch.stack([torch.tanh(state[0] @ weight + x), state[1] + state[0]])

    with fused():
        torch.testing.assert_close(lstm_ext.scan(cell, x, state), loop(cell, x, state))


def test_the_state_keeps_its_type():
    class State(NamedTuple):
        h: torch.Tensor
        c: torch.Tensor

    state = State(torch.zeros(2, 3), torch.ones(2, 3))
    _, last = lstm_ext.scan(lambda x, s: (s.h + x, s.c * 2), torch.ones(3, 2, 3), state)
    assert (last.h == 3).all() and (last.c == 8).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("steps", "batch"), [(1, 2), (3, 0)])
def test_one_step_or_no_rows(steps, batch):
    arguments = nn.GRUCell(3, 4), torch.randn(steps, batch, 3), torch.randn(batch, 4)
    torch.testing.assert_close(lstm_ext.scan(*arguments), loop(*arguments))


X, H = torch.zeros(5, 2, 3), torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("error", "match", "arguments"),
    [
        (RuntimeError, r"from \(2, 3\) .* to \(2, 6\)", (lambda x, h: torch.cat([x, h], 1), X, H)),
        (RuntimeError, r"from \(1, 3\) .* to \(2, 3\)", (torch.add, X, H[:1])),
        (RuntimeError, "float32 .* to .*float64", (torch.add, X.double(), H)),
        (ValueError, "next state and nothing else", (lambda x, h: (h, h), X, H)),
        (TypeError, "what the cell returns", (lambda x, h: None, X, H)),
        (TypeError, "cell must be", (3, X, H)),
        (TypeError, "state must be", (torch.add, X, None)),
        (TypeError, "input must be", (torch.add, (), H)),
        (ValueError, "no axis of steps", (torch.add, torch.zeros(()), H)),
        (RuntimeError, "larger than 0", (torch.add, X[:0], H)),
        (RuntimeError, "same number of steps", (torch.add, (X, X[:2]), H)),
        (ValueError, "lengths must be from 0", (torch.add, X, H, [1, 6])),
        (RuntimeError, "lengths of size", (torch.add, X, H, [1])),
        (RuntimeError, "resets of size", (torch.add, X, H, None, torch.zeros(2, 5))),
        (RuntimeError, "first axis is the batch", (torch.add, X, (H, H[0]), [1, 1])),
        (ZeroDivisionError, "", (lambda x, h: h + 1 / 0, X, H)),
    ],
)
def test_bad_input(error, match, arguments):
    with pytest.raises(error, match=match or None):
        lstm_ext.scan(*arguments)
    with fused():  # no mode is left behind
        lstm_ext.scan(torch.add, X, H)


def test_an_error_at_a_later_step_of_the_input():
    embedding, tokens = nn.Embedding(4, 3), torch.tensor([[0, 1], [2, 3], [1, 4]])
    with pytest.raises(IndexError):
        lstm_ext.scan(lambda x, h: embedding(x) + h, tokens, H)


def test_strided_and_broadcast_arguments():
    cell = nn.GRUCell(3, 4).double()
    h, x = (torch.randn(shape).double().requires_grad_() for shape in (4, (3, 6, 70)))
    for input, step in (
        (x.permute(1, 2, 0), cell),
        (x[0, :, 0], lambda time, h: cell(time.expand(70, 3), h)),
        (x[:, :, :1].permute(1, 2, 0), lambda x, h: cell(x.expand(70, 3), h)),
    ):
        with fused():
            output, _ = lstm_ext.scan(step, input, h.expand(70, 4))
        expected = loop(step, input, h.expand(70, 4))[0]
        found = [(y, torch.autograd.grad(y.sum(), (x, h))) for y in (output, expected)]
        torch.testing.assert_close(*found)


def test_a_deep_network_on_the_input():
    network = nn.Sequential(*(kind for _ in range(200) for kind in (nn.Linear(3, 3), nn.Tanh())))
    arguments = lambda x, h: network(x) + h, torch.randn(3, 2, 3), H
    with fused():
        torch.testing.assert_close(lstm_ext.scan(*arguments), loop(*arguments))


def test_torchs_cell_under_enable():
    arguments = nn.LSTMCell(3, 3), torch.randn(4, 2, 3), (H, H)
    with lstm_ext.enable(), fused():
        torch.testing.assert_close(lstm_ext.scan(*arguments), loop(*arguments))
