"""One call of a stack, as validation describes it to everything below."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lstm_ext.core.config import Config, directions, layer_input_size, output_size

Shape = tuple[int, ...]
Tensors = Sequence[Tensor | None]


class Call(NamedTuple):
    """All that is known of a call without reading a tensor's values."""

    config: Config
    dtype: torch.dtype  # of the results, which autocast may make narrower than the input
    device: torch.device
    steps: int
    batch: int
    tokens: int  # the steps of all rows together; packing leaves out the padding
    batched: bool = True
    batch_first: bool = False  # the input's layout, which the option need not decide
    packed: bool = False
    has_state: bool = False
    has_lengths: bool = False
    has_resets: bool = False
    every_step: bool = False  # one layer, which also returns its cell state at each step


class Rows(NamedTuple):
    """What sets the rows of a batch apart. Rows are in the caller's order, even if packed."""

    batch_sizes: Tensor | None = None  # of packed input, on the CPU
    order: Tensor | None = None  # its sorted_indices
    lengths: Tensor | None = None  # (B,) int64
    resets: Tensor | None = None  # (T, B) bool
    keep: Tensor | None = None  # (layers * directions, B, output size) bool: recurrent dropout
    passed: Tensor | None = None  # (layers - 1, tokens, width of y) bool: dropout between layers


# y, h_n, c_n and the cell state at every step, each None where the call has none. A cell's h is y.
Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
# Takes x, h_0, c_0 and the flat weights, in the call's dtype and the caller's layout.
Engine = Callable[[Call, Rows, Tensor, Tensor | None, Tensor | None, Sequence[Tensor]], Outputs]


def token_shape(call: Call) -> Shape:
    """The axes of x and y before the last, time-major."""
    if call.packed:
        return (call.tokens,)
    return (call.steps,) * (not call.config.is_cell) + (call.batch,) * call.batched


def state_shapes(call: Call) -> list[Shape]:
    """The shape of h and, unless this is a GRU, of c."""
    config = call.config
    count = config.num_layers * directions(config)
    leading = (count,) * (not config.is_cell) + (call.batch,) * call.batched
    widths = [output_size(config)] + [config.hidden_size] * (not config.is_gru)
    return [(*leading, width) for width in widths]


def one_layer(call: Call, layer: int) -> Call:
    config = call.config._replace(num_layers=1, input_size=layer_input_size(call.config, layer))
    return call._replace(config=config)
