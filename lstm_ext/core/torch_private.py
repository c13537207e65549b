"""torch's private APIs for its modes, its switches and autograd."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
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
