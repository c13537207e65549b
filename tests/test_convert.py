"""fuse and unfuse."""

import copy
import io
import pickle
import warnings
from abc import ABC, abstractmethod

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils import parametrizations, parametrize

from lstm_ext import FusedLSTM, FusedLSTMCell, freeze, fuse, unfuse
from tests.helpers import assert_same, loss_of, randn
from tests.storing import safely_reloaded
from tests.tools import counting_passes, torchscript


class TheirOwn(nn.LSTM):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = parametrizations.weight_norm(nn.LSTM(6, 6), "weight_hh_l0")
        self.rest = nn.ModuleList([nn.LSTM(6, 6), TheirOwn(6, 6)])
        self.cell = nn.LSTMCell(6, 6)
        self.cell.weight_ih = self.rest[0].weight_ih_l0
        self.rest[0].register_forward_hook(
            lambda module, inputs, output: (2 * output[0], output[1])
        )
        self.double()

    def forward(self, x):
        for layer in self.first, *self.rest:
            x = layer(x)[0]
        return self.cell(x[-1])


def test_fuse_changes_only_the_classes():
    torch.manual_seed(0)
    model = Model()
    torch.manual_seed(0)
    stock = Model()
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (model, stock)]
    parameters = list(model.parameters())
    assert fuse(model) is model
    assert isinstance(model.first, FusedLSTM)
    assert [type(m) for m in (model.rest[0], model.cell)] == [FusedLSTM, FusedLSTMCell]
    assert isinstance(model.rest[1], TheirOwn) and isinstance(model.rest[1], FusedLSTM)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    x = randn(4, 3, 6)
    for module, optimizer in zip((model, stock), optimizers, strict=True):
        loss_of(module(x)).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert_same(fuse(model), stock, x)

    assert unfuse(model) is model
    assert not any(isinstance(m, (FusedLSTM, FusedLSTMCell)) for m in model.modules())
    assert vars(model.cell).keys() == vars(stock.cell).keys()
    assert_same(model, stock, x)


def test_a_parametrization_can_be_removed_after_fusing():
    lstm = fuse(Model()).first
    parametrize.remove_parametrizations(lstm, "weight_hh_l0")
    assert type(lstm) is FusedLSTM
    assert_same(lstm, unfuse(copy.deepcopy(lstm)), randn(4, 3, 6))


@pytest.mark.parametrize(
    "option",
    [{"reverse": True}, {"peephole": True}, {"forget_gate": False}, {"recurrent_dropout": 0.1}],
)
def test_unfuse_refuses_by_name_and_changes_nothing(option):
    model = nn.ModuleDict({"plain": FusedLSTM(5, 6), "special": FusedLSTM(5, 6, **option)}).eval()
    with pytest.raises(NotImplementedError, match=f"{next(iter(option))}.*'special'"):
        unfuse(model)
    assert [type(layer) for layer in model.values()] == [FusedLSTM, FusedLSTM]


def test_fuse_does_not_take_over_a_layers_own_attribute():
    model = nn.Sequential(nn.LSTM(5, 6), nn.LSTM(6, 6))
    model[1].reverse = True
    with pytest.raises(ValueError, match=r"'1'.*reverse"):
        fuse(model)
    assert [type(layer) for layer in model] == [nn.LSTM, nn.LSTM]


def subclass_of(stock):
    """Its members are named like our options and methods."""

    class Theirs(stock):
        peephole = True

        def __init__(self, size):
            super().__init__(size, size, dtype=torch.float64)
            self.reverse, self.recurrent_dropout, self.stock = True, 0.9, "MSFT"
            self._settings = {"size": size}
            self.layer_norm = nn.LayerNorm(size, dtype=torch.float64)
            self.gates = nn.Linear(size, size, dtype=torch.float64)
            self.states = nn.Parameter(torch.randn(size, dtype=torch.float64))

        def forward(self, x, lengths=2.0):
            return super().forward(self._run(x) * lengths)

        def _run(self, x):
            return self.layer_norm(self.gates(x.flip(0) if self.reverse else x)) + self.states

    Theirs.__name__ = Theirs.__qualname__ = f"Their{stock.__name__}"
    return Theirs


TheirLSTM, TheirGRU, TheirLSTMCell, TheirGRUCell, TheirRNN, TheirRNNCell = map(
    subclass_of, (nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNN, nn.RNNCell)
)


class Abstract(ABC, nn.RNNBase):
    def forward(self, x):
        return super().forward(x + self.offset())

    @abstractmethod
    def offset(self): ...


class Diamond(Abstract, nn.LSTM):
    def __init__(self, size):
        super().__init__(size, size, proj_size=2, dtype=torch.float64)

    def offset(self):
        return 1


class CallsTheOperator(nn.LSTM):
    def __init__(self, size):
        super().__init__(size, size, dtype=torch.float64)

    def forward(self, x):
        self._update_flat_weights()
        h, weights = x.new_zeros(1, 1, self.hidden_size), [2 * w for w in self._flat_weights]
        return torch._VF.lstm(x[:, None], (h, h), weights, True, 1, 0.0, True, False, False)


class NamesItsBase(nn.GRUCell):
    def __init__(self, size):
        super().__init__(size, size, bias=False, dtype=torch.float64)

    def forward(self, x):
        return nn.GRUCell.forward(self, x)


class OverridesAStep(nn.GRU):
    def __init__(self, size):
        super().__init__(size, size, dtype=torch.float64)

    def forward(self, x):
        return super().forward(nn.utils.rnn.pack_sequence([x, x[1:]]))

    def permute_hidden(self, hx, permutation):
        return -hx


class WritesTheList(nn.LSTM):
    def __init__(self, size):
        super().__init__(size, size, dtype=torch.float64)

    def forward(self, x):
        self._update_flat_weights()
        self._flat_weights[1] = 2 * self.weight_hh_l0
        try:
            return super().forward(x)
        finally:
            self._flat_weights[1] = self.weight_hh_l0


class NamesItsClass(nn.LSTM):
    def __init__(self, size):
        super(self.__class__, self).__init__(size, size, dtype=torch.float64)

    def forward(self, x):
        return super(type(self), self).forward(2 * x)


class Registered(nn.GRU):
    names = {}  # noqa: RUF012

    def __init_subclass__(cls, name):
        cls.names[name] = cls


class HasARegistry(Registered, name="only"):
    def __init__(self, size):
        super().__init__(size, size, dtype=torch.float64)


def run_a_cell(cell, x):
    return torch.gru_cell(x, x, cell.weight_ih, cell.weight_hh)


class CallsAHelper(nn.GRUCell):
    def __init__(self, size):
        super().__init__(size, size, bias=False, dtype=torch.float64)

    def forward(self, x):
        return run_a_cell(self, x)


class CallsTheCell(CallsAHelper):
    def forward(self, x):
        return nn.functional.relu(torch.gru_cell(x, x, self.weight_ih, self.weight_hh))


SUBCLASSES = [TheirLSTM, TheirGRU, TheirLSTMCell, TheirGRUCell, Diamond]
SUBCLASSES += [CallsTheOperator, NamesItsBase, OverridesAStep, WritesTheList]
SUBCLASSES += [NamesItsClass, HasARegistry, CallsAHelper, TheirRNN, TheirRNNCell]


def assert_fused_like(layer, stock):
    assert isinstance(layer, type(stock)) and repr(layer) == repr(stock)
    assert type(layer).__name__ == type(stock).__name__
    with counting_passes() as passes:
        assert_same(layer, stock, randn(4, 6))
    assert len(passes) == 1


@pytest.mark.parametrize("kind", SUBCLASSES)
def test_subclasses_are_converted_copied_stored_and_restored(kind):
    stock, file = kind(6), io.BytesIO()
    layer = fuse(fuse(copy.deepcopy(stock)))
    torch.save(layer, file)
    file.seek(0)
    stored = torch.load(file, weights_only=False), pickle.loads(pickle.dumps(layer, 0))
    stored += (safely_reloaded(layer),)
    for fused in layer, copy.deepcopy(layer), copy.copy(layer), *stored:
        assert type(fused) is type(layer) is not kind
        assert_fused_like(fused, stock)
    assert type(unfuse(layer)) is kind and vars(layer).keys() == vars(stock).keys()
    assert_same(layer, stock, randn(4, 6))


@pytest.mark.parametrize("kind", SUBCLASSES)
def test_a_converted_subclass_constructs_and_resets_as_before(kind):
    layers = []
    for cls in type(fuse(kind(6))), kind:
        torch.manual_seed(0)
        layers.append(cls(6))
        layers[-1].reset_parameters()
    assert_fused_like(*layers)


def test_a_subclass_keeps_its_own_members():
    layer = fuse(TheirLSTM(6))
    assert (layer.peephole, layer.reverse, layer.stock) == (True, True, "MSFT")
    assert [type(m) for m in (layer.gates, layer.states)] == [nn.Linear, nn.Parameter]
    assert not hasattr(layer, "save_memory")


@pytest.mark.parametrize("kind", [Diamond, CallsTheOperator])
def test_a_subclass_with_a_parametrization(kind):
    stock = parametrizations.weight_norm(kind(6), "weight_hh_l0")
    layer = fuse(parametrizations.weight_norm(kind(6), "weight_hh_l0"))
    layer.load_state_dict(stock.state_dict())
    with counting_passes() as passes:
        assert_same(layer, stock, randn(4, 6))
    assert len(passes) == 1
    parametrize.remove_parametrizations(unfuse(layer), "weight_hh_l0")
    assert type(layer) is kind


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [TheirLSTM, TheirGRUCell, CallsTheOperator])
@pytest.mark.parametrize("how", ["compile", "export", "trace"])
def test_subclasses_compile_and_export(kind, how):
    stock, x = nn.Sequential(kind(6)), randn(4, 6)
    convert = {
        "compile": lambda model: torch.compile(model, backend="aot_eager"),
        "export": lambda model: torch.export.export(model, (x,)).module(),
        "trace": lambda model: torchscript().trace(model, x),
    }[how]
    with counting_passes() as passes:
        assert_same(convert(fuse(copy.deepcopy(stock))), stock, x)
    assert passes or how != "compile"


class Initialized(nn.LSTM):
    def reset_parameters(self):
        for weight in self.parameters():
            nn.init.normal_(weight)


class InitializedCell(nn.GRUCell):
    reset_parameters = Initialized.reset_parameters


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [Initialized, InitializedCell, CallsTheCell])
def test_subclasses_script_if_they_did_before(kind):
    stock, x = kind(6) if kind is CallsTheCell else kind(6, 6).double(), randn(4, 6)
    try:
        torchscript().script(stock)
    except RuntimeError as error:
        pytest.skip(f"torch cannot script it either: {error}")
    assert_same(torchscript().script(fuse(copy.deepcopy(stock))), stock, x)


def test_a_registry_of_subclasses_does_not_hear_of_ours():
    freeze(fuse(HasARegistry(6)))
    assert Registered.names == {"only": HasARegistry}


class OwnArithmetic(nn.LSTMCell):
    def forward(self, x):
        return torch.sigmoid(nn.functional.linear(x, self.weight_ih, self.bias_ih))


def test_a_subclass_with_its_own_arithmetic_is_left_alone():
    model = nn.ModuleList([OwnArithmetic(6, 6), nn.GRU(6, 6)])
    for converted in freeze(model, int8=True), fuse(model):
        assert type(converted[0]) is OwnArithmetic and type(converted[1]) is not nn.GRU
        assert torch.equal(converted[0].weight_ih, model[0].weight_ih)


def holding_a_layer():
    return nn.Sequential(nn.LSTM(3, 4))


NOTHING_TO_CONVERT = {
    "none of torch's": lambda: nn.Linear(3, 4),
    "arithmetic of its own": lambda: OwnArithmetic(3, 4),
    "quantized": lambda: quantize_dynamic(holding_a_layer()),
    "exported": lambda: torch.export.export(holding_a_layer(), (torch.ones(2, 3),)).module(),
    "TorchScript": lambda: nn.Sequential(torchscript().script(holding_a_layer())),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [fuse, freeze])
@pytest.mark.parametrize("reason", NOTHING_TO_CONVERT)
def test_finding_nothing_to_convert_warns_and_says_why(convert, reason):
    model = NOTHING_TO_CONVERT[reason]()
    with pytest.warns(UserWarning, match=f"{convert.__name__} found nothing.*{reason}"):
        convert(model)


def test_converting_twice_does_not_warn():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert isinstance(freeze(fuse(fuse(holding_a_layer())))[0], FusedLSTM)
