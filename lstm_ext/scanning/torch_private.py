"""The private torch APIs that only `scan` uses."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

storage_of = torch._C._storage_address  # type: ignore[attr-defined]
forward_ad_enabled = torch._C._is_fwd_grad_enabled  # type: ignore[attr-defined]
without_autocast = torch._C._DisableAutocast
without_dispatch_modes = torch._C._DisableTorchDispatch
dispatch_modes = torch._C._len_torch_dispatch_stack
without_dynamo = torch._disable_dynamo


class DispatchMode(TorchDispatchMode):
    """Active in this thread alone: torch's own `with` also sets flags that all threads share."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it would import Dynamo, which takes a second

    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *_: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)


def schema_of(op: Any) -> Any:
    return op._schema


def direct_call(op: Any) -> Callable[..., Any]:
    """The operator without its Python wrapper."""
    return op._op  # type: ignore[no-any-return]


def has_kernel(op: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def composite_kernel(op: Any) -> Callable[..., Any]:
    """The operator as calls of others, which is how it runs wherever autograd does."""
    key = torch.DispatchKey.CompositeImplicitAutograd
    return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)


def references(tensors: list[Any]) -> list[int]:
    """How many Python references each has, plus a constant. All of C++'s together count as one."""
    return [sys.getrefcount(tensor) - (tensor._use_count() > 1) for tensor in tensors]


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    autograd: Any = torch._C._autograd
    popped = []
    while hooks := autograd._top_saved_tensors_default_hooks(False):
        popped.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(popped):
            autograd._push_saved_tensors_default_hooks(*hooks)
