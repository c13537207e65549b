"""Both ONNX exporters give standard nodes, which ONNX Runtime runs at other sizes."""

import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from lstm_ext import FusedGRU, FusedLSTM, FusedLSTMCell, FusedRNN
from tests.helpers import tensors_in
from tests.tools import to_onnx

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning", "error::torch.jit.TracerWarning"),
    pytest.mark.parametrize("dynamo", [False, True], ids=["legacy", "dynamo"]),
]


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call
        for name, weight in layer.named_parameters():
            if "weight_ph" in name:
                nn.init.normal_(weight)
        self.eval()

    def forward(self, x, lengths):
        return tuple(tensors_in(self.call(self.layer, x, lengths)))


def plainly(layer, x, lengths):
    return layer(x)


def with_lengths(layer, x, lengths):
    return layer(x, lengths=lengths)


def with_state(layer, x, lengths):
    """A state that differs by layer, row and unit."""
    count = layer.num_layers * (1 + layer.bidirectional)
    h = torch.stack([(x[:, 0, :1] * torch.arange(1, 5) + k).sin() for k in range(count)])
    pair = h[..., : layer.proj_size or None], 2 * h.cos()
    return layer(x, pair if isinstance(layer, nn.LSTM) else h, lengths)


EVERY_OPTION = {"peephole": True, "forget_gate": False, "recurrent_dropout": 0.5}
CASES = {
    "plain": (
        FusedLSTM,
        {"num_layers": 2, "bidirectional": True, "recurrent_dropout": 0.5},
        plainly,
    ),
    "plain gru": (FusedGRU, {"num_layers": 2}, plainly),
    "lengths": (FusedLSTM, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}, with_lengths),
    "reverse": (FusedLSTM, {"reverse": True, "bias": False}, plainly),
    "peephole": (FusedLSTM, {"peephole": True, "bidirectional": True}, with_state),
    "every option": (FusedLSTM, {"num_layers": 2, "reverse": True, **EVERY_OPTION}, with_state),
    "gru": (FusedGRU, {"num_layers": 2, "bidirectional": True}, with_state),
    "reverse gru": (FusedGRU, {"reverse": True, "bias": False}, with_lengths),
    "unbatched": (FusedLSTM, {"peephole": True}, lambda m, x, n: m(x[0], lengths=n[0])),
    "time-major": (FusedGRU, {"batch_first": False}, lambda m, x, n: m(x.transpose(0, 1), None, n)),
    "plain time-major": (FusedLSTM, {"batch_first": False}, lambda m, x, n: m(x.transpose(0, 1))),
    "projected": (FusedLSTM, {"num_layers": 2, "proj_size": 2}, plainly),
    "projected state": (
        FusedLSTM,
        {"num_layers": 2, "bidirectional": True, "proj_size": 3},
        with_state,
    ),
    "projected reverse": (
        FusedLSTM,
        {"reverse": True, "proj_size": 3},
        lambda m, x, n: with_state(m, x, None),
    ),
    "rnn": (FusedRNN, {"num_layers": 2, "bidirectional": True, "nonlinearity": "relu"}, with_state),
    "cell": (FusedLSTMCell, EVERY_OPTION, lambda m, x, n: m(x[:, 1], m(x[:, 0]))),
}


def exported(model, dynamo):
    axes = {0: "batch", 1: "steps"}, {0: "batch"}
    return to_onnx(model, torch.randn(2, 5, 3), torch.tensor([5, 3]), dynamo=dynamo, axes=axes)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_one_node_for_each_layer(name, dynamo):
    kind, options, call = CASES[name]
    layer = kind(3, 4, **({} if name == "cell" else {"batch_first": True}) | options)
    model = Calling(layer, call)
    proto = exported(model, dynamo)
    onnx.checker.check_model(proto, full_check=True)
    kinds = [node.op_type for node in proto.graph.node]
    assert kinds.count(kind.__name__[5:].removesuffix("Cell")) == getattr(layer, "num_layers", 2)
    assert not {"Loop", "Scan", "If"} & set(kinds) and not any(n.domain for n in proto.graph.node)

    session = onnxruntime.InferenceSession(proto.SerializeToString())
    x, lengths = torch.randn(4, 30, 3), torch.tensor([7, 0, 29, 1])
    feed = {"input0": x.numpy(), "input1": lengths.numpy()}
    found = session.run(None, {input.name: feed[input.name] for input in session.get_inputs()})
    torch.testing.assert_close([torch.from_numpy(t) for t in found], list(model(x, lengths)))


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"layer_norm": True}, plainly, "uses layer_norm"),
        ({}, lambda m, x, n: m(x, resets=x[..., 0] > 0), "uses resets"),
        ({}, lambda m, x, n: m(x, lengths=n.float()), "integer dtype"),
    ],
    ids=["layer_norm", "resets", "float lengths"],
)
@pytest.mark.sampled(2)
def test_what_onnx_lacks_is_refused_by_name(options, call, message, dynamo):
    with pytest.raises(Exception, match=message):
        exported(Calling(FusedLSTM(3, 4, batch_first=True, **options), call), dynamo)


def test_options_on_packed_input_point_to_lengths(dynamo):
    if dynamo:
        pytest.skip("this exporter takes no packed input at all")
    packed = pack_sequence([torch.randn(4, 3)])
    model = Calling(FusedLSTM(3, 4, peephole=True), lambda layer, *_: layer(packed))
    with pytest.raises(Exception, match=r"peephole.*lengths"):
        exported(model, dynamo)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "proj_size": 90}], ids=str)
def test_a_time_major_model_has_any_length_and_can_be_quantized(options, dynamo, tmp_path):
    lstm, x = FusedLSTM(5, 300, 2, **options).eval(), torch.randn(3, 4, 5)
    proto = to_onnx(lstm, torch.randn(6, 2, 5), dynamo=dynamo, axes=({0: "steps", 1: "batch"},))
    found = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"input0": x.numpy()})
    torch.testing.assert_close([torch.from_numpy(t) for t in found], tensors_in(lstm(x)))
    if lstm.proj_size and not dynamo:  # that exporter folds no MatMul, so W_hh W_hr stays one
        return
    quantization.quantize_dynamic(proto, tmp_path / "int8.onnx")
    kinds = [node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node]
    assert kinds.count("DynamicQuantizeLSTM") == 2
