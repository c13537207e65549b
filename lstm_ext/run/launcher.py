"""Replaces this process with a Python that calls `enable()` once the program imports torch.

The program thus starts as it would alone, and may still set OMP_NUM_THREADS and the like. The
Python processes that it starts inherit the environment, and so are enabled too.
"""

import os
import re
import sys
from pathlib import Path
from typing import NoReturn

from lstm_ext.core import system

USAGE = """usage: python -m lstm_ext.run [--report] (script.py | -m module) [arguments]

Runs a program, and the Python processes that it starts, under lstm_ext.enable().
With --report, each of them ends by saying which recurrent calls were served and which were not."""

_OWN_OPTION = r"-?m\0?lstm_ext\.run$"


def _before_arguments() -> str:
    return "\0".join(sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1])


def interpreter_options() -> list[str]:
    """Those that came before `-m lstm_ext.run`, such as torchrun's -u."""
    return [part for part in re.sub(_OWN_OPTION, "", _before_arguments()).split("\0") if part]


def launch_if_asked() -> None:
    """`python -m` imports the package first, and the package calls this before it imports torch.

    The program would inherit what that import does, such as binding the process to one core under
    OMP_PROC_BIND.
    """
    if sys.argv[:1] == ["-m"] and re.search(_OWN_OPTION, _before_arguments()):
        main()


def main() -> NoReturn:
    arguments = sys.argv[1:]
    if arguments[:1] == ["--report"]:
        os.environ["LSTM_EXT_REPORT"] = "1"
        del arguments[0]
    if not arguments:
        sys.exit(USAGE)
    if arguments[0] in ("-h", "--help"):
        print(USAGE)
        sys.exit()
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("lstm_ext.run cannot work under -E, -I or -S: call lstm_ext.enable() instead")
    paths = [str(Path(__file__).resolve().parent / "startup"), os.environ.get("PYTHONPATH")]
    os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), LSTM_EXT_RUN=sys.prefix)
    system.replace_process([sys.executable, *interpreter_options(), *arguments])
