"""Watches a cell's Python calls for what never reaches the dispatcher."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lstm_ext.core.torch_private import hidden_from_dynamo
from lstm_ext.scanning.tracing import shortcuts

if TYPE_CHECKING:
    from lstm_ext.scanning.tracing.recorder import Recorder

_READS = "reads a value that changes from step to step"
_READERS = "tolist numpy data_ptr untyped_storage __array__ __dlpack__ __repr__ __format__"
_OF_A_STEP = {getattr(Tensor, name): _READS for name in _READERS.split()}
_OF_A_STEP[Tensor.data.__set__] = "replaces a tensor's data"  # type: ignore[attr-defined]
_OF_ANY_TENSOR = dict.fromkeys(
    [Tensor.register_hook, Tensor.retain_grad, Tensor.backward, torch.autograd.grad],
    "needs autograd's graph of every step",
)


def _matmul(a: Tensor, b: Any) -> Any:
    """torch would copy a stack of weights for each batch row, and hide that they are equal."""
    are_stacks = isinstance(b, Tensor) and a.dim() > 2 and b.dim() > 2
    if are_stacks and a.shape[:-2] != b.shape[:-2] and a.shape[-1] == b.shape[-2]:
        return lambda a, b: torch.einsum("...ij,...jk->...ik", a, b).contiguous()
    return None


def _one_hot(indices: Tensor, classes: int) -> Any:
    """On the CPU torch's reads the indices to check them. `scatter` checks them too."""
    if classes <= 0 or indices.dtype != torch.int64:
        return None
    return lambda x, _: x.new_zeros(*x.shape, classes).scatter(-1, x[..., None], 1)


# Each gives a function to call in place of torch's, or None.
_REWRITES: dict[Any, Any] = dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul)
_REWRITES[F.one_hot] = _one_hot
_QUERIES = {
    Tensor.dim,
    Tensor.size,
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device")),
}
_WATCHED = {*_OF_A_STEP, *_OF_ANY_TENSOR, *_REWRITES}


class FunctionWatcher(TorchFunctionMode):
    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder

    @hidden_from_dynamo
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _WATCHED:
            if function in _REWRITES:
                positional = (*args, kwargs["num_classes"]) if "num_classes" in kwargs else args
                fits = len(positional) == len(args) + len(kwargs) == 2
                if fits and (rewritten := _REWRITES[function](*positional)):
                    return rewritten(*positional)
            elif function in _OF_ANY_TENSOR:
                self.recorder.refuse(function.__name__, _OF_ANY_TENSOR[function])
            elif self.recorder.depends(args[0]):
                self.recorder.refuse(function.__name__, _OF_A_STEP[function])
        if function not in _QUERIES and self.recorder.may_take_shortcut(args):
            return shortcuts.call(self.recorder, function, args, kwargs)
        return function(*args, **kwargs)
