"""From a call to the problems that the planner takes."""

import os
from functools import cache, lru_cache
from typing import cast

import torch

from lstm_ext.backends.cuda.plan import Dtype, Problem
from lstm_ext.core import torch_private
from lstm_ext.core.call import Call
from lstm_ext.core.config import Config, directions, layer_input_size, output_size


def is_exact(dtype: torch.dtype, on_cudnn: bool) -> bool:
    """Whether float32 may not use TF32. `on_cudnn` says that torch would give the call to cuDNN."""
    if dtype is not torch.float32:
        return False
    on_cudnn = on_cudnn and torch_private.cudnn_enabled()
    switch = torch_private.fp32_precision("cuda", "rnn" if on_cudnn else "matmul")
    return switch != "tf32" or _tf32_is_overridden()


@cache
def _tf32_is_overridden() -> bool:
    """NVIDIA's libraries read this once too."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def problems_of(call: Call, backward: bool) -> list[Problem]:
    rows = call.packed, call.has_lengths, call.has_resets
    return problems(
        call.config,
        call.dtype,
        backward,
        is_exact(call.dtype, not call.config.is_cell),
        call.steps == 1,
        *rows,
        call.every_step,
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
