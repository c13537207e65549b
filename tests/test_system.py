"""What differs between Linux, macOS and Windows. .ci/platforms runs these under Wine too."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lstm_ext import FusedLSTM, _native
from lstm_ext.backends import cpu
from lstm_ext.backends.cuda import cache
from lstm_ext.core import system
from lstm_ext.core.call import Call
from lstm_ext.engines import routing


def let_everyone_write(path):
    if sys.platform != "win32":
        return path.chmod(0o666)
    import win32security as security

    parsed = security.ConvertStringSecurityDescriptorToSecurityDescriptor("D:P(A;OICI;FA;;;WD)", 1)
    security.SetFileSecurity(str(path), security.DACL_SECURITY_INFORMATION, parsed)


def test_the_cache_trusts_only_what_others_cannot_write(tmp_path):
    entry = tmp_path / "Zoë's 模型 cache" / "entry.cubin"
    cache.store(entry, b"code")
    assert cache.read(entry) == b"code"
    let_everyone_write(entry)
    assert cache.read(entry) is None
    cache.store(entry, b"new code")
    assert cache.read(entry) == b"new code"


@pytest.mark.parametrize(("version", "blas"), [("12.8", "cublas64_12"), ("13.0", "cublas64_13")])
def test_the_names_of_cudas_libraries_on_windows(monkeypatch, version, blas):
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(sys, "platform", "win32")
    assert system.cuda_libraries() == ("nvcuda.dll", f"{blas}.dll")


@pytest.mark.skipif(sys.platform == "darwin", reason="built without CUDA")
def test_a_library_that_is_missing_or_is_not_the_driver(tmp_path):
    with pytest.raises(RuntimeError, match="模型"):
        _native.CudaDevice(str(tmp_path / "模型.dll"), 0)
    other = tmp_path / f"Zoë's 模型{Path(_native.__file__).suffix}"
    other.write_bytes(Path(_native.__file__).read_bytes())
    with pytest.raises(RuntimeError, match="cuInit is missing"):
        _native.CudaDevice(str(other), 0)


def test_the_processor_is_recognised():
    expected = {"AVX2": "avx2", "AVX512": "avx512"}.get(torch.backends.cpu.get_cpu_capability())
    assert (expected or "baseline") in _native.instruction_sets()
    assert cpu.instruction_set == _native.instruction_sets()[0]
    assert system.processor_name()


def test_mps_goes_to_torchs_operator_or_else_the_reference():
    config, mps = FusedLSTM(2, 3).fused_config(), torch.device("mps", 0)
    call = Call(config, torch.float32, mps, steps=4, batch=1, tokens=4)
    assert routing.choose(call, []).engine is None
    assert routing.choose(call._replace(has_resets=True), []) is routing.NO_KERNEL[True]


WITHOUT_CUDA = """
import importlib.util, pkgutil, sys, torch

path, names = sys.argv[1:]
spec = importlib.util.spec_from_file_location("lstm_ext._native", path)
sys.modules[spec.name] = native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
for name in names.split():
    vars(native).pop(name, None)

import lstm_ext
for module in pkgutil.walk_packages(lstm_ext.__path__, "lstm_ext."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print(lstm_ext.explain(lstm_ext.FusedLSTM(2, 3), torch.zeros(4, 1, 2)))
"""


@pytest.mark.sampled(0)
def test_the_package_needs_none_of_the_cuda_classes_that_macos_lacks():
    sources = (Path(__file__).parents[1] / "csrc").glob("**/cuda/**/*.cpp")
    text = "".join(source.read_text("utf-8") for source in sources)
    names = re.findall(r'module(?:, |\.def\()\s*"(\w+)"', text)
    assert "CudaDevice" in names
    command = sys.executable, "-c", WITHOUT_CUDA, _native.__file__, " ".join(names)
    result = subprocess.run(command, capture_output=True, text=True)
    assert "fused kernels" in result.stdout, result.stderr
