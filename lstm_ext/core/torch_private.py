"""Every use of a private torch API. Tested on torch 2.11, 2.13, 2.14 and 2.16."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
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
fp32_precision = torch._C._get_fp32_precision_getter  # the public properties take 20 times as long
cudnn_enabled = torch._C._get_cudnn_enabled
cudnn_benchmark = torch._C._get_cudnn_benchmark
is_tracing = torch._C._is_tracing
graph_is_kept = torch._C._autograd._get_current_graph_task_keep_graph
own_parameters = attrgetter("_parameters")
has_storage = torch._C._has_storage
unwrap_dead = torch._functorch.utils.unwrap_dead_wrappers


def in_dispatch_mode() -> bool:
    """In this thread. torch's own flag is shared by all."""
    return torch._C._len_torch_dispatch_stack() > 0 or (
        _python_dispatch.is_in_torch_dispatch_mode()
        and torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
    )


def _exporting_flag() -> bool:
    return bool(torch.compiler._is_exporting_flag)


# On torch 2.11 the public function is true under plain torch.compile too.
_any_export = _exporting_flag if torch.__version__ < "2.13" else torch.compiler.is_exporting


def is_exporting() -> bool:
    """In this thread."""
    return _any_export() and (torch.compiler.is_dynamo_compiling() or in_dispatch_mode())


def is_compiling() -> bool:
    """In this thread."""
    return torch.compiler.is_dynamo_compiling() or is_exporting()


def raw_stream(index: int) -> int:
    """The current stream of a GPU, without making a Stream object."""
    return int(torch._C._cuda_getCurrentRawStream(index))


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


def hidden_from_dynamo(function: _Function) -> _Function:
    """Between graphs, Dynamo leaves it and its callees alone. Unlike `disable`, this is free."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)  # type: ignore[attr-defined]
    return function


@contextmanager
def tracing_paused() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def absent_input(graph: Any) -> Any:
    """For an optional input of an ONNX node, under the TorchScript exporter."""
    return graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())


def current_weights(module: nn.Module, names: list[str]) -> list[Tensor]:
    """getattr for each name, without the slow path that finding a parameter takes."""
    parameters: dict[str, Any] = module._parameters
    return [parameters[name] if name in parameters else getattr(module, name) for name in names]


def weight_names(layers: nn.RNNBase) -> list[str]:
    return layers._flat_weights_names


def pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def pruned_name(hook: Any) -> str:
    return str(hook._tensor_name)


class WatchedWeights(nn.Module):
    """Hears of moves, casts and loaded state dicts."""

    def weights_changed(self) -> None:
        raise NotImplementedError

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        module = super()._apply(*arguments, **options)
        self.weights_changed()
        return module

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self.weights_changed()


def drop_forward_hooks(module: nn.Module) -> None:
    module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()


def set_weight_names(layers: nn.RNNBase, names: list[str]) -> None:
    """Let torch's bookkeeping cover more parameters. Each direction has equally many."""
    count = len(names) // len(layers._all_weights)
    layers._all_weights = [names[first : first + count] for first in range(0, len(names), count)]
    layers._flat_weights_names = names
    layers._init_flat_weights()


class FreshFlatWeights(nn.RNNBase):
    """torch stores a list of the weights that only its forward refreshes. This stores none."""

    @property
    def _flat_weights(self) -> list[Any]:
        return [getattr(self, name, None) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, _: Any) -> None:
        pass

    def _update_flat_weights(self) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k != "_scripted_weights"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        drop_flat_weights(self)

    def store_weights_for_script(self) -> None:
        """TorchScript cannot look weights up by name, and reads only what is stored."""
        vars(self)["_scripted_weights"] = self._flat_weights

    def scripted_weights(self) -> list[Tensor]:
        return self._scripted_weights  # type: ignore[return-value]


class Absent:
    """Hides an inherited attribute, which leaves the name to the instance and its submodules."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        raise AttributeError


class StoredFlatWeights:
    """Undoes FreshFlatWeights, for subclasses that may write to torch's list."""

    _flat_weights: Any = Absent()
    _update_flat_weights = nn.RNNBase._update_flat_weights
    __getstate__ = nn.RNNBase.__getstate__
    __setstate__ = nn.RNNBase.__setstate__

    def stored_flat_weights(self: Any) -> list[Tensor]:
        self._update_flat_weights()
        return self._flat_weights


def drop_flat_weights(module: nn.Module) -> None:
    for name in "_flat_weights", "_scripted_weights":
        vars(module).pop(name, None)


def store_flat_weights(module: nn.Module) -> None:
    """For one of torch's layers. On a GPU it also moves the weights into cuDNN's one buffer."""
    if isinstance(module, nn.RNNBase):
        drop_flat_weights(module)
        module._init_flat_weights()


def flat_weights(layers: nn.RNNBase) -> list[Tensor]:
    return current_weights(layers, layers._flat_weights_names)


@contextmanager
def layers_of_any_length(is_gru: bool) -> Iterator[None]:
    """Let torch.export find the operator's shapes without unrolling it, which fixes the length."""
    from torch.export import _patches

    name = "gru" if is_gru else "lstm"
    operator = getattr(torch.ops.aten, name).input
    loop = getattr(_patches, f"{name}_while_loop_impl")

    def with_states_shaped(x: Tensor, hx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        """On torch 2.11 the loop gives them an axis too many."""
        y, *states = loop(x, hx, *arguments)
        return y, *map(Tensor.view_as, states, [hx] if is_gru else hx)

    try:
        with _patches._register_rnn_while_loop_decomposition(operator, with_states_shaped):
            operator._dispatch_cache.clear()
            yield
    finally:
        operator._dispatch_cache.clear()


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
