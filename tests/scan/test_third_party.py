"""Other people's cells through scan. docs/development.md says how to install them."""

import importlib.util
import inspect
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

import lstm_ext
from tests.scan.cells import Cell, Sample, loop, results
from tests.scan.checks import assert_equals_the_loop, fused

pytestmark = pytest.mark.third_party
STEPS, BATCH, WIDTH = 5, 3, 8


def one_file(package, path):
    """Without the package's own imports, which need much that these cells do not."""
    found = PathFinder.find_spec(package) or pytest.skip(f"{package} is not installed")
    spec = importlib.util.spec_from_file_location("cells", Path(found.origin).parent / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def without_torchaudio(monkeypatch):
    """Its library is built for one version of torch, and these cells do not call it."""
    for name in "torchaudio", "torchaudio.models":
        monkeypatch.setitem(sys.modules, name, MagicMock(__version__="2.11.0"))


def inputs(width=WIDTH):
    return torch.randn(STEPS, BATCH, width, dtype=torch.float64)


def zeros(*shape):
    return torch.zeros(*shape or (BATCH, WIDTH), dtype=torch.float64)


def test_every_cell_of_torchrecurrent():
    cells = inspect.getmembers(pytest.importorskip("torchrecurrent"), inspect.isclass)
    cells = [kind(WIDTH, WIDTH).double() for name, kind in cells if name.endswith("Cell")]
    assert len(cells) > 30
    for cell in cells:
        x = inputs()
        state = cell(x[0])
        returns_its_output = type(cell).__name__ == "IntersectionRNNCell"
        if returns_its_output or (isinstance(state, tuple) and isinstance(state[1], tuple)):
            cell = Cell(lambda s, x, state: s.cell(x, state[1]), cell=cell)
        assert_equals_the_loop(Sample(cell, x, state), 1e-7)


@pytest.mark.parametrize("mode", ["default", "pure", "no_gate"])
def test_the_cfc_of_ncps(mode):
    cfc = pytest.importorskip("ncps.torch").CfCCell(
        5, WIDTH, mode, backbone_layers=2, backbone_dropout=0.1
    )
    cell = Cell(lambda s, x, h: s.cfc(x[0], h, x[1])[1], cfc=cfc)
    assert_equals_the_loop(Sample(cell, (inputs(5), inputs(1).abs()), zeros()))


@pytest.mark.parametrize("name", ["LTCCell", "WiredCfCCell"])
def test_the_wired_cells_of_ncps(name):
    wiring = pytest.importorskip("ncps.wirings").AutoNCP(WIDTH, 2)
    kind = getattr(pytest.importorskip("ncps.torch"), name)
    inner = (
        kind(wiring, 5, implicit_param_constraints=True) if name == "LTCCell" else kind(5, wiring)
    )
    cell = Cell(lambda s, x, state: s.cell(x, state[1], 1.0), cell=inner)
    assert_equals_the_loop(Sample(cell, inputs(5), (zeros(BATCH, 2), zeros())), 1e-9)


def test_the_lstm_of_torchaudios_transducer(without_torchaudio):
    layer = one_file("torchaudio", "models/rnnt.py")._CustomLSTM(5, WIDTH, layer_norm=True)
    cell = Cell(lambda s, x, state: s.layer(x[None], state)[1], layer=layer)
    sample = Sample(cell, inputs(5), [zeros(), zeros()])
    assert_equals_the_loop(sample)
    torch.testing.assert_close(lstm_ext.scan(*sample), layer(*sample[1:]))


def test_the_ligru_of_speechbrain(without_torchaudio):
    layer = (
        pytest.importorskip("speechbrain.nnet.RNN").LiGRU_Layer(5, WIDTH, 1, BATCH).double().eval()
    )
    cell = Cell(lambda s, w, h: s.layer._ligru_cell(w[:, None], h)[:, 0], layer=layer)
    w = inputs(2 * WIDTH)
    assert_equals_the_loop(Sample(cell, w, zeros()))
    w = w.transpose(0, 1)
    torch.testing.assert_close(
        lstm_ext.scan(cell, w, zeros(), batch_first=True)[0], layer._ligru_cell(w, zeros())
    )


@pytest.mark.parametrize("name", ["lstm", "slstm"])
def test_the_cells_of_xlstm(name):
    pointwise = one_file("xlstm", f"blocks/slstm/src/vanilla/{name}.py").slstm_forward_pointwise

    def step(s, x, state):
        heads = state[0].reshape(BATCH, 2, 1, -1).matmul(s.r.transpose(1, 2)[None])
        recurrent = heads.reshape(BATCH, 2, 4, -1).transpose(1, 2).reshape(BATCH, -1)
        return pointwise(x, recurrent, s.b, torch.stack(state), {})[0].unbind()

    cell = Cell(step, r=(2, 2 * WIDTH, WIDTH // 2), b=(4 * WIDTH,))
    sample = Sample(cell, inputs(4 * WIDTH), (zeros(),) * (4 if name == "slstm" else 2))
    sample = sample.to("cpu", torch.float64)
    # Its sLSTM branches on whether the normaliser is zero.
    with fused() if name == "lstm" else pytest.warns(UserWarning, match=r"slstm\.py:\d+ reads"):
        found = results(lstm_ext.scan, sample)
    torch.testing.assert_close(found, results(loop, sample))
