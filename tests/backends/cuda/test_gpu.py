"""What a GPU must show. The emulator runs all but streams, graphs and sharing the GPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import lstm_ext
from lstm_ext import FusedLSTM
from lstm_ext.backends.cuda import backend, calls, planner
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.check.accuracy import MODES
from tests import accuracy
from tests.cases import Case, Sample
from tests.conftest import HAS_GPU, needs_gpu
from tests.helpers import loss_of, tensors_in

HIDDEN = {"block": 64, "cluster": 256, "grid": 640, "cell": 256}
OPTIONS = {
    "plain": {},
    "packed": {"packed": True, "proj": 11},
    "options": {
        **dict.fromkeys(("lengths", "resets", "peephole", "save_memory"), True),
        "recurrent_dropout": 0.3,
    },
    "gru": {"gru": True, "batch_first": True},
    "states": {"every_step": True, "lengths": True},
}
EVERY_FAMILY = [*product([*HIDDEN, "cell+cublas"], OPTIONS, ["tf32", "float32", "bfloat16"])]
SLOW_IF_EMULATED = [] if HAS_GPU else [pytest.mark.slow]


def slow_if_emulated(test):
    return test if HAS_GPU else pytest.mark.slow(test)


@pytest.fixture(params=HIDDEN)
def step(request, cuda, force_family):
    """A training step on one kernel family. It returns all its results as one vector."""
    force_family(request.param)
    hidden, steps, batch = (HIDDEN[request.param], 20, 37) if HAS_GPU else (24, 5, 9)
    lstm = FusedLSTM(32, hidden, bidirectional=True, device=cuda)

    def run(x=None):
        outputs = tensors_in(lstm(run.x if x is None else x))
        gradients = torch.autograd.grad(loss_of(outputs), list(lstm.parameters()))
        return torch.cat([t.detach().flatten() for t in (*outputs, *gradients)])

    run.x = torch.randn(steps, batch, 32, device=cuda)
    return run


def case_for(options, mode):
    return Case(mode, batch=19, hidden=44, bidirectional=True, **OPTIONS[options])


def best_of(family, plans):
    """A projection's backward pass has no kernel with a GEMM of its own."""
    if family == "cell" and plans[0].problem.projected and plans[0].problem.backward:
        family = "cell+cublas"
    return next(plan for plan in plans if plan.family == family)


@pytest.mark.parametrize(
    ("family", "options", "mode"),
    [
        pytest.param(*row, marks=SLOW_IF_EMULATED if index % 11 != 4 else [])
        for index, row in enumerate(EVERY_FAMILY)
    ],
)
def test_every_family_with_every_option(cuda, force_family, force_plan, family, options, mode):
    """Small, and with fresh memory left unwritten, for compute-sanitizer."""
    force_family(family)  # which skips on a GPU that lacks it
    force_plan(partial(best_of, family))
    accuracy.check(case_for(options, mode), cuda)


def test_each_of_those_has_its_plans():
    for (family, options, mode), backward in product(EVERY_FAMILY, (False, True)):
        case = case_for(options, mode)
        facts = mode == "float32", False, case.packed, case.lengths, case.resets, case.every_step
        (problem,) = calls.problems(case.module().fused_config(), MODES[mode], backward, *facts)
        assert best_of(family, [plan for plan, _ in planner.ranked(problem, 19, GPUS["H100"])])


@slow_if_emulated
@pytest.mark.parametrize("mode", ["tf32", "bfloat16"])
@pytest.mark.parametrize("family", ["wide", "projected", "normalized"])
def test_every_family_that_serves_only_some_layers(cuda, force_family, family, mode):
    force_family(family)
    sizes = {
        "wide": {"hidden": 512, "batch": 64},
        "projected": {"hidden": 200, "proj": 40, "batch": 19},
        "normalized": {"layer_norm": True, "batch": 19},
    }[family]
    accuracy.check(Case(mode, steps=4, bidirectional=True, lengths=True, **sizes), cuda)


@pytest.mark.parametrize("mode", ["tf32", "float32", "float16", "float64"])
@pytest.mark.parametrize("call_bytes", [0, backend.CALL_BYTES])
@pytest.mark.parametrize(
    "options", [{}, {"save_memory": True}, {"gru": True, "lengths": True}], ids=str
)
@slow_if_emulated
def test_real_cublas_on_padded_and_shared_operands(cuda, mode, call_bytes, options, monkeypatch):
    settings = {"OWN_GEMM_CYCLES": 0, "CALL_BYTES": call_bytes, "CHUNK_BYTES": 1}
    for name, value in settings.items():
        monkeypatch.setattr(backend, name, value)
    monkeypatch.setattr(backend.open_device(0), "targets", {})
    sizes = {"steps": 12, "batch": 70, "input": 235, "hidden": 77, "layers": 2}
    accuracy.check(Case(mode, bidirectional=True, **sizes, **options), cuda)


@slow_if_emulated
def test_one_batched_gemm_for_both_directions_wherever_their_weights_lie(cuda, force_family):
    force_family("cell+cublas")
    lstm = FusedLSTM(32, 1024, bidirectional=True, device=cuda, dtype=torch.float16)
    x = torch.randn(9, 64, 32, device=cuda, dtype=torch.float16, requires_grad=True)
    own = lstm.weight_hh_l0, lstm.weight_hh_l0_reverse
    room = torch.empty(2**31 + own[0].numel(), device=cuda, dtype=torch.float16)
    ends = room[: own[0].numel()], room[2**31 :]
    results = []
    for places in ends, ends[::-1]:
        values = [weight.detach().clone() for weight in own]
        for weight, place, value in zip(own, places, values, strict=True):
            weight.data = place.view_as(value).copy_(value)
        y = lstm(x)[0]
        results.append(torch.cat([y.flatten(), torch.autograd.grad(y.sum(), x)[0].flatten()]))
    assert torch.equal(*results)
    expected = torch.nn.LSTM.forward(lstm.float(), x.float())[0]
    torch.testing.assert_close(y.float(), expected, atol=3e-3, rtol=0)


def test_identical_bits_from_two_threads(step):
    expected = step()
    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(result, expected) for result in pool.map(step, [None] * 4))


def keep_busy(stream, gemms):
    with torch.cuda.stream(stream):
        matrix = torch.randn(2048, 2048, device="cuda")
        for _ in range(gemms):
            matrix @ matrix


@pytest.mark.parametrize("repeats", [100, pytest.param(10_000, marks=pytest.mark.slow)])
@needs_gpu
def test_identical_bits_beside_a_busy_stream(step, repeats):
    expected, other = step(), torch.cuda.Stream()
    differs = torch.zeros((), dtype=torch.bool, device="cuda")
    for _ in range(repeats):
        keep_busy(other, 1)
        differs |= (step() != expected).any()
    assert not differs


@needs_gpu
def test_beside_a_long_kernel(step):
    expected = step()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**9)
    assert torch.equal(step(), expected)


@needs_gpu
def test_two_streams_at_once(step):
    expected = step()
    torch.cuda.synchronize()

    def on_own_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(result, expected) for result in [step() for _ in range(50)])

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(on_own_stream, range(2)))


REPEAT = """
import torch, lstm_ext
for hidden in 256, 1024:
    lstm = lstm_ext.FusedLSTM(32, hidden).cuda()
    x = torch.randn(200, 16, 32).cuda().requires_grad_()
    results = [torch.autograd.grad(lstm(x)[0].sum(), x)[0] for _ in range(500)]
    assert all(torch.equal(result, results[0]) for result in results)
"""


@needs_gpu
def test_two_processes_at_once():
    processes = [subprocess.Popen([sys.executable, "-c", REPEAT]) for _ in range(2)]
    assert [process.wait(300) for process in processes] == [0, 0]


@pytest.mark.parametrize("packed", [False, True])
@needs_gpu
def test_a_whole_step_as_a_cuda_graph(step, packed):
    x = pack_sequence([step.x[: 20 - row // 2, row] for row in range(37)]) if packed else step.x
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step(x)
    with torch.cuda.graph(graph, stream=side):
        result = step(x)
    for _ in range(3):
        tensors_in(x)[0].normal_()
        graph.replay()
        assert torch.equal(result, step(x))


FIRST_CALL_IN_CAPTURE = """
import torch, lstm_ext
lstm, x = lstm_ext.FusedLSTM(8, 72).cuda(), torch.randn(5, 3, 8).cuda()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = lstm(x)[0]
graph.replay()
assert torch.equal(y, lstm(x)[0])
"""


@needs_gpu
def test_a_first_call_inside_capture_works_or_says_what_to_do():
    result = subprocess.run(
        [sys.executable, "-c", FIRST_CALL_IN_CAPTURE], capture_output=True, text=True
    )
    assert result.returncode == 0 or "before capturing it" in result.stderr, result.stderr


@needs_gpu
def test_a_frozen_layer_first_called_in_a_graph_then_on_other_streams():
    """Its store holds the joined W_ih of both directions, and the folded projections."""
    lstm = FusedLSTM(200, 256, bidirectional=True, proj_size=128).cuda().requires_grad_(False)
    x = torch.randn(9, 5, 200).cuda()
    expected, frozen, graph = lstm(x)[0], lstm_ext.freeze(lstm), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [frozen(x)[0]]
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8 * (len(results) == 1))  # the packing waits behind it
            results.append(frozen(x)[0])
    graph.replay()
    torch.cuda.synchronize()
    for result in results:
        torch.testing.assert_close(result, expected, atol=1e-3, rtol=0)


IN_A_GREEN_CONTEXT = """
import torch, lstm_ext
from lstm_ext.backends.cuda import backend
from torch.cuda.green_contexts import GreenContext
x = torch.randn(20, 16, 32).cuda().requires_grad_()
layers = [lstm_ext.FusedLSTM(32, hidden).cuda() for hidden in (256, 1024)]
run = lambda: [torch.autograd.grad(lstm(x)[0].sum(), x)[0] for lstm in layers]
expected = run()
context = GreenContext.create(num_sms=16, device_id=0)
context.set_context()
assert backend.properties(0, "float32").sm_count == 16
with torch.autograd.set_multithreading_enabled(False):  # autograd's thread has another context
    found = run()
context.pop_context()
torch.testing.assert_close([*found, *run()], 2 * expected, atol=5e-3, rtol=5e-3)
"""


@needs_gpu
def test_in_a_green_context():
    if not pytest.importorskip("torch.cuda.green_contexts").SUPPORTED:
        pytest.skip("this torch has no green contexts")
    subprocess.run([sys.executable, "-c", IN_A_GREEN_CONTEXT], check=True, timeout=300)


@needs_gpu
def test_sorted_indices_that_are_no_permutation_are_a_device_side_assertion():
    code = (
        "import torch, lstm_ext; order = torch.tensor([0, 0]).cuda();"
        "data, sizes = torch.zeros(3, 2).cuda(), torch.tensor([2, 1]);"
        "x = torch.nn.utils.rnn.PackedSequence(data, sizes, order);"
        "lstm_ext.FusedLSTM(2, 4).cuda()(x)[0].data.cpu()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode and "permutation" in result.stderr


@needs_gpu
def test_lengths_and_resets_never_wait_for_the_gpu():
    lstm, x = FusedLSTM(8, 32).cuda(), torch.randn(5, 3, 8, device="cuda")
    lengths, resets = torch.tensor([5, 0, 2], device="cuda"), x[..., 0] > 1
    expected = lstm(x, None, lengths.cpu(), resets)[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = lstm(x, None, lengths, resets)[0]
        y.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(y, expected)


@needs_gpu
def test_a_length_out_of_range_is_a_device_side_assertion():
    call = "FusedLSTM(2, 4).cuda()(zeros(3, 1, 2).cuda(), None, tensor([4]).cuda())[0].cpu()"
    code = f"from torch import tensor, zeros; from lstm_ext import FusedLSTM; {call}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode and "assert" in result.stderr.lower()


@needs_gpu
def test_out_of_memory_is_torchs_error_and_the_next_call_works():
    lstm, x = (
        FusedLSTM(200, 256).cuda().requires_grad_(False),
        torch.randn(4, 3, 200, device="cuda"),
    )
    expected = lstm(x)[0]
    # The input and the output fit, but not the workspace.
    lines = torch.cuda.mem_get_info()[0] // (4 * 1000)
    with pytest.raises(torch.OutOfMemoryError):
        lstm(torch.zeros(lines // 1000, 1000, 200, device="cuda"))
    torch.cuda.empty_cache()
    assert torch.equal(lstm(x)[0], expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    accuracy.check(Case("tf32", hidden=128), "cuda:1")


@pytest.mark.parametrize("mode", ["tf32", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("hidden", [128, 512, 1024])
@needs_gpu
def test_error_beside_cudnns(mode, hidden):
    """Run with -s to see the figures."""
    case = Case(mode, steps=64, batch=16, input=hidden, hidden=hidden)
    accuracy.check(case, "cuda", seeds=1)
    sample = Sample(case, 0)
    truth, fused = [sample.reference("cuda")], sample.module.cuda()
    with accuracy.precision(mode):
        ours = accuracy.errors([sample.fused("cuda")], truth)
        fused.forward = lambda x, hx, *_: torch.nn.LSTM.forward(fused, x, hx)
        theirs = accuracy.errors([sample.fused("cuda")], truth)
    for name in "y", "dx", "dweight_hh_l0":
        print(f"{mode} H={hidden} {name}: ours {ours[name]:.1e}, cuDNN {theirs[name]:.1e}")
