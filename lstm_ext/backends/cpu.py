"""Runs a pass on the CPU kernels."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from lstm_ext import _native
from lstm_ext.core.config import Config, Rows

instruction_set = _native.instruction_sets()[0]

_target = cache(_native.CpuTarget)


def forward(config: Config, rows: Rows, x: Tensor, *arguments: Any) -> None:
    _target(instruction_set, torch.get_num_threads()).forward(config, rows, *arguments)


def backward(config: Config, rows: Rows, x: Tensor, *arguments: Any) -> None:
    _target(instruction_set, torch.get_num_threads()).backward(config, rows, *arguments)


def describe(config: Config, rows: Rows, x: Tensor) -> list[str]:
    return [
        f"CPU kernels for {instruction_set}, the widest instruction set that this processor has, "
        f"on up to {torch.get_num_threads()} threads"
    ]
