"""The three places where this package changes what Dynamo and the exporters do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
import wrapt
from torch import Tensor


@contextmanager
def layers_of_any_length(name: str) -> Iterator[None]:
    """Let torch.export find the operator's shapes without unrolling it, which fixes the length."""
    from torch.export import _patches

    operator = getattr(torch.ops.aten, name).input
    loop = getattr(_patches, f"{name}_while_loop_impl", None) or partial(_elman_loop, name)

    def with_states_shaped(x: Tensor, hx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        """On torch 2.11 the loop gives them an axis too many."""
        y, *states = loop(x, hx, *arguments)
        return y, *map(Tensor.view_as, states, [hx] if isinstance(hx, Tensor) else hx)

    try:
        with _patches._register_rnn_while_loop_decomposition(operator, with_states_shaped):
            operator._dispatch_cache.clear()
            yield
    finally:
        operator._dispatch_cache.clear()


def _elman_loop(name: str, x: Tensor, hx: Tensor, weights: Any, bias: bool, *options: Any) -> Any:
    """What torch has for the LSTM and the GRU alone."""
    from torch.export import _patches

    activate = torch.tanh if name == "rnn_tanh" else torch.relu

    def direction(x: Tensor, h: Tensor, weights: Any, bias: bool, reverse: bool = False) -> Any:
        from_x = F.linear(x.flip(0) if reverse else x, weights[0]) + sum(weights[2:])
        weight_hh = weights[1].clone()  # on a GPU it shares its memory with the other weights

        def step(t: Tensor, y: Tensor, h: Tensor) -> Any:
            h = activate(from_x.index_select(0, t[None])[0] + F.linear(h, weight_hh))
            return t + 1, y.index_copy(0, t[None], h[None]), h

        start = x.new_zeros((), dtype=torch.int64), torch.zeros_like(from_x), h.clone()
        _, y, h = _patches.while_loop(lambda t, y, h: t < y.size(0), step, start)
        return y.flip(0) if reverse else y, h

    grouped = _patches.gather_params(weights, bias, False)
    arguments = x, hx.unbind(0), grouped, bias, *options, direction
    y, last = _patches._rnn_helper(*arguments)
    return y, torch.stack(last)


def let_dynamo_trace(cls: type) -> None:
    """Lift Dynamo's refusal of nn.LSTM for one subclass, without importing Dynamo before its use.

    Its global switch would break the compiled training of stock LSTMs in the same process.
    """

    def wrap_module(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        if not (args and isinstance(args[0], cls)):
            return wrapped(*args, **kwargs)
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrapped(*args, **kwargs)

    def patch(builder: ModuleType) -> None:
        # Should the method or the switch go, the cost is at most a graph break.
        if hasattr(builder.VariableBuilder, "wrap_module") and hasattr(builder.config, "allow_rnn"):
            wrapt.wrap_function_wrapper(builder, "VariableBuilder.wrap_module", wrap_module)

    wrapt.register_post_import_hook(patch, "torch._dynamo.variables.builder")


def after_onnx_optimization(edit: Callable[[Any], None]) -> None:
    """Let `edit` change the model that torch.onnx.export optimized, without importing it here."""

    def optimize(wrapped: Callable[..., Any], program: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        edit(program.model)

    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module, "ONNXProgram.optimize", optimize),
        "torch.onnx._internal.exporter._onnx_program",
    )
