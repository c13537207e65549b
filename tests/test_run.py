"""python -m lstm_ext.run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import lstm_ext

ROOT = Path(lstm_ext.__file__).parents[1]

PROGRAM = """
import multiprocessing, os, sys
assert "torch" not in sys.modules
import torch

def report():
    y = torch.nn.LSTM(2, 3)(torch.zeros(4, 1, 2))[0]
    print("fused" if "Mkldnn" not in y.grad_fn.name() and "lstm_ext" in sys.modules else "stock")

if __name__ == "__main__":
    print(sys.argv[1:], getattr(sys, "customized", False), sys.flags.bytes_warning)
    report()
    if "spawn" in sys.argv:
        child = multiprocessing.get_context("spawn").Process(target=report)
        child.start()
        child.join()
    sys.exit(3 * ("fail" in sys.argv))
"""


INTERRUPTED = """
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    os.kill(0, getattr(signal, "CTRL_C_EVENT", signal.SIGINT))  # to the launcher too
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.5)
    print("saved a checkpoint")
    raise
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "Zoë's 模型 files"
    (folder / "site").mkdir(parents=True)
    (folder / "program.py").write_text(PROGRAM)
    (folder / "site" / "sitecustomize.py").write_text("import sys; sys.customized = True")
    return folder


@pytest.fixture
def python(folder):
    def run(*arguments, variables=(), **options):
        paths = str(folder / "site"), str(ROOT), os.environ.get("PYTHONPATH")
        own = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONIOENCODING": "utf-8"}
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | own | dict(variables),
            capture_output=True,
            encoding="utf-8",
            **options,
        )

    return run


def test_a_script_and_the_processes_that_it_starts(python):
    result = python("-ub", "-m", "lstm_ext.run", "program.py", "spawn", "fail", "-h", "a b")
    lines = ["['spawn', 'fail', '-h', 'a b'] True 1", "fused", "fused"]
    assert (result.returncode, result.stdout.splitlines()) == (3, lines), result.stderr


@pytest.mark.sampled(0)
@pytest.mark.skipif(sys.platform != "linux", reason="torchrun is made for Linux")
def test_a_module_beneath_torchrun(python):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=1", "--rdzv-backend=c10d"
    on_loopback = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    result = python(*torchrun, *on_loopback, "-m", "lstm_ext.run", "-m", "program", "--rate=1")
    assert result.stdout.splitlines() == ["['--rate=1'] True 0", "fused"], result.stderr


@pytest.mark.sampled(0)
def test_a_program_that_imports_the_package_first(python):
    code = "import lstm_ext, torch; print(lstm_ext.explain(torch.nn.GRU(2, 3), torch.zeros(4, 2)))"
    result = python("-m", "lstm_ext.run", "-c", code)
    assert "fused kernels" in result.stdout, result.stderr


def test_awkward_paths_and_arguments_arrive_unchanged(python, folder):
    script, arguments = folder / "größe test.py", ["", 'say "é"', "a\\", "模 型", "%PATH% $HOME *"]
    script.write_text("import sys; print(sys.argv[1:], input())")
    result = python("-m", "lstm_ext.run", script, *arguments, input="typed")
    assert result.stdout == f"{arguments} typed\n", result.stderr


def test_the_launcher_does_not_import_torch(python):
    result = python("-Ximporttime", "-mlstm_ext.run", "-c", "")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "wrapt" in imported and "torch" not in imported


@pytest.mark.skipif(sys.platform != "linux", reason="reads the affinity")
def test_binding_threads_leaves_the_program_its_cores(python):
    code = "import os; print(os.sched_getaffinity(0))"
    result = python("-m", "lstm_ext.run", "-c", code, variables={"OMP_PROC_BIND": "true"})
    assert result.stdout == python("-c", code).stdout != ""


def test_an_error_in_the_users_sitecustomize_is_shown(python, folder):
    (folder / "site" / "sitecustomize.py").write_text("import not_installed")
    alone, launched = python("-c", ""), python("-m", "lstm_ext.run", "-c", "")
    assert "not_installed" in alone.stderr
    assert launched.stderr == 2 * alone.stderr  # from the launcher's Python, then the program's


def test_ctrl_c_is_left_to_the_program(python):
    if sys.platform == "win32":
        own_terminal = {"creationflags": subprocess.CREATE_NO_WINDOW}
    else:
        own_terminal = {"start_new_session": True}
    alone = python("-c", INTERRUPTED, **own_terminal)
    launched = python("-m", "lstm_ext.run", "-c", INTERRUPTED, **own_terminal)
    assert alone.stdout == launched.stdout == "saved a checkpoint\n", launched.stderr
    assert alone.returncode == launched.returncode != 0
    assert launched.stderr.count("Traceback") == 1


def test_killing_the_launcher_ends_the_program():
    code = "import time; print(flush=True); time.sleep(60); print('survived')"
    command = sys.executable, "-m", "lstm_ext.run", "-c", code
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline()
        launcher.kill()
        assert not launcher.stdout.read()


@pytest.mark.parametrize(
    ("arguments", "message"), [((), "usage:"), (("missing.py",), "can't open file")]
)
def test_mistakes(python, arguments, message):
    result = python("-m", "lstm_ext.run", *arguments)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr
