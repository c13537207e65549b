"""Says which kernels a call would run, and why."""

from typing import Any

from torch import Tensor

from lstm_ext.backends import passes
from lstm_ext.core import checks
from lstm_ext.engines import routing, stack
from lstm_ext.modules.base import Fused


def explain(
    module: Fused,
    input: Any,
    hx: Any = None,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
) -> str:
    """Describe what `module(input, ...)` would run here and now, without running it."""
    if not isinstance(module, Fused):
        raise TypeError(f"module must be a fused layer or cell, got {type(module).__name__}")
    config = module.fused_config()
    weights = module.current_weights(config)
    lengths, resets = checks.as_tensor("lengths", lengths), checks.as_tensor("resets", resets)
    call = checks.describe(config, weights, input, hx, lengths, resets)
    route = routing.choose(call, stack.inputs_of(call, weights, input, hx))
    lines = [f"{type(module).__name__} in {call.dtype} on {call.device} runs {route.description}."]
    backend = passes.backend_for(call)
    if backend and route is routing.KERNELS and call.batch:
        lines += backend.describe(call)
    return "\n".join(lines)
