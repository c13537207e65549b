"""What only a GPU can show of the generated kernels."""

import pytest
import torch

import lstm_ext
from tests.conftest import needs_gpu
from tests.scan.cells import results
from tests.scan.checks import fused
from tests.scan.cuda.cells import CELLS
from tests.scan.cuda.checks import assert_accurate, forcing, row_options

pytestmark = needs_gpu


@pytest.mark.parametrize("mode", ["float32", "tf32", "bfloat16"])
@pytest.mark.parametrize("hidden", [128, 512, 1024])
@pytest.mark.parametrize("name", ["lstm", "torch_gru", "indrnn", "mgu", "normalized_gru"])
def test_real_sizes(name, hidden, mode):
    assert_accurate(CELLS[name](40, 33, 64, hidden), "cuda", mode, **row_options(40, 33))


@pytest.mark.parametrize("family", ["block", "cluster", "grid", "stepwise"])
def test_every_family_repeats_its_bits(family):
    """.ci/gpu also runs this under compute-sanitizer."""
    sample = CELLS["decaying_gru"](12, 19, 8, 96).to("cuda", torch.float32)
    options = {name: tensor.cuda() for name, tensor in row_options(12, 19).items()}
    with forcing(family):
        first, *later = (results(lstm_ext.scan, sample, **options) for _ in range(5))
    for found in later:
        torch.testing.assert_close(found, first, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["lstm", "indrnn", "mgu", "FusedRNN"])
def test_a_training_step_as_a_cuda_graph(name):
    if name == "FusedRNN":
        cell, x = lstm_ext.FusedRNN(8, 96).cuda(), torch.randn(20, 9, 8, device="cuda")
    else:
        cell, x, state = CELLS[name](20, 9, 8, 96).to("cuda", torch.float32)

    def step():
        y = cell(x)[0] if name == "FusedRNN" else lstm_ext.scan(cell, x, state)[0]
        return y.detach(), *torch.autograd.grad(y.square().sum(), list(cell.parameters()))

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side), fused():
        step()
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    for _ in range(3):
        x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(captured, step())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    assert_accurate(CELLS["lstm"](5, 3, 8, 32), "cuda:1", "float32")
