"""Decides what serves a call: the kernels, the reference or torch's own operator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lstm_ext.backends import passes
from lstm_ext.core import torch_private
from lstm_ext.core.config import Config, Engine, extensions
from lstm_ext.engines import compiled, eager, fallback


class Route(NamedTuple):
    engine: Engine | None  # None is torch's own operator
    description: str


KERNELS = Route(eager.run, "the fused kernels")
OPERATOR = Route(compiled.run, "the fused kernels, as a torch.library operator")
NO_KERNEL = Route(fallback.run, "the reference, since no kernel serves this device and dtype")
TRANSFORMED = Route(fallback.run, "the reference, which torch.func and forward AD can transform")
EXPORTED = Route(None, "torch's own operator, so that the artefact runs without lstm_ext")
INTERCEPTED = Route(None, "torch's own operator, which a tensor subclass or dispatch mode can see")
INTERCEPTED_EXTENDED = Route(
    fallback.run, "the reference, which a tensor subclass or dispatch mode can see"
)


def choose(
    config: Config, x: Tensor, others: Sequence[Any], lengths: Any = None, resets: Any = None
) -> Route:
    """`others` holds the states and the weights."""
    compiling = torch.compiler.is_dynamo_compiling()
    if torch_private.is_exporting() or (not compiling and torch.jit.is_tracing()):
        refuse_extensions("exported or traced", config, lengths, resets)
        return EXPORTED
    if torch_private.in_transform():
        return TRANSFORMED
    plain = eager.PLAIN_TYPES
    if compiling:
        intercepted = any(type(tensor) not in plain for tensor in (x, *others))
    else:
        is_plain = type(x) in plain and plain.issuperset(map(type, others))
        intercepted = not is_plain or torch_private.in_dispatch_mode()
    if intercepted:
        return INTERCEPTED_EXTENDED if _in_use(config, lengths, resets) else INTERCEPTED
    if passes.backend_for(x) is None:
        return OPERATOR if x.is_meta else NO_KERNEL
    return OPERATOR if compiling else KERNELS


def _in_use(config: Config, lengths: Any, resets: Any) -> list[str]:
    return (
        extensions(config) + ["lengths"] * (lengths is not None) + ["resets"] * (resets is not None)
    )


def refuse_extensions(fate: str, config: Config, lengths: Any = None, resets: Any = None) -> None:
    if names := _in_use(config, lengths, resets):
        raise NotImplementedError(
            f"a layer that uses {', '.join(names)} cannot be {fate}: nn.LSTM has no such option"
        )
