"""The benchmarks. Each records its place in the report in `extra_info`."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks import calls, memory
from benchmarks.workloads import DEVICE, GROUPS, Workload
from lstm_ext.backends.cuda import backend, planner
from lstm_ext.backends.cuda.plan import Gpu, Plan, Problem

pytestmark = pytest.mark.filterwarnings("ignore")
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
THREADS = torch.get_num_threads()
PLANS_TO_TRY = 8

CONTENDERS: dict[str, Callable[[Workload], calls.Call]] = {
    "nn.LSTM": calls.stock,
    "FusedLSTM": calls.fused,
    "plain call": lambda w: calls.fused(replace(w, extra="")),
    "ONNX Runtime": calls.onnx_runtime,
}


def comparisons() -> Iterator[Any]:
    for group, workloads in GROUPS.items():
        settings = ["eager", "graph"] if DEVICE == "cuda" else [f"{THREADS} threads", "1 thread"]
        for setting in settings if group == "workloads" else settings[:1]:
            for w in workloads():
                names = ["nn.LSTM", "FusedLSTM"] + ["plain call"] * (group == "options")
                names += ["ONNX Runtime"] * (DEVICE == "cpu" and w.mode == "infer" and w.batch == 1)
                for name in names:
                    yield pytest.param(
                        group, setting, w, name, id=f"{group}-{setting}-{w.name}-{name}"
                    )


def measure(benchmark: Any, call: calls.Call, **place: Any) -> None:
    def finished_call() -> None:
        call()
        torch.cuda.synchronize()

    timed = finished_call if DEVICE == "cuda" else call
    for _ in range(3):  # compiles, and lets the allocator settle
        timed()
    benchmark.extra_info.update(place)
    benchmark(timed)


@pytest.fixture(autouse=True)
def torch_settings(request: pytest.FixtureRequest) -> Iterator[None]:
    """Stock inference is slower with gradients on, even where no tensor needs one."""
    torch.set_num_threads(THREADS)
    w = request.node.callspec.params.get("w")
    with torch.set_grad_enabled(w is None or w.mode == "train"):
        yield


@pytest.mark.parametrize(("group", "setting", "w", "contender"), list(comparisons()))
def test_call(benchmark: Any, group: str, setting: str, w: Workload, contender: str) -> None:
    if setting == "1 thread":
        torch.set_num_threads(1)
    make = CONTENDERS[contender]
    call = calls.as_graph(lambda: make(w)) if setting == "graph" else make(w)
    table = f"{group}, {setting}"
    measure(benchmark, call, table=table, row=w.name, shape=w.shape(), contender=contender)
    benchmark.extra_info["loop"] = w.extra == "resets"
    benchmark.extra_info["flops"] = flops(w)
    benchmark.extra_info["dtype"] = w.dtype
    if setting != "graph":
        benchmark.extra_info["peak"] = memory.peak_bytes(call)


def flops(w: Workload) -> int:
    setup = calls.Setup(w)
    weights = sum(p.numel() for p in setup.module(torch.nn.LSTM).parameters() if p.dim() == 2)
    return 2 * weights * (setup.x.numel() // w.input) * (3 if w.mode == "train" else 1)


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_gemm_rate(benchmark: Any, dtype: str) -> None:
    a, matmul = (
        torch.randn(8192, 8192, device=DEVICE, dtype=getattr(torch, dtype)),
        torch.backends.cuda.matmul,
    )
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    measure(benchmark, lambda: a @ a, gemm=dtype, flops=2 * len(a) ** 3)
    matmul.fp32_precision = before


@needs_gpu
@pytest.mark.parametrize("rank", range(PLANS_TO_TRY))
@pytest.mark.parametrize("w", GROUPS["workloads"](), ids=lambda w: w.name)
def test_planners_choice(
    benchmark: Any, w: Workload, rank: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    """Rank 0 is the planner's choice. Then come the best of the other families, and runners-up."""
    chosen = set()

    def choose(problem: Problem, batch: int, gpu: Gpu) -> Plan:
        ranked = planner.ranked(problem, batch, gpu)
        leaders = [plan for plan, _ in planner.family_leaders(ranked)]
        order = leaders + [plan for plan, _ in ranked if plan not in leaders]
        chosen.add(plan := order[min(rank, len(order) - 1)])
        return plan

    monkeypatch.setattr(planner, "choose", choose)
    backend.open_device.cache_clear()
    call = calls.as_graph(lambda: calls.fused(w))
    measure(benchmark, call, plans_of=w.name, rank=rank, plans=sorted(map(str, chosen)))
    backend.open_device.cache_clear()


@needs_gpu
@pytest.mark.parametrize("hidden", [100, 400, 900])
def test_first_call(
    benchmark: Any, hidden: int, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    w = Workload("first", 20, 16, 50, hidden)
    calls.stock(w)()
    torch.mm(*torch.ones(2, 8, 8, device=DEVICE))  # starts cuBLAS
    monkeypatch.setenv("LSTM_EXT_CACHE", str(tmp_path))

    def first_training_call() -> None:
        backend.open_device.cache_clear()
        planner.candidates.cache_clear()
        calls.fused(w)()
        torch.cuda.synchronize()

    start = time.perf_counter()
    first_training_call()
    benchmark.extra_info.update(first_call=hidden, compiling=time.perf_counter() - start)
    benchmark.pedantic(first_training_call, rounds=3)
