"""explain on whole models."""

import copy

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils import parametrizations

from lstm_ext import FusedLSTM, enable, explain, fuse
from tests.tools import counting_passes, torchscript

KERNELS, STOCK = "runs the fused kernels.", "runs torch's own operator, since"


class Theirs(nn.GRU):
    def forward(self, x, scale):
        return super().forward(x * scale)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList([nn.LSTM(4, 4), nn.LSTM(4, 4), nn.RNN(4, 4)])
        self.theirs, self.cell, self.spare = Theirs(4, 4), nn.LSTMCell(4, 4), nn.GRUCell(4, 4)
        parametrizations.weight_norm(self.cell, "weight_hh")
        self.norm, self.calls = nn.BatchNorm1d(4), 0
        self.register_buffer("expanded", torch.ones(1).expand(3))

    def forward(self, x, scale=1):
        self.calls += 1
        for layer in self.encoder:
            x = layer(x)[0]
        for step in self.theirs(x, scale)[0]:
            h, _ = self.cell(step)
        return self.norm(nn.functional.dropout(h))


def by_layer(*arguments, **options):
    lines = [line for line in explain(*arguments, **options).splitlines() if line[0] != " "]
    assert len(lines) == len(dict(line.split(": ", 1) for line in lines))
    return dict(line.split(": ", 1) for line in lines)


def test_every_recurrent_layer_is_listed_with_its_reason():
    model, x = Model(), torch.randn(5, 2, 4)
    fuse(model.encoder[1])
    found = by_layer(model, x, scale=2)
    assert list(found) == ["encoder.0", "encoder.1", "encoder.2", "theirs", "cell", "spare"]
    assert found["encoder.1"] == f"FusedLSTM in torch.float32 on cpu {KERNELS}"
    assert all(f"{STOCK} it is not fused" in found[n] for n in ("encoder.0", "theirs", "cell"))
    assert f"{STOCK} it is not fused" in found["encoder.2"]
    assert "not called" in found["spare"]

    with enable():
        enabled = by_layer(model, x)
    for found in enabled, by_layer(fuse(model), x):
        assert [n for n, text in found.items() if KERNELS in text] == [
            "encoder.0", "encoder.1", "theirs", "cell",
        ]  # fmt: skip


def test_it_leaves_no_trace_even_if_the_model_raises():
    model, x = Model(), torch.randn(5, 2, 4)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    explain(model, x)
    with pytest.raises(RuntimeError, match="input_size"):
        explain(model, x[..., :3])
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (state, generator))
    with counting_passes() as passes:
        model(x)
    assert model.calls == 1 and not passes


def test_a_single_fused_layer_is_not_run():
    with counting_passes() as passes:
        text = explain(FusedLSTM(4, 4), torch.randn(5, 2, 4), lengths=torch.tensor([5, 1]))
    assert text.startswith(f"FusedLSTM in torch.float32 on cpu {KERNELS}") and not passes


def test_a_fused_layer_that_runs_stock_says_why():
    model = nn.Sequential(FusedLSTM(4, 4, dtype=torch.cfloat))
    (text,) = by_layer(model, torch.randn(5, 2, 4, dtype=torch.cfloat)).values()
    assert f"{STOCK} no kernel serves" in text


@pytest.mark.filterwarnings("ignore")
def test_scripted_compiled_and_quantized_models():
    model, x = nn.Sequential(nn.LSTM(4, 4)), torch.randn(5, 2, 4)
    assert "none of the operators" in by_layer(quantize_dynamic(model), x)["0"]
    compiled = torch.compile(fuse(copy.deepcopy(model)), backend="eager")
    assert KERNELS in by_layer(compiled, x)["_orig_mod.0"]
    scripted = torchscript().script(model)
    assert f"LSTM in torch.float32 on cpu {STOCK}" in by_layer(scripted, x)["0"]
    with enable():
        assert KERNELS in by_layer(scripted, x)["0"]


def test_models_without_a_layer():
    class Direct(nn.Module):
        def forward(self, x):
            return torch.gru_cell(x, x, *torch.ones(2, 12, 4))

    assert STOCK in explain(Direct(), torch.randn(2, 4))
    assert explain(nn.Linear(4, 4), torch.randn(4)) == "Linear has no recurrent layer."
    assert explain(lazy := nn.LazyBatchNorm1d(), torch.randn(3, 4)) and lazy.num_features == 4
    with pytest.raises(TypeError, match="Module"):
        explain(torch.lstm)
