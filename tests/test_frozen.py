"""freeze(): a frozen layer is called as before, and keeps to its own weights."""

import abc
import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import lstm_ext
from lstm_ext import FusedLSTM, FusedLSTMCell
from lstm_ext.frozen import freeze, layers
from tests.conftest import needs_gpu
from tests.helpers import tensors_in
from tests.storing import safely_loaded, safely_reloaded
from tests.tools import counting_passes, torchscript

INT8_TOLERANCE = {"atol": 0.03, "rtol": 0}
both_forms = pytest.mark.parametrize("int8", [False, True], ids=["float", "int8"])


class Doubling(nn.LSTM):
    def forward(self, x, hx=None):
        y, state = super().forward(x, hx)
        return 2 * y, state


class CallingTorch(nn.GRU):
    def forward(self, x, hx=None):
        return nn.GRU.forward(self, x.flip(0), hx)

    def twice(self, x):
        return nn.GRU.forward(self, 2 * x.flip(0))


class OfTheCell(abc.ABC, nn.GRUCell):
    pass


class OfTheFused(FusedLSTM):
    pass


class WithItsOwnReduce(nn.LSTM):
    def __reduce__(self):
        return type(self), (self.input_size, self.hidden_size), self.state_dict()

    def __setstate__(self, state):
        self.load_state_dict(state)


class WithItsOwnCopies(nn.GRU):
    def __deepcopy__(self, memo=None):
        twin = self.__class__(self.input_size, self.hidden_size)
        twin.load_state_dict(self.state_dict())
        return twin

    __copy__ = __deepcopy__


class NamingItsClass(nn.LSTM):
    def forward(self, x, hx=None):
        return super(self.__class__, self).forward(2 * x, hx)

    def extra_repr(self):
        return super(type(self), self).extra_repr() + ", doubling"


LAYERS = {
    "LSTM": lambda: nn.LSTM(7, 20, 2, bidirectional=True, batch_first=True, dropout=0.5),
    "projected": lambda: nn.LSTM(7, 20, proj_size=5, bias=False),
    "GRU": lambda: nn.GRU(7, 20, 2),
    "LSTMCell": lambda: nn.LSTMCell(7, 20),
    "GRUCell": lambda: nn.GRUCell(7, 20, bias=False),
    "RNN": lambda: nn.RNN(7, 20, 2, "relu"),
    "RNNCell": lambda: nn.RNNCell(7, 20),
    "options": lambda: FusedLSTM(7, 20, reverse=True, peephole=True, recurrent_dropout=0.5),
    "layer_norm": lambda: FusedLSTMCell(7, 20, layer_norm=True),
    "subclass": lambda: Doubling(7, 20),
    "subclass that calls torch": lambda: CallingTorch(7, 20),
    "subclass of a cell": lambda: OfTheCell(7, 20),
    "subclass of a fused layer": lambda: OfTheFused(7, 20),
    "subclass with __reduce__": lambda: WithItsOwnReduce(7, 20),
    "subclass with __deepcopy__": lambda: WithItsOwnCopies(7, 20),
    "subclass that names its class": lambda: NamingItsClass(7, 20),
}
every_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def input_for(layer):
    steps = (4,) * isinstance(layer, nn.RNNBase)
    return torch.randn(*steps, 3, layer.input_size).to(next(layer.parameters()))


def state_in(layer, results):
    return results[1] if isinstance(layer, nn.RNNBase) else results


def assert_near(ours, theirs, int8):
    assert_close(tensors_in(ours), tensors_in(theirs), **INT8_TOLERANCE if int8 else {})


def assert_identical(ours, theirs):
    assert_close(tensors_in(ours), tensors_in(theirs), atol=0, rtol=0)


@both_forms
@every_layer
def test_it_is_called_as_before(poisoned_memory, make, int8):
    layer = make()
    frozen, x, hx = freeze(layer, int8), input_for(layer), None
    assert layer.training and not frozen.training and isinstance(frozen, type(layer))
    assert list(frozen.state_dict()) == list(layer.state_dict())
    for _ in range(3):
        expected = layer.eval()(x, hx)
        assert_near(frozen(x, hx), expected, int8)
        assert [t.stride() for t in tensors_in(frozen(x, hx))] == [
            t.stride() for t in tensors_in(lstm_ext.fuse(layer)(x, hx))
        ]
        hx = state_in(layer, expected)
    assert len(frozen._frozen_weights.latest.packed) == 1


@both_forms
@pytest.mark.parametrize("kind", [FusedLSTM])
def test_lengths_resets_packing_and_odd_inputs(device, kind, int8):
    layer = kind(7, 20, bidirectional=True, device=device)
    frozen, x = freeze(layer, int8), input_for(layer)
    for arguments in (
        (x, None, [4, 0, 2], torch.rand(4, 3) < 0.4),
        (pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False),),
        (x[:, 0],),
        (x[:, :0],),
        (x,),
    ):
        with torch.backends.cudnn.flags(allow_tf32=False):
            assert_near(frozen(*arguments), layer(*arguments), int8)


@both_forms
def test_bad_input_gets_the_usual_errors_after_a_good_call(int8):
    frozen, x = freeze(nn.LSTM(7, 20), int8), torch.randn(4, 3, 7)
    h, c = frozen(x)[1]
    frozen(x, (h, c))
    for error, arguments in (
        (RuntimeError, (x[..., :6],)),
        (ValueError, (x.double(),)),
        (RuntimeError, (x, (h, c[:, :2]))),
        (RuntimeError, (x, h)),
        (TypeError, (None,)),
    ):
        with pytest.raises(error):
            frozen(*arguments)


def test_bad_arguments_to_freeze():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        freeze(nn.LSTM)
    with pytest.raises(TypeError, match="True or False"):
        freeze(nn.LSTM(3, 4), torch.qint8)
    with pytest.raises(TypeError, match="TorchScript"):
        freeze(torchscript().script(nn.LSTMCell(3, 4)))


@both_forms
def test_changes_to_the_original_do_not_reach_it(int8):
    model = nn.Sequential(nn.Linear(3, 7), nn.LSTM(7, 20))
    x, frozen = torch.randn(4, 3, 3), freeze(model, int8)
    expected = freeze(model, int8)(x)
    for weight in model.parameters():
        assert weight.requires_grad
        weight.data.zero_()
    assert type(model[1]) is nn.LSTM
    assert_identical(frozen(x), expected)


@both_forms
@pytest.mark.parametrize("make", [LAYERS["GRU"], LAYERS["LSTMCell"], LAYERS["subclass"]])
@pytest.mark.parametrize("how", ["load", "assign", "data", "functional_call"])
def test_new_weights_are_packed_anew(make, int8, how):
    frozen, other = freeze(make(), int8), freeze(make(), int8)
    x, weights = input_for(frozen), dict(other.named_parameters())
    before = frozen(x)
    if how == "functional_call":
        assert_identical(torch.func.functional_call(frozen, weights, x), other(x))
        return assert_identical(frozen(x), before)
    if how == "data":
        for name, weight in frozen.named_parameters():
            weight.data = weights[name].data
    else:
        nn.Sequential(frozen).load_state_dict(
            nn.Sequential(other).state_dict(), assign=how == "assign"
        )
    assert_identical(frozen(x), other(x))


def test_settings_that_change_later_are_followed():
    frozen, x = freeze(nn.LSTM(7, 20, 2, dropout=0.5)), torch.randn(4, 4, 7)
    y = frozen(x)[0]
    assert not torch.equal(frozen.train()(x)[0], y)
    assert torch.equal(frozen.eval()(x)[0], y)
    frozen.batch_first = True
    assert torch.equal(frozen(x.transpose(0, 1))[0].transpose(0, 1), y)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("kind", [nn.LSTM, FusedLSTM, Doubling])
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
)
def test_computed_weights_are_computed_once(kind, wrap):
    with torch.enable_grad():
        layer, x = wrap(kind(7, 20), "weight_hh_l0").eval(), torch.randn(4, 3, 7)
    for weight in layer.parameters():
        weight.mul_(1.5)
    frozen = freeze(layer)
    assert_close(frozen(x), layer(x))
    assert dict(frozen.named_parameters()).keys() == dict(kind(7, 20).named_parameters()).keys()


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("asked", ["input", "state", "weights"])
def test_asking_for_gradients_says_why_there_are_none(asked, compile):
    frozen, x, h = freeze(nn.GRU(7, 20)), torch.randn(4, 3, 7), torch.randn(1, 3, 20)
    with torch.enable_grad():
        expected = frozen(x, h)
        assert not expected[0].requires_grad
        {"input": x, "state": h, "weights": frozen}[asked].requires_grad_()
        run = torch.compile(frozen, fullgraph=True, backend="aot_eager") if compile else frozen
        results = run(x, h)
        assert_identical(results, expected)
        with pytest.raises(RuntimeError, match="a frozen layer has no gradients"):
            results[1].sum().backward()


@both_forms
def test_compiled_calls_use_the_packed_weights(int8):
    for frozen in freeze(nn.LSTM(7, 20), int8), freeze(nn.LSTM(7, 20), int8):
        compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
        for steps in 4, 5:
            x, lengths = torch.randn(steps, 3, 7), torch.tensor([4, 1, 2])
            assert_identical(compiled(x, lengths=lengths), frozen(x, lengths=lengths))
        assert len(frozen._frozen_weights.latest.packed) == 1


@both_forms
def test_other_ways_to_run_use_the_parameters(int8):
    frozen, x = freeze(nn.LSTM(7, 20), int8), torch.randn(4, 3, 7)
    plain = nn.LSTM(7, 20)
    plain.load_state_dict(frozen.state_dict())
    for run in (
        torchscript().script(nn.Sequential(frozen)),
        torchscript().trace(frozen, x),
        torch.export.export(frozen, (x,)).module(),
    ):
        assert_close(run(x), plain(x))
    assert_close(torch.vmap(frozen, 1, 1)(x), plain(x))
    assert_close(frozen.states(x)[0][0], plain(x)[0])


@both_forms
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_dtypes_and_autocast(dtype, int8):
    layer, x = FusedLSTM(7, 20), torch.randn(4, 3, 7)
    frozen = freeze(layer, int8)
    before = frozen(x)
    if dtype != torch.float64:
        with torch.autocast("cpu", dtype):
            assert_near(frozen(x), layer(x), int8)
        assert_identical(frozen(x), before)
    layer, x = layer.to(dtype), x.to(dtype)
    for converted in frozen.to(dtype), freeze(layer, int8):
        assert_near(converted(x), layer(x), int8)


@both_forms
@pytest.mark.parametrize("place", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_it_moves_between_devices(place, int8):
    frozen, x = freeze(nn.LSTM(7, 20), int8), torch.randn(4, 3, 7)
    expected, weights = frozen(x), copy.deepcopy(frozen.state_dict())
    y = frozen.to(place)(x.to(place))[0]
    assert (y.device.type, y.shape) == (place, expected[0].shape)
    if place == "meta":
        frozen.to_empty(device="cpu").load_state_dict(weights)
    else:
        assert_close(y.cpu(), expected[0], **INT8_TOLERANCE)
    assert_identical(frozen.cpu()(x), expected)


@both_forms
def test_threads_share_it_from_its_first_call(int8):
    layer = nn.LSTM(40, 150, 2)
    frozen, alone = freeze(layer, int8), freeze(layer, int8)
    inputs = [torch.randn(1 + index % 3, 1 + index % 5, 40) for index in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(frozen, inputs))
    assert_identical(results, [alone(x) for x in inputs])


@both_forms
def test_inference_mode(int8):
    layer, x = nn.GRU(7, 20), torch.randn(4, 3, 7)
    with torch.inference_mode():
        frozen = freeze(layer, int8)
        expected = frozen(x)
    assert_identical(frozen(x), expected)


@both_forms
@every_layer
def test_it_pickles_and_copies(make, int8):
    frozen = freeze(make(), int8)
    x = input_for(frozen)
    expected = frozen(x)
    copies = copy.copy(frozen), copy.deepcopy(frozen), freeze(frozen, int8)
    for twin in pickle.loads(pickle.dumps(frozen)), safely_reloaded(frozen), *copies:
        assert type(twin) is type(frozen) and repr(twin) == repr(frozen)
        assert_identical(twin(x), expected)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRUCell, Doubling])
def test_int8_is_stored_in_a_quarter_of_the_space(kind):
    layer, sizes = kind(200, 200), []
    for int8 in False, True:
        torch.save(freeze(layer, int8), file := io.BytesIO())
        sizes.append(file.tell())
    assert sizes[1] < 0.27 * sizes[0]


@pytest.mark.parametrize("format", range(1, layers.FORMAT + 1))
def test_layers_that_were_stored_in_each_format(instruction_set, format):
    stored = safely_loaded(Path(__file__).parent / "data" / f"frozen_{format}.pt")
    for frozen, x, expected in stored:
        assert_close(frozen(x), expected)
    assert {frozen._frozen_weights.int8 for frozen, _, _ in stored} == {False, True}


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(layers, "FORMAT", layers.FORMAT + 1)
        stored = pickle.dumps(freeze(nn.LSTM(3, 4)))
    with pytest.raises(RuntimeError, match="later release"):
        pickle.loads(stored)


@every_layer
def test_fuse_and_unfuse_leave_it_frozen(make):
    frozen = freeze(make(), int8=True)
    x = input_for(frozen)
    expected = frozen(x)
    for convert in lstm_ext.unfuse, lstm_ext.fuse:
        assert_identical(convert(frozen)(x), expected)


def test_results_may_be_resized():
    y = freeze(nn.GRUCell(7, 20))(torch.randn(1, 7))
    assert y.resize_(1 << 20).fill_(1).sum() == 1 << 20


def test_a_stream_through_a_whole_model_builds_no_graph():
    frozen = freeze(nn.Sequential(nn.Linear(3, 7), nn.LSTM(7, 20)))
    with torch.enable_grad():
        assert not any(t.requires_grad for t in tensors_in(frozen(torch.randn(1, 1, 3))))


class WeightDrop(nn.Module):
    """As fastai's: it owns the parameter, and sets a computed weight before each call."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(7, 20)
        self.raw = self.lstm.weight_hh_l0
        del self.lstm.weight_hh_l0
        self.lstm.weight_hh_l0 = self.raw.clone()

    def forward(self, x):
        self.lstm.weight_hh_l0 = nn.functional.dropout(self.raw, 0.5, self.training).clone()
        y, state = self.lstm(x)
        self.kept = [state], {"state": {"pair": state}}
        return y


@both_forms
def test_weight_drop_and_kept_states(int8):
    model, x = WeightDrop(), torch.randn(4, 3, 7)
    with torch.enable_grad():
        model(x)
    frozen = freeze(model, int8)
    assert_identical(frozen.kept[1]["state"]["pair"], model.kept[0][0])
    with counting_passes() as passes:
        assert_close(frozen(x), model.eval()(x))
    assert passes and "not packed" in lstm_ext.explain(frozen, x)


def test_an_int8_subclass_answers_alike_however_it_is_called():
    frozen, x = freeze(CallingTorch(7, 20), int8=True), torch.randn(4, 3, 7)
    assert_identical(frozen.forward(x), frozen(x))
    assert_identical(frozen.twice(x), frozen(2 * x))


def test_a_model_with_a_lazy_module():
    frozen = freeze(nn.Sequential(nn.LazyLinear(7), nn.GRU(7, 20)))
    with torch.enable_grad():
        y = frozen(torch.randn(4, 3, 5))[0]
    assert y.shape == (4, 3, 20) and not y.requires_grad
