"""Stands torch's own module in for a fused one, for torch.fx and for quantization."""

from typing import Any

from torch import nn
from torch.fx import Proxy

from lstm_ext.modules import flat_weights, hooks


def stock_twin(layer: Any) -> nn.Module:
    """A torch module that shares this one's parameters, without its forward hooks."""
    twin: nn.Module = layer.stock_class.__new__(layer.stock_class)
    vars(twin).update({k: v for k, v in vars(layer).items() if k not in layer.extra_options})
    hooks.drop_forward_hooks(twin)
    flat_weights.store(twin)
    return twin


def record_call(layer: nn.Module, input: Proxy, hx: Any) -> Any:
    """Record a call to the twin, which is a leaf to torch.fx. The layer's hooks are traced."""
    if any(isinstance(value, Proxy) for value in vars(layer).values()):
        raise NotImplementedError("a hook sets this layer's weights: unfuse it for torch.fx")
    tracer: Any = input.tracer
    graph, path = tracer.graph, tracer.path_of_module(layer)

    # The GraphModule takes the layer itself from the model, and then generates its code.
    def swap_in_the_twin(code: list[str]) -> list[str]:
        owner = graph.owning_module
        if (
            owner is not None
            and dict(owner.named_modules(remove_duplicate=False)).get(path) is layer
        ):
            owner.set_submodule(path, stock_twin(layer))
        return code

    graph.on_generate_code(lambda earlier: lambda code: swap_in_the_twin((earlier or list)(code)))
    return tracer.create_proxy("call_module", path or "stock", (input, hx), {})
