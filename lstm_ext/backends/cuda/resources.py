"""What a plan takes: registers, shared memory and buffers.

These follow the structs of csrc/cuda/kernels, which assert at compile time that they fit.
"""

from typing import NamedTuple

from lstm_ext.backends.cuda.plan import Gpu, Plan, Problem, ceil_div

PATCH_BYTES = 32 * 32 * 2
PATCH_REGISTERS = PATCH_BYTES // (32 * 4)
_ALIGNMENT_SLACK = 192


class Split(NamedTuple):
    """How the warps of a block share a resident matrix, in 32 x 32 patches."""

    pairs: int  # along the outputs, for each warp
    warp_chunks: int  # along the depth, for each warp
    chunks: int  # along the depth, in all

    @property
    def patches(self) -> int:
        return self.pairs * self.warp_chunks


class Geometry(NamedTuple):
    """What the host needs to launch a plan. csrc/cuda/program.h has the same fields."""

    resident: bool
    cooperative: bool
    own_product: bool
    fuses_input: bool
    threads: int
    shared_bytes: int
    team_blocks: int
    team_rows: int
    team_slots: int
    teams_at_once: int
    fragment_bytes: int
    wire_bytes: int


def team_blocks(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.hidden, plan.units)


def _split(outputs: int, depth: int, warps: int, depth_warps: int) -> Split:
    warp_chunks = ceil_div(depth, 32 * depth_warps)
    return Split(
        ceil_div(outputs, 32 * warps // depth_warps), warp_chunks, warp_chunks * depth_warps
    )


def recurrent_split(problem: Problem, plan: Plan) -> Split:
    gates, padded = 4 * plan.units, team_blocks(problem, plan) * plan.units
    outputs, depth = (padded, gates) if problem.backward else (gates, padded)
    return _split(outputs, depth, plan.warps, plan.depth_warps)


def input_split(problem: Problem, plan: Plan) -> Split:
    return _split(4 * plan.units, problem.input * plan.fuses_input, plan.warps, 1)


def message_bytes(problem: Problem, plan: Plan) -> int:
    """What a block of a resident kernel receives in one turn."""
    if not problem.backward:
        return problem.parts * plan.rows * recurrent_split(problem, plan).chunks * 64
    value_bytes = problem.element_bytes if plan.family == "grid" else 4
    return team_blocks(problem, plan) * plan.units * plan.rows * value_bytes


def working_registers(problem: Problem, plan: Plan) -> int:
    """A bound, fitted to the compiler's reports, on all that a thread holds besides weights."""
    options = problem.ragged + problem.resets + problem.dropout + problem.projected
    if problem.backward:
        per_cell = 17 + 9 * problem.peephole + problem.projected
    else:
        per_cell = 8 + 2 * problem.peephole
    per_tile = 12 if problem.element_bytes == 2 else 16 * problem.parts
    total = 64 + 5 * options + per_cell * plan.width + per_tile * plan.tiles
    total += 36 * (plan.family == "grid") + 12 * plan.fuses_input + 28 * problem.exact
    if problem.backward:  # the compiler keeps each pair's destination, and the operand's scales
        split = recurrent_split(problem, plan)
        total += 2 * split.pairs * plan.tiles + 12 * (problem.element_bytes == 4)
        total += 4 * plan.width * (plan.family == "grid" and plan.phases > 1)
    return total


def shared_bytes(problem: Problem, plan: Plan) -> int:
    rows, units = plan.rows, plan.units
    if not plan.resident:
        partial_sums = plan.warps if plan.family == "cell" else 1
        return partial_sums * rows * 33 * max(4, problem.element_bytes) + 16 * rows

    recurrent, inputs = recurrent_split(problem, plan), input_split(problem, plan)
    overflow = recurrent.patches - plan.held + inputs.patches - plan.input_held
    cells, slots = plan.phases * rows * units, 2 * plan.phases if plan.family == "cluster" else 1
    total = _ALIGNMENT_SLACK + overflow * plan.warps * problem.parts * PATCH_BYTES
    total += plan.phases * (16 + 12 * rows) + 28 * units + 2 * cells // plan.width
    scaled_chunk = rows * (64 * problem.parts + 4)
    if problem.backward:
        terms = team_blocks(problem, plan) * plan.depth_warps
        if plan.family == "grid":
            terms = min(terms, 4 * plan.threads // (rows * units))
        return (
            total
            + slots * terms * rows * (units + 4) * 4
            + 2 * recurrent.chunks * scaled_chunk
            + 8 * cells
        )
    sum_buffers = plan.depth_warps * (2 if plan.family == "cluster" else 1) + 2 * plan.fuses_input
    total += sum_buffers * rows * (units + 1) * 16 + 2 * inputs.chunks * scaled_chunk
    return total + slots * message_bytes(problem, plan) + 4 * cells


def teams_at_once(problem: Problem, plan: Plan, gpu: Gpu) -> int:
    """With a multiprocessor to each block."""
    blocks = team_blocks(problem, plan)
    if plan.family == "cluster":
        return gpu.clusters[blocks - 2] if blocks - 2 < len(gpu.clusters) else 0
    return gpu.multiprocessors // blocks if gpu.cooperative or plan.family != "grid" else 0


def geometry(problem: Problem, plan: Plan, gpu: Gpu) -> Geometry:
    blocks = team_blocks(problem, plan)
    patches = recurrent_split(problem, plan).patches + input_split(problem, plan).patches
    # Forward, all blocks read one message; backward, each has its own.
    messages = 2 * plan.phases * (blocks if problem.backward else 1)
    return Geometry(
        resident=plan.resident,
        cooperative=plan.family == "grid",
        own_product=plan.family != "cell+cublas",
        fuses_input=plan.fuses_input,
        threads=plan.threads,
        shared_bytes=shared_bytes(problem, plan),
        team_blocks=blocks,
        team_rows=plan.rows * plan.phases,
        team_slots=plan.rows if plan.resident else plan.threads // plan.units,
        teams_at_once=teams_at_once(problem, plan, gpu),
        fragment_bytes=blocks * plan.warps * patches * problem.parts * PATCH_BYTES,
        wire_bytes=messages * message_bytes(problem, plan),
    )
