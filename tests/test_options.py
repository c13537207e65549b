"""The options that nn.LSTM lacks, against definitions that do not share the reference's code."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lstm_ext import FusedLSTM, FusedLSTMCell
from lstm_ext.backends import passes
from lstm_ext.backends.cuda import backend
from tests.helpers import assert_same, pair, randn, tensors_in, values_and_gradients

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_lengths_equal_packing(device, dtype):
    ours, theirs = pair(5, 6, 2, bidirectional=True, batch_first=True, device=device)
    x, lengths = randn(3, 5, 5, device=device), torch.tensor([2, 4, 1])

    def through_packing(x):
        y, state = theirs(pack_padded_sequence(x, lengths, True, False))
        return pad_packed_sequence(y, True, total_length=5)[0], state

    found = values_and_gradients(ours, x, lengths=lengths.to(device, dtype))
    torch.testing.assert_close(found, values_and_gradients(theirs, x, call=through_packing))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        lambda t: t.flip(0).numpy()[::-1],
        lambda t: t.to(torch.uint8),
        lambda t: t.float()[..., None] if t.dim() == 2 else tuple(t),
    ],
)
def test_lengths_and_resets_as_libraries_hold_them(batch_first, form):
    lstm, x = FusedLSTM(5, 6, batch_first=batch_first), torch.randn(4, 3, 5)
    lengths, resets = torch.tensor([2, 3, 0, 1][: 3 + batch_first]), torch.rand(4, 3) < 0.5
    expected = lstm(x, None, lengths, resets)
    for _ in "12":  # the second call is a repeated one
        found = lstm(x, None, form(lengths), form(resets))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_row_of_length_zero_keeps_its_state(device):
    lstm = FusedLSTM(5, 6, bidirectional=True, device=device)
    x, hx = torch.full((4, 2, 5), torch.nan, device=device), torch.randn(2, 2, 2, 6, device=device)
    y, state = lstm(x, tuple(hx), lengths=torch.zeros(2, dtype=torch.int64))
    assert not y.any() and torch.equal(torch.stack(state), hx)
    y.sum().backward()
    assert not any(weight.grad.any() for weight in lstm.parameters())


@pytest.mark.parametrize("starts", [[2, 3], [0, 4]])
def test_a_row_with_resets_equals_its_pieces(device, starts):
    ours, theirs = pair(5, 6, 2, bidirectional=True, device=device)
    x, h0, c0 = randn(6, 5, device=device), randn(4, 6, device=device), randn(4, 6, device=device)
    resets = torch.isin(torch.arange(6), torch.tensor(starts))
    forward = torch.tensor([[True], [False]] * 2, device=device)

    def in_pieces(x, hx):
        pieces = x.tensor_split([start for start in starts if start])
        results = []
        for index, piece in enumerate(pieces):
            fed = (forward & (index == 0 and 0 not in starts)) | (
                ~forward & (index == len(pieces) - 1)
            )
            results.append(theirs(piece, [state * fed for state in hx]))
        last = [
            torch.where(forward, a, b) for a, b in zip(results[-1][1], results[0][1], strict=True)
        ]
        return torch.cat([y for y, _ in results]), last

    found = values_and_gradients(ours, x, (h0, c0), resets=resets)
    torch.testing.assert_close(found, values_and_gradients(theirs, x, (h0, c0), call=in_pieces))


def test_nan_does_not_cross_a_reset(device):
    x = torch.randn(4, 1, 5, device=device)
    x[0] = torch.nan
    y, _ = FusedLSTM(5, 6, device=device)(x, resets=torch.arange(4)[:, None] == 2)
    assert y[:2].isnan().all() and y[2:].isfinite().all()


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_peepholes_reverse_and_lengths_match_onnx_runtime(device, direction):
    both = direction == "bidirectional"
    lstm = FusedLSTM(5, 6, bidirectional=both, reverse=direction == "reverse", peephole=True)
    for weights in lstm.all_weights:
        nn.init.normal_(weights[-1])
    x, lengths = torch.randn(7, 3, 5), torch.tensor([3, 7, 1], dtype=torch.int32)

    def stacked(index, order):
        return torch.stack(
            [torch.cat([w[index].chunk(len(order))[i] for i in order]) for w in lstm.all_weights]
        )

    iofc = 0, 3, 1, 2
    feed = {
        "X": x,
        "W": stacked(0, iofc),
        "R": stacked(1, iofc),
        "B": torch.cat([stacked(2, iofc), stacked(3, iofc)], 1),
    }
    feed |= {
        "lengths": lengths,
        "h": torch.randn(1 + both, 3, 6),
        "c": torch.randn(1 + both, 3, 6),
        "P": stacked(4, (0, 2, 1)),
    }
    node = onnx.helper.make_node(
        "LSTM", feed, ["Y", "h_n", "c_n"], hidden_size=6, direction=direction
    )
    constants = [onnx.numpy_helper.from_array(t.detach().numpy(), name) for name, t in feed.items()]
    outputs = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in node.output
    ]
    graph = onnx.helper.make_graph([node], "lstm", [], outputs, constants)
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 14)]
    )
    y, h_n, c_n = map(
        torch.from_numpy, onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})
    )

    x, h, c = (feed[name].to(device, torch.float64) for name in "Xhc")
    found = [t.float().cpu() for t in tensors_in(lstm.to(device).double()(x, (h, c), lengths))]
    torch.testing.assert_close(found, [y.transpose(1, 2).flatten(2), h_n, c_n])


def test_no_forget_gate_is_a_forget_gate_held_open(device):
    ours, theirs = pair(5, 6, device=device)
    ours.forget_gate = False
    theirs.bias_ih_l0.data[6:12] = 1e3
    x = randn(4, 3, 5, device=device)
    assert_same(ours, theirs, x)
    assert not any(g[6:12].any() for g in values_and_gradients(ours, x)[1][1:])


def test_recurrent_dropout_holds_one_mask_for_each_row(device):
    lstm = FusedLSTM(5, 40, recurrent_dropout=0.25, device=device)
    x = torch.randn(6, 1, 5, device=device).expand(6, 2, 5)
    y, _ = lstm(x)
    assert torch.equal(y[0, 0], y[0, 1]) and not torch.equal(y[1, 0], y[1, 1])
    dropped = ~torch.autograd.grad(y[:, 0].sum(), lstm.weight_hh_l0)[0].any(0)
    assert 2 <= dropped.sum() <= 20
    lstm.eval()
    lstm.weight_hh_l0.data *= ~dropped / 0.75
    torch.testing.assert_close(lstm(x)[0][:, 0], y[:, 0], atol=1e-3, rtol=0)


def test_recurrent_dropout_of_one_cuts_the_recurrence(device):
    ours, theirs = pair(5, 6, device=device)
    ours.recurrent_dropout = 1.0
    theirs.weight_hh_l0.data.zero_()
    x = randn(4, 3, 5, device=device)
    torch.testing.assert_close(ours(x), theirs(x))


def test_the_cell_has_the_layers_options(device):
    options = {
        "peephole": True,
        "forget_gate": False,
        "recurrent_dropout": 0.3,
        "save_memory": True,
        "dtype": torch.float64,
    }
    cell, lstm = (
        FusedLSTMCell(5, 6, device=device, **options),
        FusedLSTM(5, 6, device=device, **options),
    )
    nn.init.normal_(cell.weight_ph)
    lstm.load_state_dict({f"{name}_l0": weight for name, weight in cell.state_dict().items()})
    x, h, c = (randn(3, n, device=device) for n in (5, 6, 6))

    def one_step(x, hx):
        return [state[0] for state in lstm(x[None], [state[None] for state in hx])[1]]

    torch.testing.assert_close(
        values_and_gradients(cell, x, (h, c)), values_and_gradients(lstm, x, (h, c), call=one_step)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layers", [1, 3])
def test_save_memory_holds_at_most_40_percent(dtype, layers):
    def held_bytes(save_memory):
        lstm = FusedLSTM(16, 16, layers, batch_first=True, dtype=dtype, save_memory=save_memory)
        x, storages = torch.randn(4, 30, 16, dtype=dtype), {}

        def record(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            lstm(x)
        for tensor in lstm.parameters():
            del storages[tensor.untyped_storage().data_ptr()]
        return sum(storages.values()) - x.nbytes  # its copy stands for the input

    assert held_bytes(True) <= 0.4 * held_bytes(False)


def test_save_memory_halves_what_the_cuda_passes_allocate(cuda, monkeypatch):
    monkeypatch.setattr(backend, "CHUNK_BYTES", 1)
    allocate, sizes = torch.Tensor.new_empty, []
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda *a, **k: sizes.append(t := allocate(*a, **k)) or t
    )

    def training_bytes(save_memory):
        lstm = FusedLSTM(8, 16, device=cuda, save_memory=save_memory)
        sizes.clear()
        y, state = lstm(torch.randn(64, 8, 8, device=cuda))
        results = y, *state, *torch.autograd.grad(y, lstm.all_weights[0], torch.ones_like(y))
        return sum(t.nbytes for t in sizes) - sum(t.nbytes for t in results)

    assert training_bytes(True) < 0.5 * training_bytes(False)


@pytest.mark.parametrize(
    "layout", ["time-major", "batch_first", "save_memory", "unbatched", "packed"]
)
def test_gates_obey_the_cell_equations(device, layout, monkeypatch):
    first = layout in ("batch_first", "save_memory")
    lstm = FusedLSTM(
        5,
        6,
        2,
        batch_first=first,
        bidirectional=True,
        peephole=True,
        save_memory=layout == "save_memory",
    )
    lstm.to(device, torch.float64)
    nn.init.normal_(lstm.weight_ph_l1)
    x, lengths = randn(4, 3, 5, device=device), torch.tensor([3, 4, 1])
    arguments, to_time_major = {
        "time-major": ((x, None, lengths), lambda t: t),
        "unbatched": ((x[:, 1],), lambda t: t[:, None]),
        "packed": (
            (pack_padded_sequence(x, lengths, enforce_sorted=False),),
            lambda t: pad_packed_sequence(t)[0],
        ),
    }.get(layout, ((x.transpose(0, 1), None, lengths), lambda t: t.transpose(0, 1)))
    layers = lstm.gates(*arguments)
    assert len(layers) == 2
    torch.testing.assert_close(to_time_major(layers[-1].h), to_time_major(lstm(*arguments)[0]))
    for layer in layers:
        i, f, g, o, c, h = map(to_time_major, layer)
        entering = torch.cat([c[..., :6].roll(1, 0), c[..., 6:].roll(-1, 0)], -1)
        entering[0, :, :6] = entering[-1, :, 6:] = 0
        torch.testing.assert_close(c, f * entering + i * g)
        torch.testing.assert_close(h, o * c.tanh())
    monkeypatch.setattr(passes, "backend_for", lambda call: None)
    torch.testing.assert_close(tensors_in(layers), tensors_in(lstm.gates(*arguments)))
