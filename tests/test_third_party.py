"""fuse and enable on other people's code. docs/development.md says how to install it."""

import copy
import io
import sys
from operator import attrgetter
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn

from lstm_ext import FusedLSTM, FusedLSTMCell, enable, explain, fuse
from tests import pretrained
from tests.helpers import assert_same, loss_of, randn
from tests.tools import Holding, counting_passes, torchscript

pytestmark = pytest.mark.third_party


def fused_copy(model):
    fused = fuse(copy.deepcopy(model))
    assert any(isinstance(module, (FusedLSTM, FusedLSTMCell)) for module in fused.modules())
    return fused


def assert_same_results(model, run):
    results = []
    for module in fused_copy(model), model:
        torch.manual_seed(1)
        outputs = run(module)
        results.append(
            (
                outputs,
                torch.autograd.grad(
                    loss_of(outputs), list(module.parameters()), materialize_grads=True
                ),
            )
        )
    torch.testing.assert_close(*results)


def test_encodec():
    from transformers import EncodecConfig, EncodecModel

    model, audio = EncodecModel(EncodecConfig()).double(), randn(2, 1, 3200)
    assert_same_results(model, lambda m: m.decoder(m.encoder(audio)))


def test_open_unmix(monkeypatch):
    # It imports torchaudio for reading files, which would tie the test to one build of torch.
    monkeypatch.setitem(sys.modules, "torchaudio", MagicMock())
    from openunmix.model import OpenUnmix

    model, spectrogram = (
        OpenUnmix(nb_bins=65, hidden_size=64).double(),
        randn(3, 2, 65, 20).abs().detach(),
    )
    assert_same_results(model, lambda m: m(spectrogram))


def test_recurrent_ppo():
    from sb3_contrib import RecurrentPPO

    def trained(convert):
        agent = RecurrentPPO(
            "MlpLstmPolicy",
            "CartPole-v1",
            n_steps=64,
            batch_size=32,
            n_epochs=2,
            seed=0,
            device="cpu",
        )
        convert(agent.policy)
        return agent.learn(128).policy

    ours, theirs = trained(fuse), trained(lambda policy: policy)
    assert type(ours.lstm_actor) is FusedLSTM
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)


def test_rsl_rl_exporters(tmp_path):
    import onnxruntime
    from rsl_rl.models import RNNModel
    from tensordict import TensorDict

    observations = TensorDict({"policy": torch.randn(1, 7)}, [1])
    stock = RNNModel(
        observations, {"actor": ["policy"]}, "actor", 3, rnn_type="lstm", rnn_hidden_dim=16
    ).eval()
    fused = fused_copy(stock)
    scripted, exportable = torch.jit.script(fused.as_jit()), fused.as_onnx().eval()
    inputs = exportable.get_dummy_inputs()
    torch.onnx.export(
        exportable, inputs, tmp_path / "policy.onnx", input_names=exportable.input_names
    )
    session, state = (
        onnxruntime.InferenceSession(tmp_path / "policy.onnx"),
        [t.numpy() for t in inputs[1:]],
    )
    for _ in range(3):
        x = observations["policy"].normal_()
        actions, *state = session.run(
            None, dict(zip(exportable.input_names, [x.numpy(), *state], strict=True))
        )
        torch.testing.assert_close(
            [fused(observations), scripted(x), torch.from_numpy(actions)], [stock(observations)] * 3
        )


def test_resemblyzer_weights():
    stock = nn.LSTM(40, 256, 3, batch_first=True).double()
    stock.load_state_dict(pretrained.state_dict("resemblyzer"))
    assert_same(fused_copy(stock), stock, randn(4, 160, 40).abs() / 20)


def test_silero_weights():
    stock, frames = nn.LSTMCell(128, 128).double(), randn(100, 2, 128).relu().detach()
    stock.load_state_dict(
        {k.removesuffix("_l0"): v for k, v in pretrained.state_dict("silero").items()}
    )

    def stream(cell, state=None):
        for frame in frames:
            state = cell(frame, state)
        return state

    assert_same_results(stock, stream)


@pytest.mark.parametrize("cell_type", ["LSTM", "GRU"])
def test_deepar(cell_type):
    """pytorch-forecasting subclasses torch's layers, and has a `lengths` argument of its own."""
    import pandas
    from pytorch_forecasting import DeepAR, TimeSeriesDataSet

    series = [(str(g), t, float(torch.randn(()))) for g in range(4) for t in range(30 + g)]
    data = TimeSeriesDataSet(
        pandas.DataFrame(series, columns=["group", "time", "value"]),
        time_idx="time",
        target="value",
        group_ids=["group"],
        min_encoder_length=5,
        max_encoder_length=20,
        max_prediction_length=6,
        time_varying_unknown_reals=["value"],
    )
    batch, _ = next(iter(data.to_dataloader(batch_size=16)))
    model = DeepAR.from_dataset(data, cell_type=cell_type, hidden_size=24, rnn_layers=2)

    def step(model):
        torch.manual_seed(1)
        prediction = model(batch).prediction
        return prediction, torch.autograd.grad(prediction.square().mean(), model.rnn.parameters())

    expected, fused = step(model), fuse(copy.deepcopy(model))
    assert "runs torch's own operator" in explain(model, batch)
    assert isinstance(fused.rnn, type(model.rnn)) and "fused kernels" in explain(fused, batch)
    torch.testing.assert_close(step(fused), expected)
    with enable(), counting_passes() as passes:
        torch.testing.assert_close(step(model), expected)
    assert len(passes) == 2  # the encoder and the decoder


def test_silero_vads_torchscript_model():
    stored = pretrained.read("silero", "silero_vad/data/silero_vad.jit")
    time = torch.arange(40 * 512) / 16000
    vowel = sum((2 * torch.pi * 120 * n * time).sin() / n for n in range(1, 30))
    audio = 0.1 * vowel * (2 * torch.pi * 3 * time).sin().relu() + 0.001 * torch.randn_like(time)

    def probabilities():
        model = torchscript().load(io.BytesIO(stored))
        return torch.cat([model(chunk[None], 16000) for chunk in audio.split(512)])

    expected = probabilities()
    with enable(), counting_passes() as passes:
        torch.testing.assert_close(probabilities(), expected)
    assert len(passes) == 40 and expected.max() > 10 * expected.min()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(5, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def test_opacus():
    """It replaces each layer that is exactly an nn.LSTM with a class of its own."""
    from opacus import GradSampleModule
    from opacus.validators import ModuleValidator

    model, x = Classifier(), torch.randn(4, 7, 5)
    with enable():
        private = ModuleValidator.fix(model)
        GradSampleModule(private, loss_reduction="sum")(x).sum().backward()
        with counting_passes() as passes:
            model(x).sum().backward()
    assert passes
    torch.testing.assert_close(
        [attrgetter(name)(private).grad_sample.sum(0) for name, _ in model.named_parameters()],
        [parameter.grad for parameter in model.parameters()],
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_ptflops(kind):
    from ptflops import get_model_complexity_info

    def count():
        model = nn.Sequential(kind(30, 40, 2))
        options = {"as_strings": False, "print_per_layer_stat": False, "backend": "pytorch"}
        return get_model_complexity_info(model, (20, 30), **options)

    operations, parameters = count()
    with enable(), counting_passes() as passes:
        assert count() == (operations, parameters)
    assert passes and operations > 20 * parameters


def test_scripting_after_accelerate_and_tensordict_replace_the_parameters():
    from accelerate.utils import set_module_tensor_to_device
    from tensordict import TensorDict

    lstm, other, x = FusedLSTM(5, 6), FusedLSTM(5, 6), torch.randn(4, 3, 5)
    set_module_tensor_to_device(lstm, "weight_hh_l0", "cpu", torch.randn(24, 6))
    torch.testing.assert_close(torchscript().script(Holding(lstm))(x), lstm(x))
    TensorDict.from_module(other).to_module(lstm)
    torch.testing.assert_close(torchscript().script(Holding(lstm))(x), other(x))
