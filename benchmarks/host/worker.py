"""Measures whichever lstm_ext is on the path, and prints JSON. CPU tensors stand for the GPU's.

It runs as a script and finds what it needs by name, so that it can measure other commits too.
"""

import csv
import ctypes
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import lstm_ext

Call = Callable[[], Any]
_SMALL = {"steps": 37, "batch": 5, "input": 23, "hidden": 50}
_LARGE = {"steps": 300, "batch": 90, "input": 170, "hidden": 330}
_SCANNED = "FusedRNN", "lstm", "ligru", "indrnn", "normalized_gru", "mgu"


def install(library: str) -> None:
    """Send CPU tensors to the CUDA backend, on the idle GPU."""
    modules = [module for name, module in sys.modules.items() if name.startswith("lstm_ext.")]
    backend: Any = next(module for module in modules if module.__name__.endswith("cuda.backend"))
    choosers: list[Any] = [
        m for m in modules if getattr(vars(m).get("backend_for"), "__module__", "") == m.__name__
    ]
    device = backend.Device(0, library, library, lambda *_: b"")
    backend.open_device, backend._blas_handle = lambda _: device, int
    for chooser in choosers:
        chooser.cpu.has_amx = False  # or some calls would be left to torch
        chooser.cpu = chooser.cuda if "scanning" in chooser.__name__ else backend


def call_of(row: dict[str, Any], compiled: bool = False) -> Call:
    """`row` has the columns of workloads-cuda.csv, or some of them."""
    names = "steps", "batch", "input", "hidden", "layers", "bidirectional", "proj", "batch_first"
    steps, batch, width, hidden, layers, both, proj, batch_first = (
        int(row.get(name, name == "layers")) for name in names
    )
    extra, training = row.get("extra"), row.get("mode", "train") == "train"
    with torch.device("meta"):
        module: Any = lstm_ext.FusedLSTM(
            *(width, hidden, layers, True, bool(batch_first), 0.0, bool(both), proj),
            save_memory=extra == "save_memory",
        )
        if extra == "cell":
            module = lstm_ext.FusedLSTMCell(width, hidden)
    dtype = getattr(torch, row.get("dtype", "float32"))
    module = module.to(dtype).to_empty(device="cpu").requires_grad_(training)

    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype)

    lines = (batch, steps) if batch_first else (steps, batch)
    x: Any = empty(batch, width) if extra == "cell" else empty(*lines, width)
    lengths = torch.linspace(steps, steps // 2 or 1, batch).long().flip(0)
    if extra == "packed":
        x = pack_padded_sequence(x, lengths, bool(batch_first), enforce_sorted=False)
    leaves = [(x.data if extra == "packed" else x).requires_grad_(training), *module.parameters()]
    count = () if extra == "cell" else (layers * (1 + both),)
    hx = empty(*count, batch, proj or hidden), empty(*count, batch, hidden)
    arguments = x, hx if extra in ("state", "resets", "cell") else None
    options = {"lengths": lengths, "resets": torch.zeros(lines, dtype=torch.bool)}
    options = {name: value for name, value in options.items() if name == extra}
    run = torch.compile(module, fullgraph=True) if compiled else module

    def output() -> Any:
        y = run(*arguments, **options)[0]
        return y.data if isinstance(y, PackedSequence) else y

    if not training:
        return output
    dy = torch.empty_like(output())
    return lambda: torch.autograd.grad(output(), leaves, dy)


def scan_call(name: str) -> Call:
    """A training call of a cell of the tests, or of FusedRNN, for 100 steps."""
    from tests.scan.cells import CELLS  # which earlier commits lack

    cell, x, state = CELLS.get(name, CELLS["elman"])(100, 32, 256, 256).to("cpu", torch.float32)
    module = cell if name in CELLS else lstm_ext.FusedRNN(256, 256)
    dy, leaves = torch.empty_like(x), [x, *module.parameters()]
    run = (lambda: lstm_ext.scan(cell, x, state)) if name in CELLS else (lambda: module(x))
    return lambda: torch.autograd.grad(run()[0], leaves, dy)


def count(library: ctypes.CDLL, call: Call) -> list[float]:
    """Calls, jobs among them, and the megabytes that the call adds at its peak."""
    call()
    before = library.count_calls(), library.count_jobs(), library.watch_memory(True)
    call()
    after = library.count_calls(), library.count_jobs(), library.peak_memory()
    library.watch_memory(False)
    return [after[0] - before[0], after[1] - before[1], (after[2] - before[2]) / 2**20]


def microseconds(call: Call) -> float:
    """The best of many short turns, since other work on the machine can only add to one."""
    call()
    turns, end = [], time.perf_counter() + 2
    while time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(20):
            call()
        turns.append((time.perf_counter() - start) / 20)
    return 1e6 * min(turns)


def main(path: str, *parts: str) -> None:
    torch.set_num_threads(1)
    install(path)
    library = ctypes.CDLL(path)
    library.watch_memory.restype = library.peak_memory.restype = ctypes.c_size_t
    with (Path(__file__).parents[1] / "workloads-cuda.csv").open() as file:
        workloads = {row["name"]: row for row in csv.DictReader(file)}
    extras = "", "lengths", "resets", "save_memory"
    options = {extra or "plain": {**_LARGE, "extra": extra} for extra in extras}
    cell = {"steps": 1, "batch": 16, "input": 256, "hidden": 256, "extra": "cell"}
    timed: dict[str, dict[str, Any]] = {
        "one step": workloads["decode-step"],
        "cell, inference": {**cell, "mode": "infer"},
        "cell, training": cell,
        "small training call": _SMALL,
    }
    measure: dict[str, Call] = {
        "workloads": lambda: {n: count(library, call_of(row)) for n, row in workloads.items()},
        "options": lambda: {n: count(library, call_of(row)) for n, row in options.items()},
        "scan": lambda: {n: count(library, scan_call(n))[:2] for n in _SCANNED},
        "eager": lambda: {n: [microseconds(call_of(row))] for n, row in timed.items()},
        "compiled": lambda: {n: [microseconds(call_of(row, True))] for n, row in timed.items()},
    }
    print(json.dumps({part: measure[part]() for part in parts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
