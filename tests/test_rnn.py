"""FusedRNN and FusedRNNCell through each interface. tests/scan holds their kernels to the rule."""

import pytest
import torch
from torch import func, nn
from torch.ao.quantization import quantize_dynamic

from lstm_ext import FusedRNN, FusedRNNCell, functional, reference, unfuse
from tests.helpers import assert_same, loss_of, pair, randn
from tests.tools import Holding, torchscript

pytestmark = [
    pytest.mark.parametrize("nonlinearity", ["tanh", "relu"]),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


@pytest.mark.parametrize(("fused", "stock"), [(FusedRNN, nn.RNN), (FusedRNNCell, nn.RNNCell)])
def test_the_same_arguments_and_seed_give_the_same_module(fused, stock, nonlinearity):
    made = []
    for make in fused, stock:
        torch.manual_seed(3)
        made.append(make(4, 5, 1, nonlinearity))
    torch.testing.assert_close(*(module.state_dict() for module in made), rtol=0, atol=0)
    assert repr(made[0]) == f"Fused{made[1]!r}"
    assert_same(*made, torch.randn(3, 4))
    assert type(unfuse(made[0])) is stock


def test_functional_reference_and_states(nonlinearity):
    options = {"bidirectional": True, "nonlinearity": nonlinearity}
    ours, theirs = pair(5, 6, 2, kind=nn.RNN, **options)
    weights = [functional.Weights(*direction) for direction in ours.all_weights]
    x, h0 = randn(4, 3, 5), randn(4, 3, 6)
    for rnn in functional.rnn, reference.rnn:
        assert_same(ours, theirs, x, h0, call=lambda x, h, f=rnn: f(x, weights, h, **options))
    torch.testing.assert_close(torch.cat([*ours.states(x, h0)[2:]], -1), theirs(x, h0)[0])
    h = functional.rnn_cell(x[0], weights[0], h0[0], nonlinearity=nonlinearity)
    torch.testing.assert_close(h, ours.states(x, h0)[0, 0])
    with pytest.raises(ValueError, match="nonlinearity"):
        functional.rnn(x, weights, nonlinearity=nonlinearity.title())


@pytest.mark.parametrize("kind", [nn.RNN, nn.RNNCell])
def test_compile_torch_func_and_second_derivatives(real_device, kind, nonlinearity):
    ours, theirs = pair(5, 6, kind=kind, device=real_device, nonlinearity=nonlinearity)
    x = randn(3, 5, device=real_device)
    assert_same(ours, theirs, x, call=torch.compile(ours, fullgraph=True, backend="aot_eager"))
    expected = torch.autograd.grad(loss_of(theirs(x)), x)[0]
    torch.testing.assert_close(func.grad(lambda x: loss_of(ours(x)))(x.detach()), expected)
    assert torch.autograd.gradgradcheck(ours, x)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("kind", [nn.RNN, nn.RNNCell])
@pytest.mark.parametrize("how", ["export", "script", "trace", "fx"])
def test_artefacts_take_another_length(how, kind, nonlinearity):
    stack = {"num_layers": 2, "bidirectional": True} if kind is nn.RNN else {}
    ours, theirs = map(Holding, pair(5, 6, kind=kind, nonlinearity=nonlinearity, **stack))
    x, dynamic = randn(3, 5).detach(), ({0: torch.export.Dim("steps")},)
    artefact = {
        "export": lambda: torch.export.export(ours, (x,), dynamic_shapes=dynamic).module(),
        "script": lambda: torchscript().script(ours),
        "trace": lambda: torchscript().trace(ours, x),
        "fx": lambda: torch.fx.symbolic_trace(ours),
    }[how]()
    assert_same(artefact, theirs, randn(7, 5))


def test_a_cell_is_quantized_as_torchs_is(nonlinearity):
    pairs = pair(5, 6, kind=nn.RNNCell, dtype=torch.float32, nonlinearity=nonlinearity)
    ours, theirs = (quantize_dynamic(Holding(cell), {type(cell)}) for cell in pairs)
    x = torch.randn(3, 5)
    assert type(ours.layer) is type(theirs.layer) and torch.equal(ours(x), theirs(x))
