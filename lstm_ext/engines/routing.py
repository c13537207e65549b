"""Decides what serves a call: the kernels, the reference or torch's own operator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lstm_ext.backends import passes
from lstm_ext.core import torch_private
from lstm_ext.core.call import Call, Engine
from lstm_ext.core.config import Config, extensions
from lstm_ext.engines import compiled, eager, fallback, watching
from lstm_ext.engines.autograd import PLAIN_TYPES


class Route(NamedTuple):
    engine: Engine | None  # None is torch's own operator
    description: str


KERNELS = Route(eager.run, "the fused kernels")
OPERATOR = Route(compiled.run, "the fused kernels, as a torch.library operator")
NO_KERNEL = Route(None, "torch's own operator, since no kernel serves this device and dtype")
NO_KERNEL_EXTENDED = Route(
    fallback.run, "the reference, since no kernel serves this device and dtype"
)
TRANSFORMED = Route(fallback.run, "the reference, which torch.func and forward AD can transform")
EXPORTED = Route(None, "torch's own operator, so that the artefact runs without lstm_ext")
INTERCEPTED = Route(None, "torch's own operator, which a tensor subclass or dispatch mode can see")
INTERCEPTED_EXTENDED = Route(
    fallback.run, "the reference, which a tensor subclass or dispatch mode can see"
)
NOT_ENABLED = Route(None, "torch's own operator, since it is not fused and enable() is off")
DECLINED = Route(None, "torch's own operator, since the kernels do not take such a call")


def is_plain_eager() -> bool:
    """Whether nothing but a call's own arguments can decide its route and its dtype."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or watching.watchers
        or torch_private.is_tracing()
        or torch_private.in_transform()
        or torch_private.in_dispatch_mode()
        or torch_private.any_autocast_enabled()
    )


def choose(call: Call, tensors: Sequence[Any]) -> Route:
    """`tensors` holds the input, the states and the weights."""
    compiling = torch.compiler.is_dynamo_compiling()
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
        return INTERCEPTED_EXTENDED if _is_extended(call) else INTERCEPTED
    if call.device.type == "meta":
        return OPERATOR
    if passes.backend_for(call) is None:
        return NO_KERNEL_EXTENDED if _is_extended(call) else NO_KERNEL
    return OPERATOR if compiling else KERNELS


def _is_extended(call: Call) -> bool:
    return bool(extensions(call.config)) or call.has_lengths or call.has_resets


def in_use(config: Config, lengths: Any = None, resets: Any = None) -> list[str]:
    """The options and arguments that torch's layers lack."""
    arguments = ["lengths"] * (lengths is not None) + ["resets"] * (resets is not None)
    return extensions(config) + arguments


def refuse_extensions(fate: str, config: Config, lengths: Any = None, resets: Any = None) -> None:
    if names := in_use(config, lengths, resets):
        stock = "nn.GRU" if config.is_gru else "nn.LSTM"
        raise NotImplementedError(
            f"a layer that uses {', '.join(names)} cannot be {fate}: {stock} has no such option"
        )
