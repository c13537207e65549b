"""The kernels run on torch's own threads, and a forked child can use threads too."""

import os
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


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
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


SHARED = """
import os, torch
torch.set_num_threads(5)
torch.ones(1 << 20).exp()

def threads():
    return set(os.listdir("/proc/self/task"))

from lstm_ext import FusedLSTM
before = threads()
for batch, hidden in (1, 64), (2, 128), (16, 256):  # some of these need only a few threads
    lstm = FusedLSTM(hidden, hidden, bidirectional=True)
    lstm(torch.randn(30, batch, hidden))[0].sum().backward()
    torch.ones(1 << 20).exp()
    assert threads() <= before, (before, threads())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_start_no_threads_of_their_own():
    result = subprocess.run([sys.executable, "-c", SHARED], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
