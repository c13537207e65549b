"""Measures the host on an idle GPU, and prints JSON. CPU tensors stand for the GPU's."""

import ctypes
import json
import sys
import time
from dataclasses import replace
from typing import Any

import torch

from benchmarks import calls, test_scan
from benchmarks.workloads import Call, Workload, real_models
from lstm_ext.backends import cpu, passes
from lstm_ext.backends.cuda import backend
from lstm_ext.backends.cuda.device import Device
from lstm_ext.scanning import backends as scan_backends

_WORKLOADS = {w.name: w for w in real_models("cuda")}
_OPTIONS = [
    Workload(x or "plain", 300, 90, 170, 330, extra=x)
    for x in ("", "lengths", "resets", "save_memory")
]
_SCANNED = Workload("FusedRNN", 100, 32, 256, 256, kind="RNN")
_CELLS = "lstm", "ligru", "indrnn", "normalized_gru", "mgu"
_STEP = replace(_WORKLOADS["decode-step"], name="one step of a layer")
_CELL = Workload("a cell in training", 1, 16, 256, 256, extra="cell")
_SMALL = Workload("a small training call", 37, 5, 23, 50)
_TIMED = [
    _STEP,
    replace(_CELL, name="a cell in inference", mode="infer"),
    _CELL,
    _SMALL,
    *(replace(w, name=f"{w.name}, compiled", extra="compiled") for w in (_STEP, _SMALL)),
]


def install(library: str) -> None:
    """Send CPU tensors to the CUDA backends, on the idle GPU."""
    device = Device(0, library, library, lambda *_: b"")
    vars(backend)["open_device"] = lambda _: device
    vars(passes)["cpu"], vars(scan_backends)["cpu"] = backend, scan_backends.cuda
    cpu.has_amx = False  # or some calls would be left to torch


def count(library: ctypes.CDLL, call: Call) -> list[float]:
    """Calls, jobs among them, and the megabytes that the call adds at its peak."""
    call()
    before = library.count_calls(), library.count_jobs(), library.watch_memory(True)
    call()
    after = library.count_calls(), library.count_jobs(), library.peak_memory()
    library.watch_memory(False)
    return [after[0] - before[0], after[1] - before[1], (after[2] - before[2]) / 2**20]


def microseconds(call: Call) -> list[float]:
    """The best of many short turns, since other work on the machine can only add to one."""
    call()
    turns, end = [], time.perf_counter() + 1
    while time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(20):
            call()
        turns.append((time.perf_counter() - start) / 20)
    return [1e6 * min(turns)]


def main(path: str, *parts: str) -> None:
    torch.set_num_threads(1)
    install(path)
    library = ctypes.CDLL(path)
    library.watch_memory.restype = library.peak_memory.restype = ctypes.c_size_t

    def counted(call: Call) -> list[float]:
        return count(library, call)

    def table(workloads: Any, measure: Any = counted) -> dict[str, list[float]]:
        found = {}
        for w in workloads:
            with torch.set_grad_enabled(w.mode == "train"):
                found[w.name] = measure(calls.fused(w))
        return found

    def scanned() -> dict[str, list[float]]:
        cells = {n: counted(test_scan.training(test_scan.with_scan, n, _SCANNED)) for n in _CELLS}
        return table([_SCANNED]) | cells

    tables: dict[str, Call] = {
        "workloads": lambda: table(_WORKLOADS.values()),
        "options": lambda: table(_OPTIONS),
        "scan": scanned,
        "time": lambda: table(_TIMED, microseconds),
    }
    print(json.dumps({part: tables[part]() for part in parts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
