"""Lists the legal plans for a problem on a GPU and picks the cheapest, as a pure function."""

from functools import lru_cache

from lstm_ext.backends.cuda import families
from lstm_ext.backends.cuda.plan import Cost, Gpu, Plan, Problem


def choose(problem: Problem, batch: int, gpu: Gpu) -> Plan:
    return ranked(problem, batch, gpu)[0][0]


def ranked(problem: Problem, batch: int, gpu: Gpu) -> list[tuple[Plan, float]]:
    """Every legal plan with its modelled microseconds for a step, cheapest first."""
    scored = ((plan, cost(batch)) for plan, cost in candidates(problem, gpu))
    return sorted(scored, key=lambda pair: pair[1])


def family_leaders(ranking: list[tuple[Plan, float]]) -> list[tuple[Plan, float]]:
    leaders: dict[str, tuple[Plan, float]] = {}
    for plan, time in ranking:
        leaders.setdefault(plan.family, (plan, time))
    return list(leaders.values())


@lru_cache(maxsize=256)
def candidates(problem: Problem, gpu: Gpu) -> list[tuple[Plan, Cost]]:
    plans = (plan for module in families.MODULES for plan in module.candidates(problem, gpu))
    return [(plan, plan.cost(gpu)) for plan in plans]


def describe_choice(problem: Problem, batch: int, gpu: Gpu, timed: Plan | None = None) -> str:
    leaders = family_leaders(ranked(problem, batch, gpu))
    plan = timed or leaders[0][0]
    ranking = ", ".join(f"{leader.family} {time:.2f}" for leader, time in leaders)
    text = (
        f"{plan.family} kernel for sm_{gpu.arch}, {plan.describe()}"
        f"{', with the input GEMM fused' * plan.geometry(gpu).fuses_input}"
        f"{', in true float32' * problem.exact}{', chosen by timing' * bool(timed)}. "
        f"Modelled microseconds a step: {ranking}."
    )
    if not any(leader.persistent for leader, _ in leaders):
        reason = (
            families.persistent.obstacle(problem, gpu) or "W_hh does not fit on this GPU's chip"
        )
        text += f" No persistent kernel: {reason}."
    return text
