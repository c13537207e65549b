"""A launch for each step, with W_hh in L2: the `cell` and `cell+cublas` families."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from lstm_ext.backends.cuda import cost
from lstm_ext.backends.cuda.geometry import Geometry
from lstm_ext.backends.cuda.kernel import Kernel, Macros
from lstm_ext.backends.cuda.plan import Cost, Gpu, Plan, Problem, ceil_div

# Microseconds on an H100's host, and on the GPU for the least kernel and the least cuBLAS GEMM.
_HOST_LAUNCH, _HOST_GEMM, _LEAST_KERNEL, _LEAST_GEMM = 5.5, 11.5, 3.0, 3.5
_CUBLAS_BYTES_PER_CYCLE = 22  # of weights, for each SM
_WARPS = 8
_GEMM_REGISTERS = 160  # for a thread's sums and its loads in flight
_MOST_IN_FLIGHT = 4


@dataclass(frozen=True)
class StepPlan(Plan):
    """A kernel that leaves its GEMMs to the host. Names follow stepwise/thread_map.cuh."""

    persistent = False

    rows: int
    units: int
    width: int
    warps: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.problem.hidden, self.units)

    @property
    def real_bytes(self) -> int:
        return max(4, self.problem.element_bytes)

    @property
    def own_gemm(self) -> bool:
        return False

    @property
    def fuses_input(self) -> bool:
        return False

    @property
    def shared_bytes(self) -> int:
        """Backward's partial sums, and room to align them."""
        sums = (7 if self.problem.peephole else 4) * self.rows * self.units * self.real_bytes
        return 32 + sums * self.problem.backward

    def map_macros(self) -> Macros:
        names = "warps", "rows", "units", "width", "own_gemm", "shared_bytes"
        return self.problem.macros(self.fuses_input) | self.choices(*names)

    def gemm_macros(self) -> Macros:
        return {"TENSOR_CORES": 0, "GROUPS": 1, "IN_FLIGHT": 1}

    def kernel(self) -> Kernel:
        macros = self.map_macros() | self.gemm_macros() | {"OUTPUT": self.problem.output}
        return self.kernel_in("stepwise", macros)

    def geometry(self, gpu: Gpu) -> Geometry:
        return Geometry(
            threads=32 * self.warps,
            shared_bytes=self.shared_bytes,
            group_blocks=self.blocks,
            group_rows=self.rows,
            group_slots=1,
            fuses_input=self.fuses_input,
            own_gemm=self.own_gemm,
        )

    def describe(self) -> str:
        return f"{self.blocks} block(s) of {self.units} units for each {self.rows} rows"

    def cost(self, gpu: Gpu) -> Cost:
        """The host and the GPU work side by side, so a step takes the longer of their times."""
        problem = self.problem
        hoists_input = problem.one_step and not (problem.backward or self.fuses_input)
        calls = (not self.own_gemm) + hoists_input + problem.projected * problem.directions
        launches = 1 + (problem.projected and not self.own_gemm)  # to gather h or dh
        host = launches * _HOST_LAUNCH + calls * _HOST_GEMM
        per_row = cost.traffic_cycles(problem, gpu, self.fuses_input) * (2 - self.own_gemm)
        per_row += cost.input_gemm_cycles(problem, gpu, self.fuses_input)

        def microseconds(batch: int) -> float:
            cycles = problem.directions * batch * per_row + self.gemm_cycles(gpu, batch)
            device = launches * _LEAST_KERNEL + calls * _LEAST_GEMM
            device += cycles / cost.CYCLES_PER_MICROSECOND
            return max(host, device) + device / 10  # a CUDA graph has only the device's time

        return microseconds

    def gemm_cycles(self, gpu: Gpu, batch: int) -> float:
        problem = self.problem
        weights = 4 * problem.hidden * problem.output * problem.element_bytes
        streaming = weights / (_CUBLAS_BYTES_PER_CYCLE * gpu.sm_count)
        arithmetic = batch * cost.gemm_cycles(problem, gpu, problem.output)
        return problem.directions * max(streaming, arithmetic)


@dataclass(frozen=True)
class CellPlan(StepPlan):
    """A kernel with its own GEMM. The names are those of stepwise/gemm.cuh."""

    groups: int
    tensor_cores: bool

    @property
    def own_gemm(self) -> bool:
        return True

    @property
    def fuses_input(self) -> bool:
        return self.problem.one_step

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, 8)

    @property
    def in_flight(self) -> int:
        sums = self.rows * self.groups * self.real_bytes // (4 if self.tensor_cores else 1)
        saves_gates = self.fuses_input and self.problem.cell.weight_blocks < 4
        sums += sums // 4 * saves_gates
        stage = 16 * self.groups + (4 + 8 * self.problem.dropout) * self.tiles
        return min(_MOST_IN_FLIGHT, (_GEMM_REGISTERS - sums) // stage)

    @property
    def shared_bytes(self) -> int:
        partials = self.rows * (32 * self.groups + 4) * self.real_bytes
        exchange = 0 if self.tensor_cores else 512 * self.tiles
        return super().shared_bytes + self.warps * (partials + exchange)

    def gemm_macros(self) -> Macros:
        return self.choices("tensor_cores", "groups", "in_flight")

    def gemm_cycles(self, gpu: Gpu, batch: int) -> float:
        problem, rates, outputs = self.problem, cost.rates(gpu), 32 * self.groups
        size_k = problem.output + problem.input * self.fuses_input
        if problem.backward:
            size_k = 4 * problem.hidden
        loads = (outputs + min(batch, self.rows)) * size_k * problem.element_bytes
        macs = 4 * 2048 / rates.mma_cycles * 2 / problem.element_bytes if self.tensor_cores else 64
        if problem.dtype == "float64":
            macs = rates.float64_macs / (1 if self.tensor_cores else 2)
        moving, multiplying = loads / cost.L2_BYTES_PER_CYCLE, outputs * self.rows * size_k / macs
        block = max(moving, multiplying) + min(moving, multiplying) / 4 + cost.L2_LOAD_LATENCY
        blocks = problem.directions * self.blocks * ceil_div(batch, self.rows)
        return ceil_div(blocks, gpu.sm_count) * block


def power_of_two_from(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _pointwise(problem: Problem, family: str) -> StepPlan:
    """Sixteen lanes to a row, for coalesced access and for many rows to a slot of sums."""
    width = 8 // problem.element_bytes
    units = min(16 * width, max(width, power_of_two_from(problem.hidden)))
    rows = min(32, 32 * _WARPS * width // units)
    return StepPlan(problem, family, rows, units, width, ceil_div(rows * units, 32 * width))


def candidates(problem: Problem, gpu: Gpu) -> Iterator[StepPlan]:
    if problem.layer_norm:
        return
    if problem.backward and problem.one_step:  # its GEMM joins those of the other gradients
        yield _pointwise(problem, "cell")
    yield _pointwise(problem, "cell+cublas")
    if problem.backward and (problem.projected or problem.one_step):
        return
    tensor_cores = not problem.exact and (gpu.arch >= 80 or problem.dtype == "float16")
    row_counts = (8, 16, 32) if tensor_cores else (1, 4, 8, 16)
    for rows, groups in product(row_counts, (1,) if problem.backward else (1, 2)):
        units = 32 if problem.backward else 8 * groups
        width = ceil_div(rows * units, 32 * _WARPS)
        plan = CellPlan(problem, "cell", rows, units, width, _WARPS, groups, tensor_cores)
        fits = plan.in_flight > 1 and width * problem.element_bytes <= 16
        if fits and plan.shared_bytes <= gpu.shared_bytes:
            yield plan
