"""Exported artefacts give the same results and run without this package."""

import io
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lstm_ext import FusedLSTM, FusedLSTMCell, fuse, unfuse
from tests.helpers import assert_same, tensors_in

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


def torchscript():
    return (
        torch.jit if hasattr(torch.jit, "script") else pytest.skip("this torch has no TorchScript")
    )


def export(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim("steps")},))


def to_onnx(model, x, dynamo):
    if dynamo:
        return torch.onnx.export(
            model, (x,), dynamic_shapes=({1: "steps"},), verbose=False
        ).model_proto
    torchscript()
    file = io.BytesIO()
    torch.onnx.export(
        model, (x,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": {1: "steps"}}
    )
    return onnx.load_from_string(file.getvalue())


CONVERTERS = {
    "export": export,
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True),
    "trace": lambda model, x: torchscript().trace(model, x),
    "script": lambda model, x: torchscript().script(model),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "onnx": lambda model, x: to_onnx(model, x, True),
    "legacy onnx": lambda model, x: to_onnx(model, x, False),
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


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_has_one_lstm_node_for_each_layer(dynamo):
    class LayersOnly(Model):
        def forward(self, x):
            return self.lstm(x)

    model, longer = LayersOnly(bidirectional=True).eval(), torch.randn(2, 9, 3)
    proto = to_onnx(model, torch.randn(2, 5, 3), dynamo)
    assert [node.op_type for node in proto.graph.node].count("LSTM") == 2
    found = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": longer.numpy()})
    torch.testing.assert_close([torch.from_numpy(t) for t in found], tensors_in(model(longer)))


@pytest.mark.parametrize("name", CONVERTERS)
@pytest.mark.parametrize(
    "option",
    [{"reverse": True}, {"peephole": True}, {"forget_gate": False}, {"recurrent_dropout": 0.5}],
    ids=str,
)
def test_options_are_refused_by_name(name, option):
    if "recurrent_dropout" in option and name == "legacy onnx":
        pytest.skip("this converter switches to eval mode, where the option does nothing")
    with pytest.raises(Exception, match=next(iter(option))):
        CONVERTERS[name](Model(**option), torch.randn(2, 5, 3))


@pytest.mark.parametrize("name", ["export", "trace", "script", "fx", "legacy onnx"])
def test_lengths_are_refused_by_name(name):
    class WithLengths(Model):
        def forward(self, x):
            return self.lstm(x, lengths=(x[:, :, 0] > 0).sum(1))[0]

    x = torch.randn(2, 5, 3)
    with pytest.raises(Exception, match="uses lengths"):
        CONVERTERS[name](WithLengths(), x)(x)


def test_scripting_in_eval_mode_refuses_recurrent_dropout():
    with pytest.raises(NotImplementedError, match="recurrent_dropout"):
        torchscript().script(Model(recurrent_dropout=0.5).eval())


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
