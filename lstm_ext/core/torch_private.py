"""Every use of a private torch API. Tested on torch 2.11, 2.13, 2.14 and 2.16."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

import torch
import wrapt
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

_Function = TypeVar("_Function")

assert_on_device = torch._assert_async
overload_method = torch._jit_internal._overload_method
any_autocast_enabled = torch._C._is_any_autocast_enabled
in_dispatch_mode = _python_dispatch.is_in_torch_dispatch_mode
is_tracing = torch._C._is_tracing
graph_is_kept = torch._C._autograd._get_current_graph_task_keep_graph
has_storage = torch._C._has_storage
unwrap_dead = torch._functorch.utils.unwrap_dead_wrappers


def _exporting_flag() -> bool:
    return bool(torch.compiler._is_exporting_flag)


# On torch 2.11 the public function is true under plain torch.compile too.
is_exporting = _exporting_flag if torch.__version__ < "2.13" else torch.compiler.is_exporting


def in_transform() -> bool:
    """Inside torch.func or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def direct_apply(function: type) -> Any:
    """An autograd Function's apply, without the Python that serves torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def constant_under_dynamo(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without the second that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def current_weights(module: nn.Module, names: list[str]) -> list[Tensor]:
    """getattr for each name, without the slow path that finding a parameter takes."""
    parameters: dict[str, Any] = module._parameters
    return [parameters[name] if name in parameters else getattr(module, name) for name in names]


def drop_forward_hooks(module: nn.Module) -> None:
    module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()


def set_weight_names(layers: nn.RNNBase, names: list[str]) -> None:
    """Let torch's bookkeeping cover more parameters. Each direction has equally many."""
    count = len(names) // len(layers._all_weights)
    layers._all_weights = [names[first : first + count] for first in range(0, len(names), count)]
    layers._flat_weights_names = names
    layers._init_flat_weights()


class ScriptableLayers(nn.RNNBase):
    def scripted_weights(self) -> list[Tensor]:
        """TorchScript cannot look weights up by name."""
        return self._flat_weights  # type: ignore[return-value]


def flat_weights(layers: nn.RNNBase) -> list[Tensor]:
    return current_weights(layers, layers._flat_weights_names)


@contextmanager
def layers_of_any_length(is_gru: bool) -> Iterator[None]:
    """Let torch.export find the operator's shapes without unrolling it, which fixes the length."""
    from torch.export import _patches

    name = "gru" if is_gru else "lstm"
    kernels_in_use = getattr(torch.ops.aten, name).input._dispatch_cache
    try:
        with getattr(_patches, f"register_{name}_while_loop_decomposition")():
            kernels_in_use.clear()
            yield
    finally:
        kernels_in_use.clear()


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
