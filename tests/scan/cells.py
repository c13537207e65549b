"""Cells that must be fused, and the loop that they are checked against.

Each entry of CELLS takes the sizes and gives a `Sample`. Parameters are drawn from torch's seed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from lstm_ext.scanning.arguments import flatten, like


class Sample(NamedTuple):
    cell: nn.Module
    input: Any  # time-major
    state: Any

    def to(self, device, dtype):
        """Moves the cell itself."""

        def moved(tree):
            tensors = flatten("", tree)
            cast = [t.to(device, dtype if t.is_floating_point() else None) for t in tensors]
            return like(tree, (t.detach().requires_grad_(t.is_floating_point()) for t in cast))

        return Sample(self.cell.to(device, dtype), moved(self.input), moved(self.state))


class Cell(nn.Module):
    """A function of (self, x, state) with its members. Shapes become parameters."""

    def __init__(self, step, **members):
        super().__init__()
        self.step = step
        for name, member in members.items():
            if isinstance(member, tuple):
                member = nn.Parameter(
                    torch.randn(member) / (member[-1] ** 0.5 if member[1:] else 2)
                )
            if isinstance(member, torch.Tensor) and not isinstance(member, nn.Parameter):
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, x, state):
        return self.step(self, x, state)


def loop(cell, input, state, lengths=None, resets=None, *, reverse=False, batch_first=False):
    """What scan means, written apart from it."""
    xs = [x.transpose(0, 1) if batch_first else x for x in flatten("", input)]
    resets = resets.t() if batch_first and resets is not None else resets
    steps, states, outputs = len(xs[0]), flatten("", state), {}

    def pick(flags, a, b):
        return torch.where(flags.to(a.device).view(-1, *[1] * (a.dim() - 1)), a, b)

    xs = [x.unbind() for x in xs]
    if lengths is not None:
        xs = [[pick(t < lengths, x_t, 0) for t, x_t in enumerate(x)] for x in xs]
    for t in reversed(range(steps)) if reverse else range(steps):
        marked = t + 1 if reverse else t
        if resets is not None and marked < steps:
            cut = resets[marked] if lengths is None else resets[marked] & (marked < lengths)
            states = [pick(~cut, s, 0) for s in states]
        new = flatten("", cell(like(input, (x[t] for x in xs)), like(state, iter(states))))
        if lengths is None:
            states, outputs[t] = new, new[0]
        else:
            states = [pick(t < lengths, a, b) for a, b in zip(new, states, strict=True)]
            outputs[t] = pick(t < lengths, new[0], 0)
    output = torch.stack([outputs[t] for t in range(steps)], int(batch_first))
    return output, like(state, iter(states))


def results(run, sample, seed=0, **options):
    """Values and gradients by name, under the same random numbers whatever `run` is."""
    cell, input, state = sample
    torch.manual_seed(seed)
    output, last = run(cell, input, state, **options)
    found = {"output": output} | {f"state {k}": t for k, t in enumerate(flatten("", last))}
    leaves = {f"d input {k}": t for k, t in enumerate(flatten("", input))}
    leaves |= {f"d state {k}": t for k, t in enumerate(flatten("", state))}
    leaves |= {f"d {name}": parameter for name, parameter in cell.named_parameters()}
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    generator = torch.Generator().manual_seed(seed)
    loss = sum(
        (t * torch.randn(t.shape, generator=generator).bfloat16().to(t)).sum()
        for t in found.values()
    )
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return {
        name: t.detach() for name, t in (found | dict(zip(leaves, gradients, strict=True))).items()
    }


CELLS: dict[str, Callable[..., Sample]] = {}


def _register(states=1, **members):
    """`members` are functions of the input's and the state's widths."""

    def register(step):
        def make(steps, batch, inputs, hidden):
            cell = Cell(step, **{name: of(inputs, hidden) for name, of in members.items()})
            state = tuple(torch.randn(batch, hidden) / 2 for _ in range(states))
            return Sample(
                cell, torch.randn(steps, batch, inputs), state if states > 1 else state[0]
            )

        CELLS[step.__name__] = make
        return step

    return register


def _from_x(blocks):
    return lambda i, h: nn.Linear(i, blocks * h)


def _from_h(blocks, bias=True):
    return lambda i, h: nn.Linear(h, blocks * h, bias)


def _from_both(blocks):
    return lambda i, h: nn.Linear(i + h, blocks * h)


def _hard_sigmoid(x):
    return torch.clamp(0.2 * x + 0.5, 0, 1)


def _vector(i, h):
    return (h,)


@_register(ih=_from_x(1), hh=_from_h(1))
def elman(self, x, h):
    return torch.tanh(self.ih(x) + self.hh(h))


@_register(2, ih=_from_x(4), hh=_from_h(4))
def lstm(self, x, state):
    h, c = state
    i, f, g, o = (self.ih(x) + self.hh(h)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


@_register(2, cell=nn.LSTMCell)
def torch_lstm(self, x, state):
    return self.cell(x, state)


@_register(cell=nn.GRUCell)
def torch_gru(self, x, h):
    return self.cell(x, h)


@_register(2, cell=nn.LSTMCell)
def zoneout(self, x, state):
    new = self.cell(x, state)
    return tuple(
        torch.where(torch.rand_like(a) < 0.15, a, b) for a, b in zip(state, new, strict=True)
    )


@_register(ih=_from_x(1), u=_vector)
def indrnn(self, x, h):
    return torch.relu(self.ih(x) + self.u.clamp(-1, 1) * h)


@_register(ih=_from_x(2), hh=_from_h(2, False), dropout=lambda i, h: nn.Dropout(0.25))
def ligru(self, x, h):
    candidate, z = (self.ih(x) + self.hh(h)).chunk(2, 1)
    z = z.sigmoid()
    return z * h + (1 - z) * self.dropout(candidate.relu())


@_register(gate=_from_both(1), candidate=_from_both(1))
def mgu(self, x, h):
    f = self.gate(torch.cat([x, h], 1)).sigmoid()
    return (1 - f) * h + f * self.candidate(torch.cat([x, f * h], 1)).tanh()


@_register(linear=_from_both(3), norm=lambda i, h: nn.LayerNorm(3 * h))
def normalized_gru(self, x, h):
    reset, candidate, update = self.norm(self.linear(torch.cat([h, x], -1))).chunk(3, -1)
    update = torch.sigmoid(update - 1)
    return update * torch.tanh(reset.sigmoid() * candidate) + (1 - update) * h


@_register(
    2,
    ih=_from_x(4),
    hh=_from_h(4, False),
    gate_norm=lambda i, h: nn.LayerNorm(4 * h),
    cell_norm=lambda i, h: nn.LayerNorm(h),
)
def normalized_lstm(self, x, state):
    h, c = state
    i, f, g, o = self.gate_norm(self.ih(x) + self.hh(h)).chunk(4, 1)
    c = self.cell_norm(f.sigmoid() * c + i.sigmoid() * g.tanh())
    return o.sigmoid() * c.tanh(), c


@_register(2, ih=_from_x(4), hh=_from_h(4, False), p_i=_vector, p_f=_vector, p_o=_vector)
def peephole_hard_lstm(self, x, state):
    h, c = state
    i, f, g, o = (self.ih(x) + self.hh(h)).split(h.shape[1], 1)
    c = _hard_sigmoid(f + self.p_f * c) * c + _hard_sigmoid(i + self.p_i * c) * g.tanh()
    return _hard_sigmoid(o + self.p_o * c) * c.tanh(), c


@_register(4, ih=_from_x(4), r=lambda i, h: (2, 4, h // 2, h // 2))
def slstm(self, x, state):
    """Two heads, so the width must be even."""
    h, c, n, m = state
    recurrent = torch.einsum("bhk,hgnk->bghn", h.unflatten(1, (2, -1)), self.r).flatten(1)
    i, f, z, o = (self.ih(x) + recurrent).chunk(4, 1)
    kept = F.logsigmoid(f) + m
    m = torch.maximum(i, kept)
    i, f = torch.exp(i - m), torch.exp(kept - m)
    c, n = f * c + i * z.tanh(), f * n.abs() + i
    return o.sigmoid() * c / n, c, n, m


@_register(backbone=_from_both(1), a=_from_h(1), b=_from_h(1), slope=_from_h(1), shift=_from_h(1))
def cfc(self, x, h):
    features = 1.7159 * torch.tanh(0.666 * self.backbone(torch.cat([x, h], 1)))
    blend = torch.sigmoid(self.slope(features) * x[:, :1].abs() + self.shift(features))
    return self.a(features).tanh() * (1 - blend) + blend * self.b(features).tanh()


@_register(2, ih=_from_x(1), context=_from_h(1), out=_from_h(1))
def jordan(self, x, state):
    y, context = state
    context = 0.5 * context + y
    return self.out(torch.tanh(self.ih(x) + self.context(context))).softmax(-1), context


@_register()
def moving_average(self, x, h):
    """No parameter and no GEMM."""
    return 0.9 * h + 0.1 * x.mean(1, keepdim=True)


@_register(ih=_from_x(1), hh=_from_h(1), norm=lambda i, h: nn.LayerNorm(i))
def input_statistics(self, x, h):
    """A mean over the rows of the input, which must not become one over steps."""
    return torch.tanh(self.ih(self.norm(x - x.mean(0)).sort(1).values) + self.hh(h))
