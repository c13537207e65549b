"""FusedGRU and FusedGRUCell behave as the classes that they replace."""

import copy
import pickle

import pytest
import torch
from torch import func, nn, zeros
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

from lstm_ext import FusedGRU, FusedGRUCell, functional, fuse, reference
from tests.helpers import assert_same, loss_of, pair, randn, tensors_in, values_and_gradients

pytestmark = pytest.mark.usefixtures("poisoned_memory")

OPTIONS = [
    {},
    {"bias": False},
    {"num_layers": 3, "batch_first": True},
    {"num_layers": 2, "bidirectional": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("layout", ["batched", "unbatched", "packed", "one step", "empty"])
def test_matches_stock(device, options, with_state, layout):
    ours, theirs = pair(5, 6, kind=nn.GRU, device=device, **options)
    batch = {"unbatched": (), "empty": (0,)}.get(layout, (3,))
    if layout == "packed":
        x = pack_sequence([randn(n, 5, device=device) for n in (2, 5, 3)], False)
    else:
        x = randn(1 if layout == "one step" else 4, *batch, 5, device=device)
        x = x.transpose(0, 1) if batch and ours.batch_first else x
    h0 = randn(len(ours.all_weights), *batch, 6, device=device) if with_state else None
    assert_same(ours, theirs, x, h0)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("batch", [(), (0,), (3,)])
def test_cell_matches_stock(device, bias, batch):
    ours, theirs = pair(5, 6, bias, kind=nn.GRUCell, device=device)
    x = randn(*batch, 5, device=device)
    assert_same(ours, theirs, x)
    assert_same(ours, theirs, x, randn(*batch, 6, device=device))


@pytest.mark.parametrize(("fused", "stock"), [(FusedGRU, nn.GRU), (FusedGRUCell, nn.GRUCell)])
def test_same_seed_gives_the_same_state_dict(fused, stock):
    made = []
    for make in fused, stock:
        torch.manual_seed(3)
        made.append(make(4, 5))
    ours, theirs = (module.state_dict() for module in made)
    assert isinstance(made[0], stock) and list(ours) == list(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_dropout_draws_the_masks_that_stock_draws_on_the_cpu():
    assert_same(*pair(5, 6, 3, kind=nn.GRU, dropout=0.4, batch_first=True), randn(4, 3, 5))


def test_lengths_equal_packing(device):
    ours, theirs = pair(5, 6, 2, kind=nn.GRU, bidirectional=True, device=device)
    x, h0, lengths = randn(5, 3, 5, device=device), randn(4, 3, 6, device=device), [2, 4, 1]

    def through_packing(x, h0):
        y, h_n = theirs(pack_padded_sequence(x, lengths, enforce_sorted=False), h0)
        return pad_packed_sequence(y, total_length=5)[0], h_n

    torch.testing.assert_close(
        values_and_gradients(ours, x, h0, lengths=lengths),
        values_and_gradients(theirs, x, h0, call=through_packing),
    )


@pytest.mark.parametrize("save_memory", [False, True])
def test_a_reversed_row_with_a_reset_equals_its_flipped_pieces(device, save_memory):
    ours, theirs = pair(5, 6, 2, kind=nn.GRU, device=device)
    ours.reverse, ours.save_memory = True, save_memory
    x, h0 = randn(6, 5, device=device), randn(2, 6, device=device)

    def in_pieces(x, h0):
        (late, _), (early, h_n) = theirs(x[2:].flip(0), h0), theirs(x[:2].flip(0))
        return torch.cat([late, early]).flip(0), h_n

    torch.testing.assert_close(
        values_and_gradients(ours, x, h0, resets=torch.arange(6) == 2),
        values_and_gradients(theirs, x, h0, call=in_pieces),
    )


def test_recurrent_dropout_leaves_the_carried_state_alone(device):
    ours, theirs = pair(5, 6, kind=nn.GRU, device=device)
    ours.recurrent_dropout = 1.0
    theirs.weight_hh_l0.data.zero_()
    x, h0 = randn(4, 3, 5, device=device), randn(1, 3, 6, device=device)
    torch.testing.assert_close(ours(x, h0), theirs(x, h0))


def test_functional_and_reference_match_stock(device):
    ours, theirs = pair(5, 6, 2, kind=nn.GRU, bidirectional=True, device=device)
    weights = [functional.Weights(*direction) for direction in ours.all_weights]
    x, h0 = randn(4, 3, 5, device=device), randn(4, 3, 6, device=device)
    for gru in functional.gru, reference.gru:
        assert_same(
            ours, theirs, x, h0, call=lambda x, h, f=gru: f(x, weights, h, bidirectional=True)
        )
    cell, stock = pair(5, 6, kind=nn.GRUCell, device=device)
    own = functional.Weights(*cell.parameters())
    assert_same(cell, stock, x[0], h0[0], call=lambda x, h: functional.gru_cell(x, own, h))


@pytest.mark.parametrize("kind", [nn.GRU, nn.GRUCell])
def test_compile_and_torch_func(real_device, kind):
    ours, theirs = pair(5, 6, kind=kind, device=real_device)
    x = randn(3, 5, device=real_device)
    assert_same(ours, theirs, x, call=torch.compile(ours, fullgraph=True, backend="aot_eager"))
    expected = torch.autograd.grad(loss_of(theirs(x)), x)[0]
    torch.testing.assert_close(func.grad(lambda x: loss_of(ours(x)))(x.detach()), expected)


@pytest.mark.parametrize("kind", [nn.GRU, nn.GRUCell])
def test_autocast_gives_stocks_dtype(real_device, kind):
    ours, theirs = pair(5, 6, kind=kind, device=real_device, dtype=torch.float32)
    x = torch.randn(3, 5, device=real_device)
    with torch.autocast(real_device, torch.float16):
        torch.testing.assert_close(ours(x), theirs(x), atol=0.01, rtol=0)


def test_copies_keep_options():
    gru = FusedGRU(5, 6, reverse=True, recurrent_dropout=0.2)
    for twin in copy.deepcopy(gru), pickle.loads(pickle.dumps(gru)):
        assert repr(twin) == "FusedGRU(5, 6, reverse=True, recurrent_dropout=0.2)"
        assert_same(twin, gru, torch.randn(4, 3, 5))


X, H = zeros(4, 3, 5), zeros(1, 3, 6)


@pytest.mark.parametrize(
    ("kind", "arguments", "name"),
    [
        (nn.GRU, (zeros(5),), "input"),
        (nn.GRU, (zeros(4, 3, 7),), "input_size"),
        (nn.GRU, (zeros(0, 3, 5),), "sequence length"),
        (nn.GRU, (X.double(),), "input has dtype"),
        (nn.GRU, (X, zeros(1, 2, 6)), "hx"),
        (nn.GRU, (X, H[0]), "hx"),
        (nn.GRU, (X[:, 0], H), "hx"),
        (nn.GRU, (X, H.double()), "hx"),
        (nn.GRUCell, (X,), "input"),
        (nn.GRUCell, (zeros(3, 7),), "input_size"),
        (nn.GRUCell, (X[0], H), "hx"),
        (nn.GRUCell, (X[0], zeros(2, 6)), "hx"),
    ],
)
def test_raises_what_stock_raises(kind, arguments, name):
    with pytest.raises((RuntimeError, ValueError)) as stock:
        kind(5, 6)(*arguments)
    with pytest.raises(stock.type, match=name):
        fuse(kind(5, 6))(*arguments)


def test_what_belongs_to_the_lstm_is_refused():
    with pytest.raises(ValueError, match="proj_size"):
        FusedGRU(5, 6, proj_size=2)
    with pytest.raises(TypeError, match="peephole"):
        FusedGRU(5, 6, peephole=True)
    with pytest.raises(TypeError, match="hx must be a tensor"):
        FusedGRU(5, 6)(X, (H, H))
    with pytest.raises(ValueError, match="GRU weights are"):
        functional.gru(X, [functional.Weights(zeros(18, 5), zeros(18, 6), weight_ph=zeros(18))])


def test_states(device):
    ours, theirs = pair(5, 6, kind=nn.GRU, bidirectional=True, device=device)
    x = randn(4, 3, 5, device=device)
    expected = torch.stack(tensors_in(theirs(x))[0].chunk(2, -1))
    torch.testing.assert_close(ours.states(x), expected)
