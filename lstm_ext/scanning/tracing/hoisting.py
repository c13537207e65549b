"""Makes a program's operands from a recording. What depends only on the input runs here, once for
all steps, under torch's own autograd."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from lstm_ext.scanning import torch_private
from lstm_ext.scanning.loop import Walk
from lstm_ext.scanning.tracing.elements import Operand
from lstm_ext.scanning.tracing.lowering import Lowered
from lstm_ext.scanning.tracing.operators import describe
from lstm_ext.scanning.tracing.recorder import Recorder
from lstm_ext.scanning.tracing.site import Weight
from lstm_ext.scanning.tracing.trace import (
    INPUT,
    INVARIANT,
    Entry,
    Literal,
    Ref,
    Trace,
    bound,
    name_of,
    refs_of,
)


class Hoisting:
    def __init__(
        self,
        trace: Trace,
        recordings: Sequence[Recorder],
        inputs: Sequence[Tensor],
        walk: Walk,
        device: torch.device,
    ) -> None:
        """`recordings` are of the first steps, and `inputs` are time-major."""
        self._entries, self._recordings, self._recording = trace.entries, recordings, recordings[0]
        self._inputs, self._walk, self._device = inputs, walk, device
        self._by_step: dict[int, Sequence[Tensor]] = {}  # each entry's outputs, at all steps
        if self._recording.draws:
            self._draw()

    def operands(self, lowered: Lowered) -> list[Tensor]:
        """All but the states."""
        tokens = self._walk[:2]
        kinds = (lowered.inputs, tokens), (lowered.rows, tokens[1:]), (lowered.vectors, ())
        found = [
            conformed(
                self._operand(operand, leading),
                (*leading, operand.width),
                lowered.dtype,
                self._device,
            )
            for operands, leading in kinds
            for operand in operands
        ]
        for weights in lowered.weights:
            parts = [self._weight(weight, lowered.weight_dtype) for weight in weights]
            found.append(parts[0].contiguous() if len(parts) == 1 else torch.cat(parts))
        return found

    def _operand(self, operand: Operand, leading: tuple[int, ...]) -> Tensor:
        if operand.ref is None:
            return torch.arange(operand.width, 0, -1, device=self._device)
        entry = self._entries[operand.ref.entry]
        is_callers = entry.op == INPUT and not operand.ref.detached
        # The kernels never read the padding.
        tensor = self._inputs[entry.args[0]] if is_callers else self._value(operand.ref)
        if operand.table is not None:
            kept = leading if operand.by_row else leading[:-1]
            tensor = _columns(tensor.reshape(*kept, -1), operand.table)
        return tensor.clone() if operand.is_copied and torch.is_grad_enabled() else tensor

    def _weight(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        if weight.ref is None:
            return torch.ones(weight.shape, dtype=dtype, device=self._device).tril()
        tensor = self._value(weight.ref)
        if tensor.dim() != 2:
            tensor = (
                tensor[weight.group]
                if tensor.dim() == 3
                else tensor.unsqueeze(int(weight.transposed))
            )
        # A view is safe from what is later assigned to the tensor's `.data`.
        tensor = tensor.t() if weight.transposed else tensor.view_as(tensor)
        tensor = tensor if weight.columns is None else _columns(tensor, weight.columns)
        return conformed(tensor, weight.shape, dtype, self._device)

    def _value(self, ref: Ref) -> Tensor:
        """With an axis of steps first, unless it is an invariant."""
        entry = self._entries[ref.entry]
        if entry.op == INVARIANT:
            return self._recording.invariants[ref.entry]
        if ref.entry not in self._by_step:
            missing = {ref.entry}
            for index in range(ref.entry, -1, -1):
                if index in missing:
                    missing.update(
                        r.entry
                        for r in refs_of(self._entries[index])
                        if r.entry not in self._by_step
                    )
            for index in sorted(missing):
                op, args = self._entries[index][:2]
                if op == INPUT:
                    self._by_step[index] = [self._walk.without_padding(self._inputs[args[0]])]
                elif op != INVARIANT:
                    self._by_step[index] = self._replay(self._entries[index])
        value = self._by_step[ref.entry][ref.output]
        return value.detach() if ref.detached else value

    def _bound(
        self, entry: Entry, tensors: Callable[[Ref], Tensor]
    ) -> tuple[list[Any], dict[str, Any]]:
        def convert(argument: Any) -> Any:
            if type(argument) is Ref:
                return tensors(argument)
            is_literal = type(argument) is Literal
            return argument.tensor() if is_literal else self._recording.slots[argument.place]

        return bound(entry, convert)

    def _call(self, entry: Entry, tensors: Callable[[Ref], Tensor]) -> Sequence[Any]:
        args, kwargs = self._bound(entry, tensors)
        # The strides that made a view possible in the step need not be those of the replay.
        reshapes = name_of(entry.op) in ("view", "_unsafe_view") and isinstance(args[1], list)
        return _listed(Tensor.reshape(*args) if reshapes else entry.op(*args, **kwargs))

    def _replay(self, entry: Entry) -> Sequence[Tensor]:
        """Each step is a call of its own, so that a mean over the rows stays one."""
        values = {ref: self._value(ref) for ref in refs_of(entry)}
        changing = [ref for ref in values if self._entries[ref.entry].op != INVARIANT]

        def of_step(*tensors: Tensor) -> list[Tensor]:
            results = self._call(
                entry, (values | dict(zip(changing, tensors, strict=True))).__getitem__
            )
            return [
                r.to(meta.dtype) if meta else tensors[0]
                for r, meta in zip(results, entry.outputs, strict=True)
            ]

        stacks = [values[ref] for ref in changing]
        counts_indices = name_of(entry.op) == "embedding" and entry.args[3:4] == (True,)
        if _is_batchable(entry.op) and not counts_indices:
            try:
                return torch.vmap(of_step)(*stacks)  # type: ignore[no-any-return]
            except RuntimeError:  # vmap lacks some cases, and a real error comes again below
                pass
        by_step = [of_step(*tensors) for tensors in zip(*(s.unbind() for s in stacks), strict=True)]
        return [torch.stack(outputs) for outputs in zip(*by_step, strict=True)]

    def _draw(self) -> None:
        """On the CPU the draws are made in the loop's order, so that a seed gives the loop's."""
        draws = {index: entry for index, entry in enumerate(self._entries) if entry.is_draw}
        by_step: list[Any] = [recording.draws for recording in self._recordings]
        left = self._walk.steps - len(by_step)
        if self._device.type == "cpu":
            calls = [self._drawing(entry) for entry in draws.values()]
            by_step += [[call() for call in calls] for _ in range(left)]
        for k, (index, entry) in enumerate(draws.items()):
            stacks = [torch.stack(t) for t in zip(*(step[k] for step in by_step), strict=True)]
            if len(by_step) < self._walk.steps:
                rest = self._draw_at_once(entry, left)
                stacks = [torch.cat(parts) for parts in zip(stacks, rest, strict=True)]
            self._by_step[index] = [t.flip(0) if self._walk.reverse else t for t in stacks]

    def _drawing(self, entry: Entry) -> Callable[[], Sequence[Tensor]]:
        (first, *args), kwargs = self._bound(entry, self._value)
        operator = describe(entry.op)
        fresh: Any = torch.empty_like if operator.writes else lambda first: first
        return lambda: _listed(operator.call(fresh(first), *args, **kwargs))

    def _draw_at_once(self, entry: Entry, steps: int) -> Sequence[Tensor]:
        first = entry.args[0]
        if type(first) is Literal:
            template = first._replace(shape=(steps, *first.shape), strides=None)
            return self._call(entry._replace(args=(template, *entry.args[1:])), self._value)
        draw = torch.vmap(lambda _: self._call(entry, self._value), randomness="different")
        return draw(torch.empty(steps))  # type: ignore[no-any-return]


def conformed(
    tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """It asks first, since even a call that changes nothing takes microseconds."""
    if tensor.shape != shape:
        tensor = tensor.reshape(shape)
    return tensor if tensor.dtype is dtype and tensor.device == device else tensor.to(device, dtype)


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (list, tuple)) else (result,)


def _columns(matrix: Tensor, columns: tuple[int, ...]) -> Tensor:
    if columns == tuple(range(columns[0], columns[-1] + 1)):
        return matrix[..., columns[0] : columns[-1] + 1]
    return matrix.index_select(-1, _indices(columns, matrix.device))


@lru_cache(256)
def _indices(columns: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(columns, device=device)


@cache
def _is_batchable(op: Any) -> bool:
    """Otherwise vmap loops, and warns."""
    if not hasattr(op, "overloadpacket"):
        return True
    return any(
        torch_private.has_kernel(op, key)
        for key in ("FuncTorchBatched", "FuncTorchBatchedDecomposition")
    )
