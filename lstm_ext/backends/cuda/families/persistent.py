"""W_hh in registers and shared memory: the `block`, `cluster` and `grid` families."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from lstm_ext.backends.cuda.families import persistent_cost
from lstm_ext.backends.cuda.families.persistent_sizes import PRODUCER_WARPS, Arrangement
from lstm_ext.backends.cuda.geometry import Geometry
from lstm_ext.backends.cuda.kernel import Kernel
from lstm_ext.backends.cuda.plan import Cost, Gpu, Problem, ceil_div

_REGISTERS, _MOST_THREAD_REGISTERS = 65536, 255
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block
_MOST_BLOCKS_AT_ONCE = 4
_OVERFLOW_REGISTERS = (
    10  # to read weights from shared memory; without producers, the I/O's cover it
)
_ROWS = 1, 2, 4, 8, 16, 24, 32
_MOST_UNITS = 128  # eight rows of them give 256 threads four cells each
_WIDEST_FUSED_INPUT = 128
_CHOICES = (
    *("units", "rows", "warps", "width", "producer_width", "split_k", "held", "input_held"),
    *("blocks_at_once", "consumer_registers", "scale_chunks", "shared_bytes", "exchange_bytes"),
)


@dataclass(frozen=True)
class PersistentPlan(Arrangement):
    persistent = True

    def kernel(self) -> Kernel:
        macros = self.problem.macros(self.fuses_input) | {"EXCHANGE": f"k{self.family.title()}"}
        macros |= self.choices(*_CHOICES)
        return self.kernel_in("persistent", macros, "a" if self.consumer_registers else "")

    def geometry(self, gpu: Gpu) -> Geometry:
        return Geometry(
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            group_blocks=self.blocks,
            group_rows=self.rows,
            group_slots=self.rows,
            fuses_input=self.fuses_input,
            persistent=True,
            cooperative=self.family == "grid",
            groups_at_once=self.groups_at_once(gpu),
            exchange_bytes=self.exchange_bytes,
        )

    def cost(self, gpu: Gpu) -> Cost:
        return persistent_cost.Model(self, gpu)

    def describe(self) -> str:
        return (
            f"{self.blocks} block(s) of {self.units} units for each {self.rows} row(s)"
            f"{', with producer warps' * bool(self.producer_width)}"
        )


def obstacle(problem: Problem, gpu: Gpu) -> str | None:
    """The reason, other than size, that no persistent kernel can serve."""
    if problem.one_step:
        return "a single step reads the weights only once"
    if problem.dtype == "float64":
        return "persistent kernels do not do float64"
    if gpu.arch < 80:
        return "persistent kernels need sm_80"
    if problem.layer_norm:
        return "layer normalisation needs whole rows in every step"
    if problem.projected and problem.dropout:
        return "recurrent dropout keeps the projection from being folded into W_hh"
    return None


def candidates(problem: Problem, gpu: Gpu) -> Iterator[PersistentPlan]:
    if obstacle(problem, gpu):
        return
    for outline in _outlines(problem):
        if not outline.groups_at_once(gpu) or not _can_send_scales(outline):
            continue
        splits_k = outline.family == "block" or not problem.backward
        splits = (1, 2, 4, 8)[: outline.warps.bit_length()] if splits_k else (1,)
        placed = (place_weights(replace(outline, split_k=size_k), gpu) for size_k in splits)
        if fitting := [plan for plan in placed if plan]:
            yield min(fitting, key=lambda plan: persistent_cost.Model(plan, gpu).step)


def _can_send_scales(plan: PersistentPlan) -> bool:
    """A chunk of K has one scale, and so one sender. In a cluster each thread sends one word."""
    is_full = plan.family == "cluster" and plan.width * plan.parts == 8
    return not plan.scales_each_step or (plan.units % 32 == 0 and not is_full)


def _unit_counts(problem: Problem) -> list[int]:
    """For each CTA group size, the fewest units that cover the layer, in steps of a few sizes."""
    counts, multiples = set(), (8, 16, 32) if problem.generated else (8, 16)
    for units, multiple in product(range(8, _MOST_UNITS + 1, 8), multiples):
        blocks = ceil_div(problem.hidden, units)
        counts.add(ceil_div(problem.hidden, blocks * multiple) * multiple)
    return sorted(counts)


def narrowest_width(cells: int, warps: int) -> int:
    """The fewest cells for a thread, or zero if the warps cannot take them all."""
    return next((width for width in (1, 2, 4) if cells <= 32 * warps * width), 0)


def _outlines(problem: Problem) -> Iterator[PersistentPlan]:
    """Each way to divide the cells among blocks and threads."""
    # An infinite x must saturate its gates, which its two-part GEMM would not.
    may_fuse = not (problem.backward or problem.projected or problem.exact or problem.generated)
    may_fuse &= problem.input <= _WIDEST_FUSED_INPUT
    for units, rows, warps in product(_unit_counts(problem), _ROWS, (4, 8)):
        if not (width := narrowest_width(rows * units, warps)):
            continue
        for family in ("block",) if units >= problem.hidden else ("cluster", "grid"):
            yield (plain := PersistentPlan(problem, family, units, rows, warps, width))
            if producer_width := narrowest_width(rows * units, PRODUCER_WARPS):
                yield (specialized := replace(plain, producer_width=producer_width))
                if may_fuse and 32 % rows == 0:
                    yield replace(specialized, fuses_input=True)


def _rounded(registers: int) -> int:
    """Threads get their registers in eights."""
    return ceil_div(registers, 8) * 8


def place_weights(plan: PersistentPlan, gpu: Gpu) -> PersistentPlan | None:
    """Put as many weights in registers as fit. Return None if the rest exceed shared memory."""
    share = _REGISTERS // plan.threads // 8 * 8
    consumers = producers = min(share, _MOST_THREAD_REGISTERS)
    consumer_needs, producer_needs = (
        plan.consumer_needs,
        plan.producer_needs * bool(plan.producer_width),
    )
    patch, patches = plan.patch_registers, plan.recurrent.patches
    if gpu.arch == 90 and share < min(consumer_needs + patch * patches, _MOST_THREAD_REGISTERS):
        # With setmaxnreg, eight consumer warps borrow registers from four producer warps.
        spare = max(0, share - _rounded(producer_needs)) // 2 // 8 * 8
        lent = min(spare, _rounded(consumer_needs + patch * patches) - share)
        consumers, producers = share + lent, share - 2 * lent
    if consumer_needs > consumers or producer_needs > producers:
        return None
    if plan.producer_width and consumer_needs + patch * patches > consumers:
        consumer_needs = min(consumers, consumer_needs + _OVERFLOW_REGISTERS)
    plan = replace(
        plan,
        held=min(patches, (consumers - consumer_needs) // patch),
        input_held=min(plan.inputs.patches, (producers - producer_needs) // patch),
        consumer_registers=consumers * (consumers > share),
    )
    if plan.shared_bytes > gpu.shared_bytes:
        return None
    registers = max(consumer_needs + patch * plan.held, producer_needs + patch * plan.input_held)
    by_shared = (gpu.shared_bytes + _RESERVED_BYTES) // (plan.shared_bytes + _RESERVED_BYTES)
    at_once = min(share // _rounded(registers), by_shared, _MOST_BLOCKS_AT_ONCE)
    return plan if plan.family == "grid" else replace(plan, blocks_at_once=max(1, at_once))
