"""The arithmetic of frozen int8 layers."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.serving import onnx_runtime
from lstm_ext import explain, reference
from lstm_ext.backends import cpu
from lstm_ext.core.config import group_weights
from lstm_ext.frozen import freeze
from lstm_ext.frozen.int8 import quantize
from tests import pretrained, speech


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


def test_a_speaker_encoder_keeps_its_answers():
    model, (mels, speakers) = speech.SpeakerEncoder(), speech.utterances()
    frozen = freeze(model, int8=True)
    exact, rounded = model(mels), frozen(mels)
    assert F.cosine_similarity(rounded, exact).min() > 0.99
    errors = [speech.equal_error_rate(embeddings, speakers) for embeddings in (exact, rounded)]
    assert errors[0] < 0.05 and errors[1] < errors[0] + 0.015
    for text in repr(frozen), explain(frozen, mels[:1]):
        assert "int8 except weight_ih_l0 and weight_hh_l0" in text


def test_a_voice_detector_keeps_its_answers():
    model, (samples, speaking) = speech.VoiceDetector(), speech.conversation()
    frozen = freeze(model, int8=True)
    exact, rounded = model(samples), frozen(samples)
    truth = speaking.any(0)[256::512][: len(exact)]
    errors = [((probability > 0.5) != truth).float().mean() for probability in (exact, rounded)]
    assert errors[0] < 0.03 and errors[1] <= errors[0] + 0.002
    assert (rounded - exact).abs().max() < 0.03 and repr(frozen.lstm_cell).endswith("frozen=int8)")


@pytest.mark.parametrize("factor", [1e-3, 0.03, 0.1, 0.3, 3, 10, 30, 1e3])
@pytest.mark.parametrize(("kind", "features"), [(nn.LSTM, 6), (nn.LSTM, 500), (nn.GRU, 64)])
def test_one_feature_in_other_units(kind, features, factor):
    layer, x = kind(features, 96, 2), torch.randn(30, 4, features)
    expected = layer(x)[0]
    layer.weight_ih_l0[:, 3] /= factor
    x[..., 3] *= factor
    reloaded = freeze(kind(features, 96, 2), int8=True)
    reloaded.load_state_dict(layer.state_dict())
    frozen = freeze(layer, int8=True)
    y = frozen(x)[0]
    assert (y - expected).norm() < 0.03 * expected.norm()
    assert repr(frozen).endswith(("frozen=int8)", "frozen=int8 except weight_ih_l0)"))
    for twin in reloaded, pickle.loads(pickle.dumps(frozen)), pickle.loads(pickle.dumps(reloaded)):
        assert torch.equal(twin(x)[0], y)


def test_a_weight_that_another_module_shares_is_not_rounded_for_it():
    model = nn.ModuleList([nn.Embedding(80, 7), nn.LSTM(7, 20)])
    model[0].weight = model[1].weight_ih_l0
    frozen, x = copy.deepcopy(freeze(model, int8=True)), torch.randn(4, 3, 7)
    assert torch.equal(frozen[0].weight, model[0].weight)
    assert torch.equal(frozen[1](x)[0], freeze(model[1], int8=True)(x)[0])


def test_a_weight_that_becomes_unfit_later_runs_in_float():
    frozen = freeze(nn.LSTMCell(3, 4), int8=True)
    frozen.weight_ih[1, 2] = torch.nan
    h = frozen(torch.ones(1, 3))[0]
    assert h.isnan().tolist() == [[False, True, False, False]] and "except weight_ih" in repr(
        frozen
    )
