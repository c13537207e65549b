"""Runs step programs on the CPU's interpreter."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from lstm_ext import _native
from lstm_ext.backends import cpu
from lstm_ext.core.call import Call
from lstm_ext.scanning.backends.bytecode import Code
from lstm_ext.scanning.backends.operands import Operands
from lstm_ext.scanning.loop import Walk
from lstm_ext.scanning.program.ir import Program

REBUILDS_STATES = True


def obstacle(program: Program, device: torch.device, walk: Walk, scalars: Sequence[float]) -> None:
    return None


def launch(program: Program, backward: bool, device: torch.device, operands: Operands) -> None:
    _executor(program, backward, cpu.target()).run(operands)


def describe(program: Program, device: torch.device, walk: Walk) -> list[str]:
    return [f"CPU kernels for {cpu.instruction_set}, on up to {torch.get_num_threads()} threads"]


def run_layers(
    programs: tuple[Program, Program],
    backward: bool,
    call: Call,
    native: Callable[..., Any],
    *arguments: Any,
) -> Any:
    return native(_layer_target(programs, backward, cpu.target()), *arguments)


def describe_layers(programs: tuple[Program, Program], call: Call) -> list[str]:
    return cpu.describe(call)


@lru_cache(512)
def _executor(
    program: Program, backward: bool, target: _native.CpuTarget
) -> _native.CpuScanExecutor:
    loop = program.backward if backward else program.forward
    assert loop is not None
    return _native.CpuScanExecutor(
        _native.ScanCode(Code(loop, program.step.sizes, backward)), target
    )


@lru_cache(512)
def _layer_target(
    programs: tuple[Program, Program], backward: bool, target: _native.CpuTarget
) -> _native.Target:
    return _native.CpuScanTarget(*(_executor(program, backward, target) for program in programs))
