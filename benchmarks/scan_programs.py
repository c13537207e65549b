"""The step program of a cell, for tools that study the kernels generated from it."""

from typing import Any
from unittest import mock

import lstm_ext
from lstm_ext.scanning.backends import cpu, cuda
from lstm_ext.scanning.program.ir import Program


def program_of(cell: Any, input: Any, state: Any) -> Program:
    """What a GPU would be given for these tensors, which are on the CPU."""
    asked = mock.Mock(return_value=None)
    with mock.patch.multiple(cpu, obstacle=asked, REBUILDS_STATES=cuda.REBUILDS_STATES):
        lstm_ext.scan(cell, input, state)
    program: Program = asked.call_args.args[0]
    return program
