"""A small model of the clock cycles that one step of a plan takes.

The exchange and tensor-core figures were measured on an H100 with experimental kernels of the same
structure. The others are estimates from data sheets and instruction counts.
"""

from typing import NamedTuple

from lstm_ext.backends.cuda import resources
from lstm_ext.backends.cuda.plan import Gpu, Plan, Problem, ceil_div

_CLUSTER_LATENCY, _CLUSTER_PEER, _CLUSTER_BYTES_PER_CYCLE = 360, 8, 18
_L2_STORE_LATENCY, _L2_LOAD_LATENCY, _L2_BYTES_PER_CYCLE = 600, 700, 28  # for one multiprocessor
_BARRIER, _CELL_LATENCY, _CELL_INSTRUCTIONS = 70, 160, 65
_POLLING = 350  # checking tags, copying to shared memory, a barrier, and some loads repeated
_SHARED_BYTES_PER_CYCLE = 128
_LAUNCH, _CUBLAS_CALL = 5000, 10000  # the host's time


class Rates(NamedTuple):
    mma_cycles: int  # between two m16n8k16 instructions of one scheduler
    cublas_macs: int  # 16-bit, for each multiprocessor and cycle
    dram_bytes: int  # likewise
    float64_macs: int


def _rates(gpu: Gpu) -> Rates:
    if gpu.arch in (90, 100, 103):
        return Rates(6, 1500, 11, 100)
    return Rates(8, 900, 10, 60) if gpu.arch == 80 else Rates(24, 300, 4, 2)


class StepCost(NamedTuple):
    """The part of a plan's cost that does not depend on the batch."""

    team_rows: int
    teams_at_once: int
    wave: float  # for teams that run together
    per_row: float  # on resources that the whole GPU shares
    extra_per_row: float  # for work outside the kernel
    fixed: float
    least: float

    def cycles(self, batch: int, directions: int) -> float:
        waves = ceil_div(directions * ceil_div(batch, self.team_rows), self.teams_at_once)
        rows = batch * directions
        kernel = max(waves * self.wave, rows * self.per_row)
        # The small term breaks ties in favour of the shorter chain.
        return max(self.least, kernel + rows * self.extra_per_row + self.fixed) + self.wave / 100


def step_cost(problem: Problem, plan: Plan, gpu: Gpu) -> StepCost:
    rates = _rates(gpu)
    dram = rates.dram_bytes * gpu.multiprocessors
    gate_bytes = 4 * problem.hidden * problem.element_bytes
    hoisted = not (problem.backward or plan.fuses_input)
    # Each pass moves the gates once more for each product that crosses memory.
    per_row = gate_bytes * (2.5 if problem.backward else 0.8 + hoisted) / dram
    extra = max(gate_bytes / dram, _cublas(problem, gpu, problem.input)) if hoisted else 0
    rows = plan.rows * plan.phases
    if plan.resident:
        at_once = resources.teams_at_once(problem, plan, gpu)
        return StepCost(
            rows, at_once, _resident_step(problem, plan, rates), per_row, extra, 40 * hoisted, 0
        )

    host = _LAUNCH + _CUBLAS_CALL * problem.directions * (hoisted and problem.one_step)
    blocks = resources.team_blocks(problem, plan)
    if plan.family == "cell+cublas":
        weights = gate_bytes * problem.output * problem.directions / (2 * dram)
        extra += _cublas(problem, gpu, problem.output)
        host += _CUBLAS_CALL * problem.directions
        return StepCost(rows, 1, 0, 2 * per_row, extra, weights + 2 * _LAUNCH, host)
    depth = (
        4 * problem.hidden
        if problem.backward
        else problem.output + problem.input * plan.fuses_input
    )
    loads = (32 + rows) * depth * problem.element_bytes / _L2_BYTES_PER_CYCLE
    macs = rates.float64_macs / 2 if problem.dtype == "float64" else 64
    if plan.tensor_cores:
        macs = 4 * 2048 / rates.mma_cycles * 2 / problem.element_bytes
    block = max(loads, 32 * rows * depth / macs) + _L2_LOAD_LATENCY
    spread = blocks * block / gpu.multiprocessors
    return StepCost(rows, 1, spread, per_row, extra, _LAUNCH / 2 + block / 2, host)


def _cublas(problem: Problem, gpu: Gpu, depth: int) -> float:
    """One row's product with 4H columns."""
    rates = _rates(gpu)
    macs = rates.cublas_macs * 2 / problem.element_bytes
    if problem.exact or problem.dtype == "float64":
        macs = 100 if problem.exact else rates.float64_macs
    return 4 * problem.hidden * depth / (macs * gpu.multiprocessors)


def _multiply(
    problem: Problem, plan: Plan, rates: Rates, split: resources.Split, held: int
) -> float:
    products = split.patches * plan.tiles * 4 * (3 if problem.exact else 1)
    tensor_cores = products * rates.mma_cycles * ceil_div(plan.warps, 4)
    operands = split.patches * plan.tiles * 512 + (split.patches - held) * resources.PATCH_BYTES
    results = split.pairs * plan.tiles * 2048  # written, then read
    shared = plan.warps * (operands * problem.parts + results) / _SHARED_BYTES_PER_CYCLE
    return max(tensor_cores, shared) + min(tensor_cores, shared) / 4


def _resident_step(problem: Problem, plan: Plan, rates: Rates) -> float:
    cells_per_scheduler = plan.width * ceil_div(plan.rows * plan.units // plan.width, 128)
    update = _CELL_LATENCY + (cells_per_scheduler + 1) * _CELL_INSTRUCTIONS
    product = _multiply(problem, plan, rates, resources.recurrent_split(problem, plan), plan.held)
    chain = product + _BARRIER + update
    # The input's product fills the wait for h.
    filler = _multiply(problem, plan, rates, resources.input_split(problem, plan), plan.input_held)
    message = resources.message_bytes(problem, plan)
    if plan.family == "block":
        return chain + _BARRIER + filler
    if plan.family == "cluster":
        transfer = message / _CLUSTER_BYTES_PER_CYCLE + _CLUSTER_PEER * resources.team_blocks(
            problem, plan
        )
        alone = chain + max(filler, _CLUSTER_LATENCY + transfer)
        return max(alone, plan.phases * max(chain + filler, transfer))
    transfer = message * (1 + problem.backward) / _L2_BYTES_PER_CYCLE
    # With several phases a turn's loads start during the turn before.
    hidden = (plan.phases > 1) * update + (plan.phases + problem.backward > 2) * product
    turn = chain + filler + _POLLING + max(transfer / 2, _L2_LOAD_LATENCY + transfer - hidden)
    return max(turn + _L2_STORE_LATENCY, plan.phases * turn)
