"""Decides what serves a call: the kernels, the reference or torch's own operator."""

from collections.abc import Sequence
from typing import Any

import torch

from lstm_ext.backends import cpu, passes
from lstm_ext.core import torch_private
from lstm_ext.core.call import Call, Route
from lstm_ext.core.config import Config, cell_kind, extensions
from lstm_ext.engines import compiled, eager, observer, reference
from lstm_ext.engines.autograd import PLAIN_TYPES


def _unfused(reason: str, advice: str = "") -> tuple[Route, Route]:
    """For a call that torch's operator can serve, and for one with an option that it lacks."""
    return (
        Route(None, f"torch's own operator, {reason}", advice=advice),
        Route(reference.run, f"the reference, {reason}", advice=advice),
    )


KERNELS = Route(eager.run, "the fused kernels", fused=True)
OPERATOR = compiled.ROUTE
TRANSFORMED = Route(reference.run, "the reference, which torch.func and forward AD can transform")
EXPORTED = Route(None, "torch's own operator, so that the artefact runs without lstm_ext")
NOT_ENABLED = Route(
    None,
    "torch's own operator, since it is not fused and enable() is off",
    advice="call lstm_ext.fuse(model) or lstm_ext.enable()",
)
DECLINED = Route(None, "torch's own operator, since the kernels do not take such a call")
AMX = Route(None, "torch's own operator, which multiplies bfloat16 faster on this processor's AMX")
INSPECTED = Route(reference.run, "the reference, since torch's operator hides its steps")
NO_KERNEL = _unfused("since no kernel serves this device and dtype")
SET_ASIDE = _unfused("since no kernel for this call works on this GPU", "see the KernelWarning")
INTERCEPTED = _unfused("which a tensor subclass or dispatch mode can see")
COMPARED = _unfused("for a comparison")


def is_plain_eager() -> bool:
    """Whether nothing but a call's own arguments can decide its route."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or observer.use_torch
        or torch_private.is_tracing_or_transforming()
    )


def before_validation(config: Config, lengths: Any, resets: Any) -> Route | None:
    """A trace would record the checks, and a comparison would charge torch with their time."""
    if torch.jit.is_tracing():
        return EXPORTED
    return COMPARED[0] if observer.use_torch and not in_use(config, lengths, resets) else None


def choose(call: Call, tensors: Sequence[Any]) -> Route:
    """`tensors` holds the input, the states and the weights."""
    compiling = torch.compiler.is_dynamo_compiling()
    is_extended = bool(extensions(call.config)) or call.has_lengths or call.has_resets
    if torch_private.is_exporting() or (not compiling and torch_private.is_tracing()):
        return EXPORTED
    if torch_private.in_transform():
        return TRANSFORMED
    if compiling:
        intercepted = any(type(tensor) not in PLAIN_TYPES for tensor in tensors)
    else:
        is_plain = PLAIN_TYPES.issuperset(map(type, tensors))
        intercepted = not is_plain or torch_private.in_dispatch_mode()
    if intercepted:
        return INTERCEPTED[is_extended]
    if observer.use_torch:
        return COMPARED[is_extended]
    if call.device.type == "meta":
        return OPERATOR
    if passes.backend_for(call) is None:
        return NO_KERNEL[is_extended]
    if compiling:
        return OPERATOR
    is_torchs = not (is_extended or call.config.save_memory) and call.device.type == "cpu"
    return AMX if is_torchs and cpu.yields_to_torch(call) else KERNELS


def in_use(config: Config, lengths: Any = None, resets: Any = None) -> list[str]:
    """The options and arguments that torch's layers lack."""
    arguments = ["lengths"] * (lengths is not None) + ["resets"] * (resets is not None)
    return extensions(config) + arguments


def refuse_extensions(fate: str, config: Config, lengths: Any = None, resets: Any = None) -> None:
    if names := in_use(config, lengths, resets):
        raise NotImplementedError(
            f"a layer that uses {', '.join(names)} cannot be {fate}: "
            f"nn.{cell_kind(config).stock_name} has no such option"
        )
