"""One GPU with the kernels that have been loaded onto it."""

import threading
from collections.abc import Callable
from functools import lru_cache

from lstm_ext import _native
from lstm_ext.backends.cuda import planner
from lstm_ext.backends.cuda.kernel import Kernel, support_kernel
from lstm_ext.backends.cuda.plan import Dtype, Gpu, Problem

_LARGEST_CLUSTER = 16


class Device:
    def __init__(
        self, index: int, driver: str, blas: str, build: Callable[[Kernel, int], bytes]
    ) -> None:
        """`driver` and `blas` name shared libraries. `build` compiles for an architecture."""
        self.native = _native.CudaDevice(driver, index)
        self.blas = _native.BlasLibrary(blas)
        self._build = build
        self.arch = 10 * self.native.major() + self.native.minor()
        self._lock = threading.RLock()
        self._gpu: Gpu | None = None
        self._support: dict[Dtype, _native.Support] = {}
        self._loaded: dict[Kernel, _native.Recurrence] = {}
        self.recurrence = lru_cache(maxsize=4096)(self._recurrence)

    def forget_choices(self) -> None:
        """Ask the planner again at the next call."""
        self.recurrence.cache_clear()

    def support(self, dtype: Dtype) -> _native.Support:
        with self._lock:
            if dtype not in self._support:
                cubin = self._build(support_kernel(dtype), self.arch)
                self._support[dtype] = _native.Support(self.native, cubin)
            return self._support[dtype]

    def gpu(self, dtype: Dtype) -> Gpu:
        """The properties. Asking about clusters takes a kernel, which `dtype` picks."""
        if self._gpu is None:
            sizes = range(2, _LARGEST_CLUSTER + 1) if self.arch >= 90 else ()
            self._gpu = Gpu(
                self.arch,
                self.native.multiprocessors(),
                self.native.shared_bytes(),
                tuple(self.support(dtype).cluster_capacity(size) for size in sizes),
                bool(self.native.cooperative()),
            )
        return self._gpu

    def _recurrence(self, problem: Problem, batch: int) -> _native.Recurrence:
        gpu = self.gpu(problem.dtype)
        plan = planner.choose(problem, batch, gpu)
        kernel = plan.kernel()
        with self._lock:
            if kernel not in self._loaded:
                cubin = self._build(kernel, self.arch)
                geometry = plan.geometry(gpu)
                self._loaded[kernel] = _native.Recurrence(self.native, cubin, geometry)
            return self._loaded[kernel]
