"""Runs the CUDA kernels on the CPU, under the real planner, host code and autograd path.

It stands in for the driver, cuBLAS and NVRTC. It finds wrong indexing, misaligned access, missing
barriers and waits, and deadlocks. It says nothing about speed, and little about memory ordering.
"""

import ctypes
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from lstm_ext.backends import cpu, passes
from lstm_ext.backends.cuda import backend, compiler
from lstm_ext.backends.cuda.device import Device
from lstm_ext.scanning import backends as scan_backends

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "emulator"
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-Wno-unknown-pragmas"]
# Without the trap, a misaligned vector access would pass here and fault on a GPU.
KERNEL_FLAGS = [
    "-Og",
    "-pipe",
    "-fno-exceptions",
    "-fno-rtti",
    "-fvisibility=hidden",
    "-fsanitize=alignment,bounds",
    "-fsanitize-undefined-trap-on-error",
]


def build(files, units, flags, libraries=()):
    """Compile to a shared library, once for each content."""
    command = [
        os.environ.get("CXX", "c++"),
        *FLAGS,
        *flags,
        "-I.",
        "-x",
        "c++",
        *units,
        "-x",
        "none",
        *libraries,
    ]
    library = BUILDS / f"{hashlib.sha256(repr((files, command)).encode()).hexdigest()[:32]}.so"
    if not library.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as scratch:
            for name, text in files.items():
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).write_text(text)
            subprocess.run([*command, "-o", "library"], cwd=scratch, check=True)
            Path(scratch, "library").replace(library)
    return str(library)


def included_by(name, files):
    """Only these files decide whether a kernel must be built again."""
    found, wanted = {}, [name]
    while wanted:
        if (name := wanted.pop()) not in found:
            found[name] = files[name]
            wanted += re.findall(r'^#include "(.+)"', files[name], re.MULTILINE)
    return found


def own_files(*names):
    return {name: (HERE / name).read_text() for name in ("scheduler.h", "numbers.h", *names)}


@cache
def runtime():
    units = "scheduler.cpp", "messages.cpp", "tensor_cores.cpp", "driver.cpp", "blas.cpp"
    include = distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    path = build(
        own_files("machine.h", *units), units, ["-O3", f"-isystem{include}", "-Wl,-Bsymbolic"]
    )
    return ctypes.CDLL(path)  # locally, to keep clear of a real driver


def install(monkeypatch, gpu, edit=None):
    """Send CPU tensors to an emulated GPU. `edit` is a file name, an old text and a new text."""
    library = runtime()
    clusters = (ctypes.c_int * len(gpu.clusters))(*gpu.clusters)
    library.emulate_gpu(gpu.arch, gpu.sm_count, gpu.shared_bytes, clusters, len(clusters))
    library.seed_emulator(0)
    twins = {
        f"cuda/kernels/primitives/{twin.name}": twin.read_text() for twin in HERE.glob("*.cuh")
    }
    files = compiler.sources() | own_files() | twins
    if edit:
        name, old, new = edit
        assert files[name].count(old) == 1
        files[name] = files[name].replace(old, new)

    def build_kernel(kernel, arch):
        macros = [f"-D{name}={value}" for name, value in kernel.macros]
        extra = shlex.split(os.environ.get("EMULATOR_FLAGS", ""))
        return build(
            included_by(
                kernel.source, files | {kernel.source: kernel.prelude + files[kernel.source]}
            ),
            [kernel.source],
            [*KERNEL_FLAGS, *extra, *macros],
            [library._name],
        ).encode()

    device = Device(0, library._name, library._name, build_kernel)
    monkeypatch.setattr(backend, "open_device", lambda index: device)
    monkeypatch.setattr(cpu, "has_amx", False)  # or some calls would be left to torch
    monkeypatch.setattr(passes, "cpu", backend)
    monkeypatch.setattr(scan_backends, "cpu", scan_backends.cuda)
    return device
