"""Compiled kernels, verdicts and autotuned plans on disk. A damaged entry is made again."""

import hashlib
import os
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from lstm_ext.backends.cuda import compiler
from lstm_ext.backends.cuda.kernel import Kernel
from lstm_ext.core import system

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    return Path(os.environ.get("LSTM_EXT_CACHE") or platformdirs.user_cache_dir("lstm_ext"))


def path_of(kernel: Kernel, arch: int) -> Path:
    return path_for((kernel.prelude, kernel.source, compiler.options(kernel, arch)), "cubin")


def path_for(key: object, suffix: str) -> Path:
    """No entry outlives the kernels' sources or the compiler."""
    return directory() / f"{_hash((_toolchain(), key))}.{suffix}"


@cache
def _toolchain() -> str:
    return _hash((compiler.sources(), compiler.version()))


def _hash(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()


def cubin(kernel: Kernel, arch: int) -> bytes:
    path = path_of(kernel, arch)
    if (stored := read(path)) is not None:
        return stored
    compiled = compiler.compile_kernel(kernel, arch).cubin
    store(path, compiled)
    return compiled


def store(path: Path, content: bytes) -> None:
    try:
        _write(path, content)
    except OSError as error:
        if read(path) == content:  # Windows cannot replace a file that another process is reading
            return
        warnings.warn(
            f"lstm_ext cannot keep compiled kernels in {path.parent} ({error.strerror}), so each "
            "process will compile them again. Set LSTM_EXT_CACHE to a directory of your own.",
            stacklevel=1,
        )


def discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            if system.others_may_write(file):  # an entry is code that will run
                return None
            content = file.read()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if digest == _digest(path, code) else None


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _write(path: Path, code: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch, path.name)
        partial.write_bytes(_digest(path, code) + code)
        system.let_others_only_read(partial)  # the directory decides who may read
        partial.replace(path)
