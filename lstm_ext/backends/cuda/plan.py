"""What a kernel is asked to do, on which GPU, and what every way of doing it can tell."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from lstm_ext.backends.cuda.geometry import Geometry
from lstm_ext.backends.cuda.kernel import Dtype as Dtype
from lstm_ext.backends.cuda.kernel import Kernel, Macros, dtype_macros
from lstm_ext.core import cells

# From a batch size to the microseconds that one step takes in all directions. It includes the
# input GEMM, wherever that is taken, and leaves out the GEMMs that give gradients.
Cost = Callable[[int], float]


class Gpu(NamedTuple):
    arch: int  # 90 for sm_90
    sm_count: int
    shared_bytes: int  # the most that one block may have
    clusters: tuple[int, ...] = ()  # how many of 2, 3, ... blocks can run at once
    cooperative: bool = True


class Generated(NamedTuple):
    """A cell whose source comes from a step program. The counts are for a persistent kernel."""

    source: str
    blocks: int = 0  # of `hidden` rows in its weight
    is_bounded: bool = False  # whether the GEMM's operand is at most 1 from the second step on
    staged: int = 0  # values of a cell that the I/O stage gives a consumer
    stored: int = 0  # and that it takes
    consumer_values: int = 0  # that a consumer holds for a cell
    io_values: int = 0  # likewise for the I/O stage
    streams: int = 0  # pointers that advance with the steps

    def __repr__(self) -> str:
        """It keys the kernel's verdict, and is short enough for a warning."""
        digest = hashlib.sha256(repr(tuple(self)).encode()).hexdigest()
        return f"<cell {digest[:32]}>"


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
    kind: int = cells.LSTM  # an index into cells.KINDS
    layer_norm: bool = False
    states: bool = False  # forward fills c_steps, and backward may be given dc_steps
    fills_h_prev: bool = False  # backward may be given Work::h_prev
    generated: Generated | None = None  # in place of the cell of this `kind`

    @property
    def cell(self) -> cells.CellKind:
        return cells.KINDS[self.kind]

    @property
    def h_is_bounded(self) -> bool:
        return self.generated.is_bounded if self.generated else self.cell.h_is_bounded

    @property
    def projected(self) -> bool:
        return self.output != self.hidden

    @property
    def element_bytes(self) -> int:
        return {"float32": 4, "float64": 8}.get(self.dtype, 2)

    def macros(self, fuses_input: bool, projects: bool = False) -> Macros:
        """What csrc/cuda/kernels/recurrence/problem.cuh reads."""
        sizes = {"HIDDEN": self.hidden, "FUSED_INPUT": self.input if fuses_input else 0}
        facts = {name.upper(): int(getattr(self, name)) for name in _COMPILED_FACTS}
        cell: Macros = {"CELL_KIND": f"k{self.cell.operator.title()}", "PROJECTS": int(projects)}
        cell["BOUNDED_H"] = int(self.h_is_bounded)
        cell["GENERATED_BLOCKS"] = self.generated.blocks if self.generated else 0
        return dtype_macros(self.dtype) | sizes | facts | cell


_COMPILED_FACTS = (
    *("exact", "packed", "ragged", "resets", "dropout", "peephole", "forget_gate", "projected"),
    *("layer_norm", "states", "fills_h_prev"),
)


@dataclass(frozen=True)
class Plan(ABC):
    """One way to run a problem. Each module of `families` has a subclass, with its own choices."""

    persistent: ClassVar[bool]  # whether W_hh stays on the chip for the whole sequence

    problem: Problem
    family: str

    @abstractmethod
    def kernel(self) -> Kernel: ...

    @abstractmethod
    def geometry(self, gpu: Gpu) -> Geometry: ...

    @abstractmethod
    def cost(self, gpu: Gpu) -> Cost: ...

    @abstractmethod
    def describe(self) -> str:
        """How the work is divided, for `explain`."""

    def kernel_in(
        self, folder: str, macros: Macros, arch_suffix: Literal["", "a"] = "", file: str = ""
    ) -> Kernel:
        name, generated = "backward" if self.problem.backward else "forward", self.problem.generated
        family = "scan_" * bool(generated) + self.family.replace("+", "_")
        macros = macros | {"KERNEL_NAME": f"lstm_ext_{family}_{name}"}
        if generated:
            macros["BACKWARD"] = int(self.problem.backward)
        path = f"cuda/kernels/{folder}/{file or name}.cu"
        return Kernel(
            path, tuple(macros.items()), arch_suffix, generated.source if generated else ""
        )

    def choices(self, *names: str) -> Macros:
        """These attributes, as macros."""
        return {name.upper(): int(getattr(self, name)) for name in names}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
