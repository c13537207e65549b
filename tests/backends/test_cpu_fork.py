"""A forked child can use threads, whatever its parent did with its own."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, torch
torch.set_num_threads(2)

def ours():
    import lstm_ext
    torch.manual_seed(0)
    for steps, hidden in (1, 256), (1, 1024), (40, 256):
        lstm = lstm_ext.FusedLSTM(hidden, hidden, bidirectional=True)
        lstm(torch.randn(steps, 1, hidden, requires_grad=True))[0][0, 0, 0].backward()

def torchs():
    torch.ones(1 << 20).exp()

def in_child(*steps):
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        for step in steps:
            step()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

{}
"""


@pytest.mark.parametrize(
    "history",
    [
        "ours(); in_child(ours, torchs, lambda: in_child(ours)); torchs(); in_child(ours); ours()",
        "torchs(); in_child(ours, lambda: in_child(ours))",
    ],
    ids=["imported before the fork", "imported after it"],
)
def test_a_forked_child_does_not_hang(history):
    program = PROGRAM.format(history)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
