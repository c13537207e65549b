"""What is known of a value's size, for kernels that scale a GEMM's operand by a fixed factor."""

import math

from lstm_ext.scanning.program.ir import Step

_AT_MOST_ONE = frozenset({"sigmoid", "tanh", "sin", "cos", "erf", "lt", "le", "eq"})
_NO_LARGER = frozenset(
    {"neg", "abs", "relu", "maximum", "minimum", "detach"}
    | {"slice", "broadcast", "concat", "gather", "amax"}
)


def bounds(step: Step) -> list[float]:
    """The largest magnitude of each node from the second step on, or infinity.

    At the first step the states are the caller's, and may be of any size.
    """
    first = _bounds(step, [math.inf] * len(step.next_states))
    return _bounds(step, [first[index] for index in step.next_states])


def _bounds(step: Step, states: list[float]) -> list[float]:
    found: list[float] = []
    for op, _, args, detail in step.nodes:
        sizes = [found[arg] for arg in args]
        if op in _AT_MOST_ONE:
            found.append(1)
        elif op in _NO_LARGER or op == "where":
            found.append(max(sizes[op == "where" :]))
        elif op in ("add", "sub"):
            found.append(sum(sizes))
        elif op == "mul" and math.inf not in sizes:
            found.append(math.prod(sizes))
        elif op == "constant":
            found.append(abs(detail))
        else:
            found.append(states[detail] if op == "state" else math.inf)
    return found
