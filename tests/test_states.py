"""FusedLSTM.states, against stock layers run one step at a time."""

import pytest
import torch
from torch import func
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence

from lstm_ext import FusedLSTM
from tests.helpers import loss_of, pair, randn, values_and_gradients

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.mark.parametrize("options", [{}, {"num_layers": 3}, {"proj_size": 4}], ids=str)
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("steps", [1, 4])
def test_matches_a_loop_over_steps(device, options, batch, steps):
    ours, theirs = pair(5, 6, device=device, **options)
    hx = [randn(ours.num_layers, *batch, n, device=device) for n in (ours.proj_size or 6, 6)]
    x = randn(steps, *batch, 5, device=device)

    def loop(x, state):
        states = [state := theirs(step, state)[1] for step in x.split(1)]
        return [torch.stack(parts, 1) for parts in zip(*states, strict=True)]

    torch.testing.assert_close(
        values_and_gradients(ours, x, hx, call=ours.states),
        values_and_gradients(theirs, x, hx, call=loop),
    )


@pytest.mark.parametrize("layout", ["batch_first", "packed"])
def test_every_layout_gives_the_same_padded_states(device, layout):
    lstm = FusedLSTM(5, 6, 2, bidirectional=True, device=device, dtype=torch.float64)
    x, lengths = randn(4, 3, 5, device=device), torch.tensor([2, 4, 3])
    expected = values_and_gradients(lstm, x, call=lambda x: lstm.states(x, lengths=lengths))
    h, c = expected[0]
    y, (_, c_n) = lstm(x, lengths=lengths)
    assert h.shape == c.shape == (4, 4, 3, 6) and not c[:, 2:, 0].any()
    torch.testing.assert_close(torch.cat([h[2], h[3]], -1), y)
    torch.testing.assert_close((c[::2, 1, 0], c[1::2, 0]), (c_n[::2, 0], c_n[1::2]))

    lstm.batch_first = True

    def in_layout(x):
        if layout == "packed":
            return lstm.states(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return lstm.states(x.transpose(0, 1), lengths=lengths)

    torch.testing.assert_close(values_and_gradients(lstm, x, call=in_layout), expected)


def test_dropout_is_forwards(device):
    lstm, x = FusedLSTM(5, 6, 3, dropout=0.5, device=device), torch.randn(4, 3, 5, device=device)
    torch.manual_seed(1)
    y = lstm(x)[0]
    torch.manual_seed(1)
    torch.testing.assert_close(lstm.states(x)[0][-1], y)


def test_compile_transforms_and_second_derivatives(real_device):
    lstm = FusedLSTM(2, 3, 2, device=real_device, dtype=torch.float64)
    x = randn(3, 2, 2, device=real_device)
    expected = values_and_gradients(lstm, x, call=lstm.states)
    compiled = torch.compile(lambda x: lstm.states(x), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(values_and_gradients(lstm, x, call=compiled), expected)
    transformed = func.grad(lambda x: loss_of(lstm.states(x)))(x.detach())
    torch.testing.assert_close(transformed, expected[1][0])
    assert torch.autograd.gradgradcheck(lambda x: lstm.states(x)[1], x)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("wrap", [torch.nn.utils.weight_norm, prune.identity])
def test_weights_that_a_hook_computes_are_fresh(wrap):
    lstm, x = wrap(FusedLSTM(5, 6), "weight_hh_l0"), torch.randn(4, 3, 5)
    optimizer = torch.optim.SGD(lstm.parameters(), 1)
    for output in lambda: lstm.states(x)[0][0], lambda: lstm.gates(x)[0].h:
        loss_of(lstm.states(x)).backward()
        optimizer.step()
        torch.testing.assert_close(output(), lstm(x)[0])


def test_pre_hooks_apply_once_even_within_a_call():
    lstm, x, seen = FusedLSTM(5, 6), torch.randn(4, 3, 5), []
    expected = lstm(2 * x, lengths=[4, 1, 2])[0]
    rows = {"lengths": [4, 1, 2]}
    lstm.register_forward_pre_hook(lambda _, args: 2 * args[0])
    lstm.register_forward_pre_hook(lambda _, args, kwargs: (args, rows), with_kwargs=True)
    lstm.register_forward_pre_hook(lambda m, args: seen.append(m.states(*args, **rows)[0][0]))
    lstm.register_forward_hook(lambda m, args, _: seen.append(m.gates(*args, **rows)[0].h))
    seen += [lstm(x)[0], lstm.states(x)[0][0]]
    torch.testing.assert_close(seen, [expected] * 5)
