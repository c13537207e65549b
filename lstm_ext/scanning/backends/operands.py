"""What a backend is told of a call."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lstm_ext.core.call import Tensors
from lstm_ext.scanning.loop import Walk


class Operands(NamedTuple):
    """The tensors of one pass, as csrc/scan/executor.h describes them."""

    walk: Walk
    scalars: Sequence[float]
    states: Tensors
    inputs: Tensors
    rows: Tensors
    vectors: Tensors
    weights: Tensors
    last_states: Tensors
    outputs: Tensors
    saved: Tensor | None = None  # backward's last input, whose dtype may be wider
    vector_gradients: Tensors = ()
    weight_gradients: Tensors = ()
