"""explain on whole models."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils import parametrizations

from lstm_ext import FusedGRUCell, FusedLSTM, enable, explain, freeze, fuse, scan
from tests.tools import counting_passes, torchscript

KERNELS, STOCK = "runs the fused kernels.", "runs torch's own operator, since"


class Theirs(nn.GRU):
    def forward(self, x, scale):
        return super().forward(x * scale)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList([nn.LSTM(4, 4), nn.LSTM(4, 4), nn.GRU(4, 4)])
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
    """Each row with its notes, by its first cell."""
    rows = re.split(r"\n(?=\S)", explain(*arguments, **options))[1:]
    found = dict(row.split(maxsplit=1) for row in rows)
    assert len(found) == len(rows)
    return found


def test_every_recurrent_layer_is_listed_with_its_reason():
    model, x = Model(), torch.randn(5, 2, 4)
    fuse(model.encoder[1])
    found = by_layer(model, x, scale=2)
    assert list(found) == ["encoder.0", "encoder.1", "encoder.2", "theirs", "cell", "spare"]
    assert re.match(
        rf"FusedLSTM +4 units +5 x 2 x 4, float32 on cpu +1\n  {KERNELS}", found["encoder.1"]
    )
    assert all(
        f"{STOCK} it is not fused" in found[n] for n in ("encoder.0", "encoder.2", "theirs", "cell")
    )
    assert "not called" in found["spare"]

    with enable():
        enabled = by_layer(model, x)
    for found in enabled, by_layer(fuse(model), x):
        assert [n for n, text in found.items() if KERNELS in text] == [
            "encoder.0", "encoder.1", "encoder.2", "theirs", "cell",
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
    assert "FusedLSTM" in text and KERNELS in text and not passes


def test_a_fused_layer_that_runs_stock_says_why():
    model = nn.Sequential(FusedLSTM(4, 4, dtype=torch.cfloat))
    (text,) = by_layer(model, torch.randn(5, 2, 4, dtype=torch.cfloat)).values()
    assert f"{STOCK} no kernel serves" in text


@pytest.mark.filterwarnings("ignore")
def test_scripted_compiled_and_quantized_models():
    model, x = nn.Sequential(nn.LSTM(4, 4)), torch.randn(5, 2, 4)
    text = by_layer(quantize_dynamic(model), x)["0"]
    assert text.startswith("quantized LSTM") and "int8=True" in text
    compiled = torch.compile(fuse(copy.deepcopy(model)), backend="eager")
    assert KERNELS in by_layer(compiled, x)["_orig_mod.0"]
    scripted = torchscript().script(model)
    assert STOCK in by_layer(scripted, x)["0"]
    with enable():
        assert KERNELS in by_layer(scripted, x)["0"]


def test_a_method_is_run_and_its_module_put_back():
    class Speaker(Model):
        def infer(self, x):
            self.calls += 1
            return self.cell(x)

    model = fuse(Speaker())
    found = by_layer(model.infer, torch.randn(2, 4))
    assert KERNELS in found["cell"] and "not called" in found["theirs"] and model.calls == 0


def test_any_other_callable_names_layers_after_the_outermost_module():
    model = Model()
    assert "Model.encoder.1" in by_layer(lambda x: model(x).sum(), torch.randn(5, 2, 4))


def test_layers_that_share_weights_are_told_apart():
    model = nn.Sequential(nn.GRUCell(4, 4), FusedGRUCell(4, 4))
    for name, weight in model[0].named_parameters():
        setattr(model[1], name, weight)
    found = by_layer(model, torch.randn(2, 4))
    assert STOCK in found["0"] and KERNELS in found["1"]


@pytest.mark.parametrize("int8", [False, True])
def test_frozen_layers_are_named_for_what_they_are(int8):
    model, x = freeze(nn.Sequential(nn.LSTM(32, 32)), int8=int8), torch.randn(5, 2, 32)
    for text in by_layer(model, x)["0"], explain(model[0], x):
        assert "frozen" in text and ("int8" in text) == int8


def test_each_scan_has_a_row_and_its_tracing_has_none():
    class Scanning(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.GRUCell(4, 4)

        def forward(self, x):
            y, h = scan(lambda x, h: self.inner(x, h).relu(), x, x[0])
            return scan(lambda x, h: (x + h).tanh(), y, h)

    text = explain(Scanning(), torch.randn(5, 2, 4))
    assert text.count("scan of <lambda>") == text.count(KERNELS) == 2 and STOCK not in text


def test_other_threads_are_not_listed():
    class Waiting(nn.Module):
        def forward(self, x):
            with ThreadPoolExecutor() as pool:
                return pool.submit(FusedLSTM(4, 4), x).result()

    assert "Found none" in explain(Waiting(), torch.randn(5, 4))


def test_models_without_a_layer():
    class Direct(nn.Module):
        def forward(self, x):
            return torch.gru_cell(x, x, *torch.ones(2, 12, 4))

    assert STOCK in explain(Direct(), torch.randn(2, 4))
    text = explain(nn.Linear(4, 4), torch.randn(4))
    assert "none of torch's recurrent layers" in text and "lstm_ext.scan" in text
    assert explain(lazy := nn.LazyBatchNorm1d(), torch.randn(3, 4)) and lazy.num_features == 4
    with pytest.raises(TypeError, match="a module or a method"):
        explain("model")


def test_the_result_is_a_string_that_shows_as_a_table():
    table = explain(nn.ModuleDict({"<b>": nn.GRU(4, 4)}).__len__)
    assert isinstance(table, str) and repr(table) == str(table) == "" + table
    assert "<table>" in table._repr_html_() and "&lt;b&gt;" in table._repr_html_()
    stored = pickle.loads(pickle.dumps(table))
    assert stored == table and stored._repr_html_() == table._repr_html_()
