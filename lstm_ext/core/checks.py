"""Validation. Native code trusts whatever passes here. Exception types follow nn.LSTM's."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext import _native
from lstm_ext.core import torch_private
from lstm_ext.core.config import Config, flat_weight_shapes, state_shapes, weight_shapes


def options(bidirectional: bool, reverse: bool, **rates: Any) -> None:
    if reverse and bidirectional:
        raise ValueError("reverse=True gives one direction, so bidirectional must be False")
    for name, rate in rates.items():
        if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
            raise ValueError(f"{name} must be a number from 0 to 1, got {rate!r}")


def call(
    config: Config, weights: Sequence[Tensor], input: Any, hx: Any, lengths: Any, resets: Any
) -> int:
    """Check everything about a call but the values of `lengths`, and return its batch size."""
    if isinstance(input, Tensor):
        if input.layout is not torch.strided or input.is_nested:
            raise RuntimeError("input must be a dense tensor, not a sparse or nested one")
        x, shape = input, input.shape
        rank = len(shape) + config.is_cell
        if rank == 3:
            batch = shape[0 if config.batch_first or config.is_cell else 1]
        elif rank == 2:
            batch = 1
        else:
            expected = "1D or 2D" if config.is_cell else "2D or 3D"
            raise ValueError(f"input must be {expected}, got {len(shape)}D")
        steps = 1 if config.is_cell else shape[1 if config.batch_first and rank == 3 else 0]
        batched = rank == 3
    elif isinstance(input, PackedSequence) and not config.is_cell:
        if lengths is not None:
            raise ValueError("lengths cannot be given with a PackedSequence, which has its own")
        x, batch, batched = input.data, _packed_batch(input), True
        steps, shape = input.batch_sizes.shape[0], x.shape
    else:
        raise TypeError(f"input must be a tensor, got {type(input).__name__}")

    if steps == 0:
        raise RuntimeError("input must have a sequence length larger than 0")
    if shape[-1] != config.input_size:
        raise RuntimeError(
            f"input.size(-1) must be equal to input_size. "
            f"Expected {config.input_size}, got {shape[-1]}"
        )
    eager = not torch.compiler.is_dynamo_compiling()
    if not (eager and _native.all_alike(x, weights, flat_weight_shapes(config))):
        _weights(config, weights, x, dense=x is input and not config.is_cell)
    if hx is not None:
        shapes = state_shapes(config, batch)
        if not batched:
            shapes = shapes[0][:-2] + shapes[0][-1:], shapes[1][:-2] + shapes[1][-1:]
        if not (eager and type(hx) is tuple and _native.all_alike(x, hx, shapes)):
            _state(config, hx, shapes, x)
    if lengths is not None:
        _row_argument("lengths", lengths, (batch,) if batched else ())
        if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
            raise ValueError(f"lengths must have an integer dtype, got {lengths.dtype}")
    if resets is not None:
        by_row = config.batch_first and x is input
        _row_argument(
            "resets",
            resets,
            (batch, steps) if by_row and batched else (steps, batch)[: 1 + batched],
        )
        if resets.dtype != torch.bool:
            raise ValueError(f"resets must have dtype torch.bool, got {resets.dtype}")
    return batch


def saved_weights(config: Config, weights: Sequence[Tensor], x: Tensor) -> None:
    """Assigning to a parameter's .data between the passes goes unnoticed by autograd."""
    shapes = flat_weight_shapes(config)
    if _native.all_alike(x, weights, shapes):
        return
    if any(
        (w.shape, w.device) != (shape, x.device) for w, shape in zip(weights, shapes, strict=True)
    ):
        raise RuntimeError("a weight changed its shape or device between forward and backward")


def autocast_is_on(x: Tensor) -> bool:
    device_type = x.device.type
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def compute_dtype(config: Config, x: Tensor, c0: Tensor | None) -> torch.dtype:
    """x's dtype, or the one that autocast asks for."""
    if not (_autocast_applies(x) and autocast_is_on(x)):
        return x.dtype
    asked = torch.get_autocast_dtype(x.device.type)
    if config.is_cell and x.is_cpu:  # there nn.LSTMCell never narrows its state
        return torch.promote_types(asked, (x if c0 is None else c0).dtype)
    return asked


def _autocast_applies(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _dtypes_agree(tensor: Tensor, x: Tensor) -> bool:
    if tensor.dtype == x.dtype:
        return True
    return _autocast_applies(tensor) and _autocast_applies(x) and autocast_is_on(x)


def _weights(config: Config, weights: Sequence[Tensor], x: Tensor, dense: bool) -> None:
    for weight, (name, shape) in zip(weights, weight_shapes(config).items(), strict=True):
        _like_input(name, weight, shape, x, ValueError if dense else RuntimeError)
        dense = False  # past the first weight, a wrong dtype is the module's fault


def _state(config: Config, hx: Any, shapes: Sequence[tuple[int, ...]], x: Tensor) -> None:
    is_stack = isinstance(hx, Tensor) and hx.dim() > 0
    if not (isinstance(hx, (tuple, list)) or is_stack) or len(hx) != 2:
        raise RuntimeError("hx must be a pair of tensors (h_0, c_0)")
    for name, state, shape in ("hx[0]", hx[0], shapes[0]), ("hx[1]", hx[1], shapes[1]):
        if config.is_cell and isinstance(state, Tensor) and state.dim() not in (1, 2):
            raise ValueError(f"{name} must be 1D or 2D, got {state.dim()}D")
        _like_input(name, state, shape, x, RuntimeError)


def _like_input(
    name: str, tensor: Any, shape: tuple[int, ...], x: Tensor, dtype_error: type[Exception]
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.shape != shape:
        raise RuntimeError(f"Expected {name} of size {shape}, got {tuple(tensor.shape)}")
    if tensor.device != x.device:
        raise RuntimeError(f"input is on {x.device} but {name} is on {tensor.device}")
    if not _dtypes_agree(tensor, x):
        raise dtype_error(f"input has dtype {x.dtype} but {name} has dtype {tensor.dtype}")


def _row_argument(name: str, tensor: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.shape != shape:
        raise RuntimeError(f"Expected {name} of size {shape}, got {tuple(tensor.shape)}")


def _packed_batch(input: PackedSequence) -> int:
    data, sizes, order, inverse = input
    if data.dim() != 2:
        raise RuntimeError(f"input.data must have 2 dimensions, got {data.dim()}")
    if sizes.dim() != 1 or sizes.dtype != torch.int64 or not sizes.is_cpu or sizes.shape[0] == 0:
        raise RuntimeError("input.batch_sizes must be a non-empty 1D int64 tensor on the CPU")
    traced = torch.compiler.is_compiling()
    batch = order.shape[0] if traced and order is not None else int(sizes[0])
    if not traced:  # the operator checks the values when the graph runs
        packing(sizes, data.shape[0], batch)
    for name, indices in ("sorted_indices", order), ("unsorted_indices", inverse):
        if indices is not None:
            _row_argument(f"input.{name}", indices, (batch,))
    return batch


def packing(batch_sizes: Tensor, lines: int, batch: int) -> None:
    sizes = batch_sizes.tolist()
    if sizes != sorted(sizes, reverse=True) or sizes[-1] < 1:
        raise RuntimeError("input.batch_sizes must be positive and must never increase")
    if sum(sizes) != lines or sizes[0] != batch:
        raise RuntimeError(
            f"input.batch_sizes describes {sum(sizes)} steps of {sizes[0]} sequences, "
            f"but input has {lines} steps of {batch}"
        )


def length_values(lengths: Tensor, steps: int, readable: bool) -> None:
    """Where reading the values would wait for the device, the device asserts instead."""
    message = "lengths must be from 0 to the number of steps"
    if torch_private.in_transform():  # vmap cannot batch an assertion, but indexing checks too
        lengths.new_empty(steps + 1).index_select(0, lengths)
    elif not (readable and lengths.is_cpu):
        torch_private.assert_on_device((lengths.clamp(0, steps) == lengths).all(), message)
    elif lengths.numel():
        shortest, longest = map(int, lengths.aminmax())
        if shortest < 0 or longest > steps:
            raise ValueError(f"{message} ({steps}), got values from {shortest} to {longest}")
