"""Runs a pass on the CUDA kernels."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, cast

import torch

from lstm_ext import _native
from lstm_ext.backends.cuda import autotuning, planner
from lstm_ext.backends.cuda import cache as disk_cache
from lstm_ext.backends.cuda.device import Device, Settings
from lstm_ext.backends.cuda.plan import Dtype, Gpu, Plan, Problem
from lstm_ext.core import system, torch_private
from lstm_ext.core.call import Call
from lstm_ext.core.config import (
    Config,
    directions,
    layer_input_size,
    output_size,
)

# With save_memory, the gates and their operands are recomputed about this much at a time.
CHUNK_BYTES = 32 << 20
# The memory traffic that takes as long as one more call to cuBLAS.
CALL_BYTES = 16 << 20
# A GEMM that a kernel of ours does in this many cycles is not worth a call to cuBLAS.
OWN_GEMM_CYCLES = 12_000
_MOST_TARGETS = 4096

Kernels = dict[Problem, "_native.Recurrence"]  # the first layer's, then any for later layers


@torch_private.constant_under_dynamo
def supports(index: int) -> bool:
    return torch.version.hip is None and _capability(index) >= (7, 5)


_capability = cache(torch.cuda.get_device_capability)


@cache
def open_device(index: int) -> Device:
    stream = partial(torch_private.raw_stream, index)
    return Device(index, *system.cuda_libraries(), disk_cache.cubin, stream)


def run(call: Call, backward: bool, native: Callable[..., Any], *arguments: Any) -> Any:
    device = open_device(call.device.index)
    stream = device.current_stream()
    sm_count = device.native.enter(stream)
    if not sm_count:  # another GPU is current
        with torch.cuda.device(call.device):
            return run(call, backward, native, *arguments)
    key = call, backward, _is_exact(call), stream, sm_count, autotuning.is_wanted()
    target = device.targets.get(key)
    if target is None:
        layers = problems_of(call, backward)
        gpu = device.gpu(layers[0].dtype)
        kernels = {problem: device.recurrence(problem, call.batch, gpu) for problem in layers}
        is_final = not key[-1] or _autotune(device, call, kernels, lambda t: native(t, *arguments))
        target = _make_target(device, kernels)
        if len(device.targets) >= _MOST_TARGETS:
            device.targets.clear()
        if is_final:
            device.targets[key] = target
    return native(target, *arguments)


def _autotune(
    device: Device, call: Call, kernels: Kernels, run_on: Callable[[_native.CudaTarget], Any]
) -> bool:
    """Put the measured choices in `kernels`. Return false if a graph's capture prevented one."""
    for problem in kernels:
        shape = _shape_of(call, problem, gpu := device.gpu(problem.dtype))
        if shape not in device.measured:
            if (best := autotuning.remembered(shape)) is None:
                if torch.cuda.is_current_stream_capturing():
                    return False
                attempts: dict[Plan, Callable[[], object]] = {
                    plan: partial(run_on, _make_target(device, {**kernels, problem: rival}, True))
                    for plan, rival in device.load_all(autotuning.leading_plans(shape), gpu).items()
                }
                best = autotuning.measure(shape, attempts)
            device.measured[shape] = device.load(best, gpu)
        kernels[problem] = device.measured[shape]
    return True


def _shape_of(call: Call, problem: Problem, gpu: Gpu) -> autotuning.Shape:
    return autotuning.Shape(problem, call.batch, call.steps.bit_length(), gpu)


def _make_target(device: Device, kernels: Kernels, trial: bool = False) -> _native.CudaTarget:
    """A target for the current stream."""
    first, later = (list(kernels)[index] for index in (0, -1))
    old = device.arch < 80  # which has neither TF32 nor GEMMs of bfloat16
    sm_count = device.gpu(first.dtype).sm_count
    return _native.CudaTarget(
        device.support(first.dtype),
        None if old and first.dtype == "bfloat16" else device.blas,
        kernels[first],
        kernels[later],
        device.current_stream(),
        Settings(first.exact or old, sm_count, CHUNK_BYTES, CALL_BYTES, OWN_GEMM_CYCLES, trial),
    )


def _is_exact(call: Call) -> bool:
    """Whether float32 may not use TF32, by the switch that the stock module would follow."""
    if call.dtype is not torch.float32:
        return False
    on_cudnn = not call.config.is_cell and torch_private.cudnn_enabled()
    switch = torch_private.fp32_precision("cuda", "rnn" if on_cudnn else "matmul")
    return switch != "tf32" or _tf32_is_overridden()


@cache
def _tf32_is_overridden() -> bool:
    """NVIDIA's libraries read this once too."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def problems_of(call: Call, backward: bool) -> list[Problem]:
    rows = call.packed, call.has_lengths, call.has_resets
    return problems(
        call.config, call.dtype, backward, _is_exact(call), call.steps == 1, *rows, call.every_step
    )


@lru_cache(maxsize=1024)
def problems(
    config: Config,
    dtype: torch.dtype,
    backward: bool,
    exact: bool,
    one_step: bool,
    packed: bool,
    lengths: bool,
    resets: bool,
    states: bool = False,
) -> list[Problem]:
    """The first layer's problem, then that of all later layers if there are any."""
    return [
        Problem(
            backward=backward,
            dtype=cast(Dtype, str(dtype).removeprefix("torch.")),
            input=0 if backward else layer_input_size(config, layer),
            hidden=config.hidden_size,
            output=output_size(config),
            directions=directions(config),
            exact=exact,
            one_step=one_step,
            packed=packed,
            ragged=packed or lengths,
            resets=resets,
            dropout=config.recurrent_dropout > 0,
            peephole=config.peephole,
            forget_gate=config.forget_gate,
            kind=config.kind,
            layer_norm=config.layer_norm,
            states=states,
            fills_h_prev=backward and not config.save_memory and not config.proj_size,
        )
        for layer in range(min(2, config.num_layers))
    ]


def properties(index: int, dtype: Dtype) -> Gpu:
    return open_device(index).gpu(dtype)


def describe(call: Call) -> list[str]:
    lines = []
    for backward in False, True:
        for layer, problem in enumerate(problems_of(call, backward)):
            gpu = properties(call.device.index, problem.dtype)
            title = (
                f"{'backward' if backward else 'forward'}, {'later layers' if layer else 'layer 0'}"
            )
            timed = (
                autotuning.remembered(_shape_of(call, problem, gpu))
                if autotuning.is_wanted()
                else None
            )
            lines.append(f"{title}: {planner.describe_choice(problem, call.batch, gpu, timed)}")
    return lines
