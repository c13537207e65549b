"""Who runs a step program. A backend is a module with the members of `Backend`."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from lstm_ext.backends.cuda.backend import supports
from lstm_ext.core.call import Call
from lstm_ext.scanning.backends import cpu, cuda
from lstm_ext.scanning.backends.operands import Operands
from lstm_ext.scanning.loop import Walk
from lstm_ext.scanning.program.ir import Program


class Backend(Protocol):
    REBUILDS_STATES: bool  # whether it takes programs with `late_gradients`

    def obstacle(
        self, program: Program, device: torch.device, walk: Walk, scalars: Sequence[float]
    ) -> str | None:
        """Why the Python loop must take this call. It is asked before every forward pass."""

    def launch(
        self, program: Program, backward: bool, device: torch.device, operands: Operands
    ) -> None:
        """Runs one pass."""

    def describe(self, program: Program, device: torch.device, walk: Walk) -> list[str]:
        """Lines for `explain`."""

    def run_layers(
        self,
        programs: tuple[Program, Program],
        backward: bool,
        call: Call,
        native: Callable[..., Any],
        *arguments: Any,
    ) -> Any:
        """Calls native(target, *arguments) for a stack with these cells: first, and later."""

    def describe_layers(self, programs: tuple[Program, Program], call: Call) -> list[str]: ...


def backend_for(device: torch.device) -> Backend | None:
    if device.type == "cuda":
        return cuda if supports(device.index) else None
    return cpu if device.type == "cpu" else None
