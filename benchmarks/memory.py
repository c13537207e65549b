"""The most memory that one call adds."""

import ctypes
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.workloads import DEVICE, Call


def peak_bytes(call: Call) -> int | None:
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return None
    # A new thread has no scratch left over from earlier calls, so that counts too.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(
            _peak_resident_bytes, call, torch.get_num_threads(), torch.is_grad_enabled()
        ).result()


def _peak_resident_bytes(call: Call, threads: int, gradients: bool) -> int:
    torch.set_grad_enabled(gradients)
    torch.set_num_threads(threads)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    call()
    return _status("VmHWM") - before


def _status(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
