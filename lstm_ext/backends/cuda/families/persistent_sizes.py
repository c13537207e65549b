"""What a persistent kernel takes. The kernels assert that the sizes in bytes are theirs."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import NamedTuple

from lstm_ext.backends.cuda.plan import Gpu, Plan, ceil_div

PRODUCER_WARPS = 4
PATCH_BYTES = 32 * 32 * 2
_WORD = 16  # the bytes of a Words or a Quad, and the least that a part of shared memory takes


class Split(NamedTuple):
    """How the warps of a block share a persistent matrix, in 32 x 32 patches."""

    warps: int
    pairs: int  # along the outputs, for each warp
    warp_chunks: int  # along K, for each warp
    chunks: int  # along K, in all

    @property
    def patches(self) -> int:
        return self.pairs * self.warp_chunks


def split(outputs: int, size_k: int, warps: int, split_k: int) -> Split:
    warp_chunks = ceil_div(size_k, 32 * split_k)
    pairs = ceil_div(outputs, 32 * warps // split_k)
    return Split(warps, pairs, warp_chunks, warp_chunks * split_k)


@dataclass(frozen=True)
class Arrangement(Plan):
    """A persistent plan's choices, named as in csrc/cuda/kernels/persistent, and their sizes."""

    units: int
    rows: int
    warps: int
    width: int
    producer_width: int = 0  # zero for no producers
    fuses_input: bool = False
    split_k: int = 1
    held: int = 0
    input_held: int = 0
    blocks_at_once: int = 1  # on an SM
    consumer_registers: int = 0  # zero for the same as the producers have

    @property
    def blocks(self) -> int:
        return ceil_div(self.problem.hidden, self.units)

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, 8)

    @property
    def lane_rows(self) -> int:
        """For how many rows a lane gets a GEMM's results."""
        return 1 if self.rows < 8 else 2 * self.tiles

    @property
    def threads(self) -> int:
        return 32 * (self.warps + PRODUCER_WARPS * bool(self.producer_width))

    @property
    def parts(self) -> int:
        """How many 16-bit operands stand for one value."""
        return 2 if self.problem.exact else 1

    @property
    def scaled(self) -> bool:
        return self.problem.element_bytes == 4

    @property
    def scales_each_step(self) -> bool:
        """Whether h is sent with a scale for each 32 units of a row."""
        problem = self.problem
        is_unbounded = bool(problem.generated) and not problem.h_is_bounded
        return self.scaled and is_unbounded and not problem.backward

    @cached_property
    def recurrent(self) -> Split:
        gates, padded = 4 * self.units, self.blocks * self.units
        outputs, size_k = (padded, gates) if self.problem.backward else (gates, padded)
        return split(outputs, size_k, self.warps, self.split_k)

    @cached_property
    def inputs(self) -> Split:
        return split(4 * self.units, self.problem.input * self.fuses_input, PRODUCER_WARPS, 1)

    @property
    def scale_chunks(self) -> int:
        """The chunks of dz that share a scale: they come from one warp and go to one."""
        return gcd(4 * self.width, self.units // 8, self.recurrent.warp_chunks)

    @property
    def message_bytes(self) -> int:
        """What a block receives in one step."""
        partial_sums = self.problem.backward and self.family != "grid"
        scales = self.scales_each_step * self.units // 32 * ceil_div(self.rows, 4) * _WORD
        values = self.units * self.rows * (4 if partial_sums else 2 * self.parts)
        return self.blocks * (values + scales)

    @property
    def exchange_bytes(self) -> int:
        """Forward, all blocks read one message and any corrections; backward, each has its own."""
        corrects = not (self.problem.h_is_bounded or self.scaled)
        messages = self.blocks if self.problem.backward else 1 + corrects
        return 2 * messages * self.message_bytes * (self.family == "grid")

    @property
    def terms(self) -> int:
        """The partial sums of dh that a consumer adds up."""
        if self.family == "grid":
            return min(128 * self.warps // (self.rows * self.units), self.blocks, 16)
        return self.blocks * self.split_k

    @cached_property
    def shared_bytes(self) -> int:
        rows, recurrent, inputs = self.rows, self.recurrent, self.inputs
        slots = 2 if self.family == "cluster" else 1
        chunk, row_floats = rows * 64 * self.parts, ceil_div(rows, 4) * _WORD
        cell_quads = rows * (self.units + (2 if rows < 8 else 1)) * _WORD
        weights, mailbox = self._overflow_bytes(recurrent, self.held), _WORD
        cell = self.problem.generated
        quads = sum(max(1, ceil_div(n, 4)) for n in (cell.staged, cell.stored)) if cell else 3
        staging = 2 * (quads * cell_quads + row_floats)
        if self.problem.backward:
            inboxes = slots * self.terms * rows * self.units * 4
            dz = recurrent.chunks * chunk + recurrent.chunks // self.scale_chunks * row_floats
            io = staging if self.producer_width else _WORD
            return weights + inboxes + mailbox + slots * dz + io
        outbox = self.message_bytes // self.blocks if self.blocks > 1 else _WORD
        tile = recurrent.chunks * (chunk + row_floats * self.scales_each_step)
        exchange = slots * tile + outbox + mailbox
        fused = self._overflow_bytes(inputs, self.input_held) + inputs.chunks * chunk + row_floats
        io = staging * bool(self.producer_width) + (fused if self.fuses_input else _WORD)
        io -= _WORD * bool(cell and self.producer_width)  # which has no room for a fused input
        return weights + exchange + self.split_k * cell_quads + io + row_floats

    def _overflow_bytes(self, split: Split, held: int) -> int:
        return max(_WORD, split.warps * (split.patches - held) * self.parts * PATCH_BYTES)

    # The registers that a thread needs besides weights: bounds fitted to the compiler's reports.

    @property
    def patch_registers(self) -> int:
        return self.parts * PATCH_BYTES // (32 * 4)

    @property
    def consumer_needs(self) -> int:
        problem = self.problem
        total = 46 + 6 * self.width + 12 * self.tiles + 2 * self.width * problem.peephole
        total += 28 * (self.family == "grid") + 2 * (problem.resets + problem.dropout)
        if problem.backward:
            total += 4 * self.recurrent.pairs * (self.family != "block")
            total += self.scaled * (4 + 3 * self.width) * self.tiles
        if problem.generated:  # the bounds above cover an LSTM's eight values
            total += max(0, problem.generated.consumer_values - 8) * self.width
        # The compiler overlaps runs of chunks that have sums of their own.
        if problem.exact:
            total += 16 * self.tiles + 20 * min(4, self.recurrent.patches - 1)
        elif self.scales_each_step:
            total += 8 * self.tiles + 16 * min(4, self.recurrent.warp_chunks - 1)
        elif problem.backward and self.scaled:
            total += 16 * min(4, self.recurrent.warp_chunks // self.scale_chunks - 1)
        return total + (0 if self.producer_width else self._io_needs(self.width))

    @property
    def producer_needs(self) -> int:
        io = self._io_needs(self.producer_width) + 2 * self.producer_width
        return 40 + io + 48 * self.fuses_input

    def _io_needs(self, width: int) -> int:
        problem = self.problem
        options = problem.packed + problem.resets + problem.dropout + problem.states
        if cell := problem.generated:
            return 12 + 5 * (options + cell.streams) + cell.io_values * width
        per_cell = 16 + 9 * problem.peephole if problem.backward else 8 + 2 * problem.peephole
        return (32 if problem.backward else 20) + 5 * options + per_cell * width

    def groups_at_once(self, gpu: Gpu) -> int:
        """How many CTA groups fit the GPU with an SM to each block."""
        if self.family == "cluster":
            return gpu.clusters[self.blocks - 2] if self.blocks - 2 < len(gpu.clusters) else 0
        return gpu.sm_count // self.blocks if gpu.cooperative or self.family != "grid" else 0
