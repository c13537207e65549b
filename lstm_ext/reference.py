"""The definition of what the kernels compute, in plain PyTorch.

Everything here is time-major and padded. `linear` stands for every matrix product, so that a
caller can study the effect of rounding its operands.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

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


def update_gru(from_x: Tensor, from_h: Tensor, h: Tensor, w: Weights) -> Gates:
    """One step of a GRU, as a cell whose state c is its h. i is r, f is z and g is n."""
    if w.bias_ih is not None and w.bias_hh is not None:
        from_x, from_h = from_x + w.bias_ih, from_h + w.bias_hh
    r_x, z_x, n_x = from_x.unflatten(-1, (3, h.shape[-1])).unbind(-2)
    r_h, z_h, n_h = from_h.unflatten(-1, (3, h.shape[-1])).unbind(-2)
    r, z = (r_x + r_h).sigmoid(), (z_x + z_h).sigmoid()
    n = (n_x + r * n_h).tanh()
    h = n + z * (h - n)
    return Gates(r, z, n, torch.ones_like(h), h, h)


def scan(
    x: Tensor,
    state: State,
    w: Weights,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    mask: Tensor | None = None,
    reverse: bool = False,
    forget_gate: bool = True,
    linear: Linear = F.linear,
    is_gru: bool = False,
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
        from_h = linear(h if mask is None else h * mask, w.weight_hh)
        if is_gru:
            step = update_gru(inputs[t], from_h, c, w)
        else:
            step = update(add_products(inputs[t], from_h, w), c, w, forget_gate, linear)
        if lengths is None:
            h, c = step.h, step.c
        else:
            h, c = torch.where(active[t], step.h, h), torch.where(active[t], step.c, c)
            step = Gates(*(torch.where(active[t], value, 0) for value in step))
        steps.append(step)
    return steps[::-1] if reverse else steps, (h, c)


def lstm(
    input: Tensor,
    weights: Sequence[Weights],
    hx: State | None = None,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    *,
    bidirectional: bool = False,
    reverse: bool = False,
    forget_gate: bool = True,
    masks: Tensor | None = None,
    linear: Linear = F.linear,
    observe: Callable[[list[Gates]], None] | None = None,
) -> tuple[Tensor, State]:
    """A stack of layers on input of shape (T, B, input size).

    `weights`, `hx` and the recurrent dropout `masks` go by layer, then direction, and `observe`
    is shown the steps of each in that order.
    """
    run = partial(scan, lengths=lengths, resets=resets, forget_gate=forget_gate, linear=linear)
    return _stack(run, input, weights, hx, bidirectional, reverse, masks, observe)


def gru(
    input: Tensor,
    weights: Sequence[Weights],
    hx: Tensor | None = None,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    *,
    bidirectional: bool = False,
    reverse: bool = False,
    masks: Tensor | None = None,
    linear: Linear = F.linear,
) -> tuple[Tensor, Tensor]:
    """A stack of GRU layers, with the arguments of `lstm`."""
    run = partial(scan, lengths=lengths, resets=resets, linear=linear, is_gru=True)
    state = None if hx is None else (hx, hx)
    y, (h_n, _) = _stack(run, input, weights, state, bidirectional, reverse, masks, None)
    return y, h_n


def _stack(
    run: Callable[..., tuple[list[Gates], State]],
    input: Tensor,
    weights: Sequence[Weights],
    hx: State | None,
    bidirectional: bool,
    reverse: bool,
    masks: Tensor | None,
    observe: Callable[[list[Gates]], None] | None,
) -> tuple[Tensor, State]:
    sides = 2 if bidirectional else 1
    outputs, states = [], []
    for index, w in enumerate(weights):
        if hx is None:
            h = input.new_zeros(input.shape[1], w.weight_hh.shape[1])
            c = h if w.weight_hr is None else input.new_zeros(input.shape[1], w.weight_hr.shape[1])
        else:
            h, c = hx[0][index], hx[1][index]
        mask = None if masks is None else masks[index]
        backwards = reverse or index % sides == 1
        steps, state = run(input, (h, c), w, mask=mask, reverse=backwards)
        if observe:
            observe(steps)
        outputs.append(torch.stack([step.h for step in steps]))
        states.append(state)
        if len(outputs) == sides:
            input, outputs = torch.cat(outputs, -1), []
    return input, (torch.stack([h for h, _ in states]), torch.stack([c for _, c in states]))
