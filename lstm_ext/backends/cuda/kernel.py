"""A source file with the macros that specialise it."""

from typing import Literal, NamedTuple

Dtype = Literal["float32", "float64", "float16", "bfloat16"]
Macros = dict[str, int | str]


class Kernel(NamedTuple):
    """All that a compiled module depends on, besides the architecture."""

    source: str
    macros: tuple[tuple[str, int | str], ...]
    arch_suffix: Literal["", "a"] = ""  # "a" for instructions that only one architecture has
    prelude: str = ""  # generated source, which goes before the file's
    flags: tuple[str, ...] = ()  # for NVRTC

    @property
    def name(self) -> str:
        """A recurrence kernel's symbol, which profilers show."""
        return str(dict(self.macros).get("KERNEL_NAME", self.source))


def dtype_macros(dtype: Dtype) -> Macros:
    return {"DTYPE": f"k{dtype.title()}"}


def support_kernel(dtype: Dtype) -> Kernel:
    return Kernel("cuda/kernels/support/support.cu", tuple(dtype_macros(dtype).items()))
