"""Wide layers on sm_90, with W_hh held by warpgroups that only multiply: the `wide` family."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lstm_ext.backends.cuda import cost
from lstm_ext.backends.cuda.geometry import Geometry
from lstm_ext.backends.cuda.kernel import Kernel
from lstm_ext.backends.cuda.plan import Cost, Gpu, Plan, Problem, ceil_div

LEAST_HIDDEN = 449  # pads to 512, the least that has been timed
_UNITS, _TILE_ROWS, _WARPGROUP_THREADS, _GEMM_WARPS = 16, 8, 128, 8
# Phases, and tiles in each.
SHAPES = (1, 1), (2, 1), (3, 1), (4, 1), (2, 2), (3, 2), (4, 2), (2, 4)


class StepTime(NamedTuple):
    """Microseconds of a CTA group's step. `size_k` is the padded hidden size over 1024."""

    fixed: float
    by_k: float
    by_tile: float
    by_phase_k: float  # for each tile of a phase


# Indexed by `backward`. Fitted to the 16-bit timings on an H100 in docs/design/wide.md.
_STEP_TIMES = StepTime(1.325, 0.378, 0.098, 0.218), StepTime(1.352, 0.865, 0.292, 0.0)
# Estimates, not timings: scaling each sender's GEMM, and one wgmma of few rows.
_FACTORS_BY_K, _WGMMA_CYCLES = 0.25, 18
# With this few rows in all, the grid family won every timing. The two models are too close to tell.
_FEW_ROWS, _FEW_ROWS_HANDICAP = 32, 2


@dataclass(frozen=True)
class WidePlan(Plan):
    """The names are those of csrc/cuda/kernels/wide."""

    persistent = True

    phases: int
    phase_tiles: int

    @property
    def tiles(self) -> int:
        return self.phases * self.phase_tiles

    @property
    def has_factors(self) -> bool:
        return self.problem.backward and self.problem.dtype == "float32"

    @property
    def blocks(self) -> int:
        """Backward splits K between four blocks, and with scale factors each warpgroup's too."""
        multiple = 8 if self.has_factors else 4
        return ceil_div(self.problem.hidden, _UNITS * multiple) * multiple

    @property
    def cell_warpgroups(self) -> int:
        return ceil_div(self.tiles, 4)

    @property
    def threads(self) -> int:
        return (2 + self.cell_warpgroups) * _WARPGROUP_THREADS

    @property
    def slices(self) -> int:
        """Slices of 16 in K, for each warpgroup. A slice takes four registers of each thread."""
        return self.blocks // 2

    @property
    def _least_cell_registers(self) -> int:
        """A bound on what NVRTC needs for a cell warp."""
        p = self.problem
        extras = (p.hidden < self.blocks * _UNITS) + (p.hidden % 4 > 0) + p.ragged + p.packed
        extras += p.resets + p.dropout + p.peephole + p.states + (p.dtype == "float32")
        return min(104 + 8 * extras, 160) if p.backward else min(88 + 8 * extras, 136)

    @property
    def _working_registers(self) -> int:
        """The registers that a GEMM warp needs besides the weights."""
        return 26 + 4 * self.phase_tiles * (3 if self.has_factors else 1)

    @property
    def _register_pool(self) -> int:
        """The registers that a thread starts with, times the warpgroups."""
        return 65536 // self.threads // 8 * 8 * (2 + self.cell_warpgroups)

    @property
    def gemm_registers(self) -> int:
        wanted = ceil_div(4 * self.slices + self._working_registers, 8) * 8 + 8
        left = self._register_pool - self.cell_warpgroups * self._least_cell_registers
        return min(wanted, left // 16 * 8)

    @property
    def cell_registers(self) -> int:
        left = self._register_pool - 2 * self.gemm_registers
        return min(168, left // self.cell_warpgroups // 8 * 8)

    @property
    def held(self) -> int:
        return min(self.slices, (self.gemm_registers - self._working_registers) // 4)

    @property
    def _tile_bytes(self) -> int:
        return self.blocks * _UNITS * _TILE_ROWS * 2

    @property
    def _factor_bytes(self) -> int:
        return (self.blocks // 4 if self.has_factors else 1) * _TILE_ROWS * 4

    @property
    def shared_bytes(self) -> int:
        overflow = max(1, 2 * (self.slices - self.held)) * 2048
        quads = (7 if self.problem.peephole else 4) if self.problem.backward else 8
        small = 1024  # barriers, parameters and alignment
        return self.tiles * (self._tile_bytes + self._factor_bytes + quads * 512) + overflow + small

    @property
    def fragment_bytes(self) -> int:
        return self.blocks * _GEMM_WARPS * 32 * (self.slices * 16 + 8)

    @property
    def exchange_bytes(self) -> int:
        parts = 4 if self.problem.backward else 1
        operands = parts * (128 + 2 * self._tile_bytes) + 8 * self._factor_bytes
        partials = 2 * self.blocks * 8 * 512 * self.problem.backward
        return self.tiles * (operands + partials)

    def kernel(self) -> Kernel:
        macros = self.problem.macros(fuses_input=False) | self.choices(
            *("blocks", "phases", "phase_tiles", "held", "gemm_registers"),
            *("cell_registers", "shared_bytes", "fragment_bytes", "exchange_bytes"),
        )
        return self.kernel_in("wide", macros, arch_suffix="a")

    def geometry(self, gpu: Gpu) -> Geometry:
        return Geometry(
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            group_blocks=self.blocks,
            group_rows=self.tiles * _TILE_ROWS,
            group_slots=self.tiles,
            persistent=True,
            cooperative=True,
            groups_at_once=gpu.sm_count // self.blocks,
            pack_blocks=self.blocks * _GEMM_WARPS,
            fragment_bytes=self.fragment_bytes,
            exchange_bytes=self.exchange_bytes,
        )

    def describe(self) -> str:
        return (
            f"{self.blocks} blocks of {_UNITS} units for each {self.tiles * _TILE_ROWS} rows, "
            f"in {self.phases} phase(s)"
        )

    def step_microseconds(self) -> float:
        time, size_k = _STEP_TIMES[self.problem.backward], self.blocks * _UNITS / 1024
        by_k = time.by_k + time.by_phase_k * self.phase_tiles
        by_k += _FACTORS_BY_K * self.has_factors
        gemms = 2 * self.slices * self.phases * _WGMMA_CYCLES / cost.CYCLES_PER_MICROSECOND
        return max(gemms, time.fixed + time.by_tile * self.tiles + by_k * size_k)

    def cost(self, gpu: Gpu) -> Cost:
        geometry = self.geometry(gpu)
        modelled = cost.StepCost(
            self.problem.directions,
            geometry.group_rows,
            geometry.groups_at_once,
            self.step_microseconds() * cost.CYCLES_PER_MICROSECOND,
            cost.traffic_cycles(self.problem, gpu, fuses_input=False),
            cost.input_gemm_cycles(self.problem, gpu, fuses_input=False),
        )
        few = _FEW_ROWS // self.problem.directions
        return lambda batch: modelled(batch) * (_FEW_ROWS_HANDICAP if batch <= few else 1)


def candidates(problem: Problem, gpu: Gpu) -> Iterator[WidePlan]:
    if gpu.arch != 90 or not gpu.cooperative or problem.hidden < LEAST_HIDDEN:
        return
    if problem.exact or problem.dtype == "float64" or problem.one_step or problem.layer_norm:
        return
    if problem.projected and problem.dropout:  # the mask lies between W_hr and W_hh
        return
    for shape in SHAPES:
        plan = WidePlan(problem, "wide", *shape)
        if plan.blocks <= gpu.sm_count and plan.shared_bytes <= gpu.shared_bytes:
            yield plan
