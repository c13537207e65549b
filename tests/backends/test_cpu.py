"""What is particular to the CPU kernels: threads, conversions, activations and memory."""

import subprocess
import sys

import pytest
import torch

from lstm_ext import FusedLSTM, FusedLSTMCell, freeze
from lstm_ext.backends import cpu
from lstm_ext.core.call import Call
from lstm_ext.core.cells import GRU
from lstm_ext.core.config import Config
from tests import accuracy
from tests.cases import Case, Sample


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize(
    "case",
    [
        Case(steps=30, batch=50, hidden=40, lengths=True, peephole=True),
        Case("bfloat16", steps=20, batch=40, hidden=33, bidirectional=True, packed=True),
        Case(steps=12, batch=1, hidden=300, resets=True, save_memory=True),
        Case(steps=5, batch=7, hidden=200, proj=90, bidirectional=True, recurrent_dropout=0.3),
        Case(steps=9, batch=70, hidden=50, gru=True, packed=True, resets=True),
        Case(steps=4, batch=9, hidden=260, layer_norm=True, lengths=True, every_step=True),
        Case(steps=1, batch=11, input=300, hidden=260),
    ],
    ids=["rows", "directions and rows", "steps", "directions and steps", "gru", "norm", "one step"],
)
def test_every_split_is_right_and_repeats(set_threads, poisoned_memory, threads, case):
    set_threads(threads)
    accuracy.check(case, "cpu", seeds=2)
    sample = Sample(case, 0)
    torch.testing.assert_close(sample.fused("cpu"), sample.fused("cpu"), rtol=0, atol=0)


@pytest.mark.parametrize("batch", [1, 90, 300])
@pytest.mark.parametrize(
    "options",
    [{}, {"proj": 5, "recurrent_dropout": 0.3}, {"gru": True}, {"layer_norm": True}],
    ids=str,
)
def test_h_is_rebuilt_across_chunks(poisoned_memory, batch, options):
    rows = {"bidirectional": True, "lengths": True, "resets": True}
    accuracy.check(
        Case("float64", 300 // batch + 6, batch, 3, 9, **rows, **options), "cpu", seeds=1
    )


@pytest.mark.parametrize("mode", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("batch", [2, 7, 32, 33])
def test_single_steps_read_the_weights_in_place(instruction_set, poisoned_memory, mode, batch):
    accuracy.check(Case(mode, 1, batch, input=48, hidden=37, proj=16), "cpu")
    accuracy.check(Case(mode, 1, batch, input=35, hidden=32, gru=True), "cpu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_survives_the_kernels(instruction_set, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, -1, 16)
    x, lengths = (
        torch.zeros(1, values.shape[1], 1, dtype=dtype),
        torch.zeros(values.shape[1], dtype=torch.int64),
    )
    _, (h, _) = FusedLSTM(1, 16, dtype=dtype)(x, (values, values), lengths)
    torch.testing.assert_close(h, values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations_are_relatively_accurate(device, dtype):
    """With i and o held open, c is tanh(x); with g held at 1, it is sigmoid(x)."""
    x = torch.logspace(-20, 1.3, 500, dtype=dtype, device=device)
    x = torch.cat([x, -x])[:, None]
    cell = FusedLSTMCell(1, 1, device=device, dtype=dtype).requires_grad_(False)
    cell.bias_hh.zero_()
    for gate, function in (2, torch.tanh), (0, torch.sigmoid):
        cell.weight_ih.zero_()[gate] = 1
        cell.bias_ih.fill_(100)[gate] = 0
        error = (cell(x)[1] / function(x.double()) - 1).abs() / torch.finfo(dtype).eps
        # An exponential magnifies the rounding of its argument.
        assert (error <= 4 + x.abs()).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rows_bits_do_not_depend_on_its_batch(instruction_set, set_threads, dtype):
    lstm, x = FusedLSTM(30, 300, proj_size=50, dtype=dtype), torch.randn(9, 23, 30, dtype=dtype)
    set_threads(1)
    alone = lstm(x[:, 7:8])[0]
    set_threads(3)
    assert torch.equal(lstm(x)[0][:, 7:8], alone)


def test_a_rows_bits_are_the_same_in_single_steps_of_up_to_32_rows(instruction_set):
    cell, x = FusedLSTMCell(30, 70), torch.randn(32, 30)
    assert torch.equal(cell(x)[0][7:8], cell(x[7:8])[0])


def test_the_callers_floating_point_mode_is_restored():
    FusedLSTM(3, 4)(torch.randn(2, 1, 3))
    assert torch.tensor(1e-30) * 1e-10 > 0


OUT_OF_MEMORY = """
import resource, torch, lstm_ext
torch.set_num_threads(1)
lstm, x = lstm_ext.FusedLSTM(4096, 2048).requires_grad_(False), torch.randn(40, 1, 4096)
limits = resource.getrlimit(resource.RLIMIT_AS)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (80 << 20), limits[1]))
try:
    lstm(x)
except MemoryError:
    resource.setrlimit(resource.RLIMIT_AS, limits)
    print(torch.allclose(lstm(x)[0], lstm.stock(x)[0], atol=1e-5))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_running_out_of_memory_raises_and_the_next_call_works():
    result = subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], capture_output=True, text=True)
    assert result.stdout == "True\n", result.stderr


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("infinity", [torch.inf, -torch.inf])
@torch.no_grad()
def test_an_infinite_input_saturates_int8_gates(instruction_set, kind, infinity):
    layer, x = kind(21, 19), torch.randn(3, 4, 21)
    layer.weight_ih_l0[:, 5] = torch.randn(len(layer.weight_ih_l0)).sign() / 8
    x[1, 2, 5] = infinity
    torch.testing.assert_close(freeze(layer, int8=True)(x), layer(x), atol=0.02, rtol=0)


@pytest.fixture
def set_rnn_precision():
    def set_to(precision):
        torch.backends.mkldnn.rnn.fp32_precision = precision

    yield set_to
    set_to("none")


LARGE = {"input_size": 256, "hidden_size": 256}


@pytest.mark.parametrize(
    ("has_amx", "dtype", "precision", "batch", "options", "expected"),
    [
        (True, torch.bfloat16, "none", 32, LARGE, True),
        (False, torch.bfloat16, "none", 32, LARGE, False),
        (True, torch.bfloat16, "none", 1, LARGE, False),
        (True, torch.bfloat16, "none", 32, {"input_size": 16, "hidden_size": 16}, False),
        (True, torch.bfloat16, "none", 32, LARGE | {"kind": GRU}, False),
        (True, torch.bfloat16, "none", 256, LARGE | {"kind": GRU}, True),
        (True, torch.float32, "none", 32, LARGE, False),
        (True, torch.float32, "bf16", 32, LARGE, True),
        (False, torch.float32, "bf16", 32, LARGE, False),
        (True, torch.float64, "bf16", 32, LARGE, False),
    ],
)
def test_what_is_left_to_amx(
    monkeypatch, set_rnn_precision, has_amx, dtype, precision, batch, options, expected
):
    monkeypatch.setattr(cpu, "has_amx", has_amx)
    set_rnn_precision(precision)
    call = Call(Config(**options), dtype, torch.device("cpu"), 10, batch, 10 * batch)
    assert cpu.yields_to_torch(call) == expected
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not cpu.yields_to_torch(call)


@torch.no_grad()
def test_frozen_directions_that_share_one_matrix_keep_their_own_others():
    lstm, x = torch.nn.LSTM(5, 7, bidirectional=True), torch.randn(4, 2, 5)
    lstm.weight_hh_l0_reverse = lstm.weight_hh_l0
    torch.testing.assert_close(freeze(lstm)(x), lstm(x))
