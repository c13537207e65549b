"""Validation. Exception types follow those of torch's layers."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext._native import signature
from lstm_ext.core import autocast, torch_private
from lstm_ext.core.bounded import remember
from lstm_ext.core.call import Call, Shape, as_states, state_shapes
from lstm_ext.core.config import Config, cell_kind, weight_shapes

MOST_STEPS = 1 << 30  # the kernels count steps in 32 bits
_valid_weights: dict[tuple[Any, ...], bool] = {}


def options(bidirectional: bool, reverse: bool, **rates: Any) -> None:
    if reverse and bidirectional:
        raise ValueError("reverse=True gives one direction, so bidirectional must be False")
    for name, rate in rates.items():
        if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
            raise ValueError(f"{name} must be a number from 0 to 1, got {rate!r}")


def as_tensors(lengths: Any, resets: Any) -> tuple[Tensor | None, Tensor | None]:
    """They may also be lists or NumPy arrays."""
    return as_tensor("lengths", lengths), as_tensor("resets", resets)


def as_tensor(name: str, values: Any) -> Tensor | None:
    if values is None or isinstance(values, Tensor):
        return values
    try:
        if isinstance(values, np.ndarray):  # torch refuses negative strides
            return torch.from_numpy(values.copy())
        empty = isinstance(values, (list, tuple)) and not values
        return torch.tensor(values, dtype=torch.int64 if empty else None, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or a list of numbers: {error}") from None


def describe(
    config: Config,
    weights: Sequence[Tensor],
    input: Any,
    hx: Any,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
) -> Call:
    """Check everything about a call but the values of `lengths` and `resets`."""
    packed = isinstance(input, PackedSequence) and not config.is_cell
    if packed:
        if lengths is not None:
            raise ValueError("lengths cannot be given with a PackedSequence, which has its own")
        x, batched, batch_first = input.data, True, False
        batch, steps, tokens = _packed_batch(input), input.batch_sizes.shape[0], x.shape[0]
    else:
        x, batched = input, _is_batched(config, input)
        batch_first = batched and config.batch_first
        steps = 1 if config.is_cell else x.shape[int(batch_first)]
        batch = x.shape[0 if batch_first else -2] if batched else 1
        tokens = steps * batch
    if steps == 0:
        raise RuntimeError("input must have a sequence length larger than 0")
    if not torch_private.is_compiling() and steps > MOST_STEPS:
        raise RuntimeError("input has more than 2^30 steps")
    if x.shape[-1] != config.input_size:
        raise RuntimeError(
            f"input.size(-1) must be equal to input_size. "
            f"Expected {config.input_size}, got {x.shape[-1]}"
        )
    _weights(config, weights, x, dense=not (packed or config.is_cell))
    call = Call(
        config=config,
        dtype=x.dtype,
        device=x.device,
        steps=steps,
        batch=batch,
        tokens=tokens,
        batched=batched,
        batch_first=batch_first,
        packed=packed,
        has_state=hx is not None,
        has_lengths=lengths is not None,
        has_resets=resets is not None,
    )
    if hx is not None:
        _state(call, hx, x)
    if lengths is not None:
        _lengths(call, lengths)
    if resets is not None:
        _resets(call, resets)
    if not autocast.applies(x):
        return call
    carried = x if hx is None else as_states(config, hx)[-1]
    return call._replace(dtype=autocast.result_dtype(config, carried))


def _is_batched(config: Config, x: Any) -> bool:
    if not isinstance(x, Tensor):
        raise TypeError(f"input must be a tensor, got {type(x).__name__}")
    if x.layout is not torch.strided or x.is_nested:
        raise RuntimeError("input must be a dense tensor, not a sparse or nested one")
    rank = x.dim() + config.is_cell
    if rank not in (2, 3):
        expected = "1D or 2D" if config.is_cell else "2D or 3D"
        raise ValueError(f"input must be {expected}, got {x.dim()}D")
    return rank == 3


def _weights(config: Config, weights: Sequence[Tensor], x: Tensor, dense: bool) -> None:
    """Inputs change their shape far more often than weights do, so valid weights are remembered."""
    key = None if torch.compiler.is_compiling() else (config, x.dtype, x.device, signature(weights))
    if key and key in _valid_weights:
        return
    for weight, (name, shape) in zip(weights, weight_shapes(config).items(), strict=True):
        _like_input(name, weight, shape, x, ValueError if dense else RuntimeError)
        dense = False  # past the first weight, a wrong dtype is the module's fault
    if key and key[-1] and not autocast.is_on(x):
        remember(_valid_weights, key, True)


def _state(call: Call, hx: Any, x: Tensor) -> None:
    if not cell_kind(call.config).has_cell_state:
        named = [("hx", hx)]
    elif _is_pair(hx):
        named = [("hx[0]", hx[0]), ("hx[1]", hx[1])]
    else:
        raise RuntimeError("hx must be a pair of tensors (h_0, c_0)")
    for (name, state), shape in zip(named, state_shapes(call), strict=True):
        if call.config.is_cell and isinstance(state, Tensor) and state.dim() not in (1, 2):
            raise ValueError(f"{name} must be 1D or 2D, got {state.dim()}D")
        _like_input(name, state, shape, x, RuntimeError)


def _is_pair(hx: Any) -> bool:
    is_stack = isinstance(hx, Tensor) and hx.dim() > 0
    return (isinstance(hx, (tuple, list)) or is_stack) and len(hx) == 2


def _like_input(
    name: str, tensor: Any, shape: Shape, x: Tensor, dtype_error: type[Exception]
) -> None:
    _has_shape(name, tensor, shape)
    if tensor.device != x.device:
        raise RuntimeError(f"input is on {x.device} but {name} is on {tensor.device}")
    if tensor.dtype != x.dtype and not (autocast.applies(tensor) and autocast.applies(x)):
        raise dtype_error(f"input has dtype {x.dtype} but {name} has dtype {tensor.dtype}")


def _has_shape(name: str, tensor: Any, shape: Shape) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.shape != shape:
        raise RuntimeError(f"Expected {name} of size {shape}, got {tuple(tensor.shape)}")


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _lengths(call: Call, lengths: Tensor) -> None:
    _has_shape("lengths", lengths, (call.batch,) * call.batched)
    if not _is_integer(lengths):
        raise ValueError(f"lengths must have an integer dtype, got {lengths.dtype}")


def _resets(call: Call, resets: Tensor) -> None:
    shape = (call.steps, call.batch)[: 1 + call.batched][:: -1 if call.batch_first else 1]
    last_axis = resets.dim() > len(shape) and resets.shape[-1] == 1
    _has_shape("resets", resets, (*shape, 1) if last_axis else shape)
    if resets.is_complex():
        raise ValueError(f"resets must hold booleans, or zeros and ones, got {resets.dtype}")


def _packed_batch(input: PackedSequence) -> int:
    data, sizes, order, inverse = input
    if data.dim() != 2:
        raise RuntimeError(f"input.data must have 2 dimensions, got {data.dim()}")
    if sizes.dim() != 1 or sizes.dtype != torch.int64 or not sizes.is_cpu or sizes.shape[0] == 0:
        raise RuntimeError("input.batch_sizes must be a non-empty 1D int64 tensor on the CPU")
    traced = torch_private.is_compiling()
    batch = order.shape[0] if traced and order is not None else int(sizes[0])
    for name, indices in ("input.sorted_indices", order), ("input.unsorted_indices", inverse):
        if indices is not None:
            _has_shape(name, indices, (batch,))
            if not _is_integer(indices):
                raise RuntimeError(f"{name} must have an integer dtype, got {indices.dtype}")
    if not traced:  # the operator checks the values when the graph runs
        packing(sizes, data.shape[0], batch, order, inverse)
    return batch


def packing(
    batch_sizes: Tensor,
    tokens: int,
    batch: int,
    order: Tensor | None,
    inverse: Tensor | None = None,
) -> None:
    """On a GPU the kernels check `order`, since reading it here would wait for them."""
    sizes = batch_sizes.tolist()
    if sizes != sorted(sizes, reverse=True) or sizes[-1] < 1:
        raise RuntimeError("input.batch_sizes must be positive and must never increase")
    if sum(sizes) != tokens or sizes[0] != batch:
        raise RuntimeError(
            f"input.batch_sizes describes {sum(sizes)} steps of {sizes[0]} sequences, "
            f"but input has {tokens} steps of {batch}"
        )
    if order is None or not order.is_cpu or torch_private.in_transform():
        return
    origins = order.tolist()
    if sorted(origins) != list(range(batch)):
        raise RuntimeError("input.sorted_indices must name each sequence once")
    if inverse is not None and inverse.tolist() != sorted(range(batch), key=origins.__getitem__):
        raise RuntimeError("input.unsorted_indices must undo input.sorted_indices")


def length_values(lengths: Tensor, steps: int, readable: bool) -> None:
    """Where reading the values would wait for the device, the device asserts instead."""
    message = "lengths must be from 0 to the number of steps"
    if torch_private.in_transform():  # vmap cannot batch an assertion, but indexing checks too
        lengths.new_empty(steps + 1).index_select(0, lengths)
    elif not (readable and lengths.is_cpu):
        torch_private.assert_on_device((lengths.clamp(0, steps) == lengths).all(), message)
    elif values := lengths.tolist():
        shortest, longest = min(values), max(values)
        if shortest < 0 or longest > steps:
            raise ValueError(f"{message} ({steps}), got values from {shortest} to {longest}")


def reset_values(numbers: Tensor, flags: Tensor, readable: bool) -> None:
    """`flags` is `numbers` as booleans."""
    message, differs = "resets must hold booleans, or zeros and ones", numbers != flags
    if torch_private.in_transform():
        flags.new_empty(1).index_select(0, differs.flatten().long())
    elif not (readable and numbers.is_cpu):
        torch_private.assert_on_device(~differs.any(), message)
    elif differs.any():
        raise ValueError(f"{message}, got {numbers[differs][0].item()}")
