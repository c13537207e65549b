"""How long a GPU's first training call takes in a new process, without the disk cache and with."""

import os
import subprocess
import sys
import tempfile

from benchmarks import calls, report
from benchmarks.workloads import DEVICE, Workload
from lstm_ext.diagnostics import stopwatch


def in_this_process(hidden: int) -> float:
    w = Workload("first", 20, 16, 50, hidden)
    # What any model pays for: the device, autograd's thread and cuBLAS.
    stopwatch.seconds_of(calls.stock(Workload("start", 2, 2, 8, 8, extra="cell")), DEVICE)
    return stopwatch.seconds_of(lambda: calls.fused(w)(), DEVICE)


def table() -> str:
    rows = []
    for hidden in 100, 900:
        with tempfile.TemporaryDirectory() as cache:
            # The driver's variable turns NVRTC's own cache off.
            environment = os.environ | {"LSTM_EXT_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
            command = [sys.executable, "-m", __name__, str(hidden)]
            cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in "12")
        rows.append(
            {"hidden": f"{hidden}", "compiling, s": f"{cold:.2f}", "from disk, s": f"{warm:.3f}"}
        )
    return f"## The first training call\n\n{report.markdown(rows)}"


if __name__ == "__main__":
    print(in_this_process(int(sys.argv[1])))
