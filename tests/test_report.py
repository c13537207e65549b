"""What --report prints as each process ends."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import multiprocessing, sys, torch
from torch import nn

def work(steps):
    nn.GRU(4, 6)(torch.randn(steps, 4))

class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8, 2, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0]

if __name__ == "__main__":
    model = Reader()
    for steps in 5, 9, 7:
        model(torch.randn(steps, 2, 4)).sum().backward()
    torch.ao.quantization.quantize_dynamic(model)(torch.randn(3, 1, 4))
    for target, arguments in (work, [11]), (int, []):
        child = multiprocessing.get_context(sys.argv[1]).Process(target=target, args=arguments)
        child.start()
        child.join()
    print("done")
    sys.exit(3)
"""


@pytest.mark.sampled(1)
@pytest.mark.parametrize("method", ["spawn"] + ["fork"] * (sys.platform == "linux"))
def test_each_process_reports_its_own_calls(tmp_path, method):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "lstm_ext.run", "--report", script, method]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert (ended.returncode, ended.stdout) == (3, "done\n"), ended.stderr
    child, parent = ended.stderr.split("lstm_ext, process ")[1:]
    assert "1 served" in child and "0 missed" in child and "11 x 1 x 4" in child
    assert "3 served" in parent and "1 missed" in parent and "GRU" not in parent
    row = r"Reader\.lstm +LSTM +2 x 8 units, bidirectional +5-9 x 2 x 4, float32 on cpu +3 .*served"
    assert re.search(row, parent)
    assert re.search(r"quantized LSTM .*missed\n.*quantized it.\n.*int8=True", parent)
