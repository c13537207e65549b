"""Compiles a kernel with NVRTC. It needs no GPU and no CUDA toolkit."""

import ctypes
import logging
import threading
import time
from functools import cache
from typing import Any, NamedTuple

import torch
from cuda import pathfinder

from lstm_ext import _native
from lstm_ext.backends.cuda.kernel import Kernel

sources = cache(_native.kernel_sources)
_loading = threading.Lock()
_logger = logging.getLogger("lstm_ext")


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with the assembler's report of registers and spills


def _nvrtc() -> ctypes.CDLL:
    # NVRTC's built-ins are loaded after it. A thread that found it in between could not compile.
    with _loading:
        return _load_nvrtc()


@cache
def _load_nvrtc() -> ctypes.CDLL:
    """The one that torch has loaded, or else one from pip, conda or the system."""
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        is_12 = (torch.version.cuda or "").startswith("12.")
        raise RuntimeError(
            "lstm_ext compiles its CUDA kernels with NVRTC, which was not found. torch's CUDA "
            f"builds bring it; otherwise run: pip install nvidia-cuda-nvrtc{'-cu12' * is_12}"
        ) from error


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_nvrtc(), name)(*arguments):
        raise RuntimeError(f"NVRTC's {name} failed with status {status}")


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def architectures() -> list[int]:
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", known)
    return list(known)


def _target(kernel: Kernel, arch: int) -> str:
    """Code for an earlier member of a family runs on the later ones, unless it has a suffix."""
    earliest = arch if kernel.arch_suffix else arch // 10 * 10
    usable = [known for known in architectures() if earliest <= known <= arch]
    if not usable:
        raise RuntimeError(
            f"NVRTC {'.'.join(map(str, version()))} cannot compile for sm_{arch}. "
            "Install a torch whose CUDA version supports this GPU."
        )
    # Those between the family's first and this one may be for Tegra, whose code does not mix.
    return f"sm_{arch if arch in usable else min(usable)}{kernel.arch_suffix}"


def options(kernel: Kernel, arch: int) -> list[str]:
    flags = [
        f"-arch={_target(kernel, arch)}",
        "-std=c++17",
        "-default-device",
        "--ptxas-options=-v",
        *kernel.flags,
    ]
    if version() >= (12, 9):  # from its own cache, it would give no report
        flags.append("--no-cache")
    return flags + [f"-D{name}={value}" for name, value in kernel.macros]


def compile_kernel(kernel: Kernel, arch: int) -> Compiled:
    flags, files, program = options(kernel, arch), sources(), ctypes.c_void_p()
    text, start = (kernel.prelude + files[kernel.source]).encode(), time.perf_counter()
    headers = len(files), _strings(list(files.values())), _strings(list(files))
    _call("nvrtcCreateProgram", ctypes.byref(program), text, b"kernel.cu", *headers)
    try:
        failed = _nvrtc().nvrtcCompileProgram(program, len(flags), _strings(flags))
        log = _read(program, "ProgramLog").decode().rstrip("\0")
        if failed:
            raise RuntimeError(
                f"NVRTC could not compile {kernel.source} with {' '.join(flags)}. "
                f"Please report this; lstm_ext.unfuse(model) goes back to nn.LSTM meanwhile.\n{log}"
            )
        seconds = time.perf_counter() - start
        _logger.info("compiled %s for sm_%d in %.1f s", kernel.name, arch, seconds)
        return Compiled(_read(program, "CUBIN"), log)
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def _strings(texts: list[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _read(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw
