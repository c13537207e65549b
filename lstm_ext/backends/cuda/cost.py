"""What the families' cost models share: a GPU's rates, and the work around a recurrence."""

from dataclasses import dataclass
from typing import NamedTuple

from lstm_ext.backends.cuda.plan import Gpu, Problem, ceil_div

CYCLES_PER_MICROSECOND = 1980
L2_LOAD_LATENCY, L2_BYTES_PER_CYCLE = 700, 28  # for one SM


class Rates(NamedTuple):
    mma_cycles: int  # between two m16n8k16 instructions of one scheduler
    cublas_macs: int  # 16-bit, for each SM and cycle
    dram_bytes: int  # for each SM and cycle
    float64_macs: int


def rates(gpu: Gpu) -> Rates:
    if gpu.arch in (90, 100, 103):
        return Rates(6, 1500, 11, 100)
    return Rates(8, 900, 10, 60) if gpu.arch == 80 else Rates(24, 300, 4, 2)


@dataclass(frozen=True)
class StepCost:
    """A Cost made of terms in cycles."""

    directions: int
    group_rows: int
    groups_at_once: int
    wave: float  # for CTA groups that run together
    per_row: float  # on resources that the whole GPU shares
    extra_per_row: float  # for work outside the kernel

    def __call__(self, batch: int) -> float:
        waves = ceil_div(self.directions * ceil_div(batch, self.group_rows), self.groups_at_once)
        rows = batch * self.directions
        kernel = max(waves * self.wave, rows * self.per_row)
        # The small term breaks ties in favour of the shorter chain.
        cycles = kernel + rows * self.extra_per_row + self.wave / 100
        return cycles / CYCLES_PER_MICROSECOND


def gate_cycles(problem: Problem, gpu: Gpu) -> float:
    """The cycles that one row's gates take to or from memory."""
    return 4 * problem.hidden * problem.element_bytes / (rates(gpu).dram_bytes * gpu.sm_count)


def traffic_cycles(problem: Problem, gpu: Gpu, fuses_input: bool) -> float:
    """One row's memory traffic in a recurrence kernel. An unfused input GEMM adds to it."""
    return gate_cycles(problem, gpu) * (2.5 if problem.backward else 0.8 + (not fuses_input))


def gemm_cycles(problem: Problem, gpu: Gpu, size_k: int) -> float:
    """The cycles of one row's GEMM with 4H columns, in cuBLAS."""
    macs = rates(gpu).cublas_macs * 2 / problem.element_bytes
    if problem.exact or problem.dtype == "float64":
        macs = 100 if problem.exact else rates(gpu).float64_macs
    return 4 * problem.hidden * size_k / (macs * gpu.sm_count)


def input_gemm_cycles(problem: Problem, gpu: Gpu, fuses_input: bool) -> float:
    """One row's share of the GEMM that a forward kernel leaves to cuBLAS."""
    if problem.backward or fuses_input:
        return 0
    return max(gate_cycles(problem, gpu), gemm_cycles(problem, gpu, problem.input))
