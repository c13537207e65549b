"""The two passes of a stack on native kernels: allocates the results and calls the device."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from lstm_ext.backends import cpu
from lstm_ext.backends.cuda import backend as cuda
from lstm_ext.core.config import Config, Outputs, Rows, directions, state_shapes

DTYPES = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})

Tensors = Sequence[Tensor | None]
# Pre-activations without bias, entering cell states, and the outputs of the inner layers.
Saved = tuple[Tensor | None, Tensor | None, Tensor | None]


def backend_for(x: Tensor) -> ModuleType | None:
    if x.dtype not in DTYPES:
        return None
    if x.is_cpu:
        return cpu
    return cuda if x.is_cuda and cuda.supports(x.get_device()) else None


def allocate_results(config: Config, rows: Rows, x: Tensor, save: bool) -> tuple[Outputs, Saved]:
    h_shape, c_shape = state_shapes(config, rows.batch)
    sides, hidden = directions(config), config.hidden_size
    *lines, _ = x.shape
    y = x.new_empty(*lines, sides * h_shape[-1])
    outputs = y, x.new_empty(*h_shape), x.new_empty(*c_shape)
    if not save:
        return outputs, (None, None, None)
    count = config.num_layers * sides
    return outputs, (
        None if config.save_memory else x.new_empty(count, *lines, 4 * hidden),
        x.new_empty(count, *lines, hidden),
        x.new_empty(config.num_layers - 1, *y.shape) if config.num_layers > 1 else None,
    )


def allocate_gradients(x: Tensor, others: Tensors, needed: Sequence[bool]) -> list[Tensor | None]:
    return [
        x.new_empty(*tensor.shape) if wanted and tensor is not None else None
        for tensor, wanted in zip((x, *others), needed, strict=True)
    ]


def forward(
    config: Config, rows: Rows, x: Tensor, others: Tensors, save: bool
) -> tuple[Outputs, Saved]:
    """`others` is h_0, c_0 and the flat weights. Native code casts them to x's dtype."""
    outputs, saved = allocate_results(config, rows, x, save)
    if rows.batch and config.hidden_size:
        backend = backend_for(x)
        assert backend
        backend.forward(config, rows, x, (x, *others), outputs, saved)
    return outputs, saved


def backward(
    config: Config,
    rows: Rows,
    x: Tensor,
    others: Tensors,
    y: Tensor | None,
    saved: Tensors,
    incoming: Tensors,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of x and of `others`, from those of y, h_n and c_n."""
    gradients = allocate_gradients(x, others, needed)
    if not (rows.batch and config.hidden_size):
        return [None if gradient is None else gradient.zero_() for gradient in gradients]
    backend = backend_for(x)
    assert backend
    backend.backward(config, rows, x, (x, *others), y, saved, incoming, gradients)
    return gradients
