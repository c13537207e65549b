"""W_hh and W_hr both on the chip, where folded they would not fit: the `projected` family."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import gcd

from lstm_ext.backends.cuda import cost
from lstm_ext.backends.cuda.families.persistent import narrowest_width
from lstm_ext.backends.cuda.families.persistent_sizes import PATCH_BYTES, Split, split
from lstm_ext.backends.cuda.geometry import Geometry
from lstm_ext.backends.cuda.kernel import Kernel
from lstm_ext.backends.cuda.plan import Cost, Gpu, Plan, Problem, ceil_div

_WARPS, _THREADS, _REGISTERS, _WORD = 8, 256, 255, 16
_WIDEST_OUTPUT = 1024  # a warp holds a whole row of h in registers
_UNITS, _ROWS = (8, 16, 24, 32, 48, 64, 96, 128), (8, 16, 32)
# Cycles of a step: 1.2 times a fit to a replay of the machine code, as persistent kernels take on
# an H100. The fixed part also has two exchanges through L2, of 0.8 microseconds each.
_FIXED, _BY_MESSAGE, _BY_CELL, _BY_MMA = 4200, 310, 580, 15


@dataclass(frozen=True)
class ProjectedPlan(Plan):
    """The names are those of csrc/cuda/kernels/projected and persistent."""

    persistent = True

    units: int
    rows: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.problem.hidden, self.units)

    @property
    def width(self) -> int:
        return narrowest_width(self.rows * self.units, _WARPS)

    @property
    def parts(self) -> int:
        return 2 if self.problem.exact else 1

    @property
    def quads(self) -> int:
        return self.rows * ceil_div(self.problem.output, 32) * 8

    @property
    def owned_quads(self) -> int:
        return ceil_div(self.quads, 4 * self.blocks) * 4

    @property
    def owner_lanes(self) -> int:
        """The lanes that reduce one quad: a power of two, or zero if there are too few threads."""
        most = min(_THREADS // self.owned_quads, self.blocks, 32)
        return 1 << most.bit_length() >> 1

    @property
    def _widened(self) -> int:
        return self.units * (1 if self.problem.backward else 4)

    @property
    def split_k(self) -> int:
        """The warps that the widening GEMM's outputs would leave idle split K."""
        return _WARPS >> min(3, (ceil_div(self._widened, 32) - 1).bit_length())

    @cached_property
    def widening(self) -> Split:
        return split(self._widened, self.problem.output, _WARPS, self.split_k)

    @cached_property
    def narrowing(self) -> Split:
        return split(
            self.problem.output, self.units * (4 if self.problem.backward else 1), _WARPS, 1
        )

    @property
    def scale_chunks(self) -> int:
        """The chunks of dz that share a scale."""
        return gcd(4 * self.width, self.units // 8)

    @property
    def spare_registers(self) -> int:
        """The registers left for weights, by a bound on what else NVRTC needs."""
        p = self.problem
        options = p.ragged + p.packed + p.resets + p.dropout + p.states + (p.hidden % 4 > 0)
        per_cell = 22 + 9 * p.peephole if p.backward else 16 + 3 * p.peephole
        needs = 140 + per_cell * self.width + 8 * options + 10 * self.rows // 8 * self.parts
        return _REGISTERS - needs - 16 * p.exact - 8 * (p.output // 256)

    @property
    def _held(self) -> int:
        return self.spare_registers // (16 * self.parts)

    @property
    def widening_held(self) -> int:
        return min(self._held, self.widening.patches)

    @property
    def narrowing_held(self) -> int:
        return min(self._held - self.widening_held, self.narrowing.patches)

    @property
    def _overflows(self) -> list[int]:
        """The bytes of each matrix that lie in shared memory."""
        patches = (
            self.widening.patches - self.widening_held,
            self.narrowing.patches - self.narrowing_held,
        )
        return [max(_WORD, count * _WARPS * self.parts * PATCH_BYTES) for count in patches]

    @property
    def shared_bytes(self) -> int:
        chunk, scales = self.rows * 64 * self.parts, self.rows * 4
        operands = (self.widening.chunks + self.narrowing.chunks) * chunk + scales
        row_quads = self.units + 1
        if self.problem.backward:
            operands += self.narrowing.chunks // self.scale_chunks * scales
            row_quads = ceil_div(self.units, 32) * 8 + 1
        return sum(self._overflows) + operands + self.split_k * self.rows * row_quads * _WORD

    @property
    def exchange_bytes(self) -> int:
        return 2 * (self.blocks**2 * self.owned_quads + self.quads) * 8 * self.parts

    def kernel(self) -> Kernel:
        group = {"WARPS": _WARPS, "PRODUCER_WIDTH": 0, "CONSUMER_REGISTERS": 0}
        macros = self.problem.macros(fuses_input=False, projects=True) | self.choices(
            *("units", "rows", "width", "owner_lanes", "split_k", "scale_chunks"),
            *("widening_held", "narrowing_held", "shared_bytes", "exchange_bytes"),
        )
        return self.kernel_in(
            "projected", macros | group | {"EXCHANGE": "kGrid", "OUTPUT": self.problem.output}
        )

    def geometry(self, gpu: Gpu) -> Geometry:
        return Geometry(
            threads=_THREADS,
            shared_bytes=self.shared_bytes,
            group_blocks=self.blocks,
            group_rows=self.rows,
            group_slots=self.rows,
            persistent=True,
            cooperative=True,
            groups_at_once=gpu.sm_count // self.blocks,
            projects=True,
            exchange_bytes=self.exchange_bytes,
        )

    def describe(self) -> str:
        return (
            f"{self.blocks} blocks of {self.units} units for each {self.rows} rows, "
            "with the projection unfolded"
        )

    def step_cycles(self, gpu: Gpu) -> float:
        patches = self.widening.patches + self.narrowing.patches
        mmas = self.rows // 8 * patches * (3 if self.problem.exact else 1)
        own = _FIXED + _BY_MESSAGE * self.quads * self.parts / _THREADS + _BY_CELL * self.width
        return own + _BY_MMA * mmas * cost.rates(gpu).mma_cycles

    def cost(self, gpu: Gpu) -> Cost:
        return cost.StepCost(
            self.problem.directions,
            self.rows,
            gpu.sm_count // self.blocks,
            self.step_cycles(gpu),
            cost.traffic_cycles(self.problem, gpu, fuses_input=False),
            cost.input_gemm_cycles(self.problem, gpu, fuses_input=False),
        )


def candidates(problem: Problem, gpu: Gpu) -> Iterator[ProjectedPlan]:
    if not problem.projected or gpu.arch < 80 or not gpu.cooperative:
        return
    if problem.output > _WIDEST_OUTPUT:
        return
    if problem.dtype == "float64" or problem.one_step or problem.layer_norm:
        return
    for units, rows in product(_UNITS, _ROWS):
        plan = ProjectedPlan(problem, "projected", units, rows)
        has_threads = plan.width and 2 <= plan.blocks <= gpu.sm_count and plan.owner_lanes
        if has_threads and plan.spare_registers >= 0 and plan.shared_bytes <= gpu.shared_bytes:
            yield plan
