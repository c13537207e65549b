"""Compiles a kernel with NVRTC. It needs no GPU and no CUDA toolkit."""

from functools import cache
from typing import Any, NamedTuple

from lstm_ext import _native
from lstm_ext.backends.cuda.kernel import Kernel

sources = cache(_native.kernel_sources)


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with the assembler's report of registers and spills


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"lstm_ext compiles its CUDA kernels with NVRTC, which did not load ({error}). "
            "torch's CUDA wheels bring it; otherwise run: pip install 'cuda-bindings[all]'"
        ) from error
    return nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"NVRTC failed with {status!r}")
    return values[0] if len(values) == 1 else values


def version() -> tuple[int, int]:
    major, minor = _checked(_nvrtc().nvrtcVersion())
    return major, minor


def options(kernel: Kernel, arch: int) -> list[str]:
    macros = [f"-D{name}={value}" for name, value in kernel.macros]
    target = f"-arch=sm_{arch}{kernel.arch_suffix}"
    return [target, "-std=c++17", "-default-device", "--ptxas-options=-v", *macros]


def compile_kernel(kernel: Kernel, arch: int) -> Compiled:
    nvrtc = _nvrtc()
    if arch not in _checked(nvrtc.nvrtcGetSupportedArchs()):
        raise RuntimeError(
            f"NVRTC {'.'.join(map(str, version()))} cannot compile for sm_{arch}. "
            "Install a torch whose CUDA version supports this GPU."
        )
    names, texts = ([s.encode() for s in part] for part in zip(*sources().items(), strict=True))
    text = sources()[kernel.source].encode()
    program = _checked(nvrtc.nvrtcCreateProgram(text, b"kernel.cu", len(names), texts, names))
    try:
        flags = [option.encode() for option in options(kernel, arch)]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = (
            _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            .decode()
            .rstrip("\0")
        )
        if failed:
            raise RuntimeError(
                f"NVRTC could not compile {kernel.source} with {' '.join(options(kernel, arch))}. "
                f"Please report this; lstm_ext.unfuse(model) goes back to nn.LSTM meanwhile.\n{log}"
            )
        return Compiled(_read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)
