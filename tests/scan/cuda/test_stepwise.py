"""The generated stepwise kernel, which must serve every cell."""

from functools import partial

import pytest
import torch

import lstm_ext
from lstm_ext.backends.cuda import backend
from lstm_ext.backends.cuda.gpus import GPUS
from tests import emulator
from tests.conftest import HAS_GPU
from tests.scan.cells import Cell, Sample, loop, results
from tests.scan.checks import fused
from tests.scan.cuda.cells import CELLS, RANDOM
from tests.scan.cuda.checks import assert_accurate, assert_equals_the_loop, forcing, row_options

in_the_emulator = pytest.mark.skipif(HAS_GPU, reason="it needs the emulator's counts")
SIZES = 5, 4, 3, 38  # the options and the batch need no other kernel


@pytest.mark.parametrize("name", CELLS)
def test_every_cell(name, cuda):
    check = assert_equals_the_loop if name in RANDOM else assert_accurate
    with forcing("stepwise"):
        check(CELLS[name](*SIZES), cuda, "float32")
        for reverse in False, True:
            check(CELLS[name](*SIZES), cuda, "float32", reverse=reverse, **row_options(*SIZES[:2]))


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("normalized_gru", "float64"),
        ("mgu", "float16"),
        *(
            pytest.param(name, mode, marks=pytest.mark.slow)
            for name in CELLS
            for mode in ("float64", "tf32", "float16", "bfloat16")
            if name not in RANDOM and (name, mode[-2:]) != ("every_function", "16")
        ),
    ],
)
def test_other_precisions(name, mode, cuda):
    with forcing("stepwise"):
        assert_accurate(CELLS[name](*SIZES), cuda, mode, **row_options(*SIZES[:2]))


@pytest.mark.sampled(0)
def test_autocast_on_cublas_with_any_layout_and_padding(cuda, monkeypatch):
    monkeypatch.setattr(backend, "OWN_GEMM_CYCLES", 0)
    sample, options = CELLS["mgu"](*SIZES), row_options(*SIZES[:2])
    sample.input[torch.arange(SIZES[0])[:, None] >= options["lengths"]] = torch.nan
    sample = sample._replace(input=sample.input.transpose(0, 1).contiguous())
    options["resets"] = options["resets"].t()
    autocast = partial(torch.autocast, cuda, torch.bfloat16)
    assert_accurate(sample, cuda, "float32", autocast, batch_first=True, **options)


@pytest.mark.sampled(0)
@pytest.mark.parametrize(
    ("name", "hidden"),
    [("indrnn", 300), pytest.param("normalized_gru", 200, marks=pytest.mark.slow)],
)
def test_rows_wider_than_a_block(name, hidden, cuda):
    assert_accurate(CELLS[name](3, 2, 3, hidden), cuda, "float32", **row_options(3, 2))


@in_the_emulator
@pytest.mark.sampled(0)
@pytest.mark.parametrize(("name", "launches"), [("indrnn", 0), ("elman", 2), ("mgu", 4)])
def test_launches_for_each_step(name, launches, cuda):
    """With the GEMMs, which are launches of ours at this size."""

    def count(steps):
        before = emulator.runtime().count_launches()
        results(lstm_ext.scan, CELLS[name](steps, *SIZES[1:]).to(cuda, torch.float32))
        return emulator.runtime().count_launches() - before

    with forcing("stepwise"):
        assert count(7) - count(4) == 3 * 2 * launches


@pytest.mark.sampled(0)
def test_a_changed_number_takes_effect_in_the_same_kernel(cuda):
    cell = Cell(lambda self, x, h: self.rate * h + x, rate=0.5)
    sample = Sample(cell, torch.randn(4, 3, 5), torch.randn(3, 5)).to(cuda, torch.float32)
    with torch.no_grad(), forcing("stepwise") as plans, fused():
        for cell.rate in 0.5, 0.25, 0.9:
            torch.testing.assert_close(lstm_ext.scan(*sample), loop(*sample))
    assert len({plan.kernel() for plan in plans}) == 1


def test_a_cell_with_too_many_tensors_runs_the_loop(cuda):
    shifts = torch.randn(80, 5, device=cuda).unbind()

    def cell(x, h):
        for shift in shifts:
            h = (h + shift).tanh()
        return h + x

    x, h = torch.randn(3, 2, 5, device=cuda), torch.randn(2, 5, device=cuda)
    with pytest.warns(UserWarning, match="more tensors or numbers than a CUDA kernel takes"):
        torch.testing.assert_close(lstm_ext.scan(cell, x, h), loop(cell, x, h))


@in_the_emulator
@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        ("cuda/kernels/scan/stepwise.cu", "0);\n    sync_block();", "0);"),
        ("cuda/kernels/scan/row.cuh", "[turn_ ^= 1]", "[0]"),
    ],
)
def test_the_emulator_catches_a_missing_barrier(edit, monkeypatch):
    emulator.install(monkeypatch, GPUS["H100"], edit)
    with pytest.raises(AssertionError):
        assert_accurate(CELLS["shuffling"](9, 4, 3, 100), "cpu", "float32")
