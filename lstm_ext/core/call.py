"""One call of a stack, as validation describes it to everything below."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lstm_ext.core.config import Config, cell_kind, directions, layer_input_size, output_size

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
    recurrent_mask: Tensor | None = None  # (layers * directions, B, output size) bool
    dropout_masks: Tensor | None = None  # (layers - 1, tokens, width of y) bool, between layers


# y, h_n, c_n and the cell state at every step, each None where the call has none. A cell's h is y.
Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
# The tensors are x, h_0, c_0 and the flat weights, in the caller's layout.
Engine = Callable[[Call, Rows, Tensors], Outputs]
BoundEngine = Callable[[Rows, Tensors], Outputs]  # for one Call


class Route(NamedTuple):
    engine: Engine | None  # None is torch's own operator
    description: str  # what runs, and why
    fused: bool = False
    advice: str = ""  # how to reach the kernels


def token_shape(call: Call) -> Shape:
    """The axes of x and y before the last, time-major."""
    if call.packed:
        return (call.tokens,)
    return (call.steps,) * (not call.config.is_cell) + (call.batch,) * call.batched


def state_shapes(call: Call) -> list[Shape]:
    """The shape of h, and of c if there is one."""
    config = call.config
    count = config.num_layers * directions(config)
    leading = (count,) * (not config.is_cell) + (call.batch,) * call.batched
    widths = [output_size(config)] + [config.hidden_size] * cell_kind(config).has_cell_state
    return [(*leading, width) for width in widths]


def as_states(config: Config, hx: Any) -> list[Tensor]:
    """From the form that torch's layers take, which is None, h or (h, c)."""
    if hx is None:
        return []
    return [hx[0], hx[1]] if cell_kind(config).has_cell_state else [hx]


def as_hx(states: Sequence[Tensor]) -> Any:
    return states[0] if len(states) == 1 else tuple(states)


def one_layer(call: Call, layer: int) -> Call:
    config = call.config._replace(num_layers=1, input_size=layer_input_size(call.config, layer))
    return call._replace(config=config)
