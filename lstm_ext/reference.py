"""The definition of what the kernels compute, in plain PyTorch.

Everything here is time-major and padded. `linear` stands for every GEMM, so that a
caller can study the effect of rounding its operands.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lstm_ext.core import cells
from lstm_ext.core.config import State, Weights

Linear = Callable[[Tensor, Tensor], Tensor]
NORM_EPSILON = 1e-5


class Gates(NamedTuple):
    """The input, forget, candidate and output gates, and the state that they lead to."""

    i: Tensor
    f: Tensor
    g: Tensor
    o: Tensor
    c: Tensor
    h: Tensor


def normalized(values: Tensor) -> Tensor:
    return F.layer_norm(values, values.shape[-1:], eps=NORM_EPSILON)


def add_products(from_x: Tensor, from_h: Tensor, w: Weights) -> Tensor:
    """An LSTM's z, from W_ih x and W_hh h."""
    if w.weight_ln_ih is None or w.weight_ln_hh is None:
        return from_x + from_h
    return w.weight_ln_ih * normalized(from_x) + w.weight_ln_hh * normalized(from_h)


def update(z: Tensor, c: Tensor, w: Weights, forget_gate: bool, linear: Linear = F.linear) -> Gates:
    """One step, from z = W_ih x + W_hh h and the previous cell state."""
    if w.bias_ih is not None and w.bias_hh is not None:
        z = z + w.bias_ih + w.bias_hh
    i, f, g, o = z.unflatten(-1, (4, c.shape[-1])).unbind(-2)
    if w.weight_ph is not None:
        peep_i, peep_f, peep_o = w.weight_ph.chunk(3)
        i, f = i + peep_i * c, f + peep_f * c
    i, f, g = i.sigmoid(), f.sigmoid() if forget_gate else torch.ones_like(f), g.tanh()
    c = f * c + i * g
    o = (o if w.weight_ph is None else o + peep_o * c).sigmoid()
    if w.weight_ln_c is None or w.bias_ln_c is None:
        h = o * c.tanh()
    else:
        h = o * (w.weight_ln_c * normalized(c) + w.bias_ln_c).tanh()
    return Gates(i, f, g, o, c, h if w.weight_hr is None else linear(h, w.weight_hr))


def _lstm_step(from_x: Tensor, from_h: Tensor, c: Tensor, w: Weights, *options: Any) -> Gates:
    return update(add_products(from_x, from_h, w), c, w, *options)


def _with_biases(from_x: Tensor, from_h: Tensor, w: Weights) -> tuple[Tensor, Tensor]:
    if w.bias_ih is None or w.bias_hh is None:
        return from_x, from_h
    return from_x + w.bias_ih, from_h + w.bias_hh


def _gru_step(from_x: Tensor, from_h: Tensor, h: Tensor, w: Weights, *_: Any) -> Gates:
    """As a cell whose state c is its h. i is r, f is z and g is n."""
    from_x, from_h = _with_biases(from_x, from_h, w)
    r_x, z_x, n_x = from_x.unflatten(-1, (3, h.shape[-1])).unbind(-2)
    r_h, z_h, n_h = from_h.unflatten(-1, (3, h.shape[-1])).unbind(-2)
    r, z = (r_x + r_h).sigmoid(), (z_x + z_h).sigmoid()
    n = (n_x + r * n_h).tanh()
    h = n + z * (h - n)
    return Gates(r, z, n, torch.ones_like(h), h, h)


def _rnn_step(activate: Any, from_x: Tensor, from_h: Tensor, _: Any, w: Weights, *__: Any) -> Gates:
    """An Elman cell has no gates, so every field is its h."""
    h = activate(torch.add(*_with_biases(from_x, from_h, w)))
    return Gates(h, h, h, h, h, h)


# By kind of cell. Each takes W_ih x, W_hh h, the carried state, the weights and `update`'s options.
_STEPS: dict[int, Callable[..., Gates]] = {
    cells.LSTM: _lstm_step,
    cells.GRU: _gru_step,
    cells.RNN_TANH: partial(_rnn_step, torch.tanh),
    cells.RNN_RELU: partial(_rnn_step, torch.relu),
}


def _direction(
    step: Callable[[Tensor, Tensor, Tensor, Weights], Gates],
    x: Tensor,
    state: State,
    w: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    mask: Tensor | None,
    reverse: bool,
    linear: Linear,
) -> tuple[list[Gates], State]:
    """One direction of one layer: every step's gates, zero in the padding, and the last state."""
    h, c = state
    if lengths is not None:
        active = (torch.arange(len(x), device=x.device)[:, None] < lengths)[..., None]
        x = torch.where(active, x, 0)
        resets = None if resets is None else resets & active[..., 0]
    if resets is not None and reverse:  # the boundary below step t + 1 is crossed on entering t
        resets = torch.cat([resets[1:], torch.zeros_like(resets[:1])])
    inputs = linear(x, w.weight_ih).unbind()
    steps = []
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        if resets is not None:
            h, c = torch.where(resets[t, :, None], 0, h), torch.where(resets[t, :, None], 0, c)
        gates = step(inputs[t], linear(h if mask is None else h * mask, w.weight_hh), c, w)
        if lengths is None:
            h, c = gates.h, gates.c
        else:
            h, c = torch.where(active[t], gates.h, h), torch.where(active[t], gates.c, c)
            gates = Gates(*(torch.where(active[t], value, 0) for value in gates))
        steps.append(gates)
    return steps[::-1] if reverse else steps, (h, c)


def stack(
    kind: int,
    input: Tensor,
    weights: Sequence[Weights],
    states: Sequence[Tensor],
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    *,
    bidirectional: bool = False,
    reverse: bool = False,
    forget_gate: bool = True,
    masks: Tensor | None = None,
    linear: Linear = F.linear,
    observe: Callable[[list[Gates]], None] | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """A stack of layers on input of shape (T, B, input size). `states` is h and any c, or empty.

    `weights`, the states and the recurrent dropout `masks` go by layer, then direction, and
    `observe` is shown the steps of each in that order.
    """

    def step(from_x: Tensor, from_h: Tensor, c: Tensor, w: Weights) -> Gates:
        return _STEPS[kind](from_x, from_h, c, w, forget_gate, linear)

    directions = 2 if bidirectional else 1
    outputs, last = [], []
    for index, w in enumerate(weights):
        if states:
            h, c = states[0][index], states[-1][index]
        else:
            h = input.new_zeros(input.shape[1], w.weight_hh.shape[1])
            c = h if w.weight_hr is None else input.new_zeros(input.shape[1], w.weight_hr.shape[1])
        mask = None if masks is None else masks[index]
        backwards = reverse or index % directions == 1
        steps, state = _direction(step, input, (h, c), w, lengths, resets, mask, backwards, linear)
        if observe:
            observe(steps)
        outputs.append(torch.stack([gates.h for gates in steps]))
        last.append(state)
        if len(outputs) == directions:
            input, outputs = torch.cat(outputs, -1), []
    count = 2 if cells.KINDS[kind].has_cell_state else 1
    return input, [torch.stack([state[part] for state in last]) for part in range(count)]


def lstm(
    input: Tensor, weights: Sequence[Weights], hx: State | None = None, *rows: Any, **options: Any
) -> tuple[Tensor, State]:
    """As FusedLSTM. `lengths`, `resets` and the options are those of `stack`."""
    y, (h_n, c_n) = stack(
        cells.LSTM, input, weights, () if hx is None else (hx[0], hx[1]), *rows, **options
    )
    return y, (h_n, c_n)


def rnn(
    input: Tensor,
    weights: Sequence[Weights],
    hx: Tensor | None = None,
    *rows: Any,
    nonlinearity: str = "tanh",
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """As FusedRNN, with the arguments of `lstm`."""
    kind = cells.elman(nonlinearity)
    y, (h_n,) = stack(kind, input, weights, () if hx is None else (hx,), *rows, **options)
    return y, h_n


def gru(
    input: Tensor, weights: Sequence[Weights], hx: Tensor | None = None, *rows: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    """As FusedGRU, with the arguments of `lstm`."""
    y, (h_n,) = stack(cells.GRU, input, weights, () if hx is None else (hx,), *rows, **options)
    return y, h_n
