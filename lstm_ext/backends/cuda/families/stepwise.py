"""A launch for each step, with W_hh in L2: the `cell` and `cell+cublas` families."""

from collections.abc import Iterator
from dataclasses import dataclass

from lstm_ext.backends.cuda import cost
from lstm_ext.backends.cuda.geometry import Geometry
from lstm_ext.backends.cuda.kernel import Kernel
from lstm_ext.backends.cuda.plan import Cost, Gpu, Plan, Problem, ceil_div

_LAUNCH, _CUBLAS_CALL = 5000, 10000  # the host's time, in cycles


@dataclass(frozen=True)
class StepwisePlan(Plan):
    """The names are those of csrc/cuda/kernels/stepwise."""

    resident = False

    units: int
    tiles: int
    warps: int = 8
    fuses_input: bool = False
    tensor_cores: bool = False

    @property
    def own_product(self) -> bool:
        return self.family == "cell"

    @property
    def rows(self) -> int:
        return 8 * self.tiles

    @property
    def blocks(self) -> int:
        return ceil_div(self.problem.hidden, self.units)

    @property
    def shared_bytes(self) -> int:
        partial_sums = self.warps if self.own_product else 1
        return partial_sums * self.rows * 33 * max(4, self.problem.element_bytes) + 16 * self.rows

    def kernel(self) -> Kernel:
        macros = self.problem.macros(self.fuses_input) | {"OUTPUT": self.problem.output}
        names = "warps", "tiles", "units", "tensor_cores", "own_product", "shared_bytes"
        return self.kernel_in("stepwise", macros | self.choices(*names))

    def geometry(self, gpu: Gpu) -> Geometry:
        return Geometry(
            threads=32 * self.warps,
            shared_bytes=self.shared_bytes,
            team_blocks=self.blocks,
            team_rows=self.rows,
            team_slots=32 * self.warps // self.units,
            fuses_input=self.fuses_input,
            own_product=self.own_product,
        )

    def describe(self) -> str:
        return f"{self.blocks} block(s) of {self.units} units for each {self.rows} rows"

    def cost(self, gpu: Gpu) -> Cost:
        problem, rates, rows = self.problem, cost.rates(gpu), self.rows
        sides = problem.directions
        per_row = cost.traffic_cycles(problem, gpu, self.fuses_input)
        extra = cost.input_product_cycles(problem, gpu, self.fuses_input)
        host = _LAUNCH + _CUBLAS_CALL * sides * (extra > 0 and problem.one_step)
        if not self.own_product:
            fixed = cost.gate_cycles(problem, gpu) * problem.output * sides / 2 + 2 * _LAUNCH
            extra += cost.product_cycles(problem, gpu, problem.output)
            host += _CUBLAS_CALL * sides
            return cost.StepCost(sides, rows, 1, 0, 2 * per_row, extra, fixed, host)
        depth = problem.output + problem.input * self.fuses_input
        if problem.backward:
            depth = 4 * problem.hidden
        loads = (32 + rows) * depth * problem.element_bytes / cost.L2_BYTES_PER_CYCLE
        macs = rates.float64_macs / 2 if problem.dtype == "float64" else 64
        if self.tensor_cores:
            macs = 4 * 2048 / rates.mma_cycles * 2 / problem.element_bytes
        block = max(loads, 32 * rows * depth / macs) + cost.L2_LOAD_LATENCY
        spread = self.blocks * block / gpu.multiprocessors
        return cost.StepCost(sides, rows, 1, spread, per_row, extra, (_LAUNCH + block) / 2, host)


def candidates(problem: Problem, gpu: Gpu) -> Iterator[StepwisePlan]:
    if problem.layer_norm:
        return
    yield StepwisePlan(problem, "cell+cublas", units=32, tiles=4)
    if problem.backward and problem.projected:
        return
    ordinary = problem.exact or problem.dtype == "float64"
    tensor_cores = not ordinary and (gpu.arch >= 80 or problem.dtype == "float16")
    units, fuses_input = (32, False) if problem.backward else (8, problem.one_step)
    for tiles in (1, 2, 4) if tensor_cores else (1,):
        yield StepwisePlan(
            problem, "cell", units, tiles, fuses_input=fuses_input, tensor_cores=tensor_cores
        )
