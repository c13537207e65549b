"""The definition of what the kernels compute, in plain PyTorch.

Everything here is time-major and padded. `linear` stands for every matrix product, so that a
caller can study the effect of rounding its operands.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lstm_ext.core.config import State, Weights

Linear = Callable[[Tensor, Tensor], Tensor]


class Gates(NamedTuple):
    """The input, forget, candidate and output gates, and the state that they lead to."""

    i: Tensor
    f: Tensor
    g: Tensor
    o: Tensor
    c: Tensor
    h: Tensor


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
    h = o * c.tanh()
    return Gates(i, f, g, o, c, h if w.weight_hr is None else linear(h, w.weight_hr))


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
        z = inputs[t] + linear(h if mask is None else h * mask, w.weight_hh)
        step = update(z, c, w, forget_gate, linear)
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
    sides = 2 if bidirectional else 1
    outputs, states = [], []
    for index, w in enumerate(weights):
        if hx is None:
            h = input.new_zeros(input.shape[1], w.weight_hh.shape[1])
            c = input.new_zeros(input.shape[1], w.weight_hh.shape[0] // 4)
        else:
            h, c = hx[0][index], hx[1][index]
        mask = None if masks is None else masks[index]
        backwards = reverse or index % sides == 1
        steps, state = scan(input, (h, c), w, lengths, resets, mask, backwards, forget_gate, linear)
        if observe:
            observe(steps)
        outputs.append(torch.stack([step.h for step in steps]))
        states.append(state)
        if len(outputs) == sides:
            input, outputs = torch.cat(outputs, -1), []
    return input, (torch.stack([h for h, _ in states]), torch.stack([c for _, c in states]))
