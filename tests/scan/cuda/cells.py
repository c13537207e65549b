"""Cells for what the generated kernels treat apart, beside those of the CPU's tests."""

import torch
from torch import nn

from tests.scan import cells
from tests.scan.cells import Cell, Sample


def _sample(step, steps, batch, widths, hidden, states=1, **members):
    inputs = tuple(torch.randn(steps, batch, width) for width in widths)
    state = tuple(torch.randn(batch, hidden) / 2 for _ in range(states))
    return Sample(Cell(step, **members), inputs, state if states > 1 else state[0])


def relu(steps, batch, inputs, hidden):
    """It has no bias, so its values scale with its input and state."""

    def step(self, x, h):
        return torch.relu(self.ih(x[0]) + self.hh(h))

    weights = {"ih": nn.Linear(inputs, hidden, False), "hh": nn.Linear(hidden, hidden, False)}
    return _sample(step, steps, batch, [inputs], hidden, **weights)


def decaying_gru(steps, batch, inputs, hidden):
    """As in GRU-D, an input scales the GEMM's operand, and so gets its gradient after that GEMM."""

    def step(self, x, h):
        return self.cell(x[0], h * self.locked * x[1].sigmoid())

    members = {"cell": nn.GRUCell(inputs, hidden), "locked": (batch, hidden)}
    sample = _sample(step, steps, batch, [inputs, hidden], hidden, **members)
    with torch.no_grad():
        sample.cell.locked.uniform_(0.5, 1)
    return sample


def attentive_gru(steps, batch, inputs, hidden):
    """As in AUGRU, one number for each token scales the update. It gets no gradient here."""

    def step(self, x, h):
        update, candidate = (self.ih(x[0]) + self.hh(h)).chunk(2, 1)
        return h + update.sigmoid() * x[1].detach().sigmoid() * (candidate.tanh() - h)

    weights = {"ih": nn.Linear(inputs, 2 * hidden), "hh": nn.Linear(hidden, 2 * hidden)}
    return _sample(step, steps, batch, [inputs, 1], hidden, **weights)


def fast_rnn(steps, batch, inputs, hidden):
    """Learned scalars, whose gradients are sums over every unit."""

    def step(self, x, h):
        new = torch.tanh(self.ih(x[0]) + self.hh(h) + self.alpha)
        return self.alpha * new + self.beta.sigmoid() * h

    weights = {"ih": nn.Linear(inputs, hidden), "hh": nn.Linear(hidden, hidden)}
    return _sample(step, steps, batch, [inputs], hidden, alpha=(1,), beta=(1,), **weights)


def shuffling(steps, batch, inputs, hidden):
    """Columns that read one another, a maximum, and a state of one column."""

    def step(self, x, state):
        h, peak = state
        mixed = torch.cat([h[:, 1:] * peak, x[0][:, :1]], 1).flip(1) + h.roll(2, 1)
        return mixed.tanh(), 0.5 * peak + mixed.amax(1, keepdim=True).sigmoid()

    sample = _sample(step, steps, batch, [inputs], hidden)
    return sample._replace(state=(sample.state, torch.rand(batch, 1)))


def every_function(steps, batch, inputs, hidden):
    def step(self, x, h):
        a, size = h + x[0], (h * h + 0.5)
        terms = [a.exp(), a.expm1(), size.log(), size.log1p(), size.sqrt(), size.pow(a), a.erf()]
        terms += [a.sin(), a.cos(), a.atan(), a.floor(), a.round(), a.abs(), a.minimum(h) / size]
        return (sum((k + 1) * term for k, term in enumerate(terms)) / 100).tanh()

    return _sample(step, steps, batch, [hidden], hidden)


CELLS = cells.CELLS | {
    make.__name__: make
    for make in (relu, decaying_gru, attentive_gru, fast_rnn, shuffling, every_function)
}
RANDOM = "zoneout", "ligru"  # whose masks depend on the dtype
PERSISTENT = [
    *("elman", "lstm", "torch_lstm", "torch_gru", "zoneout", "ligru", "peephole_hard_lstm"),
    *("input_statistics", "relu", "decaying_gru", "attentive_gru", "fast_rnn"),
]
