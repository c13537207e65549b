"""FusedLSTM and FusedLSTMCell behave as the classes that they replace."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import lstm_ext
from lstm_ext import FusedLSTM, FusedLSTMCell, functional
from lstm_ext.backends import passes
from lstm_ext.core import bounded, checks
from lstm_ext.engines import prepared
from tests.helpers import assert_same, loss_of, pair, randn, tensors_in, values_and_gradients
from tests.storing import safely_loaded

pytestmark = pytest.mark.usefixtures("poisoned_memory")

OPTIONS = [
    {},
    {"bias": False},
    {"num_layers": 3, "batch_first": True},
    {"num_layers": 2, "bidirectional": True, "proj_size": 4},
]


def states(lstm, *batch, device):
    count = lstm.num_layers * (1 + lstm.bidirectional)
    return [randn(count, *batch, n, device=device) for n in (lstm.proj_size or 6, 6)]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize(
    "layout", ["batched", "unbatched", "packed", "sorted", "one step", "empty"]
)
def test_matches_stock(device, options, with_state, layout):
    ours, theirs = pair(5, 6, device=device, **options)
    batch = {"unbatched": (), "empty": (0,)}.get(layout, (3,))
    if layout in ("packed", "sorted"):
        lengths = (2, 5, 3) if layout == "packed" else (5, 3, 3)
        x = pack_sequence([randn(n, 5, device=device) for n in lengths], layout == "sorted")
    else:
        x = randn(1 if layout == "one step" else 4, *batch, 5, device=device)
        x = x.transpose(0, 1) if batch and ours.batch_first else x
    assert_same(ours, theirs, x, states(ours, *batch, device=device) if with_state else None)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("batch", [(), (0,), (3,)])
def test_cell_matches_stock(device, bias, batch):
    ours, theirs = pair(5, 6, bias, device=device, kind=nn.LSTMCell)
    x, h, c = (randn(*batch, n, device=device) for n in (5, 6, 6))
    assert_same(ours, theirs, x)
    assert_same(ours, theirs, x, (h, c))


@pytest.mark.parametrize(("fused", "stock"), [(FusedLSTM, nn.LSTM), (FusedLSTMCell, nn.LSTMCell)])
def test_same_seed_gives_the_same_state_dict(fused, stock):
    made = []
    for make in fused, stock, lambda *sizes: fused(*sizes, peephole=True):
        torch.manual_seed(3)
        made.append(make(4, 5))
        made[-1].reset_parameters()
    ours, theirs, with_peepholes = (module.state_dict() for module in made)
    assert isinstance(made[0], stock) and list(ours) == list(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert not with_peepholes.popitem()[1].any()
    torch.testing.assert_close(with_peepholes, theirs, rtol=0, atol=0)
    made[0].load_state_dict(theirs)
    made[1].load_state_dict(ours)


@pytest.mark.parametrize("rate", [0.4, 1.0])
@pytest.mark.parametrize("batch_first", [False, True])
def test_dropout_draws_the_masks_that_stock_draws_on_the_cpu(rate, batch_first):
    ours, theirs = pair(5, 6, 3, dropout=rate, batch_first=batch_first, bidirectional=True)
    x = randn(4, 3, 5)
    assert_same(ours, theirs, x)
    assert_same(ours.eval(), theirs.eval(), x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("mode", ["eval", "dropout", "no_grad", "compiled", "reference"])
def test_a_batch_first_output_has_stocks_strides(real_device, kind, mode):
    ours, theirs = pair(5, 6, 2, kind=kind, device=real_device, batch_first=True, dropout=0.5)
    call = {
        "compiled": torch.compile(ours, fullgraph=True, backend="aot_eager"),
        "reference": lambda x: torch.func.vjp(lambda x: ours(x)[0], x),
    }.get(mode, ours)
    ours.train(mode == "dropout")
    x = randn(3, 4, 5, device=real_device)
    with torch.set_grad_enabled(mode != "no_grad"):
        assert call(x)[0].stride() == theirs(x)[0].stride() == (6, 18, 1)


def test_backward_in_eval_mode(device):
    ours, theirs = pair(5, 6, 2, device=device)
    assert_same(ours.eval(), theirs, randn(4, 3, 5, device=device))


def drop_weights(lstm):
    lstm.raw = lstm._parameters.pop("weight_hh_l0")
    lstm.register_forward_pre_hook(lambda m, _: setattr(m, "weight_hh_l0", m.raw * (m.raw > 0)))


@pytest.mark.parametrize(
    "substitute",
    [
        drop_weights,
        lambda lstm: parametrizations.weight_norm(lstm, "weight_hh_l0"),
        lambda lstm: prune.l1_unstructured(lstm, "weight_ih_l0", 0.5),
        lambda lstm: setattr(lstm, "bias_hh_l0", lstm.bias_ih_l0),
    ],
)
def test_substituted_weights(substitute):
    ours, theirs = pair(5, 6)
    substitute(ours), substitute(theirs)
    assert_same(ours, theirs, randn(4, 3, 5))


@pytest.mark.parametrize(
    ("name", "value"),
    [("batch_first", True), ("dropout", 0.5), ("reverse", True), ("forget_gate", False)],
)
def test_settings_changed_between_calls_are_seen(name, value):
    lstm, x = FusedLSTM(5, 6, 2), torch.randn(4, 4, 5)
    lstm(x)
    setattr(lstm, name, value)
    weights = [functional.Weights(*direction) for direction in lstm.all_weights]
    assert_same(lstm, lstm, x, call=lambda x: functional.lstm(x, weights, **{name: value}))


def test_writes_through_data_are_seen(device):
    ours, theirs = pair(5, 6, device=device, dtype=torch.float32)
    x = randn(4, 3, 5, device=device, dtype=torch.float32)
    before = ours(x)[0]
    for module in ours, theirs:
        module.weight_hh_l0.data.mul_(3)
        module.flatten_parameters()
    assert (ours(x)[0] - before).abs().max() > 0.01
    torch.testing.assert_close(ours(x), theirs(x), atol=2e-3, rtol=0)


def awkward(tensor):
    """The same values, with gaps between them and at an odd address."""
    spread = tensor.new_zeros(2 * tensor.numel() + 1)[1::2].view(tensor.shape)
    return spread.copy_(tensor.detach())


def misaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor.detach())


@pytest.mark.parametrize("disguise", [awkward, misaligned, lambda t: torch._neg_view(-t.detach())])
@pytest.mark.parametrize("steps", [1, 4])
def test_any_strides_and_offsets(device, disguise, steps):
    lstm = FusedLSTM(8, 16, device=device)
    inputs = [
        torch.randn(shape, device=device) for shape in [(steps, 3, 8), (1, 3, 16), (1, 3, 16)]
    ]
    incoming = [
        torch.randn(shape, device=device) for shape in [(steps, 3, 16), (1, 3, 16), (1, 3, 16)]
    ]

    def run(change):
        x, h, c, *weights = leaves = [
            change(t).requires_grad_() for t in (*inputs, *lstm.parameters())
        ]
        outputs = tensors_in(functional.lstm(x, [functional.Weights(*weights)], (h, c)))
        return outputs, torch.autograd.grad(outputs, leaves, [change(t) for t in incoming])

    torch.testing.assert_close(run(disguise), run(torch.Tensor.detach), rtol=0, atol=0)


@pytest.mark.parametrize(
    "loss",
    [lambda o: o[0].sum(), lambda o: o[1].sum(), lambda o: o[2].sum(), lambda o: o[0].sgn().sum()],
)
@pytest.mark.parametrize("options", OPTIONS[2:], ids=str)
def test_absent_and_expanded_gradients(device, loss, options):
    x = randn(4, 3, 5, device=device)
    ours, theirs = (
        torch.autograd.grad(loss(tensors_in(m(x))), [x, *m.parameters()], materialize_grads=True)
        for m in pair(5, 6, device=device, **options)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    "trained", ["weight_ih_l0", "weight_hh_l1_reverse", "bias_hh_l1", "weight_hr_l0", "x"]
)
def test_frozen_parameters(device, trained):
    ours, theirs = pair(5, 6, device=device, **OPTIONS[3])
    for name, weight in (*ours.named_parameters(), *theirs.named_parameters()):
        weight.requires_grad_(name == trained)
    assert_same(ours, theirs, randn(4, 3, 5, device=device).requires_grad_(trained == "x"))


def test_second_backward_gives_the_same_bits(device):
    lstm = FusedLSTM(5, 6, 2, device=device)
    loss = loss_of(lstm(torch.randn(4, 3, 5, device=device)))
    first, second = (
        torch.autograd.grad(loss, list(lstm.parameters()), retain_graph=True) for _ in "12"
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_inference_matches_training(device):
    lstm, x = (
        FusedLSTM(5, 6, 3, bidirectional=True, device=device),
        torch.randn(4, 3, 5, device=device),
    )
    with torch.inference_mode():
        inferred = lstm(x)
    torch.testing.assert_close(inferred, lstm(x), rtol=0, atol=0)


def test_a_cells_output_may_be_changed_in_place():
    ours, theirs = pair(5, 6, kind=nn.LSTMCell)
    x = randn(3, 5)
    found, expected = (
        values_and_gradients(m, x, call=lambda x, m=m: m(x)[0].relu_()) for m in (ours, theirs)
    )
    torch.testing.assert_close(found, expected)


def test_hand_built_packed_sequence(device):
    x = PackedSequence(randn(6, 5, device=device), torch.tensor([3, 0, 2, 0, 1])[::2])
    ours, theirs = pair(5, 6, device=device, bidirectional=True)
    assert_same(ours, theirs, x._replace(batch_sizes=x.batch_sizes.clone()), call=lambda _: ours(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_keep_options(clone):
    lstm = FusedLSTM(5, 6, 2, reverse=True, peephole=True, forget_gate=False, recurrent_dropout=0.2)
    nn.init.normal_(lstm.weight_ph_l1)
    twin = clone(lstm)
    assert (
        repr(twin)
        == "FusedLSTM(5, 6, num_layers=2, reverse=True, peephole=True, forget_gate=False, "
        "recurrent_dropout=0.2)"
    )
    assert_same(twin, lstm, torch.randn(4, 3, 5))


class StoredSubclass(nn.LSTM):
    """A stored file names it."""


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3"])
def test_modules_saved_by_each_release_open(release):
    for module, x, expected in safely_loaded(Path(__file__).parent / f"data/modules_{release}.pt"):
        torch.testing.assert_close(module(x), expected)


def test_functional_matches_the_modules(device):
    options = {
        "bidirectional": True,
        "batch_first": True,
        "forget_gate": False,
        "dropout": 0.3,
        "recurrent_dropout": 0.3,
    }
    lstm = FusedLSTM(5, 6, 2, proj_size=3, peephole=True, device=device, **options)
    weights = [functional.Weights(*direction) for direction in lstm.all_weights]
    x = torch.randn(3, 4, 5, device=device)
    assert_same(lstm, lstm, x, call=lambda x: functional.lstm(x, weights, **options))
    assert_same(
        lstm.eval(), lstm, x, call=lambda x: functional.lstm(x, weights, training=False, **options)
    )
    cell = FusedLSTMCell(5, 6, device=device)
    assert_same(
        cell,
        cell,
        x[0],
        call=lambda x: functional.lstm_cell(x, functional.Weights(*cell.parameters())),
    )


@pytest.mark.parametrize("packed", [False, True])
def test_devices_without_kernels(monkeypatch, packed):
    monkeypatch.setattr(passes, "backend_for", lambda call: None)
    ours, theirs = pair(5, 6, **OPTIONS[3], batch_first=True)
    x = pack_sequence([randn(n, 5) for n in (2, 4, 3)], False) if packed else randn(3, 4, 5)
    hx, resets = states(ours, 3, device="cpu"), torch.zeros((4, 3) if packed else (3, 4)).bool()
    assert "own operator, since no kernel serves" in lstm_ext.explain(ours, x)
    assert_same(ours, theirs, x, hx)
    assert "the reference, since no kernel serves" in lstm_ext.explain(ours, x, resets=resets)
    assert_same(ours, theirs, x, hx, call=lambda *given: ours(*given, resets=resets))


def test_torchs_own_lstm_is_never_called(real_device):
    lstm, cell = FusedLSTM(5, 6, device=real_device), FusedLSTMCell(5, 6, device=real_device)
    x = torch.randn(4, 3, 5, device=real_device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss_of([lstm(x), cell(x[0])]).backward()
    names = {event.name for event in profile.events()}
    assert "FusedLSTMFunctionBackward" in names
    assert not [
        n for n in names if n.startswith("aten::") and ("lstm" in n or "rnn" in n or "mm" in n)
    ]


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@pytest.mark.parametrize("bias", [False, True])
def test_a_cell_goes_by_the_biases_that_it_holds(kind, bias):
    ours, theirs = pair(5, 6, kind=kind, bias=bias)
    x = randn(3, 5)
    for name in "bias_ih", "bias_hh", "bias_ih", "bias_hh":
        assert_same(ours, theirs, x)
        added = nn.Parameter(randn(len(ours.weight_ih)).detach())
        value = added if getattr(ours, name) is None else None
        for cell in ours, theirs:
            setattr(cell, name, value)
    assert_same(ours, theirs, x)


def test_a_dropout_schedule_fills_no_cache_without_bound(monkeypatch):
    monkeypatch.setattr(bounded, "_MOST_ENTRIES", 8)
    lstm, x = FusedLSTM(2, 3, 2), torch.randn(2, 1, 2)
    for step in range(20):
        lstm.dropout = step / 100
        lstm(x)
    assert max(map(len, (checks._valid_weights, prepared._cache, FusedLSTM._by_settings))) <= 8
