"""A GPU's first training call in a new process, without the disk cache and with."""

import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import torch

from benchmarks import calls
from benchmarks.rows import Row
from benchmarks.workloads import DEVICE, Call, Workload


def train_once(w: Workload, fused: bool = True) -> None:
    (calls.fused if fused else calls.stock)(w)()
    torch.get_device_module(DEVICE).synchronize()


def in_a_new_process(w: Workload, cached: bool) -> Call:
    cache = tempfile.TemporaryDirectory()

    def started() -> ProcessPoolExecutor:
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        # The driver's variable turns NVRTC's own cache off.
        with mock.patch.dict(os.environ, LSTM_EXT_CACHE=cache.name, CUDA_CACHE_DISABLE="1"):
            # What any model pays for: the device, autograd's thread and cuBLAS.
            process.submit(train_once, Workload("", 2, 2, 8, 8, extra="cell"), False).result()
        return process

    if cached:
        with started() as earlier:
            earlier.submit(train_once, w).result()
    process = started()
    return lambda keep_alive=cache: process.submit(train_once, w).result()  # type: ignore[misc]


def rows(shapes: list[Workload]) -> Iterator[Row]:
    usual = [Workload(f"H={hidden}", 20, 16, 50, hidden) for hidden in (100, 900)]
    for w in (shapes or usual) if DEVICE == "cuda" else []:
        contenders = {
            "compiling": partial(in_a_new_process, w, False),
            "from disk": partial(in_a_new_process, w, True),
        }
        yield Row("first_call", w.name, w.shape(), contenders, peers={}, cold=True)


def test_first_call(measure: Call) -> None:
    measure()
