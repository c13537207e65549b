"""The Python loops that stock PyTorch needs for what the kernels do in one call."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def over_a_cell(cell: nn.Module, x: Tensor) -> Tensor:
    state, outputs = None, []
    for step in x.unbind():
        state = cell(step, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(outputs)


def with_resets(layer: nn.Module, x: Tensor, state: Any, resets: Tensor) -> Tensor:
    outputs = []
    for step, kept in zip(x.split(1), (~resets)[:, None, :, None].to(x.dtype), strict=True):
        state = (state[0] * kept, state[1] * kept) if isinstance(state, tuple) else state * kept
        y, state = layer(step, state)
        outputs.append(y)
    return torch.cat(outputs)


def every_state(lstm: nn.LSTM, x: Tensor) -> tuple[Tensor, Tensor]:
    """h and c at every step, for one layer and direction."""
    states = [(x.new_zeros(x.shape[1], lstm.hidden_size),) * 2]
    for step in x.unbind():
        states.append(torch.lstm_cell(step, states[-1], *lstm.all_weights[0]))
    h, c = zip(*states[1:], strict=True)
    return torch.stack(h), torch.stack(c)


def normalized(lstm: Any, x: Tensor) -> Tensor:
    """One layer and direction of a layer-normalised LSTM, scripted where torch still can."""
    inputs = F.linear(x, lstm.weight_ih_l0)
    bias = lstm.bias_ih_l0 + lstm.bias_hh_l0
    inputs = F.layer_norm(inputs, inputs.shape[-1:], lstm.weight_ln_ih_l0, bias)
    gains = lstm.weight_ln_hh_l0, lstm.weight_ln_c_l0, lstm.bias_ln_c_l0
    return _scripted_steps()(inputs, lstm.weight_hh_l0, *gains)


@cache
def _scripted_steps() -> Any:
    return torch.jit.script(_steps) if hasattr(torch.jit, "script") else _steps


def _steps(
    inputs: Tensor, weight: Tensor, gain: Tensor, cell_gain: Tensor, cell_bias: Tensor
) -> Tensor:
    h = inputs.new_zeros(inputs.shape[1], weight.shape[1])
    c, outputs = h, []
    for step in inputs.unbind():
        i, f, g, o = (step + F.layer_norm(F.linear(h, weight), gain.shape, gain)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * F.layer_norm(c, cell_gain.shape, cell_gain, cell_bias).tanh()
        outputs.append(h)
    return torch.stack(outputs)
