"""Every use of a private torch API. Tested on torch 2.11, 2.13, 2.14 and 2.16."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
import wrapt
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

_Function = TypeVar("_Function")
# What a module stores for TorchScript, which can read nothing that is computed or found by name.
FOR_SCRIPT = "_scripted_config", "_scripted_weights"

assert_on_device = torch._assert_async
overload_method = torch._jit_internal._overload_method
any_autocast_enabled = torch._C._is_any_autocast_enabled
fp32_precision = torch._C._get_fp32_precision_getter  # the public properties take 20 times as long
cudnn_enabled = torch._C._get_cudnn_enabled
cudnn_benchmark = torch._C._get_cudnn_benchmark
is_tracing = torch._C._is_tracing
PARAMETERS = "_parameters"  # the key of a module's own in its dict
_transforms_are_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
has_storage = torch._C._has_storage
# Takes sizes, strides and a dtype. It skips the dispatcher, which saves a third of the time.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
unwrap_dead = torch._functorch.utils.unwrap_dead_wrappers


def in_dispatch_mode() -> bool:
    """In this thread. torch's own flag is shared by all."""
    return _dispatch_modes() > 0 or (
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
    return _transforms_are_active() or forward_ad._current_level >= 0


def is_tracing_or_transforming() -> bool:
    """True at least where any of is_tracing, in_transform and in_dispatch_mode is, but faster."""
    return (
        is_tracing()
        or _transforms_are_active()
        or _dispatch_modes() > 0
        or forward_ad._current_level >= 0
        or _python_dispatch._is_in_torch_dispatch_mode
    )


def saved_is_ours_to_overwrite(ctx: Any) -> bool:
    """Whether backward is the last reader of its first saved tensor. Hooks may have shared it."""
    is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
    return not is_kept and ctx._raw_saved_tensors[0].unpack_hook is None


def autograd_within_an_operator() -> Any:
    """The dispatcher turns it off beneath an operator that has no autograd kernel."""
    return torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False)


def next_node_number() -> int:
    """Autograd numbers a thread's nodes as they are made, and backward runs the highest first."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def backward_id() -> int:
    return torch._C._current_graph_task_id()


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


def holds_any(module: nn.Module, names: list[str]) -> bool:
    """It reads every parameter in turn, since a tracer lists them in the order of first use."""
    is_held = {name: value is not None for name, value in module._parameters.items()}
    return any(is_held[n] if n in is_held else getattr(module, n) is not None for n in names)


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

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        drop_flat_weights(self)

    def store_weights_for_script(self) -> None:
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
    __setstate__ = nn.RNNBase.__setstate__

    def stored_flat_weights(self: Any) -> list[Tensor]:
        self._update_flat_weights()
        return self._flat_weights


def drop_flat_weights(module: nn.Module) -> None:
    for name in "_flat_weights", *FOR_SCRIPT:
        vars(module).pop(name, None)


def store_flat_weights(module: nn.Module) -> None:
    """For one of torch's layers. On a GPU it also moves the weights into cuDNN's one buffer."""
    drop_flat_weights(module)
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


def flat_weights(layers: nn.RNNBase) -> list[Tensor]:
    return current_weights(layers, layers._flat_weights_names)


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
