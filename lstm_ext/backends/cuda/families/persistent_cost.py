"""A persistent plan's time for a step, as a sum of counts of its work with fitted weights.

`python -m benchmarks.fit` makes the weights from a table of timings.
"""

from collections.abc import Mapping
from math import inf
from typing import Any

from lstm_ext.backends.cuda import cost
from lstm_ext.backends.cuda.families.persistent_sizes import Arrangement, Split
from lstm_ext.backends.cuda.families.persistent_weights import BACKWARD, FORWARD
from lstm_ext.backends.cuda.plan import Gpu, ceil_div

# Estimates in microseconds a step. The first is one launch, spread over a usual sequence.
_INPUT_LAUNCH, _STAGING_INPUT = 0.1, 0.05
_MOST_ROWS = 1 << 27  # packed kernels count the tokens of a few steps in 32 bits


def _gemm_counts(plan: Arrangement, gpu: Gpu, split: Split, held: int) -> dict[str, float]:
    mmas = split.patches * plan.tiles * (3 if plan.problem.exact else 1) * split.warps
    return {
        "mmas": mmas * cost.rates(gpu).mma_cycles / 6,
        "shared_patches": (split.patches - held) * split.warps * plan.parts,
    }


def step_counts(plan: Arrangement, gpu: Gpu) -> dict[str, float]:
    """What one block does in a step. Warps that share a scheduler do it in turn."""
    split, specialized = plan.recurrent, bool(plan.producer_width)
    cluster, grid = plan.family == "cluster", plan.family == "grid"
    cell_warp = ceil_div(plan.rows * plan.units, 128 * plan.width)  # warps on a scheduler
    kilobytes = plan.message_bytes / 1024
    terms = plan.terms if plan.problem.backward else plan.split_k
    return {
        "block": plan.family == "block",
        "cluster": cluster,
        "grid": grid,
        **_gemm_counts(plan, gpu, split, plan.held),
        "results": split.pairs * split.warps * plan.lane_rows,
        "scaled_patches": split.patches * split.warps * plan.tiles * plan.scaled,
        "chained_cells": plan.width,
        "cells": cell_warp * plan.width,
        "lone_blocks_cells": (plan.family == "block") * plan.rows * plan.units / 128,
        "partial_sums": cell_warp * terms,
        "own_io": cell_warp * (not specialized),
        "own_io_cells": cell_warp * plan.width * (not specialized),
        "producers_in_grid": specialized * grid,
        "padding": plan.blocks * plan.units != plan.problem.hidden,
        "cluster_peers": cluster * plan.blocks,
        "cluster_kilobytes": cluster * kilobytes,
        "grid_peers": grid * plan.blocks,
        "grid_kilobytes": grid * kilobytes,
        # A thread polls for up to 128 bytes at a time.
        "grid_later_rounds": grid * (ceil_div(plan.message_bytes, 128 * 32 * plan.warps) - 1),
    }


def sharing_counts(plan: Arrangement, gpu: Gpu) -> dict[str, float]:
    """What a second block on an SM adds: the work that it cannot hide in a wait."""
    counts = step_counts(plan, gpu)
    return {f"sharing_{name}": counts[name] for name in ("mmas", "cells", "cluster_kilobytes")}


def batch_counts(plan: Arrangement, gpu: Gpu, batch: int) -> tuple[int, int, float, float]:
    """Waves, the blocks that share an SM in them, megabytes exchanged in L2, and DRAM's time."""
    problem = plan.problem
    groups = problem.directions * ceil_div(batch, plan.rows)
    rounds = ceil_div(groups, plan.groups_at_once(gpu))
    waves = ceil_div(rounds, plan.blocks_at_once)
    traffic = batch * problem.directions * cost.traffic_cycles(problem, gpu, plan.fuses_input)
    exchanged = groups * plan.blocks * plan.message_bytes * (plan.family == "grid") / 2**20
    return waves, rounds - waves, exchanged, traffic / cost.CYCLES_PER_MICROSECOND


def weighted(weights: Mapping[str, Any], counts: Mapping[str, Any]) -> Any:
    return sum(weights[name] * count for name, count in counts.items())


def microseconds(weights: Mapping[str, Any], step: Any, sharing: Any, batch: Any) -> Any:
    """Takes numbers, or tensors while fitting. Compute and memory traffic overlap in part."""
    waves, sharers, exchanged, traffic = batch
    chip = waves * step + sharers * sharing + exchanged * weights["exchange_megabytes"]
    return (chip**3 + (traffic * weights["traffic"]) ** 3) ** (1 / 3)


class Model:
    """A plan's Cost."""

    def __init__(self, plan: Arrangement, gpu: Gpu) -> None:
        self._plan, self._gpu = plan, gpu
        self._weights = weights = BACKWARD if plan.problem.backward else FORWARD
        self.step = weighted(weights, step_counts(plan, gpu))
        self._sharing = weighted(weights, sharing_counts(plan, gpu))
        if plan.fuses_input:
            fused = weighted(weights, _gemm_counts(plan, gpu, plan.inputs, plan.input_held))
            self.step += fused + _STAGING_INPUT
            self._sharing += fused
        cycles = cost.input_gemm_cycles(plan.problem, gpu, plan.fuses_input)
        self._input_row = plan.problem.directions * cycles / cost.CYCLES_PER_MICROSECOND

    def __call__(self, batch: int) -> float:
        if batch > _MOST_ROWS:
            return inf
        counts = batch_counts(self._plan, self._gpu, batch)
        kernel: float = microseconds(self._weights, self.step, self._sharing, counts)
        return kernel + batch * self._input_row + _INPUT_LAUNCH * (self._input_row > 0)
