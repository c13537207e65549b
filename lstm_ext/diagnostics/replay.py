"""Runs a function again from the same start, so that its results can be compared."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves


@contextmanager
def undone() -> Iterator[None]:
    """Put back the random number generators, and what the steps of torch's optimizers changed."""
    saved: dict[int, tuple[Tensor, Tensor]] = {}

    def before_a_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        for tensor in tree_leaves([parameters, list(optimizer.state.values())]):
            if isinstance(tensor, Tensor) and id(tensor) not in saved:
                saved[id(tensor)] = tensor, tensor.detach().to("cpu", copy=True)

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    in_python, in_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus), register_optimizer_step_pre_hook(before_a_step):
            yield
    finally:
        random.setstate(in_python)
        np.random.set_state(in_numpy)
        with torch.no_grad():
            for tensor, values in saved.values():
                tensor.copy_(values)


def numbers_from(fn: Callable[[], Any]) -> list[Tensor]:
    """Copies of the tensors, arrays and numbers in what it returns."""
    found = []
    for leaf in tree_leaves(fn()):
        if isinstance(leaf, (int, float, np.number, np.ndarray)):
            array = np.array(leaf)
            leaf = torch.from_numpy(array) if array.dtype.kind in "biufc" else None
        if isinstance(leaf, Tensor):
            wide = torch.complex128 if leaf.is_complex() else torch.float64
            found.append(leaf.detach().to_dense().cpu().to(wide, copy=True))
    return found


def largest_difference(first: list[Tensor], second: list[Tensor]) -> float | None:
    """Infinite if the shapes differ, or if only one side of a pair is NaN."""
    if [t.shape for t in first] != [t.shape for t in second]:
        return math.inf
    gaps = [
        (a - b).abs().nan_to_num(math.inf, math.inf).where((a != b) & ~(a.isnan() & b.isnan()), 0)
        for a, b in zip(first, second, strict=True)
    ]
    return max((float(gap.max()) for gap in gaps if gap.numel()), default=None)
