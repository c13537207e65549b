"""python -m lstm_ext --check."""

import sys

import pytest
import torch

from lstm_ext import __main__ as command
from lstm_ext import check
from lstm_ext.backends.cuda import backend
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.passes import Passes
from lstm_ext.check import trial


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
    sound = Passes.backward

    def faulty(*arguments, **options):
        dx, *others = sound(*arguments, **options)
        if fault == "raises":
            raise RuntimeError("the launch failed")
        dx[:, 1] *= 1.1 if fault == "wrong" else torch.nan
        return dx, *others

    monkeypatch.setattr(Passes, "backward", faulty)
    monkeypatch.setattr(trial, "TIMED_STEPS", 2)
    assert exit_status(monkeypatch) == 1
    output = capsys.readouterr().out
    assert "0 of " in output and ("the launch failed" if fault == "raises" else "dx") in output


@pytest.mark.parametrize("card", ["T4", "A100", "H100"])
def test_it_has_a_row_for_every_family_of_the_gpu(card):
    sizes = [(h, b) for h in (32, 200, 512, 1024, 1152) for b in (1, 64, 512)]
    cases = [trial.Case("float16", *size) for size in sizes]
    cases += [trial.Case("float16", 64, 8, layer_norm=True), trial.Case("float16", 2048, 8, 320)]
    families = {family for case in cases for family in check.leaders(case, GPUS[card])}
    assert families <= {name for name, *_ in check.gpu_rows(GPUS[card])}


@pytest.mark.sampled(0)
def test_rows_run_their_own_family(cuda, monkeypatch):
    monkeypatch.setattr(check, "GPU_SHAPES", [trial.Case("tf32", 40, 8)])
    monkeypatch.setattr(trial, "speedup", lambda *_: 1.0)
    monkeypatch.setattr(trial, "CHECKED_STEPS", 4)
    gpu, loaded = backend.properties(0, "float32"), backend.open_device(0)._loaded
    rows = list(check.gpu_rows(gpu))[: -len(check.AS_PLANNED)]
    check.compile_ahead(rows, gpu)
    count = len(loaded)
    assert all(check.run_row(row, cuda) for row in rows)
    assert len(loaded) == count
