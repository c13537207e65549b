"""The family that keeps W_hh and W_hr on the chip, unfolded."""

import random
from dataclasses import replace

import pytest

from lstm_ext.backends.cuda import backend, planner
from lstm_ext.backends.cuda.families import projected
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.plan import Problem
from tests import accuracy, emulator
from tests.backends.cuda.assembler import compile_cleanly
from tests.cases import Case, random_case

H100 = GPUS["H100"]


@pytest.fixture
def use_projected(force_plan, poisoned_memory):
    """Run everything on the plan with these units in a block and rows in a CTA group."""

    def use(*shape):
        force_plan(lambda plans: {(p.units, p.rows): p for p in plans if is_ours(p)}[shape])

    return use


def is_ours(plan):
    return plan.family == "projected"


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (Case("float16", hidden=64, proj=32, batch=8, state=False), (8, 8)),
        (Case("tf32", hidden=100, proj=70, batch=37, bidirectional=True), (16, 32)),
        (Case("float32", hidden=61, proj=9, packed=True, reverse=True, resets=True), (24, 8)),
        (Case("bfloat16", hidden=70, proj=34, batch=20, lengths=True, peephole=True), (32, 16)),
        (Case("tf32", hidden=99, proj=20, recurrent_dropout=0.3, every_step=True), (48, 8)),
    ],
    ids=str,
)
def test_options(use_projected, cuda, case, shape):
    use_projected(*shape)
    accuracy.check(case, cuda, seeds=2)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("cases") or 4))


def test_random_cases(force_plan, poisoned_memory, cuda, monkeypatch, seed):
    generator, case = random.Random(seed), random_case(seed)
    mode, hidden = generator.choice(["tf32", "float32", "float16", "bfloat16"]), case.hidden + 20
    case = replace(case, mode=mode, hidden=hidden, proj=generator.randrange(4, hidden))
    case = replace(case, steps=case.steps + 1, layers=1, layer_norm=False, gru=False)
    force_plan(lambda plans: generator.choice([plan for plan in plans if is_ours(plan)]))
    monkeypatch.setattr(backend, "CHUNK_BYTES", generator.choice([1, 10_000]))
    accuracy.check(case, cuda)


@pytest.mark.parametrize("mode", ["tf32", "bfloat16"])
@pytest.mark.parametrize(
    "changes",
    [
        {"gradient_scale": 1e-12},
        {"gradient_scale": 1e12},
        {"state_scale": 300.0},
        {"input_scale": 1e4},
        {"input_scale": 1e-6, "state_scale": 1e-6, "bias": False},
        {"weight_scale": 1e-7},
        {"steps": 100, "batch": 8, "forget_bias": 6.0},
    ],
    ids=str,
)
def test_ranges(use_projected, cuda, mode, changes):
    use_projected(16, 16)
    case = Case(mode, steps=4, batch=32, hidden=48, proj=24)
    accuracy.check(replace(case, **changes), cuda, seeds=2)


def test_more_groups_than_fit_at_once(use_projected, monkeypatch):
    emulator.install(monkeypatch, GPUS["A100 slice"])
    use_projected(8, 8)
    case = Case("float16", hidden=48, proj=24, batch=20, bidirectional=True)
    accuracy.check(case, "cpu", seeds=1)


FORWARD, BACKWARD = "cuda/kernels/projected/forward.cu", "cuda/kernels/projected/backward.cu"


@pytest.mark.parametrize(
    ("file", "following"),
    [(FORWARD, "widening.multiply"), (FORWARD, "const Tokens::Inputs"), (BACKWARD, "narrowing.")],
)
def test_the_emulator_catches_a_missing_barrier(use_projected, monkeypatch, file, following):
    emulator.install(monkeypatch, H100, (file, f"sync_consumers();\n    {following}", following))
    use_projected(16, 16)
    with pytest.raises((AssertionError, RuntimeError), match=r"'d?[xy]'|could not launch"):
        accuracy.check(Case("tf32", steps=8, batch=16, hidden=48, proj=24), "cpu", seeds=1)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["tf32", "bfloat16"])
def test_a_real_size_on_the_planners_choice(cuda, mode):
    case = Case(mode, steps=3, batch=32, hidden=2048, proj=320, bidirectional=True)
    accuracy.check(case, cuda, seeds=1)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("card", "dtype", "hidden", "output", "batch", "options"),
    [
        ("H100", "float32", 2048, 320, 32, {"directions": 2}),
        ("H100", "float16", 4096, 512, 8, {}),
        ("A100", "bfloat16", 2048, 320, 16, {"ragged": True, "packed": True}),
        ("RTX 4090", "float32", 1000, 250, 16, {"dropout": True, "exact": True}),
    ],
    ids=str,
)
def test_it_is_chosen_and_does_not_spill(backward, card, dtype, hidden, output, batch, options):
    plan = planner.choose(
        Problem(backward, dtype, 640, hidden, output, **options), batch, GPUS[card]
    )
    assert is_ours(plan)
    compile_cleanly(plan, GPUS[card])


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_weights_that_fit_when_folded_take_one_exchange(backward):
    assert not is_ours(planner.choose(Problem(backward, "float16", 512, 1024, 512), 32, H100))
    assert not list(projected.candidates(Problem(backward, "float16", 512, 1024, 1024), H100))
