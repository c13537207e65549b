"""Runs a pass on the CPU kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from lstm_ext import _native
from lstm_ext.core import torch_private
from lstm_ext.core.call import Call
from lstm_ext.core.cells import KINDS, LSTM
from lstm_ext.core.config import output_size

instruction_set = _native.instruction_sets()[0]
allow_vnni = True  # int8 products are the same without it, and slower
has_amx = bool(torch.cpu.get_capabilities().get("amx_bf16"))

# Estimates, not measurements: half of an AMX tile's rows, and the multiply-adds of one step.
_AMX_MIN_ROWS, _AMX_MIN_FUSED_STEP, _AMX_MIN_LOOP_STEP = 8, 1 << 20, 1 << 24

_target = cache(_native.CpuTarget)


def target() -> _native.CpuTarget:
    return _target(instruction_set, torch.get_num_threads(), allow_vnni)


def run(call: Call, backward: bool, native: Callable[..., Any], *arguments: Any) -> Any:
    return native(target(), *arguments)


def describe(call: Call) -> list[str]:
    return [
        f"CPU kernels for {instruction_set}, the widest instruction set that this processor has, "
        f"on up to {torch.get_num_threads()} threads"
    ]


def settings() -> tuple[bool, str, str]:
    """The switches that `yields_to_torch` reads: oneDNN's own, its LSTM's and its matmul's."""
    precision = torch_private.fp32_precision
    enabled = bool(torch.backends.mkldnn.enabled)
    return enabled, precision("mkldnn", "rnn"), precision("mkldnn", "matmul")


def yields_to_torch(call: Call) -> bool:
    """Whether torch's own operator should take this call, if it uses no option of ours.

    On a processor with AMX, oneDNN multiplies bfloat16 on its tiles, many times as fast as these
    kernels multiply the float32 that they widen it to. That wins once a step's GEMMs are large.
    """
    if not has_amx or call.batch < _AMX_MIN_ROWS:
        return False
    enabled, rnn_precision, matmul_precision = settings()
    config = call.config
    # Torch gives only these calls to oneDNN's LSTM. The rest are loops of small operators.
    is_fused = config.kind == LSTM and not (config.is_cell or config.proj_size or call.packed)
    may_round = (rnn_precision if is_fused else matmul_precision) == "bf16"
    if not enabled or not (
        call.dtype == torch.bfloat16 or (call.dtype == torch.float32 and may_round)
    ):
        return False
    gates = KINDS[config.kind].weight_blocks * config.hidden_size
    step = call.batch * gates * (config.input_size + output_size(config))
    return step >= (_AMX_MIN_FUSED_STEP if is_fused else _AMX_MIN_LOOP_STEP)
