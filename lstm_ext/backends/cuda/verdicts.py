"""The check at first use: a kernel serves on a card only once it has given right results there."""

from __future__ import annotations

import logging
import threading
import time
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

import torch

from lstm_ext import _native
from lstm_ext.backends.cuda import cache
from lstm_ext.core.version import __version__

Loaded = TypeVar("Loaded")

_logger = logging.getLogger("lstm_ext")


class KernelWarning(UserWarning):
    """A CUDA kernel was set aside, and something slower serves in its place."""


class NoKernelError(RuntimeError):
    """Every kernel that could serve a call was set aside. The call's inputs are untouched."""


class Verdicts:
    """Which kernels may serve on one card.

    Results, right or wrong, and faults on the device are kept in the kernel cache. A failure to
    compile, load or launch may be due to the process's surroundings, and lasts only as long as it.
    """

    def __init__(
        self,
        device: _native.CudaDevice,
        current_stream: Callable[[], int],
        on_set_aside: Callable[[], None],
        runs_trials: bool,
    ) -> None:
        self.runs_trials = runs_trials
        self.reads_cache = True  # otherwise each kernel gets a new trial
        self._device, self._current_stream, self._on_set_aside = (
            device,
            current_stream,
            on_set_aside,
        )
        self._lock = threading.RLock()
        self._passed: set[Hashable] = set()
        self._reasons: dict[Hashable, str] = {}
        self._reported: set[Hashable] = set()

    def admit(
        self,
        key: Hashable,
        name: str,
        load: Callable[[], Loaded],
        trial: Callable[[Loaded], list[str]] | None = None,
        variant: Hashable = None,
    ) -> Loaded | None:
        """Load a kernel, and put it on trial if it has no verdict. Return None if it is set aside.

        The reprs of `key` and `variant` stand for the kernel and for the call's options. `trial`
        returns the results that were wrong. It is put off while a graph is being captured.
        """
        with self._lock:
            if reason := self.reason(key):
                self.set_aside(key, name, reason)
                return None
            try:
                loaded = load()
            except RuntimeError as error:
                if _is_out_of_memory(error):
                    raise
                self.set_aside(key, name, str(error))
                return None
            if trial and self.is_due(key, variant):
                self._try(key, variant, name, lambda: trial(loaded))
            return None if key in self._reasons else loaded

    def is_due(self, key: Hashable, variant: Hashable) -> bool:
        """Whether `admit` would run a trial now."""
        if not self.runs_trials or (key, variant) in self._passed:
            return False
        if self.reads_cache and cache.read(self._path((key, variant), "passed")) is not None:
            self._passed.add((key, variant))
            return False
        return not self._device.is_capturing(self._current_stream())

    def reason(self, key: Hashable) -> str | None:
        """Why a kernel is set aside, if it is."""
        if key in self._reasons or not (self.runs_trials and self.reads_cache):
            return self._reasons.get(key)
        return (cache.read(self._path(key, "failed")) or b"").decode() or None

    def set_aside(self, key: Hashable, name: str, reason: str) -> None:
        """For the rest of this process, with one warning."""
        with self._lock:
            if key in self._reported:
                return
            self._reasons[key] = reason
            self._on_set_aside()
            self._warn(name, reason)
            self._reported.add(key)  # not reached where the warning is an error, so it recurs

    def _warn(self, name: str, reason: str) -> None:
        warnings.warn(
            f"lstm_ext has set aside its {name}, and takes a slower way: {reason}\n"
            "Please report this message, with what `python -m lstm_ext --check` prints. "
            f"(lstm_ext {__version__}, torch {torch.__version__}, {self._device.identity()})",
            KernelWarning,
            stacklevel=1,
        )

    def _try(
        self, key: Hashable, variant: Hashable, name: str, trial: Callable[[], list[str]]
    ) -> None:
        stream, start = self._current_stream(), time.perf_counter()
        self._device.wait_for(stream)  # a fault of earlier work is not this kernel's
        try:
            wrong = _on_a_new_thread(trial)
        except NoKernelError:  # of another kernel, which the trial needed
            raise
        except Exception as error:
            try:
                self._device.wait_for(stream)
            except RuntimeError as fault:  # CUDA is lost to this process, but not to the next
                self._fail(key, name, f"it faulted in its trial ({fault})")
                raise
            if _is_out_of_memory(error):
                _logger.info("no memory to check the %s", name)
            else:
                self.set_aside(key, name, str(error) or repr(error))
            return
        if wrong:
            self._fail(key, name, f"it gave wrong values in its trial ({'; '.join(wrong)})")
            return
        self._passed.add((key, variant))
        cache.store(self._path((key, variant), "passed"), b"")
        cache.discard(self._path(key, "failed"))
        _logger.info("checked the %s in %.2f s", name, time.perf_counter() - start)

    def _fail(self, key: Hashable, name: str, reason: str) -> None:
        cache.store(self._path(key, "failed"), reason.encode())
        self.set_aside(key, name, reason)

    def _path(self, key: Hashable, suffix: str) -> Path:
        return cache.path_for((__version__, self._device.identity(), key), suffix)


def _is_out_of_memory(error: Exception) -> bool:
    """torch's allocators, the driver and cuBLAS each say it in their own way."""
    phrases = "out of memory", "free GPU memory", "ALLOC_FAILED", "can't allocate memory"
    is_known = isinstance(error, (torch.OutOfMemoryError, MemoryError))
    return is_known or any(phrase in str(error) for phrase in phrases)


def _on_a_new_thread(function: Callable[[], list[str]]) -> list[str]:
    """On the caller's stream, but without its grad mode, autocast, modes or saved-tensor hooks."""
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    result: Future[list[str]] = Future()

    def run() -> None:
        try:
            # The caller may be autograd's thread for this GPU, which could then run no backward.
            with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
                result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="lstm_ext trial").start()
    return result.result()
