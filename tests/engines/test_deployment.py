"""Exported artefacts give the same results and run without this package."""

import copy
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lstm_ext import FusedGRU, FusedGRUCell, FusedLSTM, FusedLSTMCell, fuse, unfuse
from tests.helpers import assert_same, tensors_in
from tests.tools import Holding, counting_passes, to_onnx, torchscript

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm = FusedLSTM(3, 4, 2, batch_first=True, **options)
        self.cell = FusedLSTMCell(4 * (1 + self.lstm.bidirectional), 5)

    def forward(self, x):
        y, (h, _) = self.lstm(x)
        return y, h, self.cell(y[:, -1])[0]


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = FusedLSTM(3, 4, 2, batch_first=True)

    def forward(self, x, lengths):
        y, _ = self.lstm(pack_padded_sequence(x, lengths, True, False))
        return pad_packed_sequence(y, True)[0]


def export(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim("steps")},))


CONVERTERS = {
    "export": export,
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True),
    "trace": lambda model, x: torchscript().trace(model, x),
    "script": lambda model, x: torchscript().script(model),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "onnx": lambda model, x: to_onnx(model, x, dynamo=True),
    "legacy onnx": lambda model, x: to_onnx(model, x, dynamo=False),
    "quantize": lambda model, x: quantize_dynamic(model, {FusedLSTM}),
}

RUN_WITHOUT_THE_PACKAGE = """
import sys
sys.modules["lstm_ext"] = None
import torch
x, expected = torch.load("io.pt")
fx = torch.load("fx.pt", weights_only=False)
scripted = map(torch.jit.load, ["trace.pt", "script.pt"])
for model in torch.export.load("export.pt2").module(), *scripted, fx:
    torch.testing.assert_close(model(x), expected)
"""


@pytest.mark.sampled(0)
def test_artefacts_run_at_another_length_without_the_package(tmp_path):
    model, x, longer = (
        Model(bidirectional=True, save_memory=True).eval(),
        torch.randn(2, 5, 3),
        torch.randn(2, 9, 3),
    )
    torch.export.save(export(model, x), tmp_path / "export.pt2")
    torchscript().trace(model, x).save(tmp_path / "trace.pt")
    torchscript().script(model).save(tmp_path / "script.pt")
    torch.save(torch.fx.symbolic_trace(model), tmp_path / "fx.pt")
    torch.save((longer, model(longer)), tmp_path / "io.pt")
    assert type(model.lstm) is FusedLSTM
    subprocess.run([sys.executable, "-c", RUN_WITHOUT_THE_PACKAGE], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", ["export", "strict export", "trace", "script", "fx"])
def test_gradients_flow_through_artefacts(name):
    model, x = Model().double(), torch.randn(2, 5, 3, dtype=torch.float64, requires_grad=True)
    artefact = CONVERTERS[name](model, x)
    artefact = artefact.module() if "export" in name else artefact
    assert_same(artefact, model, x)


@pytest.mark.parametrize(
    "convert",
    [
        lambda m: torchscript().script(m),
        lambda m: torchscript().trace(m, (torch.randn(3, 4, 3), torch.tensor([4, 1, 2]))),
    ],
)
def test_torchscript_with_packed_input(convert):
    model = Packing()
    assert_same(convert(model), model, torch.randn(2, 5, 3), torch.tensor([2, 5]))


@pytest.mark.parametrize("name", [name for name in CONVERTERS if "onnx" not in name])
@pytest.mark.parametrize(
    "option",
    [
        {"reverse": True},
        {"peephole": True},
        {"forget_gate": False},
        {"layer_norm": True},
        {"recurrent_dropout": 0.5},
    ],
    ids=str,
)
def test_options_are_refused_by_name(name, option):
    if "recurrent_dropout" in option and name == "quantize":
        pytest.skip("this converter switches to eval mode, where the option does nothing")
    with pytest.raises(Exception, match=next(iter(option))):
        CONVERTERS[name](Model(**option), torch.randn(2, 5, 3))


@pytest.mark.parametrize("name", ["export", "trace", "script", "fx"])
def test_lengths_are_refused_by_name(name):
    class WithLengths(Model):
        def forward(self, x):
            return self.lstm(x, lengths=(x[:, :, 0] > 0).sum(1))[0]

    x = torch.randn(2, 5, 3)
    with pytest.raises(Exception, match="uses lengths"):
        CONVERTERS[name](WithLengths(), x)(x)


@pytest.mark.parametrize("name", [name for name in CONVERTERS if "onnx" not in name])
def test_recurrent_dropout_blocks_nothing_in_eval_mode(name):
    model, x = Model(recurrent_dropout=0.5).eval(), torch.randn(2, 5, 3)
    model.cell.recurrent_dropout = 0.5
    artefact = CONVERTERS[name](model, x)
    artefact = artefact.module() if "export" in name else artefact
    torch.testing.assert_close(
        artefact(x), model(x), rtol=0, atol=0.05 if name == "quantize" else 1e-6
    )


@pytest.mark.parametrize("kind", [FusedLSTM, FusedLSTMCell, FusedGRU, FusedGRUCell])
def test_a_scripted_layer_does_not_train_without_its_recurrent_dropout(kind):
    scripted = torchscript().script(Holding(kind(3, 4, recurrent_dropout=0.5)).eval())
    with pytest.raises(torch.jit.Error, match="recurrent_dropout"):
        scripted.train()(torch.randn(2, 3))


@pytest.mark.parametrize("name", ["export", "trace", "script", "fx"])
def test_state_dicts_keep_their_keys(name):
    model, x = nn.Sequential(Model()), torch.randn(2, 5, 3)
    artefact = CONVERTERS[name](model, x)
    artefact = artefact.module() if name == "export" else artefact
    assert artefact.state_dict().keys() == model.state_dict().keys()
    other = nn.Sequential(Model())
    artefact.load_state_dict(other.state_dict())
    torch.testing.assert_close(artefact(x), other(x))
    assert type(model[0].lstm) is FusedLSTM


def test_fx_with_a_tracer_of_ones_own_and_with_a_cell_as_the_root():
    model, x = Model(), torch.randn(2, 5, 3)
    traced = copy.deepcopy(torch.fx.GraphModule(model, torch.fx.Tracer().trace(model)))
    assert (type(traced.lstm), type(traced.cell)) == (nn.LSTM, nn.LSTMCell)
    assert_same(traced, model, x)
    assert_same(torch.fx.symbolic_trace(model.cell), model.cell, torch.randn(2, 4))


@pytest.mark.parametrize("name", ["script", "fx", "unfuse"])
def test_replaced_parameters_are_not_stale(name):
    model, x = unfuse(Model()), torch.randn(2, 5, 3)
    zeros = {key: torch.zeros_like(value) for key, value in model.named_parameters()}
    torch.func.functional_call(model, zeros, x)
    convert = CONVERTERS.get(name, lambda model, _: unfuse(model))
    for _ in range(2):
        # As accelerate's loader and tensordict replace one.
        fuse(model).lstm._parameters["weight_hh_l0"] = nn.Parameter(torch.randn(16, 4))
        expected = model(x)
        torch.testing.assert_close(convert(model, x)(x), expected)


@pytest.mark.parametrize("normalize", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_a_moved_layer_with_weight_norm_can_be_copied(normalize):
    lstm, x = normalize(FusedLSTM(3, 4), "weight_hh_l0").double(), torch.randn(5, 2, 3).double()
    with torch.no_grad():
        expected = lstm(x)
    torch.testing.assert_close(copy.deepcopy(lstm)(x), expected)


@pytest.mark.parametrize("name", ["trace", "script", "fx"])
def test_weights_are_flattened_for_cudnn_before_an_artefact_takes_them(name, monkeypatch):
    model, flattened = Model(), []
    monkeypatch.setattr(
        nn.RNNBase, "flatten_parameters", lambda m: flattened.append(m.weight_ih_l0)
    )
    CONVERTERS[name](model, torch.randn(2, 5, 3))
    assert flattened and all(weight is model.lstm.weight_ih_l0 for weight in flattened)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["trace", "script", "fx"])
def test_artefacts_pass_the_trace_check_and_do_not_warn(name, training, real_device):
    model, x = Model().to(real_device).train(training), torch.randn(2, 5, 3, device=real_device)
    artefact = CONVERTERS[name](model, x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(artefact(x), model(x), rtol=0, atol=2e-3)


def test_off_the_cpu_a_trace_records_the_modules_mode_and_not_the_grad_mode():
    def recorded(training, gradients):
        lstm = FusedLSTM(3, 4, device="meta").train(training)
        with torch.set_grad_enabled(gradients):
            traced = torchscript().trace(
                lstm, torch.empty(5, 2, 3, device="meta"), check_trace=False
            )
        return list(traced.graph.findNode("aten::lstm").inputs())[6].toIValue()

    for training in False, True:
        assert recorded(training, False) == recorded(training, True) == training


@pytest.mark.parametrize("name", ["export", "onnx", "legacy onnx"])
@pytest.mark.sampled(1)
def test_an_export_leaves_other_threads_alone(name):
    lstm, x, results = FusedLSTM(3, 4), torch.randn(5, 2, 3), []
    malformed = PackedSequence(x[0], torch.tensor([2, 2]))
    expected = lstm(x, lengths=torch.tensor([5, 2]))

    def meanwhile():
        with pytest.raises(RuntimeError, match="batch_sizes"):
            lstm(malformed)
        with counting_passes() as passes:
            results.append((lstm(x, lengths=torch.tensor([5, 2])), len(passes)))

    class Pausing(Model):
        def forward(self, x):
            ThreadPoolExecutor(1).submit(meanwhile).result()
            return self.lstm(x)[0]

    CONVERTERS[name](Pausing().eval(), torch.randn(2, 5, 3))
    torch.testing.assert_close(results[0], (expected, 1))


@pytest.mark.parametrize("kind", [FusedLSTM, FusedGRU])
def test_code_after_an_exported_layer_sees_the_states_true_shape(kind):
    class Last(Holding):
        def forward(self, x):
            h = tensors_in(self.layer(x))[1]
            return h.permute(1, 0, 2).flatten(1)

    model, x = Last(kind(3, 4, 2, batch_first=True)), torch.randn(2, 9, 3)
    torch.testing.assert_close(export(model, x[:, :5].clone()).module()(x), model(x))


def test_fx_applies_hooks_once():
    model = Model()
    model.lstm.register_forward_pre_hook(lambda module, inputs: (inputs[0] + 1,))
    model.cell.register_forward_hook(lambda module, inputs, state: (2 * state[0], state[1]))
    assert_same(torch.fx.symbolic_trace(model), model, torch.randn(2, 5, 3))
    prune.identity(model.lstm, "weight_hh_l0")
    with pytest.raises(NotImplementedError, match="unfuse"):
        torch.fx.symbolic_trace(model)


def test_quantize_dynamic():
    model, x = Model().eval(), torch.randn(2, 5, 3)
    named = quantize_dynamic(model, {FusedLSTM, FusedLSTMCell})
    after_unfuse = quantize_dynamic(unfuse(model))
    assert isinstance(named.lstm, torch.ao.nn.quantized.dynamic.LSTM)
    assert isinstance(named.cell, torch.ao.nn.quantized.dynamic.LSTMCell)
    torch.testing.assert_close(named(x), after_unfuse(x), rtol=0, atol=0)
    torch.testing.assert_close(named(x), fuse(model)(x), rtol=0, atol=0.05)
