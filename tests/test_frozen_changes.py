"""However a frozen layer's weights change, the next call uses the new ones."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from lstm_ext import freeze
from lstm_ext.frozen import weights as frozen_weights
from tests.test_frozen import assert_identical, both_forms, input_for, without_gradients  # noqa: F401


def pairs(frozen, other):
    return zip(frozen.parameters(), other.parameters(), strict=True)


def lerp(frozen, other, _):
    for ours, theirs in pairs(frozen, other):
        ours.lerp_(theirs, 0.5)


def lerp_through_data(frozen, other, _):
    for ours, theirs in pairs(frozen, other):
        ours.data.lerp_(theirs, 0.5)


def one_gates_bias_through_numpy(frozen, *_):
    frozen.bias_hh_l0.numpy()[20:40] = 1


def one_element(frozen, *_):
    frozen.weight_hh_l0[3, 5] += 0.05


def in_inference_mode(frozen, *_):
    with torch.inference_mode():
        one_element(frozen)


def moving_average(frozen, other, _):
    get_ema_multi_avg_fn(0.5)(list(frozen.parameters()), list(other.parameters()), None)


def fused_optimizer(frozen, other, _):
    for ours, theirs in pairs(frozen, other):
        ours.grad = theirs
    torch.optim.Adam(frozen.parameters(), 0.01, fused=True).step()


def distributed_checkpoint(frozen, other, folder):
    dcp.save(other.state_dict(), checkpoint_id=folder, no_dist=True)
    dcp.load(frozen.state_dict(), checkpoint_id=folder, no_dist=True)


def transposed_where_it_lies(frozen, *_):
    frozen.weight_hh_l0.data = frozen.weight_hh_l0.data.view(20, 80).t()


def from_a_vector(frozen, other, _):
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(other.parameters()), frozen.parameters()
    )


CHANGES = [lerp, lerp_through_data, one_gates_bias_through_numpy, one_element, in_inference_mode]
CHANGES += [moving_average, fused_optimizer, distributed_checkpoint, transposed_where_it_lies]
CHANGES += [from_a_vector, lambda frozen, *_: frozen.reset_parameters()]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@both_forms
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, int8, tmp_path):
    frozen, other = (freeze(nn.LSTM(7, 20), int8) for _ in "12")
    x = input_for(frozen)
    calls = [lambda layer: layer(x), lambda layer: layer(x, lengths=[4, 1, 2])]
    before = [call(frozen) for call in calls]
    change(frozen, other, tmp_path)
    for call, old in zip(calls, before, strict=True):
        assert_identical(call(frozen), call(copy.deepcopy(frozen)))
        assert not torch.equal(call(frozen)[0], old[0])


def test_a_change_reaches_a_compiled_layer():
    frozen, x = freeze(nn.LSTM(7, 20)), torch.randn(4, 3, 7)
    compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    compiled(x)
    packed = frozen._frozen_weights.latest
    compiled(x)
    assert frozen._frozen_weights.latest is packed
    one_element(frozen)
    assert_identical(compiled(x), copy.deepcopy(frozen)(x))


def test_an_averaged_model_that_holds_one():
    trained, x = nn.LSTM(7, 20), torch.randn(4, 3, 7)
    averaged = AveragedModel(freeze(nn.LSTM(7, 20)))
    averaged(x)
    averaged.update_parameters(trained)
    torch.testing.assert_close(averaged(x), trained(x))


def test_functional_call_with_parameters_that_are_being_trained():
    frozen, trained, x = freeze(nn.GRU(7, 20)), nn.GRU(7, 20), torch.randn(4, 3, 7)
    for _ in range(2):
        found = torch.func.functional_call(frozen, dict(trained.named_parameters()), x)
        torch.testing.assert_close(found, trained(x))
        trained.weight_hh_l0[3, 5] += 1


@both_forms
def test_tied_layers_stay_tied(int8):
    model, x = nn.ModuleList([nn.LSTM(7, 20), nn.LSTM(7, 20)]), torch.randn(4, 3, 7)
    for name, weight in model[0].named_parameters():
        setattr(model[1], name, weight)
    frozen, other = freeze(model, int8), freeze(nn.LSTM(7, 20), int8)
    for first, second in frozen, copy.deepcopy(frozen):
        second(x)
        first.load_state_dict(other.state_dict())
        assert_identical(second(x), other(x))


def test_a_weight_that_is_replaced_at_the_same_address():
    frozen, x = freeze(nn.LSTMCell(7, 20)), torch.randn(3, 7)
    memory = np.zeros((80, 7), np.float32)
    for value in 1, 2:
        memory[3, 5] = value
        frozen.weight_ih = nn.Parameter(torch.from_numpy(memory), requires_grad=False)
        assert_identical(frozen(x), copy.deepcopy(frozen)(x))


def test_a_weight_whose_memory_was_freed_raises():
    frozen, x = freeze(nn.LSTMCell(7, 20)), torch.randn(3, 7)
    frozen(x)
    frozen.weight_hh.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no storage"):
        frozen(x)


def test_a_load_while_another_thread_is_packing(monkeypatch):
    frozen, other, x = (
        freeze(nn.LSTM(7, 20), True),
        freeze(nn.LSTM(7, 20), True),
        torch.randn(4, 3, 7),
    )
    has_packed, has_loaded, pack = threading.Event(), threading.Event(), frozen_weights.Packed

    def pack_and_wait(*arguments):
        packed = pack(*arguments)
        has_packed.set()
        assert has_loaded.wait(60)
        return packed

    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(frozen_weights, "Packed", pack_and_wait)
        serving = pool.submit(frozen, x)
        assert has_packed.wait(60)
        frozen.load_state_dict(other.state_dict())
        has_loaded.set()
        serving.result()
    assert_identical(frozen(x), other(x))


def test_nothing_is_kept_from_a_call_that_a_graph_captures(monkeypatch):
    layer, x = nn.LSTMCell(7, 20), torch.randn(3, 7, dtype=torch.bfloat16)
    frozen = freeze(layer)
    with torch.autocast("cpu", torch.bfloat16):
        with monkeypatch.context() as capture:
            capture.setattr(frozen_weights, "_is_capturing", lambda weight: True)
            captured = frozen(x)
        assert not frozen._frozen_weights.latest.packed
        torch.testing.assert_close(frozen(x), captured)
    assert frozen._frozen_weights.latest.packed


def test_old_packed_weights_are_freed_at_once():
    frozen, x = freeze(nn.LSTM(7, 20)), torch.randn(4, 3, 7)
    gc.disable()
    try:
        for drop in one_element, lambda layer: vars(layer).clear():
            frozen(x)
            packed = weakref.ref(frozen._frozen_weights.latest.packed[torch.float32])
            drop(frozen)
            if vars(frozen):
                frozen(x)
            assert packed() is None
    finally:
        gc.enable()
