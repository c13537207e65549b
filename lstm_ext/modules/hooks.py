"""A module's forward hooks, which are private to torch."""

import inspect
from collections import OrderedDict
from typing import Any

import torch
from torch import nn


def pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def run_pre_hooks(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """As a call of the module would, unless this happens within one, which has run them."""
    hooks = [*nn.modules.module._global_forward_pre_hooks.items()]
    hooks += module._forward_pre_hooks.items()
    if not hooks or (not torch.compiler.is_dynamo_compiling() and _is_within_a_call(module)):
        return args, kwargs
    for number, hook in hooks:
        if number in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    return args, kwargs


def _is_within_a_call(module: nn.Module) -> bool:
    names = {nn.Module._call_impl.__code__: "self", run_pre_hooks.__code__: "module"}
    frame: Any = inspect.currentframe()
    frame = frame.f_back
    while frame := frame.f_back:
        if frame.f_code in names and frame.f_locals[names[frame.f_code]] is module:
            return True
    return False


def pruned_name(hook: Any) -> str:
    return str(hook._tensor_name)


def drop_forward_hooks(module: nn.Module) -> None:
    module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()
