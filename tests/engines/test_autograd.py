"""Whatever the caller does to its tensors between the passes, gradients are stock's."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.checkpoint import checkpoint

from lstm_ext import FusedLSTM, functional
from tests.helpers import loss_of, pair, randn, tensors_in

pytestmark = pytest.mark.usefixtures("poisoned_memory")

KINDS = [nn.LSTM, nn.GRU]
CELLS = [nn.LSTMCell, nn.GRUCell]
STACKS = [
    {},
    {"bidirectional": True, "num_layers": 2},
    {"batch_first": True},
    {"save_memory": True},
    {"save_memory": True, "num_layers": 2, "bidirectional": True},
]


def modules(kind, device, save_memory=False, **options):
    ours, theirs = pair(6, 6, kind=kind, device=device, **options)
    ours.save_memory = save_memory
    return ours, theirs


def assert_same_gradients(ours, theirs, disturbed, undisturbed=None):
    """Each scenario takes a module, and returns its results and the other leaves."""

    def gradients(scenario, module):
        torch.manual_seed(1)
        results, leaves = scenario(module)
        trained = [t for t in (*leaves, *module.parameters()) if t.requires_grad]
        return torch.autograd.grad(loss_of(results), trained)

    torch.testing.assert_close(
        gradients(disturbed, ours), gradients(undisturbed or disturbed, theirs)
    )


def state_for(module, batch, device):
    count = () if isinstance(module, nn.RNNCellBase) else (len(module.all_weights),)
    states = [randn(*count, batch, 6, device=device) for _ in "hc"]
    return states[0] if isinstance(module, (nn.GRU, nn.GRUCell)) else states


def directly(function, x):
    return function(x)


def checkpointed(function, x):
    return checkpoint(function, x, use_reentrant=False)


def offloaded(function, x):
    with save_on_cpu():
        return function(x)


@pytest.mark.parametrize("wrap", [directly, checkpointed, offloaded])
@pytest.mark.parametrize("options", [*STACKS, {"proj_size": 4}], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_the_output_may_be_changed_in_place(device, wrap, options, packed):
    def scenario(change):
        def run(lstm):
            def layer(x):
                given = pack_sequence([x[:2, 0], x[:, 1]], False) if packed else x
                return change(tensors_in(lstm(given))[0])

            x = randn(4, 3, 6, device=device)
            return wrap(layer, x), [x]

        return run

    ours, theirs = modules(nn.LSTM, device, **options)
    assert_same_gradients(ours, theirs, scenario(torch.relu_), scenario(torch.relu))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", STACKS, ids=str)
def test_results_may_be_overwritten_behind_autograds_back(device, kind, options):
    def scenario(overwrite):
        def run(module):
            x = randn(4, 3, 6, device=device)
            results = tensors_in(module(x))
            copies = [t.clone() for t in results]
            for tensor in results * overwrite:
                tensor.data.fill_(torch.nan)
            return copies, [x]

        return run

    assert_same_gradients(*modules(kind, device, **options), scenario(True), scenario(False))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["batch_first", "strided", "frozen"])
def test_a_residual_may_be_added_in_place(device, kind, layout):
    def scenario(add):
        def run(module):
            leaf = randn(4, 4, 6, device=device)
            x = (leaf * 1).transpose(0, int(layout == "strided"))
            module.requires_grad_(layout != "frozen")
            return add(x, module(x)[0]), [leaf]

        return run

    ours, theirs = modules(kind, device, batch_first=layout == "batch_first")
    assert_same_gradients(ours, theirs, scenario(torch.Tensor.add_), scenario(torch.add))


@pytest.mark.parametrize("kind", [*KINDS, *CELLS])
def test_a_refilled_numpy_buffer(kind):
    is_cell = kind in CELLS
    batches = np.random.default_rng(0).normal(size=(3, 2, 6) if is_cell else (3, 2, 4, 6))

    def scenario(refill):
        def run(module):
            buffer, results = np.empty_like(batches[0]), []
            for batch in batches:
                buffer[...] = batch
                results.append(module(torch.from_numpy(buffer if refill else batch)))
            return results, []

        return run

    ours, theirs = modules(kind, "cpu", **({} if is_cell else {"batch_first": True}))
    assert_same_gradients(ours, theirs, scenario(True), scenario(False))


def test_an_autoregressive_buffer(device):
    def scenario(in_place):
        def run(lstm):
            start = randn(2, 2, 6, device=device)
            buffer = torch.cat([start, start.new_zeros(2, 3, 6)], 1)
            for t in range(2, 5):
                buffer[:, t] = lstm(buffer[:, :t] if in_place else buffer[:, :t].clone())[0][:, -1]
            return buffer, [start]

        return run

    ours, theirs = modules(nn.LSTM, device, batch_first=True)
    assert_same_gradients(ours, theirs, scenario(True), scenario(False))


def replace_data(tensor):
    tensor.data = torch.full_like(tensor, torch.nan)


def shrink_data(tensor):
    tensor.data = tensor.new_zeros(1)


@pytest.mark.parametrize("kind", [*KINDS, *CELLS])
@pytest.mark.parametrize("change", [replace_data, shrink_data])
@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_assigning_to_data(device, kind, change, computed, create_graph):
    def gradients(module, change):
        torch.manual_seed(1)
        leaf = randn(*(3,) if kind in CELLS else (4, 3), 6, device=device)
        x, hx = leaf * 1 if computed else leaf.detach(), state_for(module, 3, device)
        for state in tensors_in(hx):
            state.requires_grad_(False)
        loss = loss_of(module(x, hx))
        for tensor in x, *tensors_in(hx):
            change(tensor)
        trained = [leaf] * computed + list(module.parameters())
        if change is replace_data:
            for weight in module.parameters():
                change(weight)
        return torch.autograd.grad(loss, trained, create_graph=create_graph)

    ours, theirs = modules(kind, device)
    torch.testing.assert_close(gradients(ours, change), gradients(theirs, id))


@pytest.mark.parametrize("kind", [*KINDS, *CELLS])
def test_the_state_may_be_carried_over_in_place(device, kind):
    def scenario(carry):
        def run(module):
            leaves = state_for(module, 3, device)
            hx = leaves * 1 if isinstance(leaves, torch.Tensor) else [t * 1 for t in leaves]
            results = module(randn(*(3,) if kind in CELLS else (4, 3), 6, device=device), hx)
            for old in tensors_in(hx) * carry:
                old.detach().fill_(torch.nan)
            return results, tensors_in(leaves)

        return run

    assert_same_gradients(*modules(kind, device), scenario(True), scenario(False))


@pytest.mark.parametrize("compile", [False, True])
def test_lengths_and_resets_may_be_reused(real_device, compile):
    lstm = FusedLSTM(6, 6, bidirectional=True, device=real_device, dtype=torch.float64)
    call = torch.compile(lstm, fullgraph=True, backend="aot_eager") if compile else lstm

    def scenario(reuse):
        def run(_):
            lengths = torch.tensor([4, 1, 3], device=real_device)
            resets = torch.rand(4, 3, device=real_device) < 0.3
            results = call(randn(4, 3, 6, device=real_device), None, lengths, resets)
            if reuse:
                lengths //= 2
                resets.data.fill_(True)
            return results, []

        return run

    assert_same_gradients(lstm, lstm, scenario(True), scenario(False))


def test_batch_sizes_may_be_reused(device):
    def scenario(reuse):
        def run(lstm):
            x = PackedSequence(randn(6, 6, device=device), torch.tensor([3, 2, 1]))
            results = tensors_in(lstm(x))
            if reuse:
                x.batch_sizes.numpy()[:] = 1000
            return results, [x.data]

        return run

    assert_same_gradients(*modules(nn.LSTM, device), scenario(True), scenario(False))


def test_weights_may_be_updated_after_a_call_under_autocast(real_device):
    lstm, x = FusedLSTM(6, 6, device=real_device), torch.randn(4, 3, 6, device=real_device)
    with torch.autocast(real_device, torch.bfloat16):
        losses = [loss_of(lstm(x)) for _ in "12"]
    expected = torch.autograd.grad(losses[0], list(lstm.parameters()))
    nn.init.zeros_(lstm.weight_hh_l0)
    torch.testing.assert_close(torch.autograd.grad(losses[1], list(lstm.parameters())), expected)


@pytest.mark.parametrize("changed", ["input", "weight"])
def test_where_stock_raises_so_do_we(changed):
    for lstm in pair(6, 6):
        x = randn(4, 3, 6) * 1
        loss = loss_of(lstm(x))
        (x if changed == "input" else lstm.weight_hh_l0).detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("cut", [lambda t: t.flatten()[:1], lambda t: t.float()])
def test_a_hook_that_gives_back_something_else(device, cut):
    weights = [functional.Weights(randn(24, 6, device=device), randn(24, 6, device=device))]
    with saved_tensors_hooks(lambda t: t, cut):
        loss = loss_of(functional.lstm(randn(4, 3, 6, device=device), weights))
    with pytest.raises(RuntimeError, match="changed its shape, dtype or device"):
        loss.backward()


@pytest.mark.parametrize("kind", [*KINDS, *CELLS])
def test_second_derivatives_reach_the_copied_inputs(real_device, kind):
    options = {} if kind in CELLS else {"batch_first": True, "num_layers": 2}

    def penalty_gradients(module):
        torch.manual_seed(1)
        x = randn(*(3,) if kind in CELLS else (3, 4), 6, device=real_device)
        hx = state_for(module, 3, real_device)
        leaves = [x, *tensors_in(hx), *module.parameters()]
        first = torch.autograd.grad(loss_of(module(x, hx)), leaves, create_graph=True)
        second = torch.autograd.grad(loss_of(first), leaves, create_graph=True)
        return first, second, torch.autograd.grad(loss_of(second), leaves)

    with torch.backends.cudnn.flags(enabled=False):
        ours, theirs = map(penalty_gradients, modules(kind, real_device, **options))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


def test_second_derivatives_see_the_same_dropout(device):
    lstm = FusedLSTM(6, 6, 3, batch_first=True, dropout=0.5, device=device, dtype=torch.float64)
    x = randn(3, 4, 6, device=device)
    loss = loss_of(lstm(x))
    torch.testing.assert_close(
        torch.autograd.grad(loss, x, create_graph=True), torch.autograd.grad(loss, x)
    )


def test_backward_may_be_retried_after_a_hook_raised(device):
    def scenario(fail):
        def run(lstm):
            x = randn(4, 3, 6, device=device)
            y = lstm(x)[0]
            if fail:
                hook = y.grad_fn.register_hook(lambda *_: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    torch.autograd.grad(y, x, torch.ones_like(y))
                hook.remove()
            return y, [x]

        return run

    assert_same_gradients(*modules(nn.LSTM, device), scenario(True), scenario(False))


@pytest.mark.parametrize("first", [0, 1])
def test_saved_tensor_hooks_may_share_equal_tensors(device, first):
    ours, theirs = modules(nn.LSTM, device)
    x, kept = randn(4, 3, 6, device=device), []

    def share(tensor):
        equal = [t for t in kept if t.shape == tensor.shape and t.allclose(tensor, 0, 0, True)]
        kept.append(equal[0] if equal else tensor.detach())
        return kept[-1]

    with saved_tensors_hooks(share, lambda tensor: tensor):
        losses = [loss_of(ours(x)) for _ in "12"]
    assert kept[0] is kept[len(kept) // 2]
    for loss in losses[first], losses[1 - first]:
        expected = torch.autograd.grad(loss_of(theirs(x)), x)
        torch.testing.assert_close(torch.autograd.grad(loss, x), expected)
