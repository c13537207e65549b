"""W_hh in registers and shared memory: the `block`, `cluster` and `grid` families."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from lstm_ext.backends.cuda.families import resident_cost
from lstm_ext.backends.cuda.families.resident_sizes import HELPER_WARPS, Arrangement
from lstm_ext.backends.cuda.geometry import Geometry
from lstm_ext.backends.cuda.kernel import Kernel
from lstm_ext.backends.cuda.plan import Cost, Gpu, Plan, Problem, ceil_div

_REGISTERS, _MOST_THREAD_REGISTERS = 65536, 255
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block
_MOST_BLOCKS_AT_ONCE = 4
_OVERFLOW_REGISTERS = 10  # to read weights from shared memory, which a worker's lines would cover
_ROWS = 1, 2, 4, 8, 16, 24, 32
_MOST_UNITS = 128  # eight rows of them give 256 threads four cells each
_WIDEST_FUSED_INPUT = 128
_CHOICES = (
    *("units", "rows", "warps", "width", "helper_width", "depth_warps", "held", "input_held"),
    *("blocks_at_once", "worker_registers", "group_chunks", "shared_bytes", "wire_bytes"),
)


@dataclass(frozen=True)
class ResidentPlan(Arrangement):
    resident = True

    def kernel(self) -> Kernel:
        macros = self.problem.macros(self.fuses_input) | {"EXCHANGE": f"k{self.family.title()}"}
        macros |= self.choices(*_CHOICES)
        return self.kernel_in("resident", macros, "a" if self.worker_registers else "")

    def geometry(self, gpu: Gpu) -> Geometry:
        return Geometry(
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            team_blocks=self.blocks,
            team_rows=self.rows,
            team_slots=self.rows,
            fuses_input=self.fuses_input,
            resident=True,
            cooperative=self.family == "grid",
            teams_at_once=self.teams_at_once(gpu),
            wire_bytes=self.wire_bytes,
        )

    def cost(self, gpu: Gpu) -> Cost:
        return resident_cost.Model(self, gpu)

    def describe(self) -> str:
        return (
            f"{self.blocks} block(s) of {self.units} units for each {self.rows} row(s)"
            f"{', with helper warps' * bool(self.helper_width)}"
        )


def obstacle(problem: Problem, gpu: Gpu) -> str | None:
    """The reason, other than size, that no resident kernel can serve."""
    if problem.one_step:
        return "a single step reads the weights only once"
    if problem.dtype == "float64":
        return "resident kernels do not do float64"
    if gpu.arch < 80:
        return "resident kernels need sm_80"
    if problem.layer_norm:
        return "layer normalisation needs whole rows in every step"
    if problem.projected and problem.dropout:
        return "recurrent dropout keeps the projection from being folded into W_hh"
    return None


def candidates(problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    if obstacle(problem, gpu):
        return
    for outline in _outlines(problem):
        if not outline.teams_at_once(gpu):
            continue
        splits_depth = outline.family == "block" or not problem.backward
        depths = (1, 2, 4, 8)[: outline.warps.bit_length()] if splits_depth else (1,)
        placed = (place_weights(replace(outline, depth_warps=depth), gpu) for depth in depths)
        if fitting := [plan for plan in placed if plan]:
            yield min(fitting, key=lambda plan: resident_cost.Model(plan, gpu).step)


def _unit_counts(problem: Problem) -> list[int]:
    """For each team size, the fewest units that cover the layer, in steps of 8 and of 16."""
    counts = set()
    for units, multiple in product(range(8, _MOST_UNITS + 1, 8), (8, 16)):
        blocks = ceil_div(problem.hidden, units)
        counts.add(ceil_div(problem.hidden, blocks * multiple) * multiple)
    return sorted(counts)


def narrowest_width(cells: int, warps: int) -> int:
    """The fewest cells for a thread, or zero if the warps cannot take them all."""
    return next((width for width in (1, 2, 4) if cells <= 32 * warps * width), 0)


def _outlines(problem: Problem) -> Iterator[ResidentPlan]:
    """Each way to divide the cells among blocks and threads."""
    # An infinite x must saturate its gates, which its two-part product would not.
    may_fuse = not (problem.backward or problem.projected or problem.exact)
    may_fuse &= problem.input <= _WIDEST_FUSED_INPUT
    for units, rows, warps in product(_unit_counts(problem), _ROWS, (4, 8)):
        if not (width := narrowest_width(rows * units, warps)):
            continue
        for family in ("block",) if units >= problem.hidden else ("cluster", "grid"):
            yield (plain := ResidentPlan(problem, family, units, rows, warps, width))
            if helper_width := narrowest_width(rows * units, HELPER_WARPS):
                yield (helped := replace(plain, helper_width=helper_width))
                if may_fuse and 32 % rows == 0:
                    yield replace(helped, fuses_input=True)


def _rounded(registers: int) -> int:
    """Threads get their registers in eights."""
    return ceil_div(registers, 8) * 8


def place_weights(plan: ResidentPlan, gpu: Gpu) -> ResidentPlan | None:
    """With as many weights in registers as there is room for, if the rest fit shared memory."""
    share = _REGISTERS // plan.threads // 8 * 8
    workers = helpers = min(share, _MOST_THREAD_REGISTERS)
    worker_needs, helper_needs = plan.worker_needs, plan.helper_needs * bool(plan.helper_width)
    patch, patches = plan.patch_registers, plan.recurrent.patches
    if gpu.arch == 90 and share < min(worker_needs + patch * patches, _MOST_THREAD_REGISTERS):
        # Eight workers' warps borrow from four helpers' warps.
        spare = max(0, share - _rounded(helper_needs)) // 2 // 8 * 8
        lent = min(spare, _rounded(worker_needs + patch * patches) - share)
        workers, helpers = share + lent, share - 2 * lent
    if worker_needs > workers or helper_needs > helpers:
        return None
    if plan.helper_width and worker_needs + patch * patches > workers:
        worker_needs = min(workers, worker_needs + _OVERFLOW_REGISTERS)
    plan = replace(
        plan,
        held=min(patches, (workers - worker_needs) // patch),
        input_held=min(plan.inputs.patches, (helpers - helper_needs) // patch),
        worker_registers=workers * (workers > share),
    )
    if plan.shared_bytes > gpu.shared_bytes:
        return None
    registers = max(worker_needs + patch * plan.held, helper_needs + patch * plan.input_held)
    by_shared = (gpu.shared_bytes + _RESERVED_BYTES) // (plan.shared_bytes + _RESERVED_BYTES)
    at_once = min(share // _rounded(registers), by_shared, _MOST_BLOCKS_AT_ONCE)
    return plan if plan.family == "grid" else replace(plan, blocks_at_once=max(1, at_once))
