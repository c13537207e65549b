"""Runs a pass on the CUDA kernels."""

from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

import torch

from lstm_ext import _native
from lstm_ext.backends.cuda import cache as disk_cache
from lstm_ext.backends.cuda import planner
from lstm_ext.backends.cuda.device import Device
from lstm_ext.backends.cuda.plan import Dtype, Gpu, Problem
from lstm_ext.core import torch_private
from lstm_ext.core.call import Call
from lstm_ext.core.config import (
    Config,
    directions,
    layer_input_size,
    output_size,
)

# With save_memory, the gates are recomputed about this much at a time.
CHUNK_BYTES = 16 << 20


@torch_private.constant_under_dynamo
def supports(index: int) -> bool:
    return torch.version.hip is None and _capability(index) >= (7, 5)


_capability = cache(torch.cuda.get_device_capability)


@cache
def open_device(index: int) -> Device:
    # Through torch's own library, to be sure of the cuBLAS that made its handles.
    blas = Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"
    return Device(index, "libcuda.so.1", str(blas), disk_cache.cubin)


PENDING = {"strides", "copies", "origin"}


def run(call: Call, backward: bool, native: Callable[..., None], *arguments: Any) -> None:
    with torch.cuda.device(_index(call)):
        native(_target(call, backward), *arguments)


def _index(call: Call) -> int:
    return -1 if call.device.index is None else call.device.index


def _target(call: Call, backward: bool) -> _native.CudaTarget:
    device = open_device(_index(call))
    device.native.enter()
    problems = _problems_of(call, backward)
    first, later = (device.recurrence(problems[index], call.batch) for index in (0, -1))
    support = device.support(problems[0].dtype)
    exact = problems[0].exact or device.arch < 80  # which has no TF32
    return _native.CudaTarget(
        support, device.blas, first, later, _blas_handle(), exact, CHUNK_BYTES
    )


def _blas_handle() -> int:
    try:
        return int(torch.cuda.current_blas_handle())
    except RuntimeError as error:
        if not torch.cuda.is_current_stream_capturing():
            raise
        raise RuntimeError(
            "cuBLAS cannot start during CUDA graph capture: run the model once, forward and "
            "backward, before capturing it"
        ) from error


def _allows_tf32(config: Config) -> bool:
    """Each module follows the switch that its stock counterpart follows."""
    switch = torch.backends.cuda.matmul if config.is_cell else torch.backends.cudnn.rnn
    return bool(switch.fp32_precision == "tf32")


def _problems_of(call: Call, backward: bool) -> list[Problem]:
    return problems(
        call.config,
        call.dtype,
        backward,
        call.dtype is torch.float32 and not _allows_tf32(call.config),
        call.steps == 1,
        call.packed,
        call.has_lengths,
        call.has_resets,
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
        )
        for layer in range(min(2, config.num_layers))
    ]


def properties(index: int, dtype: Dtype) -> Gpu:
    with torch.cuda.device(index):
        device = open_device(index)
        device.native.enter()
        return device.gpu(dtype)


def describe(call: Call) -> list[str]:
    lines = []
    for backward in False, True:
        for layer, problem in enumerate(_problems_of(call, backward)):
            gpu = properties(_index(call), problem.dtype)
            title = (
                f"{'backward' if backward else 'forward'}, {'later layers' if layer else 'layer 0'}"
            )
            lines.append(f"{title}: {planner.describe_choice(problem, call.batch, gpu)}")
    return lines
