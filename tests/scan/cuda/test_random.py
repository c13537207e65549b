"""Seeded random cells on the generated kernels."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lstm_ext
from tests.scan.cells import Cell, Sample, loop, results
from tests.scan.checks import fused
from tests.scan.cuda.checks import assert_accurate, forcing, row_options
from tests.scan.test_random_cells import random_sample

UNARY = [torch.tanh, torch.sigmoid, torch.sin, F.softplus, F.silu, lambda a: 1 - a]
BINARY = [torch.add, torch.sub, torch.mul, lambda a, b: torch.lerp(a, b, 0.3)]


def seeds(usual, all):
    return [*range(usual), *(pytest.param(s, marks=pytest.mark.slow) for s in range(usual, all))]


@pytest.mark.parametrize("seed", seeds(4, 100))
def test_any_cell(seed, cuda):
    sample, options = random_sample(seed)
    sample = sample.to(cuda, torch.float64)
    options = {k: v.to(cuda) if torch.is_tensor(v) else v for k, v in options.items()}
    with fused():
        found = results(lstm_ext.scan, sample, **options)
    torch.testing.assert_close(found, results(loop, sample, **options), rtol=1e-9, atol=1e-9)


def random_unit_wise_sample(seed):
    """One GEMM, whose operand and results meet the states, inputs and vectors in random ways."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    steps, batch, hidden = choose.randint(2, 7), choose.randint(1, 12), choose.randint(33, 80)
    blocks, states = choose.randint(1, 4), choose.randint(1, 3)

    def step(cell, x, state):
        rng, values = random.Random(seed), [*x.chunk(2, 1), *state, cell.row]

        def combined(first):
            value = rng.choice(BINARY)(first, rng.choice([*values, cell.vector]))
            values.append(rng.choice(UNARY)(value) if rng.random() < 0.7 else value)
            return values[-1]

        operand = combined(state[0]) if rng.random() < 0.6 else state[0]
        total = sum(combined(gate).tanh() for gate in cell.hh(operand).chunk(blocks, 1))
        return (total / blocks, *(0.5 * s + combined(total).tanh() for s in state[1:]))

    cell = Cell(step, hh=nn.Linear(hidden, blocks * hidden), vector=(hidden,), row=(batch, hidden))
    state = tuple(torch.randn(batch, hidden) for _ in range(states))
    options = {k: v for k, v in row_options(steps, batch).items() if choose.random() < 0.5}
    if batch == 1:
        options.pop("lengths", None)  # its only row would be empty
    options["reverse"] = choose.random() < 0.5
    return Sample(cell, torch.randn(steps, batch, 2 * hidden), state), options


@pytest.mark.sampled(0)
@pytest.mark.parametrize("seed", seeds(2, 60))
def test_any_persistent_plan(seed, cuda):
    (sample, options), choose = random_unit_wise_sample(seed), random.Random(-seed)
    family = choose.choice(["block", "cluster", "grid"])
    with forcing(family, pick=choose.choice):
        mode = choose.choice(["float32", "tf32", "float16", "bfloat16"])
        assert_accurate(sample, cuda, mode, **options)
