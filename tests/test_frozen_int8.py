"""The arithmetic of frozen int8 layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.serving import onnx_runtime
from lstm_ext import reference
from lstm_ext.backends import cpu
from lstm_ext.core.config import group_weights
from lstm_ext.frozen import freeze
from lstm_ext.frozen.int8 import quantize
from tests import pretrained


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=[True, False], ids=["VNNI", "no VNNI"])
def every_build(request, instruction_set, monkeypatch):
    monkeypatch.setattr(cpu, "allow_vnni", request.param)


def rounded_linear(x, weight):
    """Each row takes 256 evenly spaced values, one of which is zero."""
    low, high = x.amin(-1, keepdim=True).clamp_max(0), x.amax(-1, keepdim=True).clamp_min(0)
    scale = ((high - low) / 255).clamp_min(1e-300)
    zero = (-low / scale).round()
    return F.linear((x / scale).round().clamp(-zero, 255 - zero) * scale, weight)


@pytest.mark.parametrize(("batch", "input", "hidden"), [(1, 1, 1), (2, 37, 50), (13, 64, 17)])
@pytest.mark.parametrize("kind", ["lstm", "projected", "gru"])
def test_only_the_operands_are_rounded(every_build, poisoned_memory, kind, batch, input, hidden):
    options = {"proj_size": hidden // 2} if kind == "projected" else {}
    frozen = freeze((nn.GRU if kind == "gru" else nn.LSTM)(input, hidden, **options), int8=True)
    weights = group_weights(frozen.fused_config(), [w.double() for w in frozen.parameters()])
    x, run = torch.randn(3, batch, input), reference.gru if kind == "gru" else reference.lstm
    expected = run(x.double(), weights, linear=rounded_linear)
    torch.testing.assert_close(frozen(x), expected, check_dtype=False, atol=1e-6, rtol=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_do_not_saturate(every_build, sign):
    cell, x = nn.LSTMCell(1 << 16, 1, bias=False), torch.full((1, 1 << 16), float(sign))
    cell.weight_ih.copy_(torch.tensor([[1], [1], [-1], [1]]) / 2**16)
    torch.testing.assert_close(freeze(cell, int8=True)(x), cell(x), atol=1e-5, rtol=0)


def test_vnni_changes_no_bit(instruction_set, monkeypatch):
    frozen, x = freeze(nn.LSTM(70, 90, 2), int8=True), torch.randn(9, 7, 70)
    expected = frozen(x)
    monkeypatch.setattr(cpu, "allow_vnni", False)
    torch.testing.assert_close(frozen(x), expected, atol=0, rtol=0)


@pytest.mark.parametrize("other", [1e6, 0, 1e-42, torch.nan, torch.inf])
def test_rows_never_affect_one_another(every_build, other):
    frozen, x = freeze(nn.LSTM(30, 40, 2), int8=True), torch.randn(5, 9, 30)
    alone = frozen(x[:, 4:5])[0]
    x[:, :4] *= other
    x[:, 5:, 7] = other
    y = frozen(x)[0]
    assert torch.equal(y[:, 4:5], alone)
    assert y[:, 5:].isnan().all() if other is torch.nan else y.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_twice_changes_nothing(dtype):
    weight = (torch.randn(300, 50) * torch.logspace(-2, 3, 300)[:, None]).to(dtype)
    weight[7] = 0
    once = quantize(weight).values(weight)
    assert torch.equal(quantize(once).values(weight), once)
    assert ((once - weight).abs() <= weight.abs().amax(1, keepdim=True) / 120).all()


def test_weights_that_int8_cannot_hold_are_refused():
    cell = nn.LSTMCell(3, 4)
    cell.weight_hh[1, 2] = torch.inf
    with pytest.raises(ValueError, match="NaN or infinite"):
        freeze(cell, int8=True)
    with pytest.raises(ValueError, match="up to 65536 features"):
        freeze(nn.LSTMCell((1 << 16) + 1, 1), int8=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize(
    ("model", "sizes", "scale"),
    [(None, (128, 128, 1), 1), ("resemblyzer", (40, 256, 3), 0.05), ("silero", (128, 128, 1), 0.5)],
)
def test_the_error_is_no_larger_than_onnx_runtimes(model, sizes, scale, batch):
    lstm, x = nn.LSTM(*sizes), scale * torch.randn(100, batch, sizes[0])
    if model:
        lstm.load_state_dict(pretrained.state_dict(model))
    hx = tuple(torch.zeros(sizes[2], batch, sizes[1]) for _ in range(2))
    truth, theirs = lstm(x, hx)[0], torch.from_numpy(onnx_runtime(lstm, x, hx, int8=True)()[0])
    assert (freeze(lstm, int8=True)(x, hx)[0] - truth).norm() <= (theirs - truth).norm()
