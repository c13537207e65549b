"""The Python loop: what `scan` means, and what runs where the kernels cannot."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Cell = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


class Walk(NamedTuple):
    """How the rows of a batch go through their steps."""

    steps: int
    batch: int
    reverse: bool = False
    lengths: Tensor | None = None  # (batch,) int64
    resets: Tensor | None = None  # (steps, batch) bool

    def without_padding(self, sequence: Tensor) -> Tensor:
        """Zero past each row's length, if the tensor has an axis of rows."""
        if self.lengths is None or not self.has_rows(sequence.shape[1:]):
            return sequence
        times = torch.arange(self.steps, device=self.lengths.device)
        return _where(times[:, None] < self.lengths, sequence)

    def has_rows(self, shape: Sequence[int]) -> bool:
        return self.batch == 1 or (len(shape) > 0 and shape[0] == self.batch)


class Loop:
    """Inputs are time-major. It can be left after any step, and finished later."""

    def __init__(self, walk: Walk, inputs: Sequence[Tensor], states: Sequence[Tensor]) -> None:
        self.walk, self.states = walk, states
        self._outputs: list[Tensor] = []
        self._inputs: Sequence[Tensor | Sequence[Tensor]] = inputs

    def advance(self, cell: Cell) -> None:
        steps, _, reverse, lengths, resets = self.walk
        t = steps - 1 - len(self._outputs) if reverse else len(self._outputs)
        inputs, states = [sequence[t] for sequence in self._inputs], self.states
        marked = t + reverse  # a reverse walk crosses the boundary below a step one step later
        if resets is not None and marked < steps:
            is_reset = resets[marked] if lengths is None else resets[marked] & (marked < lengths)
            states = [_where(~is_reset, state) for state in states]
        if lengths is None:
            self.states = cell(inputs, states)
            self._outputs.append(self.states[0])
            return
        active = t < lengths
        results = cell(
            [_where(active, x) if self.walk.has_rows(x.shape) else x for x in inputs], states
        )
        self.states = [
            _where(active, new, old.to(new.dtype)) for new, old in zip(results, states, strict=True)
        ]
        self._outputs.append(_where(active, results[0]))

    def finish(self, cell: Cell) -> tuple[Tensor, Sequence[Tensor]]:
        self._inputs = [torch.unbind(sequence) for sequence in self._inputs]  # type: ignore[arg-type]
        while len(self._outputs) < self.walk.steps:
            self.advance(cell)
        return torch.stack(self._outputs[:: -1 if self.walk.reverse else 1]), self.states


def _where(condition: Tensor, chosen: Tensor, otherwise: Tensor | None = None) -> Tensor:
    """`condition` covers the first axes. Its last is the batch, which a single row may lack."""
    condition = condition.reshape((*condition.shape, *[1] * chosen.dim())[: chosen.dim()])
    return torch.where(condition, chosen, chosen.new_zeros(()) if otherwise is None else otherwise)
