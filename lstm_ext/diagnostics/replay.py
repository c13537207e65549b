"""Runs a function again from the same start, so that its results can be compared."""

import dataclasses
import math
import random
from collections.abc import Iterator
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


def values_in(result: Any) -> list[Tensor | str]:
    """Its strings, and copies of its tensors, arrays and numbers."""
    found: list[Tensor | str] = []
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            wide = torch.complex128 if leaf.is_complex() else torch.float64
            found.append(leaf.detach().to_dense().cpu().to(wide, copy=True))
        elif isinstance(leaf, str):
            found.append(leaf)
        elif isinstance(leaf, (int, float)):
            found.append(torch.tensor(float(leaf), dtype=torch.float64, device="cpu"))
        elif hasattr(type(leaf), "__array__"):
            array = np.array(leaf)
            is_numeric = array.dtype.kind in "biufc"
            found += values_in(torch.from_numpy(array) if is_numeric else array.tolist())
        elif dataclasses.is_dataclass(type(leaf)):
            found += values_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found


def largest_difference(first: list[Any], second: list[Any]) -> float | None:
    """Infinite if a shape or a string differs, or if only one of two values is NaN."""
    if [getattr(v, "shape", v) for v in first] != [getattr(v, "shape", v) for v in second]:
        return math.inf
    gaps = [0.0 for value in first if isinstance(value, str)]
    for a, b in zip(first, second, strict=True):
        if isinstance(a, Tensor) and a.numel():
            same = (a == b) | (a.isnan() & b.isnan())
            gaps.append(float((a - b).abs().nan_to_num(math.inf, math.inf).where(~same, 0).max()))
    return max(gaps, default=None)
