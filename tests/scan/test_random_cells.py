"""Seeded random cells against the loop."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.scan.cells import Cell, Sample
from tests.scan.checks import assert_equals_the_loop

UNARY = [
    *(torch.tanh, torch.sigmoid, torch.relu, torch.sin, F.softplus, F.silu, torch.neg),
    *(torch.Tensor.detach, lambda a: 1 - a, lambda a: a.flip(1), lambda a: a.roll(2, 1)),
    lambda a: F.dropout(a, 0.2),
    lambda a: a.softmax(1),
    lambda a: a.mean(1, keepdim=True),
    lambda a: a.amax(1, keepdim=True),
    lambda a: F.layer_norm(a, a.shape[1:], eps=0.1),
    lambda a: a.clone().mul_(0.5).add_(1),
    lambda a: a[:, a.shape[1] // 3 :],
    lambda a: a[:, ::2],
    lambda a: a.repeat(1, 2)[:, :40],
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.maximum),
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.where(a > 0.1, a, b),
    lambda a, b: torch.lerp(a, b, 0.3),
]


def random_sample(seed):
    """The same choices are made at every step. Parameters are created on the first."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    steps, batch = choose.randint(2, 6), choose.choice([1, 2, 3, 8, 16])
    inputs, states = (
        [choose.choice([1, 3, 8, 16, 21, 32]) for _ in range(choose.randint(1, n))] for n in (2, 3)
    )

    def step(cell, xs, state):
        rng, values, names = random.Random(seed), [*xs, *state], map("p{}".format, range(999))

        def parameter(*shape):
            if not hasattr(cell, name := next(names)):
                setattr(cell, name, torch.nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5))
            return getattr(cell, name)

        def with_width(value, width):
            if value.shape[1] > width and rng.random() < 0.6:
                return value.narrow(1, rng.randint(0, value.shape[1] - width), width)
            if value.shape[1] == width:
                return value
            return F.linear(value, parameter(width, value.shape[1]), parameter(width))

        for _ in range(rng.randint(3, 16)):
            a, b, kind = rng.choice(values[-4:]), rng.choice(values), rng.random()
            if kind < 0.35:
                values.append(rng.choice(UNARY)(a))
            elif kind < 0.65:
                values.append(
                    rng.choice(BINARY)(a, b if b.shape[1] == 1 else with_width(b, a.shape[1]))
                )
            elif kind < 0.75:
                values.append(a * parameter(*rng.choice([(1,), a.shape[1:], a.shape])))
            elif kind < 0.85:
                values.append(torch.cat([a, b], 1))
            else:
                values.append(a @ parameter(a.shape[1], rng.choice([1, 5, 16, 48])))
        new = [with_width(rng.choice(values[-3:]), states[0]).tanh() + state[0] / 2 + xs[0][:, :1]]
        return (*new, *(with_width(rng.choice(values), width) for width in states[1:]))

    cell = Cell(step)
    xs = tuple(torch.randn(steps, batch, width) for width in inputs)
    state = tuple(torch.randn(batch, width) for width in states)
    cell([x[0] for x in xs], state)
    options = {"reverse": choose.random() < 0.3}
    if choose.random() < 0.4:
        options["lengths"] = torch.randint(0, steps + 1, (batch,))
    if choose.random() < 0.4:
        options["resets"] = torch.rand(steps, batch) < 0.2
    return Sample(cell, xs, state), options


@pytest.mark.parametrize(
    "seed", [*range(60), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(60, 500))]
)
def test_a_random_cell(seed):
    sample, options = random_sample(seed)
    assert_equals_the_loop(sample, **options)
