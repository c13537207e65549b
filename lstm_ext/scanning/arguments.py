"""Validates the arguments of `scan`, and flattens its tuples."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from lstm_ext.core import checks
from lstm_ext.core.call import Call
from lstm_ext.core.config import Config
from lstm_ext.engines.rows import rows_of
from lstm_ext.scanning.loop import Walk


def flatten(name: str, tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, (tuple, list)) and tree:
        return [tensor for item in tree for tensor in flatten(name, item)]
    raise TypeError(f"{name} must be a tensor or a tuple of tensors, got {type(tree).__name__}")


def like(tree: Any, tensors: Iterator[Tensor]) -> Any:
    """The inverse of `flatten`."""
    if isinstance(tree, Tensor):
        return next(tensors)
    items = [like(item, tensors) for item in tree]
    return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)


class FlatCell:
    """The user's cell on lists of tensors, with a check of what it returns."""

    def __init__(
        self, cell: Callable[[Any, Any], Any], input: Any, state: Any, autocast: bool
    ) -> None:
        if not callable(cell):
            raise TypeError(f"cell must be a module or a function, got {type(cell).__name__}")
        self.cell, self._input, self._state, self.autocast = cell, input, state, autocast

    def __call__(self, inputs: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
        returned = self.cell(like(self._input, iter(inputs)), like(self._state, iter(states)))
        return flatten("what the cell returns", returned)

    def checked(self, inputs: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
        results = self(inputs, states)
        self.check(states, results)
        return results

    def check(self, states: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        if len(results) != len(states):
            raise ValueError(
                f"the cell must return the next state and nothing else, "
                f"but it took {len(states)} tensors and returned {len(results)}"
            )
        for index, (old, new) in enumerate(zip(states, results, strict=True)):
            may_differ = self.autocast and old.is_floating_point() and new.is_floating_point()
            if (
                old.shape != new.shape
                or old.device != new.device
                or not (old.dtype == new.dtype or may_differ)
            ):
                name = "the state" if len(states) == 1 else f"tensor {index} of the state"
                raise RuntimeError(
                    f"a state must keep its shape, dtype and device, but the cell changed {name} "
                    f"from {_described(old)} to {_described(new)}"
                )


def _described(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"


def is_batched(
    inputs: Sequence[Tensor], state: Tensor, lengths: Tensor | None, resets: Tensor | None
) -> bool:
    """As for FusedLSTM, a state of one axis is that of a single sequence, unless more is known."""
    rank = max(x.dim() for x in inputs)
    if lengths is not None:
        return lengths.dim() > 0 or (rank > 2 and state.dim() > 1)
    if resets is not None and resets.dim() > 1 and resets.shape[1] > 1:
        return True
    return rank > 2 or state.dim() > 1


def time_major(inputs: Sequence[Tensor], batch_first: bool) -> list[Tensor]:
    for x in inputs:
        if x.dim() <= batch_first:
            raise ValueError(f"input has no axis of steps: its shape is {tuple(x.shape)}")
        if x.shape[int(batch_first)] != inputs[0].shape[int(batch_first)]:
            shapes = ", ".join(str(tuple(x.shape)) for x in inputs)
            raise RuntimeError(f"the inputs must have the same number of steps, got {shapes}")
    if inputs[0].shape[int(batch_first)] == 0:
        raise RuntimeError("input must have a sequence length larger than 0")
    return [x.transpose(0, 1) if batch_first else x for x in inputs]


def walk_of(
    x: Tensor,
    states: Sequence[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    batched: bool,
    batch_first: bool,
    readable: bool,
) -> Walk:
    """`x` is time-major. States whose first axis is not the batch are one row together."""
    steps, batch = x.shape[0], states[0].shape[0] if batched and states[0].dim() else 1
    has_rows = batched and all(state.shape[:1] == (batch,) for state in states)
    if lengths is None and resets is None:
        fits = has_rows and (x.shape[1:2] == (batch,) or states[0].dim() < 3)
        return Walk(steps, batch if fits else 1, reverse)
    if batched and not has_rows:
        shapes = ", ".join(str(tuple(state.shape)) for state in states)
        raise RuntimeError(
            f"with lengths or resets, each state's first axis is the batch: got {shapes}"
        )
    call = Call(
        config=Config(0, 0),
        dtype=states[0].dtype,
        device=states[0].device,
        steps=steps,
        batch=batch,
        tokens=steps * batch,
        batched=batched,
        batch_first=batch_first,
        has_lengths=lengths is not None,
        has_resets=resets is not None,
    )
    if lengths is not None:
        checks._lengths(call, lengths)
    if resets is not None:
        checks._resets(call, resets)
    rows = rows_of(call, x, lengths, resets, readable)
    return Walk(
        steps,
        batch,
        reverse,
        rows.lengths,
        None if rows.resets is None else rows.resets.contiguous(),
    )
