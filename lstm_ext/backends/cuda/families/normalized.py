"""Layer normalisation: a GEMM and a launch for each step, with a block for each row."""

from collections.abc import Iterator
from dataclasses import dataclass

from lstm_ext.backends.cuda.families.stepwise import StepPlan, power_of_two_from
from lstm_ext.backends.cuda.kernel import Kernel
from lstm_ext.backends.cuda.plan import Gpu, Problem, ceil_div

_MOST_THREADS = 256  # more would leave each too few registers for several cells
_MOST_THREADS_OF_ONE_CELL = 512


@dataclass(frozen=True)
class NormalizedPlan(StepPlan):
    @property
    def shared_bytes(self) -> int:
        return 2 * 4 * self.warps * self.real_bytes  # Means::Shared

    def kernel(self) -> Kernel:
        return self.kernel_in("normalized", self.map_macros())

    def describe(self) -> str:
        return f"one block of {32 * self.warps} threads for each row"


def candidates(problem: Problem, gpu: Gpu) -> Iterator[NormalizedPlan]:
    if not problem.layer_norm:
        return
    width = power_of_two_from(ceil_div(problem.hidden, _MOST_THREADS))
    if problem.hidden <= _MOST_THREADS_OF_ONE_CELL and problem.dtype != "float64":
        width = 1
    warps = ceil_div(problem.hidden, 32 * width)
    yield NormalizedPlan(problem, "normalized", 1, 32 * warps * width, width, warps)
