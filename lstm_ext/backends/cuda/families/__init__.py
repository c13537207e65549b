"""The kernel families: a module for each folder of csrc/cuda/kernels."""

from collections.abc import Iterator
from typing import Protocol

from lstm_ext.backends.cuda.families import normalized, persistent, projected, stepwise, wide
from lstm_ext.backends.cuda.plan import Gpu, Plan, Problem


class Module(Protocol):
    def candidates(self, problem: Problem, gpu: Gpu) -> Iterator[Plan]:
        """Every plan that serves the problem and fits the GPU, which may be none."""


MODULES: tuple[Module, ...] = (persistent, wide, projected, stepwise, normalized)
