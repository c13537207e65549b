"""Seeded random combinations of shape, dtype, layout and options. --cases sets how many."""

import random

import pytest

from lstm_ext.backends.cuda import backend
from tests import accuracy
from tests.cases import random_case

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def pytest_generate_tests(metafunc):
    is_cuda = "cuda" in metafunc.fixturenames
    count = metafunc.config.getoption("cases") or (24 if is_cuda else 60)
    metafunc.parametrize("seed", range(count))


def check(case, device):
    # A ratio of errors needs enough values to settle, and a tiny layer has few.
    accuracy.check(case, device, seeds=max(3, 48 // case.hidden))


@pytest.mark.sampled(40)
def test_cpu_kernels(seed, instruction_set):
    check(random_case(seed, largest_hidden=150, largest_batch=220), "cpu")


@pytest.mark.sampled(4)
def test_cuda_kernels_with_any_legal_plan(seed, cuda, force_plan, monkeypatch):
    generator = random.Random(seed)

    def pick(plans):
        family = generator.choice(sorted({plan.family for plan in plans}))
        return generator.choice([plan for plan in plans if plan.family == family])

    force_plan(pick)
    monkeypatch.setattr(backend, "CHUNK_BYTES", generator.choice([1, 10_000]))
    check(random_case(seed), cuda)
