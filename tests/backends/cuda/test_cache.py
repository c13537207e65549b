"""The disk cache of compiled kernels, and the command that fills it."""

import errno
import multiprocessing
import stat
from pathlib import Path

import pytest
import torch

from lstm_ext import FusedLSTM, precompile
from lstm_ext.backends.cuda import cache, calls, compiler, planner
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.kernel import support_kernel

KERNEL = support_kernel("float32")


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LSTM_EXT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    made, compile_kernel = [], compiler.compile_kernel
    monkeypatch.setattr(compiler, "compile_kernel", lambda *a: made.append(a) or compile_kernel(*a))
    return made


def test_compiles_once_into_a_private_directory(directory, compilations):
    assert cache.cubin(KERNEL, 90) == cache.cubin(KERNEL, 90)
    assert len(compilations) == 1
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(path.read_bytes()[:500] + b"?" + path.read_bytes()[501:]),
        lambda path: path.chmod(0o666),
    ],
)
def test_damaged_or_open_entries_are_replaced(compilations, damage):
    good = cache.cubin(KERNEL, 90)
    damage(cache.path_of(KERNEL, 90))
    assert cache.cubin(KERNEL, 90) == cache.cubin(KERNEL, 90) == good
    assert len(compilations) == 2


def test_upgrades_get_new_entries(monkeypatch):
    monkeypatch.setattr(cache, "_toolchain", cache._toolchain.__wrapped__)
    paths = {cache.path_of(KERNEL, 90), cache.path_of(KERNEL, 80)}
    monkeypatch.setattr(compiler, "version", lambda: (99, 0))
    paths.add(cache.path_of(KERNEL, 90))
    edited = compiler.sources() | {"cell.h": "changed"}
    monkeypatch.setattr(compiler, "sources", lambda: edited)
    assert len(paths | {cache.path_of(KERNEL, 90)}) == 4


@pytest.mark.parametrize(("step", "code"), [("mkdir", errno.EROFS), ("write_bytes", errno.ENOSPC)])
def test_a_read_only_or_full_disk_only_warns(directory, monkeypatch, step, code):
    def fail(*_, **__):
        raise OSError(code, "no luck")

    monkeypatch.setattr(Path, step, fail)
    with pytest.warns(UserWarning, match="no luck.*LSTM_EXT_CACHE"):
        assert cache.cubin(KERNEL, 90).startswith(b"\x7fELF")
    assert not list(directory.glob("*"))


@pytest.mark.sampled(0)
def test_eight_processes_fill_it_at_once(directory):
    with multiprocessing.get_context("fork").Pool(8) as pool:
        cubins = pool.starmap(cache.cubin, [(KERNEL, 90)] * 8, chunksize=1)
    (entry,) = directory.iterdir()
    assert set(cubins) == {cache.read(entry)}


@pytest.mark.sampled(0)
def test_precompile_covers_the_models_calls(compilations, capsys):
    precompile.main(
        ["5", "24", "num_layers=2", "--batch", "4", "--dtype", "float16", "--gpu", "A100"]
    )
    assert f"{len(compilations)} kernels for sm_80" in capsys.readouterr().out
    config = FusedLSTM(5, 24, 2).fused_config()
    for backward in False, True:
        for problem in calls.problems(config, torch.float16, backward, *[False] * 5):
            plan = planner.choose(problem, 4, GPUS["A100"])
            kernel = plan.kernel()
            assert cache.read(cache.path_of(kernel, 80))


@pytest.mark.parametrize("kind", ["FusedLSTM", "FusedGRU"])
def test_precompile_takes_options_anywhere(kind):
    line = "5 bias=False 24 --gpu=A100 --batch 4 8 bidirectional=true num_layers=2"
    arguments, module = precompile.parse_arguments(line.split() + ["--gru"] * (kind == "FusedGRU"))
    assert arguments.batch == [4, 8] and type(module).__name__ == kind
    assert (module.bias, module.bidirectional, module.num_layers) == (False, True, 2)


@pytest.mark.parametrize("options", [["layers=2"], ["num_layers"], ["bias=yes"], ["--batch", "0"]])
def test_precompile_rejects_bad_options(options, capsys):
    with pytest.raises(SystemExit):
        precompile.main(
            ["5", "24", *options, "--gpu", "A100", *["--batch", "4"] * ("0" not in options)]
        )
    assert "error:" in capsys.readouterr().err
