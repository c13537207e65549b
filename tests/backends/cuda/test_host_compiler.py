"""Finding NVRTC, and asking it for the right architecture."""

import logging
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda import pathfinder

from lstm_ext.backends.cuda import compiler, planner
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.kernel import support_kernel
from lstm_ext.backends.cuda.plan import Problem

KERNEL = support_kernel("float32")
NVRTC_12_8 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]


@pytest.mark.parametrize(("arch", "target"), [(89, 89), (100, 100), (103, 100), (121, 120)])
def test_a_newer_member_of_a_family_gets_the_familys_code(arch, target, monkeypatch):
    monkeypatch.setattr(compiler, "architectures", lambda: NVRTC_12_8)
    assert f"-arch=sm_{target}" in compiler.options(KERNEL, arch)


@pytest.mark.parametrize(("arch", "suffix"), [(130, ""), (103, "a")])
def test_an_unknown_architecture_is_a_clear_error(arch, suffix, monkeypatch):
    monkeypatch.setattr(compiler, "architectures", lambda: NVRTC_12_8)
    with pytest.raises(RuntimeError, match=f"cannot compile for sm_{arch}"):
        compiler.compile_kernel(KERNEL._replace(arch_suffix=suffix), arch)


@pytest.mark.parametrize(("version", "has_cache"), [((12, 8), False), ((12, 9), True)])
def test_nvrtcs_own_cache_is_off_where_it_has_one(version, has_cache, monkeypatch):
    monkeypatch.setattr(compiler, "version", lambda: version)
    assert ("--no-cache" in compiler.options(KERNEL, 90)) == has_cache


@pytest.mark.parametrize(("cuda", "package"), [("12.8", "nvrtc-cu12"), ("13.0", "nvrtc")])
def test_the_hint_names_the_nvrtc_of_torchs_cuda(cuda, package, monkeypatch):
    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(RuntimeError, match=f"pip install nvidia-cuda-{package}$"):
        compiler._load_nvrtc.__wrapped__()


def test_no_thread_uses_nvrtc_while_another_is_loading_it(monkeypatch):
    load, calls = pathfinder.load_nvidia_dynamic_lib, []

    def slow(name):
        calls.append(name)
        time.sleep(0.1)
        return load(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", slow)
    compiler._load_nvrtc.cache_clear()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: compiler.version(), range(4)))) == 1
    assert calls == ["nvrtc"]


def test_a_compilation_is_logged_under_the_name_that_a_profile_shows(caplog):
    plan = planner.choose(Problem(True, "float64", 0, 9, 9, layer_norm=True), 2, GPUS["T4"])
    with caplog.at_level(logging.INFO, "lstm_ext"):
        cubin = compiler.compile_kernel(plan.kernel(), 75).cubin
    assert "compiled lstm_ext_normalized_backward for sm_75 in" in caplog.text
    assert b".text.lstm_ext_normalized_backward" in cubin


def test_cuda_bindings_are_not_needed():
    code = (
        "import sys; sys.modules['cuda.bindings'] = None;"
        "from lstm_ext.backends.cuda import compiler, kernel;"
        "assert compiler.compile_kernel(kernel.support_kernel('float32'), 75).cubin"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
