"""One GPU with the kernels that have been loaded onto it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from lstm_ext import _native
from lstm_ext.backends.cuda import planner
from lstm_ext.backends.cuda.kernel import Kernel, support_kernel
from lstm_ext.backends.cuda.plan import Dtype, Gpu, Plan, Problem
from lstm_ext.backends.cuda.verdicts import Verdicts

Chooser = Callable[[Problem, int, Gpu], Plan]

_LARGEST_CLUSTER = 16
# A green context promises only that this many of its SMs can form a cluster.
_LARGEST_PARTITION_CLUSTER = 8


class Settings(NamedTuple):
    """What the host's choices depend on. csrc/cuda/target.h has the same fields."""

    exact: bool
    sm_count: int
    chunk_bytes: int
    call_bytes: int
    own_gemm_cycles: int
    trial: bool  # an autotuning run, which must overwrite no input and keep nothing


class Choice(NamedTuple):
    target: Any  # what the native pass runs on
    plans: list[Plan]  # the first layer's, then any other for later layers


class Device:
    def __init__(
        self,
        index: int,
        driver: str,
        blas: str,
        build: Callable[[Kernel, int], bytes],
        current_stream: Callable[[], int] = lambda: 0,
        runs_trials: bool = False,
    ) -> None:
        """`driver` and `blas` name shared libraries. `build` compiles for an architecture."""
        self.native = _native.CudaDevice(driver, index)
        self.blas = _native.BlasLibrary(self.native, blas)
        self.current_stream = current_stream
        self.verdicts = Verdicts(
            self.native, current_stream, lambda: self.targets.clear(), runs_trials
        )
        self.arch = 10 * self.native.major() + self.native.minor()
        self.targets: dict[Hashable, Choice] = {}  # by all that a call's choice depends on
        self.plans = lru_cache(maxsize=4096)(self._plans)
        self.measured: dict[Hashable, Plan] = {}  # by tuning.Shape
        self._build = build
        self._choose: Chooser | None = None
        self._lock = threading.RLock()
        self._gpus: dict[int, Gpu] = {}
        self._support: dict[Dtype, _native.Support] = {}
        self._loaded: dict[Hashable, _native.Recurrence] = {}

    def is_capturing(self) -> bool:
        return self.native.is_capturing(self.current_stream())

    def is_forced(self) -> bool:
        return self._choose is not None

    def forget_choices(self) -> None:
        """Ask the planner again at the next call."""
        self.targets.clear()
        self.measured.clear()
        self.plans.cache_clear()

    @contextmanager
    def choosing(self, choose: Chooser) -> Iterator[None]:
        """Let `choose` stand in for the planner, for checks and benchmarks."""
        usual, self._choose = self._choose, choose
        self.forget_choices()
        try:
            yield
        finally:
            self._choose = usual
            self.forget_choices()

    def support(self, dtype: Dtype) -> _native.Support:
        with self._lock:
            if dtype not in self._support:
                cubin = self._build(support_kernel(dtype), self.arch)
                self._support[dtype] = _native.Support(self.native, cubin)
            return self._support[dtype]

    def gpu(self, dtype: Dtype) -> Gpu:
        """What the current stream may use. Asking about clusters takes a kernel of some dtype."""
        stream = self.current_stream()
        count = self.native.enter(stream) or self.native.sm_count()
        if count not in self._gpus:
            whole = count == self.native.sm_count()
            largest = _LARGEST_CLUSTER if whole else _LARGEST_PARTITION_CLUSTER
            capacity = self.support(dtype).cluster_capacity
            clusters = tuple(
                min(count // size, capacity(size, 0 if whole else stream))
                for size in range(2, largest + 1)
                if self.arch >= 90
            )
            shared_bytes, cooperative = self.native.shared_bytes(), bool(self.native.cooperative())
            self._gpus[count] = Gpu(self.arch, count, shared_bytes, clusters, cooperative)
        return self._gpus[count]

    def load(self, plan: Plan, gpu: Gpu, cubin: bytes | None = None) -> _native.Recurrence:
        kernel, geometry = key = plan.kernel(), plan.geometry(gpu)
        with self._lock:
            if key not in self._loaded:
                cubin = cubin or self._build(kernel, self.arch)
                self._loaded[key] = _native.Recurrence(self.native, cubin, kernel.name, geometry)
            return self._loaded[key]

    def load_all(self, plans: list[Plan], gpu: Gpu) -> dict[Plan, _native.Recurrence]:
        """Compile them in parallel, and load them."""
        with ThreadPoolExecutor() as pool:
            cubins = pool.map(lambda plan: self._build(plan.kernel(), self.arch), plans)
        return {p: self.load(p, gpu, cubin) for p, cubin in zip(plans, cubins, strict=True)}

    def _plans(self, problem: Problem, batch: int, gpu: Gpu) -> list[Plan]:
        """The planner's choice, then the best of each other family to fall back on."""
        if self._choose:
            return [self._choose(problem, batch, gpu)]
        return [plan for plan, _ in planner.family_leaders(planner.ranked(problem, batch, gpu))]
