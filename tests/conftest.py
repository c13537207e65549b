import os

import pytest
import torch

from lstm_ext import _native
from lstm_ext.backends import cpu
from lstm_ext.backends.cuda import backend, planner
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.engines import stack
from tests import emulator

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


# Workers that each spin on every core slow one another several times over.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # for their subprocesses
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="how many random cases to run on each device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_remembered_routes():
    """Tests change what routing and validation would find."""
    stack.repeated.clear()


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Results and workspaces start as NaN, so that nothing unwritten can pass."""
    allocate = torch.Tensor.new_empty
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda *a, **k: allocate(*a, **k).fill_(torch.nan)
    )


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_set", request.param)


@pytest.fixture
def cuda(monkeypatch):
    """The device on which tensors reach the CUDA kernels: a GPU, or else the emulator."""
    if HAS_GPU:
        return "cuda"
    emulator.install(monkeypatch, GPUS["H100"])
    return "cpu"


@pytest.fixture(params=["cpu kernels", "cuda kernels"])
def device(request):
    return "cpu" if request.param == "cpu kernels" else request.getfixturevalue("cuda")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def real_device(request):
    return request.param


@pytest.fixture
def force_plan(monkeypatch, cuda):
    """Make the planner pick, from its legal candidates, with a function of the list."""

    def force(pick):
        def choose(problem, batch, gpu):
            return pick([plan for plan, _ in planner.ranked(problem, batch, gpu)])

        monkeypatch.setattr(planner, "choose", choose)
        backend.open_device(0).forget_choices()

    yield force
    backend.open_device(0).forget_choices()


@pytest.fixture
def force_family(force_plan):
    def force(family):
        def pick(plans):
            members = [plan for plan in plans if plan.family == family]
            return members[0] if members else pytest.skip(f"this GPU has no {family} plan here")

        force_plan(pick)

    return force
