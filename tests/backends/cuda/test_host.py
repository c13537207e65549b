"""The CUDA host on the emulator: how it lays out GEMMs, and what it asks of the driver."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import lstm_ext
from benchmarks.host import __main__ as benchmark
from lstm_ext import FusedGRUCell, FusedLSTM, FusedLSTMCell
from lstm_ext.backends.cuda import backend, calls, planner
from lstm_ext.backends.cuda.gpus import GPUS
from tests import accuracy, emulator
from tests.cases import Case
from tests.helpers import loss_of, tensors_in

pytestmark = pytest.mark.usefixtures("poisoned_memory")

LAYOUTS = {
    "own gemms": {},
    "shared gemms": {"OWN_GEMM_CYCLES": 0},
    "a shared GEMM for each direction": {"OWN_GEMM_CYCLES": 0, "CALL_BYTES": 1},
}


@pytest.fixture
def h100(monkeypatch):
    return emulator.install(monkeypatch, GPUS["H100"])


@pytest.fixture
def use(monkeypatch, h100):
    def use(**settings):
        for name, value in settings.items():
            monkeypatch.setattr(backend, name, value)
        h100.forget_choices()

    return use


@contextmanager
def counting(*names):
    counters = [getattr(emulator.runtime(), f"count_{name}") for name in names]
    counts = [-counter() for counter in counters]
    yield counts
    counts[:] = [before + counter() for before, counter in zip(counts, counters, strict=True)]


def gradients(module, x, *arguments, **options):
    outputs = tensors_in(module(x, *arguments))
    return torch.autograd.grad(loss_of(outputs), [x, *module.parameters()], **options)


@pytest.mark.parametrize(
    "case",
    [
        Case("tf32", batch=23, hidden=21, layers=2, bidirectional=True, batch_first=True),
        Case("float16", batch=23, hidden=22, gru=True, bidirectional=True, lengths=True),
        Case("tf32", batch=40, hidden=21, proj=10, bidirectional=True, packed=True),
        Case("tf32", batch=23, hidden=21, proj=10, reverse=True),
        Case("bfloat16", batch=130, hidden=22, bidirectional=True, save_memory=True),
        Case("tf32", batch=130, hidden=21, save_memory=True, gru=True, lengths=True),
        Case("tf32", batch=130, hidden=21, save_memory=True, proj=10),
        # Copying so wide an x would cost more than a second GEMM.
        Case("tf32", batch=23, input=200, hidden=21, layers=2, bidirectional=True, lengths=True),
    ],
    ids=str,
)
def test_every_layout_of_the_gemms(case, use):
    for settings in LAYOUTS.values():
        use(CHUNK_BYTES=1, **settings)
        accuracy.check(case, "cpu", seeds=1)


@pytest.mark.parametrize("frozen", ["weight_ih", "weight_hh", "weight", "bias", "x"])
def test_the_gradients_that_remain_when_some_are_not_wanted(frozen, use):
    lstm = FusedLSTM(7, 21, 2, bidirectional=True)
    leaves = {"x": torch.randn(6, 23, 7, requires_grad=True), **dict(lstm.named_parameters())}
    with accuracy.precision("float32"):
        expected = dict(zip(leaves, gradients(lstm, leaves["x"]), strict=True))
        wanted = {
            name: leaf
            for name, leaf in leaves.items()
            if leaf.requires_grad_(not name.startswith(frozen)).requires_grad
        }
        for settings in LAYOUTS.values():
            use(**settings)
            found = torch.autograd.grad(loss_of(tensors_in(lstm(leaves["x"]))), [*wanted.values()])
            torch.testing.assert_close(
                found, [expected[name] for name in wanted], atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("call_bytes", [0, 1 << 20])
@pytest.mark.parametrize("save_memory", [False, True])
def test_cublas_sees_only_aligned_operands(use, call_bytes, save_memory):
    use(OWN_GEMM_CYCLES=0, CALL_BYTES=call_bytes)
    lstm = FusedLSTM(235, 22, dtype=torch.float16, save_memory=save_memory)
    with counting("gemms", "unaligned_gemms") as counts:
        gradients(lstm, torch.randn(6, 23, 235, dtype=torch.float16, requires_grad=True))
    assert counts[0] >= 3
    assert counts[1] == 0


def test_overwriting_the_gates_changes_no_bit(h100):
    lstm, x = FusedLSTM(7, 21, 2, bidirectional=True), torch.randn(6, 23, 7, requires_grad=True)
    loss = lstm(x)[0].square().sum()
    runs = [torch.autograd.grad(loss, x, retain_graph=kept)[0] for kept in (True, True, False)]
    assert all(torch.equal(run, runs[0]) for run in runs)


def test_dropout_between_layers_is_the_cpus(monkeypatch):
    lstm, x = FusedLSTM(7, 21, 3, dropout=0.4), torch.randn(6, 23, 7, requires_grad=True)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        with accuracy.precision("float32"):
            results.append(gradients(lstm, x))
        emulator.install(monkeypatch, GPUS["H100"])
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [FusedLSTMCell, FusedGRUCell])
def test_a_cell_takes_one_launch_forward_and_two_backward(kind, h100):
    cell, x, h = kind(40, 40), *(torch.randn(3, 40, requires_grad=True) for _ in range(2))
    with counting("launches", "gemms") as forward:
        outputs = tensors_in(cell(x, (h, h) if kind is FusedLSTMCell else h))
    with counting("launches", "gemms") as backward:
        outputs[0].backward(torch.ones_like(h))
    assert (forward, backward) == ([1, 0], [2, 0])


@pytest.mark.parametrize(
    ("sizes", "both_ways", "shape", "expected"),
    [
        ((64, 64, 3), False, (1, 4, 64), [3, 0]),
        ((200, 64), True, (200, 4, 200), [2, 1]),  # all preparation, the recurrence; one GEMM
    ],
)
def test_forward_calls(sizes, both_ways, shape, expected, use):
    use(OWN_GEMM_CYCLES=0)
    lstm = FusedLSTM(*sizes, bidirectional=both_ways)
    with counting("launches", "gemms") as counts:
        lstm(torch.randn(shape))
    assert counts == expected


def test_a_step_of_both_directions_is_one_gemm_and_one_launch(use):
    def stepwise(*arguments):
        return next(p for p, _ in planner.ranked(*arguments) if p.family == "cell+cublas")

    use(OWN_GEMM_CYCLES=0)
    lstm, totals = FusedLSTM(7, 21, bidirectional=True), []
    for steps in 8, 9:
        with backend.open_device(0).choosing(stepwise), counting("launches", "gemms") as counts:
            gradients(lstm, torch.randn(steps, 3, 7, requires_grad=True))
        totals.append(counts)
    assert [longer - shorter for shorter, longer in zip(*totals, strict=True)] == [2, 2]


def test_a_pass_allocates_its_scratch_once(use, monkeypatch):
    use(OWN_GEMM_CYCLES=0)
    lstm, allocate, sizes = FusedLSTM(7, 21, 3, bidirectional=True), torch.Tensor.new_empty, []
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a: sizes.append(a) or allocate(*a))
    with torch.no_grad():
        lstm(torch.randn(6, 23, 7))
    assert len(sizes) == 1  # results on the CPU come from another function


@pytest.mark.sampled(0)
def test_calls_and_memory_on_the_workloads():
    found = benchmark.measure(["workloads", "options"])
    assert sum(count for count, _, _ in found["workloads"].values()) <= 342
    peaks = {name: megabytes for name, (_, _, megabytes) in found["options"].items()}
    assert max(peaks["lengths"], peaks["resets"]) < 1.01 * peaks["plain"]


def test_a_frozen_layer_packs_once_but_not_while_a_graph_is_captured(use):
    use(OWN_GEMM_CYCLES=0)
    lstm, x = FusedLSTM(7, 21, bidirectional=True, proj_size=10), torch.randn(6, 3, 7)
    frozen, runs = lstm_ext.freeze(lstm), []
    for capturing in True, True, False, False, True:
        emulator.runtime().emulate_capture(capturing)
        with torch.no_grad(), counting("launches", "gemms", "waits") as counts:
            y = frozen(x)[0]
        assert torch.equal(y, lstm(x)[0])
        runs.append(counts)
    assert runs[0] == runs[1]
    assert runs[2][2] > 0
    # The recurrence and h_n; the input GEMM and a projection for each direction.
    assert runs[3] == runs[4] == [2, 3, 0]


@pytest.mark.parametrize("tied", ["weight_hh", "weight_ih"])
def test_a_frozen_layer_with_one_weight_tied(tied, use):
    """W_hh with the other direction's, under separate W_hr; W_ih with the next layer's."""
    use(OWN_GEMM_CYCLES=0)
    lstm, x = FusedLSTM(20, 21, 2, bidirectional=True, proj_size=10), torch.randn(6, 3, 20)
    other = "l0_reverse" if tied == "weight_hh" else "l1"
    setattr(lstm, f"{tied}_{other}", getattr(lstm, f"{tied}_l0"))
    with torch.no_grad():
        assert torch.equal(lstm_ext.freeze(lstm)(x)[0], lstm(x)[0])


def test_a_frozen_layer_folds_its_projection_once_for_each_precision(use):
    use(OWN_GEMM_CYCLES=0)
    lstm, x = FusedLSTM(7, 21, proj_size=10), torch.randn(6, 3, 7)
    frozen = lstm_ext.freeze(lstm)
    for mode in "tf32", "float32":
        with torch.no_grad(), accuracy.precision(mode):
            assert torch.equal(frozen(x)[0], lstm(x)[0])


def test_sorted_indices_that_are_no_permutation_stop_the_device(h100):
    lstm = FusedLSTM(7, 21)
    packed = pack_sequence([torch.randn(n, 7) for n in (2, 5, 3)], enforce_sorted=False)
    run = backend.run

    def spoil(*arguments):  # the checks in Python can read a CPU's table, but not a GPU's
        packed.sorted_indices[0] = packed.sorted_indices[1]
        return run(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="permutation"):
        patch.setattr(backend, "run", spoil)
        lstm(packed)


def test_a_green_context_gets_plans_of_its_own(h100):
    case = Case("bfloat16", steps=2, batch=3, hidden=640)
    lstm, x = case.module().bfloat16(), torch.randn(2, 3, 7, dtype=torch.bfloat16)
    with torch.no_grad():
        expected = lstm(x)[0]
        emulator.runtime().emulate_green_context(16)
        torch.testing.assert_close(lstm(x)[0], expected, atol=4e-3, rtol=0)
        emulator.runtime().emulate_capture(True)  # the stream may then not be asked for its context
        torch.testing.assert_close(lstm(x)[0], expected, atol=4e-3, rtol=0)
    gpu = h100.gpu("bfloat16")
    assert (gpu.sm_count, gpu.clusters) == (16, (8, 5, 4, 3, 2, 2, 2))


def test_bfloat16_on_sm_75_never_asks_cublas(monkeypatch):
    emulator.install(monkeypatch, GPUS["T4"])
    monkeypatch.setattr(backend, "OWN_GEMM_CYCLES", 0)
    with counting("gemms") as counts:
        accuracy.check(Case("bfloat16", hidden=40, proj=9), "cpu", seeds=1)
    assert counts == [0]


@pytest.mark.parametrize(
    ("cudnn", "matmul", "override", "exact"),
    [
        (True, "ieee", None, False),
        (False, "ieee", None, True),
        (False, "tf32", None, False),
        (True, "tf32", "0", True),
        (True, "ieee", "1", False),
    ],
)
def test_float32_is_true_wherever_stocks_is(cudnn, matmul, override, exact, h100, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", cudnn)
    monkeypatch.setattr(calls, "_tf32_is_overridden", calls._tf32_is_overridden.__wrapped__)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override or "")
    lstm, x = FusedLSTM(7, 21), torch.randn(6, 23, 7)
    with accuracy.precision("tf32"), torch.no_grad():
        torch.backends.cuda.matmul.fp32_precision = matmul
        error = lstm(x)[0] - torch.nn.LSTM.forward(lstm.double(), x.double())[0]
    assert (error.abs().max() < 2e-6) == exact
