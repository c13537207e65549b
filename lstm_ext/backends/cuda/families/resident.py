"""W_hh in registers and shared memory: the `block`, `cluster` and `grid` families."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from lstm_ext.backends.cuda import cost
from lstm_ext.backends.cuda.geometry import Geometry
from lstm_ext.backends.cuda.kernel import Kernel
from lstm_ext.backends.cuda.plan import Cost, Gpu, Plan, Problem, ceil_div

_REGISTERS = 255
_MOST_UNITS = 128  # eight rows of them give 256 threads four cells each
_WIDEST_FUSED_INPUT = 128
_PATCH_BYTES = 32 * 32 * 2
_PATCH_REGISTERS = _PATCH_BYTES // (32 * 4)
_ALIGNMENT_SLACK = 192

# In cycles.
_CLUSTER_LATENCY, _CLUSTER_PEER, _CLUSTER_BYTES_PER_CYCLE = 360, 8, 18
_L2_STORE_LATENCY = 600
_BARRIER, _CELL_LATENCY, _CELL_INSTRUCTIONS = 70, 160, 65
_POLLING = 350  # checking tags, copying to shared memory, a barrier, and some loads repeated
_SHARED_BYTES_PER_CYCLE = 128


class Split(NamedTuple):
    """How the warps of a block share a resident matrix, in 32 x 32 patches."""

    pairs: int  # along the outputs, for each warp
    warp_chunks: int  # along the depth, for each warp
    chunks: int  # along the depth, in all

    @property
    def patches(self) -> int:
        return self.pairs * self.warp_chunks


def _split(outputs: int, depth: int, warps: int, depth_warps: int) -> Split:
    warp_chunks = ceil_div(depth, 32 * depth_warps)
    pairs = ceil_div(outputs, 32 * warps // depth_warps)
    return Split(pairs, warp_chunks, warp_chunks * depth_warps)


@dataclass(frozen=True)
class ResidentPlan(Plan):
    """The names are those of csrc/cuda/kernels/resident."""

    resident = True

    units: int
    tiles: int
    warps: int
    fuses_input: bool
    width: int
    phases: int = 1
    depth_warps: int = 1
    held: int = 0
    input_held: int = 0

    @property
    def rows(self) -> int:
        return 8 * self.tiles

    @property
    def blocks(self) -> int:
        return ceil_div(self.problem.hidden, self.units)

    @property
    def parts(self) -> int:
        """How many 16-bit operands stand for one value."""
        return 2 if self.problem.exact else 1

    @property
    def recurrent(self) -> Split:
        gates, padded = 4 * self.units, self.blocks * self.units
        outputs, depth = (padded, gates) if self.problem.backward else (gates, padded)
        return _split(outputs, depth, self.warps, self.depth_warps)

    @property
    def inputs(self) -> Split:
        return _split(4 * self.units, self.problem.input * self.fuses_input, self.warps, 1)

    @property
    def message_bytes(self) -> int:
        """What a block receives in one turn."""
        if not self.problem.backward:
            return self.parts * self.rows * self.recurrent.chunks * 64
        value_bytes = self.problem.element_bytes if self.family == "grid" else 4
        return self.blocks * self.units * self.rows * value_bytes

    @property
    def working_registers(self) -> int:
        """A bound, fitted to the compiler's reports, on all that a thread holds besides weights."""
        problem = self.problem
        options = problem.ragged + problem.resets + problem.dropout + problem.projected
        if problem.backward:
            per_cell = 17 + 9 * problem.peephole + problem.projected
        else:
            per_cell = 8 + 2 * problem.peephole
        per_tile = 12 if problem.element_bytes == 2 else 16 * self.parts
        total = 64 + 5 * options + per_cell * self.width + per_tile * self.tiles
        total += 36 * (self.family == "grid") + 12 * self.fuses_input + 28 * problem.exact
        if problem.backward:  # the compiler keeps each pair's destination, and the operand's scales
            total += 2 * self.recurrent.pairs * self.tiles + 12 * (problem.element_bytes == 4)
            total += 4 * self.width * (self.family == "grid" and self.phases > 1)
        return total

    @property
    def shared_bytes(self) -> int:
        rows, units, recurrent, inputs = self.rows, self.units, self.recurrent, self.inputs
        overflow = recurrent.patches - self.held + inputs.patches - self.input_held
        cells = self.phases * rows * units
        slots = 2 * self.phases if self.family == "cluster" else 1
        total = _ALIGNMENT_SLACK + overflow * self.warps * self.parts * _PATCH_BYTES
        total += self.phases * (16 + 12 * rows) + 28 * units + 2 * cells // self.width
        scaled_chunk = rows * (64 * self.parts + 4)
        if self.problem.backward:
            terms = self.blocks * self.depth_warps
            if self.family == "grid":
                terms = min(terms, 128 * self.warps // (rows * units))
            total += slots * terms * rows * (units + 4) * 4
            return total + 2 * recurrent.chunks * scaled_chunk + 8 * cells
        buffers = self.depth_warps * (2 if self.family == "cluster" else 1) + 2 * self.fuses_input
        total += buffers * rows * (units + 1) * 16 + 2 * inputs.chunks * scaled_chunk
        return total + slots * self.message_bytes + 4 * cells

    def teams_at_once(self, gpu: Gpu) -> int:
        """With a multiprocessor to each block."""
        if self.family == "cluster":
            return gpu.clusters[self.blocks - 2] if self.blocks - 2 < len(gpu.clusters) else 0
        return gpu.multiprocessors // self.blocks if gpu.cooperative or self.family != "grid" else 0

    def kernel(self) -> Kernel:
        macros = self.problem.macros(self.fuses_input) | {"EXCHANGE": f"k{self.family.title()}"}
        macros |= self.choices("warps", "tiles", "units", "phases", "width", "depth_warps")
        return self.kernel_in(
            "resident", macros | self.choices("held", "input_held", "shared_bytes")
        )

    def geometry(self, gpu: Gpu) -> Geometry:
        patches = self.recurrent.patches + self.inputs.patches
        # Forward, all blocks read one message; backward, each has its own.
        messages = 2 * self.phases * (self.blocks if self.problem.backward else 1)
        return Geometry(
            threads=32 * self.warps,
            shared_bytes=self.shared_bytes,
            team_blocks=self.blocks,
            team_rows=self.rows * self.phases,
            team_slots=self.rows,
            fuses_input=self.fuses_input,
            resident=True,
            cooperative=self.family == "grid",
            teams_at_once=self.teams_at_once(gpu),
            pack_blocks=self.blocks * self.warps,
            fragment_bytes=self.blocks * self.warps * (patches * self.parts * _PATCH_BYTES + 8),
            wire_bytes=messages * self.message_bytes,
        )

    def describe(self) -> str:
        rows = self.rows * self.phases
        return f"{self.blocks} block(s) of {self.units} units for each {rows} rows"

    def cost(self, gpu: Gpu) -> Cost:
        extra = cost.input_product_cycles(self.problem, gpu, self.fuses_input)
        return cost.StepCost(
            self.problem.directions,
            self.rows * self.phases,
            self.teams_at_once(gpu),
            self.step_cycles(gpu),
            cost.traffic_cycles(self.problem, gpu, self.fuses_input),
            extra,
            40 * (extra > 0),
        )

    def _multiply(self, gpu: Gpu, split: Split, held: int) -> float:
        products = split.patches * self.tiles * 4 * (3 if self.problem.exact else 1)
        tensor_cores = products * cost.rates(gpu).mma_cycles * ceil_div(self.warps, 4)
        operands = split.patches * self.tiles * 512 + (split.patches - held) * _PATCH_BYTES
        results = split.pairs * self.tiles * 2048  # written, then read
        shared = self.warps * (operands * self.parts + results) / _SHARED_BYTES_PER_CYCLE
        return max(tensor_cores, shared) + min(tensor_cores, shared) / 4

    def step_cycles(self, gpu: Gpu) -> float:
        backward = self.problem.backward
        cells_per_scheduler = self.width * ceil_div(self.rows * self.units // self.width, 128)
        update = _CELL_LATENCY + (cells_per_scheduler + 1) * _CELL_INSTRUCTIONS
        multiply = self._multiply(gpu, self.recurrent, self.held)
        chain = multiply + _BARRIER + update
        # The input's product fills the wait for h.
        filler = self._multiply(gpu, self.inputs, self.input_held)
        if self.family == "block":
            return chain + _BARRIER + filler
        if self.family == "cluster":
            transfer = self.message_bytes / _CLUSTER_BYTES_PER_CYCLE + _CLUSTER_PEER * self.blocks
            alone = chain + max(filler, _CLUSTER_LATENCY + transfer)
            return max(alone, self.phases * max(chain + filler, transfer))
        transfer = self.message_bytes * (1 + backward) / cost.L2_BYTES_PER_CYCLE
        # With several phases a turn's loads start during the turn before.
        hidden = (self.phases > 1) * update + (self.phases + backward > 2) * multiply
        waiting = max(transfer / 2, cost.L2_LOAD_LATENCY + transfer - hidden)
        turn = chain + filler + _POLLING + waiting
        return max(turn + _L2_STORE_LATENCY, self.phases * turn)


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


def candidates(problem: Problem, gpu: Gpu) -> Iterator[ResidentPlan]:
    if obstacle(problem, gpu):
        return
    # An infinite x must saturate its gates, which its two-part product would not.
    may_fuse = not (problem.backward or problem.projected or problem.exact)
    fusions = (False, True) if may_fuse and problem.input <= _WIDEST_FUSED_INPUT else (False,)
    for units, tiles, warps, fuses_input in product(
        _unit_counts(problem), (1, 2, 4), (4, 8), fusions
    ):
        cells = 8 * tiles * units
        width = next((width for width in (1, 2, 4) if cells <= 32 * warps * width), 0)
        if not width or cells // width % 32:
            continue
        if fuses_input and 2 * tiles * ceil_div(problem.input, 32) > warps:
            continue
        for family in ("block",) if units >= problem.hidden else ("cluster", "grid"):
            plan = ResidentPlan(problem, family, units, tiles, warps, fuses_input, width)
            if plan.teams_at_once(gpu):
                yield from _arrangements(plan, gpu)


def _unit_counts(problem: Problem) -> list[int]:
    """For each team size, the fewest units that cover the layer, in steps of 8 and of 16."""
    counts = set()
    for units, multiple in product(range(8, _MOST_UNITS + 1, 8), (8, 16)):
        blocks = ceil_div(problem.hidden, units)
        counts.add(ceil_div(problem.hidden, blocks * multiple) * multiple)
    return sorted(counts)


def _arrangements(plan: ResidentPlan, gpu: Gpu) -> Iterator[ResidentPlan]:
    """For each number of phases, the best split of the weights over the warps that fits."""
    splits_depth = plan.family == "block" or not plan.problem.backward
    options = []
    for depth_warps in (1, 2, 4, 8)[: plan.warps.bit_length()] if splits_depth else (1,):
        option = replace(plan, depth_warps=depth_warps)
        room = (_REGISTERS - option.working_registers) // (_PATCH_REGISTERS * plan.parts)
        if room >= 0:
            held = min(room, option.recurrent.patches)
            input_held = min(room - held, option.inputs.patches)
            options.append(replace(option, held=held, input_held=input_held))
    options.sort(key=lambda option: option.step_cycles(gpu))
    for phases in (1,) if plan.family == "block" else (1, 2, 3, 4):
        for option in options:
            option = replace(option, phases=phases)
            if option.shared_bytes <= gpu.shared_bytes:
                yield option
                break
