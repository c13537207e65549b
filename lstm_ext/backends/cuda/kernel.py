"""Which source file and macros a plan compiles to."""

from typing import NamedTuple

from lstm_ext.backends.cuda import resources
from lstm_ext.backends.cuda.plan import Dtype, Plan, Problem


class Kernel(NamedTuple):
    """All that a compiled module depends on, besides the architecture."""

    source: str
    macros: tuple[tuple[str, int | str], ...]


def support_kernel(dtype: Dtype) -> Kernel:
    return Kernel("cuda/kernels/support.cu", (("DTYPE", f"k{dtype.title()}"),))


def recurrence_kernel(problem: Problem, plan: Plan) -> Kernel:
    macros: dict[str, int | str] = {
        "DTYPE": f"k{problem.dtype.title()}",
        "HIDDEN": problem.hidden,
        "FUSED_INPUT": problem.input if plan.fuses_input else 0,
        "SHARED_BYTES": resources.shared_bytes(problem, plan),
    }
    facts = "exact", "packed", "ragged", "resets", "dropout", "peephole", "forget_gate", "projected"
    macros |= {name.upper(): int(getattr(problem, name)) for name in facts}
    choices = ["warps", "tiles", "units"]
    if plan.resident:
        choices += ["phases", "width", "depth_warps", "held", "input_held"]
        macros["EXCHANGE"] = f"k{plan.family.title()}"
    else:
        choices += ["tensor_cores"]
        macros |= {"OUTPUT": problem.output, "OWN_PRODUCT": int(plan.family == "cell")}
    macros |= {name.upper(): int(getattr(plan, name)) for name in choices}
    folder = "resident" if plan.resident else "stepwise"
    name = "backward" if problem.backward else "forward"
    return Kernel(f"cuda/kernels/{folder}/{name}.cu", tuple(macros.items()))
