"""Runs a pass on the CPU kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from lstm_ext import _native
from lstm_ext.core.call import Call

instruction_set = _native.instruction_sets()[0]
allow_vnni = True  # int8 products are the same without it, and slower

_target = cache(_native.CpuTarget)


def run(call: Call, backward: bool, native: Callable[..., Any], *arguments: Any) -> Any:
    return native(_target(instruction_set, torch.get_num_threads(), allow_vnni), *arguments)


def describe(call: Call) -> list[str]:
    return [
        f"CPU kernels for {instruction_set}, the widest instruction set that this processor has, "
        f"on up to {torch.get_num_threads()} threads"
    ]
