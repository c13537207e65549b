"""python -m lstm_ext --check."""

import sys

import pytest
import torch

from lstm_ext import __main__ as command
from lstm_ext import check
from lstm_ext.backends import cpu
from lstm_ext.backends.cuda import backend
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.check import cases
from lstm_ext.check.cases import Case
from tests import emulator


def exit_status(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["lstm_ext", "--check"])
    with pytest.raises(SystemExit) as exit:
        command.main()
    return exit.value.code


def test_it_passes_here(monkeypatch, capsys):
    assert exit_status(monkeypatch) == 0
    output = capsys.readouterr().out
    assert output.count("x  ok") >= 3 and torch.__version__ in output


@pytest.mark.parametrize("fault", ["wrong", "nan", "raises"])
def test_it_reports_each_failure_and_goes_on(fault, monkeypatch, capsys):
    kernels = backend if torch.cuda.is_available() else cpu
    sound = kernels.run

    def faulty(call, backward, native, *arguments):
        sound(call, backward, native, *arguments)
        if fault == "raises":
            raise RuntimeError("the launch failed")
        if backward:
            dx = arguments[4][0]
            dx[:, 1] *= 1.1 if fault == "wrong" else torch.nan

    monkeypatch.setattr(kernels, "run", faulty)
    monkeypatch.setattr(cases, "TIMED_STEPS", 2)
    assert exit_status(monkeypatch) == 1
    output = capsys.readouterr().out
    assert "0 of " in output and ("the launch failed" if fault == "raises" else "dx") in output


@pytest.mark.parametrize("card", ["T4", "A100", "H100"])
def test_it_has_a_row_for_every_family_of_the_gpu(card):
    sizes = [(h, b) for h in (32, 200, 512, 1024, 1152) for b in (1, 64, 512)]
    layers = [Case("float16", *size) for size in sizes]
    layers += [Case("float16", 64, 8, layer_norm=True), Case("float16", 2048, 8, 320)]
    families = {family for case in layers for family in check.leaders(case, GPUS[card])}
    assert families <= {name for name, *_ in check.gpu_rows(GPUS[card])}


@pytest.mark.sampled(0)
def test_rows_run_their_own_family(cuda, monkeypatch):
    monkeypatch.setattr(check, "GPU_SHAPES", [Case("tf32", 40, 8)])
    monkeypatch.setattr(cases, "speedup", lambda *_: 1.0)
    monkeypatch.setattr(cases, "CHECKED_STEPS", 4)
    gpu, loaded = backend.properties(0, "float32"), backend.open_device(0)._loaded
    rows = list(check.gpu_rows(gpu))[: -len(check.AS_PLANNED)]
    check.compile_ahead(rows, gpu)
    count = len(loaded)
    assert all(check.run_row(row, cuda) for row in rows)
    assert len(loaded) == count


@pytest.mark.sampled(0)
def test_a_kernel_that_is_set_aside_fails_its_row(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("LSTM_EXT_CACHE", str(tmp_path))
    edit = "cuda/kernels/recurrence/cells.cuh", "results.h[v] = step.h;", "results.h[v] = step.c;"
    emulator.install(monkeypatch, GPUS["H100"], edit).verdicts.runs_trials = True
    monkeypatch.setattr(check, "GPU_SHAPES", [Case("tf32", 40, 8)])
    assert not check.run_row(next(check.gpu_rows(GPUS["H100"])), "cpu")
    assert "wrong values in its trial" in capsys.readouterr().out
