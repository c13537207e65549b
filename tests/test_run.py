"""python -m lstm_ext.run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

PROGRAM = """
import multiprocessing, os, sys
assert "torch" not in sys.modules
import torch

def report():
    y = torch.nn.LSTM(2, 3)(torch.zeros(4, 1, 2))[0]
    print("fused" if "Mkldnn" not in y.grad_fn.name() and "lstm_ext" in sys.modules else "stock")

if __name__ == "__main__":
    print(sys.argv[1:], getattr(sys, "customized", False), sys.flags.optimize)
    report()
    if "spawn" in sys.argv:
        child = multiprocessing.get_context("spawn").Process(target=report)
        child.start()
        child.join()
    sys.exit(3 * ("fail" in sys.argv))
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.customized = True")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{ROOT}"}
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


def test_a_script_and_the_processes_that_it_starts(python):
    result = python("-uO", "-m", "lstm_ext.run", "program.py", "spawn", "fail", "-h", "a b")
    lines = ["['spawn', 'fail', '-h', 'a b'] True 1", "fused", "fused"]
    assert (result.returncode, result.stdout.splitlines()) == (3, lines), result.stderr


def test_a_module_beneath_torchrun(python):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=1", "--rdzv-backend=c10d"
    on_loopback = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    result = python(*torchrun, *on_loopback, "-m", "lstm_ext.run", "-m", "program", "--rate=1")
    assert result.stdout.splitlines() == ["['--rate=1'] True 0", "fused"], result.stderr


def test_a_program_that_imports_the_package_first(python):
    code = "import lstm_ext, torch; print(lstm_ext.explain(torch.nn.GRU(2, 3), torch.zeros(4, 2)))"
    result = python("-m", "lstm_ext.run", "-c", code)
    assert "fused kernels" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [((), "usage:"), (("missing.py",), "can't open file")]
)
def test_mistakes(python, arguments, message):
    result = python("-m", "lstm_ext.run", *arguments)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr
