"""Says which kernels a call would run, and why."""

from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.backends import passes
from lstm_ext.core import checks
from lstm_ext.core.config import Rows
from lstm_ext.engines import routing
from lstm_ext.modules import FusedLSTM, FusedLSTMCell


def explain(
    module: FusedLSTM | FusedLSTMCell,
    input: Any,
    hx: Any = None,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
) -> str:
    """Describe what `module(input, ...)` would run here and now, without running it."""
    if not isinstance(module, (FusedLSTM, FusedLSTMCell)):
        raise TypeError(f"module must be a FusedLSTM or FusedLSTMCell, got {type(module).__name__}")
    config, weights = module.fused_config(), module.current_weights()
    batch = checks.call(config, weights, input, hx, lengths, resets)
    packed = isinstance(input, PackedSequence)
    x = input.data if packed else input
    route = routing.choose(config, x, (*(() if hx is None else hx), *weights), lengths, resets)
    x = x.to(checks.compute_dtype(config, x, None if hx is None else hx[1]))
    lines = [f"{type(module).__name__} in {x.dtype} on {x.device} runs {route.description}."]
    backend = passes.backend_for(x)
    if backend and route is routing.KERNELS and batch:
        if not packed and x.dim() + config.is_cell == 2:
            config = config._replace(batch_first=False)
        rows = Rows(input.batch_sizes if packed else None, lengths, resets, None, batch)
        lines += backend.describe(config, rows, x)
    return "\n".join(lines)
