"""The wide family. Most cases are narrower than the planner allows, to spare the emulator."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lstm_ext.backends.cuda import backend, planner
from lstm_ext.backends.cuda.families import wide
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.plan import Problem
from lstm_ext.core import cells
from tests import accuracy, emulator
from tests.backends.cuda.assembler import compile_cleanly
from tests.cases import Case, Sample, random_case

H100 = GPUS["H100"]
MODES = "tf32", "float16", "bfloat16"


@pytest.fixture
def use_wide(monkeypatch, cuda, force_plan, poisoned_memory):
    """Run everything on the plan with these phases and tiles in a phase."""
    if cuda == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the wide family needs sm_90")
    monkeypatch.setattr(wide, "LEAST_HIDDEN", 1)
    planner.candidates.cache_clear()

    def use(*shape):
        force_plan(lambda plans: {shape_of(p): p for p in plans if p.family == "wide"}[shape])

    yield use
    planner.candidates.cache_clear()


def shape_of(plan):
    return plan.phases, plan.phase_tiles


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (Case("float16", hidden=64, batch=8, state=False), (1, 1)),
        (Case("tf32", hidden=128, batch=37, steps=5), (3, 2)),
        (Case("bfloat16", hidden=130, batch=70, steps=4, bidirectional=True), (2, 4)),
        (Case("tf32", hidden=61, batch=19, packed=True, bidirectional=True, resets=True), (2, 1)),
        (Case("float16", hidden=50, batch=20, lengths=True, reverse=True, peephole=True), (2, 2)),
        (Case("tf32", hidden=40, batch=9, recurrent_dropout=0.3, forget_gate=False), (3, 1)),
        (Case("tf32", hidden=72, batch=12, proj=21, lengths=True, bidirectional=True), (2, 1)),
        (Case("bfloat16", hidden=48, batch=12, layers=2, batch_first=True), (1, 1)),
        (Case("tf32", hidden=70, batch=20, gru=True, lengths=True, resets=True), (2, 2)),
        (Case("tf32", hidden=64, batch=16, gru=True, state_scale=300.0), (2, 1)),
        (Case("float16", hidden=33, batch=30, every_step=True, bidirectional=True), (4, 1)),
    ],
    ids=str,
)
def test_options(use_wide, cuda, case, shape):
    use_wide(*shape)
    accuracy.check(case, cuda, seeds=1)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("cases") or 6))


def test_random_cases(use_wide, cuda, monkeypatch, seed):
    generator, case = random.Random(seed), random_case(seed, largest_batch=70)
    case = replace(case, mode=generator.choice(MODES), layer_norm=False, layers=1)
    case = replace(case, steps=case.steps + 1, hidden=case.hidden + 24)
    use_wide(*generator.choice(wide.SHAPES))
    monkeypatch.setattr(backend, "CHUNK_BYTES", generator.choice([1, 10_000]))
    accuracy.check(replace(case, recurrent_dropout=0.0) if case.proj else case, cuda, seeds=2)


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
    ],
    ids=str,
)
def test_ranges(use_wide, cuda, mode, changes):
    use_wide(2, 2)
    accuracy.check(Case(mode, steps=4, batch=32, hidden=64, **changes), cuda, seeds=2)


def test_float32_gradients_of_very_different_sizes(use_wide, cuda):
    """Every row is as exact as TF32, though rows and steps differ by more than float16's range."""
    use_wide(2, 2)
    sample = Sample(Case("tf32", steps=4, batch=32, hidden=64), seed=0)
    dy, dh_n, dc_n = sample.incoming
    dy *= 10.0 ** torch.randint(-15, 16, (4, 32, 1))
    dh_n.zero_(), dc_n.zero_()
    with accuracy.precision("tf32"):
        got = sample.fused(cuda)["dh0"]
    truth = sample.reference(cuda)["dh0"]
    assert ((got - truth).norm(dim=-1) / truth.norm(dim=-1)).max() < 2**-9


def test_a_nan_stays_in_its_row(use_wide, cuda):
    use_wide(2, 2)
    sample = Sample(Case("tf32", steps=4, batch=32, hidden=64), seed=0)
    with accuracy.precision("tf32"):
        clean = sample.fused(cuda)
        sample.inputs["x"][1, 5, 0] = torch.nan
        spoilt = sample.fused(cuda)
    others = torch.arange(32) != 5
    for name in "y", "dx", "dh0":
        assert spoilt[name][-1, 5].isnan().all()
        assert torch.equal(spoilt[name][:, others], clean[name][:, others])


@pytest.mark.parametrize("mode", ["tf32", "bfloat16"])
def test_weights_partly_in_shared_memory(use_wide, cuda, monkeypatch, mode):
    monkeypatch.setattr(wide.WidePlan, "held", 3)
    use_wide(2, 2)
    accuracy.check(Case(mode, steps=3, batch=20, hidden=250), cuda, seeds=1)


def test_more_groups_than_fit_at_once(use_wide, monkeypatch):
    emulator.install(monkeypatch, GPUS["H100 slice"])
    use_wide(1, 1)
    accuracy.check(Case("float16", hidden=128, batch=20, bidirectional=True), "cpu", seeds=1)


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (Case("tf32", hidden=650, batch=9), (2, 1)),
        pytest.param(Case("tf32", hidden=1000, batch=70), (4, 2), marks=pytest.mark.slow),
        pytest.param(Case("float16", hidden=1152, batch=64), (4, 2), marks=pytest.mark.slow),
        pytest.param(Case("bfloat16", hidden=2048, batch=32), (4, 1), marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.sampled(0)
def test_real_sizes(use_wide, cuda, case, shape):
    use_wide(*shape)
    accuracy.check(replace(case, steps=3), cuda, seeds=1)


EXCHANGE, GEMM = "cuda/kernels/wide/exchange.cuh", "cuda/kernels/wide/gemm.cuh"
FORWARD, BACKWARD = "cuda/kernels/wide/forward.cu", "cuda/kernels/wide/backward.cu"
OMISSIONS = {
    "wait for a copy": (EXCHANGE, "local_barrier_wait(&full[phase][2 * chunk + half], turn & 1);"),
    "wait for the count": (EXCHANGE, "load_acquire(buffer.counts[part]) - "),
    "sync before the release": (EXCHANGE, "sync_warp();  // so that the count releases"),
    "wait for a wgmma": (GEMM, "wgmma_wait<1>(), "),
    "fence before a wgmma": (GEMM, "if (slice % kChunkSlices == 0 || i == 0) wgmma_fence();"),
    "wait for the sums": (FORWARD, "local_barrier_wait(done, turn_of(group_, step) & 1);"),
    "sync before partial sums": (BACKWARD, "matrix.sync_warpgroup();"),
}


@pytest.mark.parametrize("name", OMISSIONS)
def test_the_emulator_catches_a_missing(use_wide, monkeypatch, name):
    file, text = OMISSIONS[name]
    emulator.install(monkeypatch, H100, (file, text, "//" * ("//" in text)))
    use_wide(2, 2)
    with pytest.raises((AssertionError, RuntimeError), match=r"'d?[xy]'|could not launch"):
        accuracy.check(Case("tf32", steps=12, batch=32, hidden=256), "cpu", seeds=1)


EVERY_OPTION = dict.fromkeys(("packed", "ragged", "resets", "dropout", "peephole", "states"), True)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("dtype", "hidden", "batch", "options"),
    [
        ("float16", 1024, 96, {}),
        ("float16", 768, 64, {}),
        ("float16", 1152, 64, {}),
        ("float32", 1024, 100, {}),
        ("float32", 1000, 128, {}),
        ("float32", 650, 128, {"kind": cells.GRU}),
        ("bfloat16", 512, 256, {"ragged": True, "packed": True}),
        ("bfloat16", 2048, 64, {}),
        ("float32", 1001, 128, EVERY_OPTION),
    ],
    ids=str,
)
def test_kernels_neither_spill_nor_serialise(backward, dtype, hidden, batch, options):
    problem = Problem(backward, dtype, hidden, hidden, hidden, fills_h_prev=backward, **options)
    plan = min(wide.candidates(problem, H100), key=lambda plan: plan.cost(H100)(batch))
    compile_cleanly(plan, H100)


# Units, rows, phases, tiles in a phase; microseconds a step on an H100, forward and backward.
TIMINGS = re.findall(
    r"^\| (\d+) \| \d+ \| (\d) x (\d) \| ([\d.]+) \| ([\d.]+) \|$",
    (Path(__file__).parents[3] / "docs/design/wide.md").read_text(),
    re.MULTILINE,
)


def test_the_cost_follows_the_timings():
    assert len(TIMINGS) >= 8
    for hidden, phases, tiles, *times in TIMINGS:
        for backward, time in zip((False, True), times, strict=True):
            problem = Problem(backward, "float16", *[int(hidden)] * 3)
            plan = wide.WidePlan(problem, "wide", int(phases), int(tiles))
            assert plan.step_microseconds() == pytest.approx(float(time), rel=0.04)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("hidden", [512, 650, 1024, 1152, 1536])
def test_it_is_left_out_at_32_rows_and_under(hidden, backward):
    problem = Problem(backward, "float16", hidden, hidden, hidden)
    assert "wide" not in {planner.choose(problem, batch, H100).family for batch in (1, 8, 16, 32)}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("hidden", "batch"), [(1000, 128), (1024, 96), (1152, 64), (2048, 64)])
def test_it_is_chosen_where_it_won(hidden, batch, backward):
    problem = Problem(backward, "float16", hidden, hidden, hidden)
    assert planner.choose(problem, batch, H100).family == "wide"


@pytest.mark.parametrize(
    ("card", "changes"),
    [
        ("A100", {}),
        ("B200", {}),
        ("H100 slice", {}),
        ("H100", {"exact": True}),
        ("H100", {"dtype": "float64"}),
        ("H100", {"layer_norm": True}),
        ("H100", {"one_step": True}),
        ("H100", {"output": 512, "dropout": True}),
        ("H100", {"hidden": 2200, "output": 2200}),
    ],
    ids=str,
)
def test_what_it_leaves_to_others(card, changes):
    problem = Problem(False, "float32", 1024, 1024, 1024)
    assert list(wide.candidates(problem, H100))
    assert not list(wide.candidates(problem._replace(**changes), GPUS[card]))
