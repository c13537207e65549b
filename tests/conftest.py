import gc
import os
import shutil
import sys
from contextlib import ExitStack

import pytest
import torch

from lstm_ext import _native
from lstm_ext.backends import cpu
from lstm_ext.backends.cuda import backend, planner
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.core import torch_private
from lstm_ext.engines import prepared
from tests import emulator, sampling

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

# A CUDA kernel that is set aside fails a test, in its subprocesses too.
os.environ["PYTHONWARNINGS"] = "error:lstm_ext has set aside"

# Workers that each spin on every core slow one another several times over.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # for their subprocesses
    torch.set_num_threads(1)


def pytest_addoption(parser, pluginmanager):
    pluginmanager.register(sampling)
    parser.addoption("--cases", type=int, help="how many random cases to run on each device")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch's import made


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_remembered_routes():
    """Tests change what routing and validation would find."""
    prepared._cache.clear()


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Dynamo makes sizes dynamic once it has seen them change, and recompiles only so often."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Results and workspaces start as NaN, so that nothing unwritten can pass."""

    def poisoning(allocate):
        return lambda *arguments, **options: allocate(*arguments, **options).fill_(torch.nan)

    for owner, name in (torch.Tensor, "new_empty"), (torch_private, "empty_on_cpu"):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_set", request.param)


@pytest.fixture
def cuda(monkeypatch):
    """The device on which tensors reach the CUDA kernels: a GPU, or else the emulator."""
    if HAS_GPU:
        return "cuda"
    if sys.platform != "linux" or not shutil.which(os.environ.get("CXX", "c++")):
        pytest.skip("the emulator needs Linux and a C++ compiler")
    emulator.install(monkeypatch, GPUS["H100"])
    return "cpu"


@pytest.fixture(params=["cpu kernels", "cuda kernels"])
def device(request):
    return "cpu" if request.param == "cpu kernels" else request.getfixturevalue("cuda")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def real_device(request):
    return request.param


@pytest.fixture
def force_plan(cuda):
    """Make the planner pick, from its legal candidates, with a function of the list."""

    def force(pick):
        def choose(problem, batch, gpu):
            return pick([plan for plan, _ in planner.ranked(problem, batch, gpu)])

        forced.enter_context(backend.open_device(0).choosing(choose))

    with ExitStack() as forced:
        yield force


@pytest.fixture
def force_family(force_plan):
    """Fails if the family has no plan, unless it needs a later GPU than this one."""

    def force(family):
        least = {"block": 80, "grid": 80, "projected": 80, "cluster": 90, "wide": 90}.get(family, 0)
        arch = backend.open_device(0).arch
        if arch < least or (family == "wide" and arch != least):
            pytest.skip(f"the {family} family needs sm_{least}")

        def pick(plans):
            members = [plan for plan in plans if plan.family == family]
            assert members, f"no {family} plan for {plans[0].problem}"
            return members[0]

        force_plan(pick)

    return force
