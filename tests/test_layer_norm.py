"""layer_norm=True, against a loop that shares no code with the reference."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lstm_ext import FusedLSTM, FusedLSTMCell, functional, unfuse
from tests.helpers import assert_same, randn, values_and_gradients

pytestmark = pytest.mark.usefixtures("poisoned_memory")

GAINS = ["weight_ln_ih", "weight_ln_hh", "weight_ln_c", "bias_ln_c"]


def trained(kind, *sizes, device="cpu", **options):
    module = kind(*sizes, layer_norm=True, device=device, dtype=torch.float64, **options)
    for name, weight in module.named_parameters():
        if "_ln_" in name:
            nn.init.normal_(weight)
    return module


def step(module, suffix, x, h, c):
    def weight(name):
        return getattr(module, name + suffix)

    def norm(values, gain, bias=None):
        return F.layer_norm(values, gain.shape, gain, bias, 1e-5)

    z = norm(x @ weight("weight_ih").t(), weight("weight_ln_ih")) + weight("bias_ih")
    z = z + norm(h @ weight("weight_hh").t(), weight("weight_ln_hh")) + weight("bias_hh")
    i, f, g, o = z.chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * norm(c, weight("weight_ln_c"), weight("bias_ln_c")).tanh(), c


@pytest.mark.parametrize("save_memory", [False, True])
def test_a_stack_follows_the_paper(device, save_memory):
    lstm = trained(FusedLSTM, 5, 6, 2, device=device, save_memory=save_memory)
    x, hx = randn(4, 3, 5, device=device), [randn(2, 3, 6, device=device) for _ in "hc"]

    def loop(x, hx):
        last = []
        for layer in range(2):
            state, outputs = (hx[0][layer], hx[1][layer]), []
            for x_t in x:
                state = step(lstm, f"_l{layer}", x_t, *state)
                outputs.append(state[0])
            x = torch.stack(outputs)
            last.append(state)
        return x, [torch.stack(parts) for parts in zip(*last, strict=True)]

    assert_same(lstm, lstm, x, hx, call=loop)


def test_the_cell_and_its_functional_form(device):
    cell = trained(FusedLSTMCell, 5, 6, device=device)
    x, hx = randn(3, 5, device=device), [randn(3, 6, device=device) for _ in "hc"]
    assert_same(cell, cell, x, hx, call=lambda x, hx: step(cell, "", x, *hx))
    weights = functional.Weights(**dict(cell.named_parameters()))
    assert_same(cell, cell, x, hx, call=lambda x, hx: functional.lstm_cell(x, weights, hx))


def test_gains_start_at_one_and_draw_nothing():
    made = []
    for make in nn.LSTM, lambda *sizes, **more: FusedLSTM(*sizes, layer_norm=True, **more):
        torch.manual_seed(3)
        made.append(make(4, 5, bidirectional=True))
        made[-1].reset_parameters()
    theirs, ours = (module.state_dict() for module in made)
    for side in "_l0", "_l0_reverse":
        added = [ours.pop(name + side).tolist() for name in GAINS]
        assert added == [[1] * 20, [1] * 20, [1] * 5, [0] * 5]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_gates_obey_the_cell_equations(device):
    lstm, x = trained(FusedLSTM, 5, 6, device=device), randn(4, 3, 5, device=device)
    ((i, f, g, o, c, h),) = lstm.gates(x)
    torch.testing.assert_close(c[1:], f[1:] * c[:-1] + i[1:] * g[1:])
    normalized = F.layer_norm(c, (6,), lstm.weight_ln_c_l0, lstm.bias_ln_c_l0)
    torch.testing.assert_close(h, o * normalized.tanh())


def test_only_the_gains_are_trained(device):
    lstm, x = trained(FusedLSTM, 5, 6, 2, device=device), randn(4, 3, 5, device=device).detach()
    everything = values_and_gradients(lstm, x)[1]
    names = [name for name, _ in lstm.named_parameters()]
    for name in "weight_ln_hh_l0", "bias_ln_c_l1":
        lstm.requires_grad_(False).get_parameter(name).requires_grad_()
        torch.testing.assert_close(
            values_and_gradients(lstm, x)[1][0], everything[names.index(name)]
        )


def test_it_compiles_and_cannot_be_unfused(real_device):
    lstm = trained(FusedLSTM, 5, 6, device=real_device)
    compiled = torch.compile(lstm, fullgraph=True, backend="aot_eager")
    assert_same(lstm, lstm, randn(4, 3, 5, device=real_device), call=compiled)
    with pytest.raises(NotImplementedError, match="layer_norm"):
        unfuse(lstm)
