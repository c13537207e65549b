"""A row of a table: the contenders that do one job, and how pytest-benchmark times each of them."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from pytest_benchmark.fixture import BenchmarkFixture

import lstm_ext
from benchmarks import memory
from benchmarks.workloads import DEVICE, Call

THREADS = torch.get_num_threads()
USUAL = "eager" if DEVICE == "cuda" else f"{THREADS} thread{'s' * (THREADS > 1)}"
BOTH_SETTINGS = list(dict.fromkeys([USUAL, "graph" if DEVICE == "cuda" else "1 thread"]))
WARM_UP_CALLS = 3


@dataclass(eq=False)
class Row:
    group: str
    name: str
    shape: str
    contenders: Mapping[str, Callable[[], Call]]  # each builds the call that is timed
    trains: bool = False
    setting: str = USUAL  # one of BOTH_SETTINGS
    # A contender's speed-up is over the fastest of its peers.
    peers: Mapping[str, Sequence[str]] = field(default_factory=lambda: {"ours": ["stock"]})
    loop: bool = False  # stock code is a Python loop, so means and charts leave the row out
    enabled: str | None = None  # the contender that runs under lstm_ext.enable()
    cold: bool = False  # the first call alone is timed

    def _context(self, contender: str) -> AbstractContextManager[Any]:
        return lstm_ext.enable() if contender == self.enabled else nullcontext()

    def measure(self, contender: str, benchmark: BenchmarkFixture) -> None:
        benchmark.group = f"{self.group}, {self.setting}: {self.name} ({self.shape})"
        described = "group", "setting", "name", "shape", "loop", "peers"
        benchmark.extra_info |= {name: getattr(self, name) for name in described}
        benchmark.extra_info["contender"] = contender
        torch.set_num_threads(1 if self.setting == "1 thread" else THREADS)
        # Stock inference is slower with gradients on, even where no tensor needs one.
        with torch.set_grad_enabled(self.trains), self._context(contender):
            if self.cold:
                benchmark.pedantic(self.contenders[contender]())
                return
            built = _built(self)
            if contender not in built:
                built[contender] = self._warmed_up(contender)
            call, benchmark.extra_info["peak_bytes"] = built[contender]
            if DEVICE == "cpu" and torch.get_num_threads() > 1:
                time.sleep(0.04)  # the last contender's threads spin for a while
            call()  # pytest-benchmark sets the number of rounds by the next call's time
            benchmark(call)

    def _warmed_up(self, contender: str) -> tuple[Call, int | None]:
        """The contender's call, and the most memory that it adds."""
        build, graph = self.contenders[contender], self.setting == "graph"
        call = _as_graph(build) if graph else build()
        for _ in range(WARM_UP_CALLS):
            call()
        compared = contender in ("stock", "ours") and not (graph or self.enabled)
        peak = memory.peak_bytes(call) if compared else None

        def synchronized() -> None:
            call()
            torch.cuda.synchronize()

        return synchronized if DEVICE == "cuda" else call, peak


@lru_cache(maxsize=1)
def _built(row: Row) -> dict[str, tuple[Call, int | None]]:
    """A row's calls are kept for its later passes, and freed when the next row starts."""
    return {}


def _as_graph(build: Callable[[], Call]) -> Call:
    """Everything happens on one side stream, which is where autograd will expect the leaves."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        call = build()
        for _ in range(WARM_UP_CALLS):
            call()
    with torch.cuda.graph(graph, stream=stream):
        results = call()
    return lambda keep_alive=(call, results): graph.replay()  # type: ignore[misc]
