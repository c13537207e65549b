"""Lists the legal plans for a problem on a GPU and picks the cheapest, as a pure function."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from lstm_ext.backends.cuda import resources
from lstm_ext.backends.cuda.cost import StepCost, step_cost
from lstm_ext.backends.cuda.plan import Family, Gpu, Plan, Problem, ceil_div

_REGISTERS = 255
_MOST_UNITS = 128  # eight rows of them give 256 threads four cells each
_WIDEST_FUSED_INPUT = 128


def choose(problem: Problem, batch: int, gpu: Gpu) -> Plan:
    return ranked(problem, batch, gpu)[0][0]


def ranked(problem: Problem, batch: int, gpu: Gpu) -> list[tuple[Plan, float]]:
    """Every legal plan with its modelled cycles for a step, cheapest first."""
    scored = (
        (plan, cost.cycles(batch, problem.directions)) for plan, cost in candidates(problem, gpu)
    )
    return sorted(scored, key=lambda pair: pair[1])


def family_leaders(ranking: list[tuple[Plan, float]]) -> list[tuple[Plan, float]]:
    leaders: dict[Family, tuple[Plan, float]] = {}
    for plan, cycles in ranking:
        leaders.setdefault(plan.family, (plan, cycles))
    return list(leaders.values())


@lru_cache(maxsize=256)
def candidates(problem: Problem, gpu: Gpu) -> list[tuple[Plan, StepCost]]:
    plans = [*_resident_plans(problem, gpu), *_cell_plans(problem, gpu)]
    return [(plan, step_cost(problem, plan, gpu)) for plan in plans]


def why_not_resident(problem: Problem, gpu: Gpu) -> str | None:
    """The reason, other than size, that no resident kernel can serve."""
    if problem.one_step:
        return "a single step reads the weights only once"
    if problem.dtype == "float64":
        return "resident kernels do not do float64"
    if gpu.arch < 80:
        return "resident kernels need sm_80"
    if problem.projected and problem.dropout:
        return "recurrent dropout keeps the projection from being folded into W_hh"
    return None


def _cell_plans(problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    yield Plan("cell+cublas", units=32, tiles=4, tensor_cores=False)
    if problem.backward and problem.projected:
        return
    ordinary = problem.exact or problem.dtype == "float64"
    tensor_cores = not ordinary and (gpu.arch >= 80 or problem.dtype == "float16")
    for tiles in (1, 2, 4) if tensor_cores else (1,):
        units, fuses_input = (32, False) if problem.backward else (8, problem.one_step)
        yield Plan("cell", units, tiles, fuses_input=fuses_input, tensor_cores=tensor_cores)


def _resident_plans(problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    if why_not_resident(problem, gpu):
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
        families: tuple[Family, ...] = (
            ("block",) if units >= problem.hidden else ("cluster", "grid")
        )
        for family in families:
            plan = Plan(family, units, tiles, warps, fuses_input, width=width)
            if resources.teams_at_once(problem, plan, gpu):
                yield from _arrangements(problem, plan, gpu)


def _unit_counts(problem: Problem) -> list[int]:
    """For each team size, the fewest units that cover the layer, in steps of 8 and of 16."""
    counts = set()
    for units, multiple in product(range(8, _MOST_UNITS + 1, 8), (8, 16)):
        blocks = ceil_div(problem.hidden, units)
        counts.add(ceil_div(problem.hidden, blocks * multiple) * multiple)
    return sorted(counts)


def _arrangements(problem: Problem, plan: Plan, gpu: Gpu) -> Iterator[Plan]:
    """For each number of phases, the best split of the weights over the warps that fits."""
    splits_depth = plan.family == "block" or not problem.backward
    options = []
    for depth_warps in (1, 2, 4, 8)[: plan.warps.bit_length()] if splits_depth else (1,):
        option = plan._replace(depth_warps=depth_warps)
        free = _REGISTERS - resources.working_registers(problem, option)
        room = free // (resources.PATCH_REGISTERS * problem.parts)
        if room >= 0:
            held = min(room, resources.recurrent_split(problem, option).patches)
            input_held = min(room - held, resources.input_split(problem, option).patches)
            options.append(option._replace(held=held, input_held=input_held))
    options.sort(key=lambda option: step_cost(problem, option, gpu).wave)
    for phases in (1,) if plan.family == "block" else (1, 2, 3, 4):
        for option in options:
            option = option._replace(phases=phases)
            if resources.shared_bytes(problem, option) <= gpu.shared_bytes:
                yield option
                break
