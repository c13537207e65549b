"""What a kernel is asked to do, on which GPU, and one way to do it."""

from typing import Literal, NamedTuple

Dtype = Literal["float32", "float64", "float16", "bfloat16"]
Family = Literal["block", "cluster", "grid", "cell", "cell+cublas"]


class Gpu(NamedTuple):
    arch: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    clusters: tuple[int, ...] = ()  # how many of 2, 3, ... blocks can run at once
    cooperative: bool = True


class Problem(NamedTuple):
    """One layer in one pass. The batch is given apart, and the length does not matter."""

    backward: bool
    dtype: Dtype
    input: int
    hidden: int
    output: int
    directions: int = 1
    exact: bool = False  # float32 with TF32 switched off
    one_step: bool = False
    packed: bool = False
    ragged: bool = False  # packed, or with lengths
    resets: bool = False
    dropout: bool = False
    peephole: bool = False
    forget_gate: bool = True

    @property
    def projected(self) -> bool:
        return self.output != self.hidden

    @property
    def element_bytes(self) -> int:
        return {"float32": 4, "float64": 8}.get(self.dtype, 2)

    @property
    def parts(self) -> int:
        """How many 16-bit operands stand for one value in a resident kernel."""
        return 2 if self.exact else 1


class Plan(NamedTuple):
    """The names are those of csrc/cuda/kernels/problem.cuh and team.cuh."""

    family: Family
    units: int
    tiles: int
    warps: int = 8
    fuses_input: bool = False
    tensor_cores: bool = True
    # Resident families only.
    phases: int = 1
    width: int = 1
    depth_warps: int = 1
    held: int = 0
    input_held: int = 0

    @property
    def resident(self) -> bool:
        return self.family in ("block", "cluster", "grid")

    @property
    def rows(self) -> int:
        return 8 * self.tiles

    @property
    def threads(self) -> int:
        return 32 * self.warps


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
