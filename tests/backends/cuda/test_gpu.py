"""What only real hardware can show: streams, graphs, sharing the GPU and running out of it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from lstm_ext import FusedLSTM
from tests import accuracy
from tests.cases import Case, Sample
from tests.conftest import needs_gpu
from tests.helpers import loss_of, tensors_in

pytestmark = needs_gpu

HIDDEN = {"block": 64, "cluster": 256, "grid": 640, "cell": 256}


@pytest.fixture(params=HIDDEN)
def step(request, force_family):
    """A training step on one kernel family. It returns all its results as one vector."""
    force_family(request.param)
    lstm = FusedLSTM(32, HIDDEN[request.param], bidirectional=True, device="cuda")

    def run(x=None):
        outputs = tensors_in(lstm(run.x if x is None else x))
        gradients = torch.autograd.grad(loss_of(outputs), list(lstm.parameters()))
        return torch.cat([t.detach().flatten() for t in (*outputs, *gradients)])

    run.x = torch.randn(20, 37, 32, device="cuda")
    return run


@pytest.mark.parametrize("family", [*HIDDEN, "cell+cublas"])
@pytest.mark.parametrize("mode", ["tf32", "float32", "bfloat16"])
@pytest.mark.parametrize(
    "rows",
    [
        {},
        {"packed": True, "proj": 11},
        {
            "lengths": True,
            "resets": True,
            "peephole": True,
            "recurrent_dropout": 0.3,
            "save_memory": True,
        },
    ],
    ids=["plain", "packed", "options"],
)
def test_every_family_with_every_option(force_family, family, mode, rows):
    """Small, and with fresh memory left unwritten, for compute-sanitizer."""
    force_family(family)
    accuracy.check(Case(mode, batch=19, hidden=44, bidirectional=True, **rows), "cuda")


def keep_busy(stream, products):
    with torch.cuda.stream(stream):
        matrix = torch.randn(2048, 2048, device="cuda")
        for _ in range(products):
            matrix @ matrix


@pytest.mark.parametrize("repeats", [100, pytest.param(10_000, marks=pytest.mark.slow)])
def test_identical_bits_beside_a_busy_stream(step, repeats):
    expected, other = step(), torch.cuda.Stream()
    differs = torch.zeros((), dtype=torch.bool, device="cuda")
    for _ in range(repeats):
        keep_busy(other, 1)
        differs |= (step() != expected).any()
    assert not differs


def test_beside_a_long_kernel(step):
    expected = step()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**9)
    assert torch.equal(step(), expected)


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


def test_two_processes_at_once():
    processes = [subprocess.Popen([sys.executable, "-c", REPEAT]) for _ in range(2)]
    assert [process.wait(300) for process in processes] == [0, 0]


@pytest.mark.parametrize("packed", [False, True])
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


def test_a_first_call_inside_capture_works_or_says_what_to_do():
    result = subprocess.run(
        [sys.executable, "-c", FIRST_CALL_IN_CAPTURE], capture_output=True, text=True
    )
    assert result.returncode == 0 or "before capturing it" in result.stderr, result.stderr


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


def test_a_length_out_of_range_is_a_device_side_assertion():
    call = "FusedLSTM(2, 4).cuda()(zeros(3, 1, 2).cuda(), None, tensor([4]).cuda())[0].cpu()"
    code = f"from torch import tensor, zeros; from lstm_ext import FusedLSTM; {call}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode and "assert" in result.stderr.lower()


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
