"""Makes a program's operands from a recording. What depends only on the input runs here, once for
all steps, under torch's own autograd."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from lstm_ext.scanning import torch_private
from lstm_ext.scanning.tracing.elements import Operand
from lstm_ext.scanning.tracing.lowering import Lowered
from lstm_ext.scanning.tracing.recorder import Recorder
from lstm_ext.scanning.tracing.site import Weight
from lstm_ext.scanning.tracing.trace import (
    INPUT,
    INVARIANT,
    Entry,
    Literal,
    Ref,
    bound,
    name_of,
    refs_in,
)


class Hoisting:
    def __init__(
        self,
        recordings: Sequence[Recorder],
        inputs: Sequence[Tensor],
        without_padding: Callable[[Tensor], Tensor],
        reverse: bool,
        device: torch.device,
    ) -> None:
        """`recordings` are of the first steps, and `inputs` are time-major."""
        self._recording, self._inputs, self._without_padding = (
            recordings[0],
            inputs,
            without_padding,
        )
        self._entries, self._steps, self._device = self._recording.entries, len(inputs[0]), device
        self._by_step: dict[int, Sequence[Tensor]] = {}  # each entry's outputs, at all steps
        self._draw(recordings, reverse)

    def operands(self, lowered: Lowered, batch: int) -> list[Tensor]:
        """All but the states."""
        kinds = (
            (lowered.inputs, (self._steps, batch)),
            (lowered.rows, (batch,)),
            (lowered.vectors, ()),
        )
        found = [
            self._operand(operand, leading).to(self._device, lowered.dtype)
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
            tensor = _columns(tensor.reshape(*leading[:-1], -1), operand.table)
        elif operand.is_copied and torch.is_grad_enabled():
            tensor = tensor.clone()
        return tensor.reshape(*leading, operand.width)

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
        tensor = tensor.t() if weight.transposed else tensor
        return (tensor if weight.columns is None else _columns(tensor, weight.columns)).to(dtype)

    def _value(self, ref: Ref) -> Tensor:
        """With an axis of steps first, unless it is an invariant."""
        entry = self._entries[ref.entry]
        if entry.op == INVARIANT:
            return self._recording.tensors[ref.entry]  # type: ignore[no-any-return]
        if ref.entry not in self._by_step:
            is_input = entry.op == INPUT
            self._by_step[ref.entry] = (
                [self._without_padding(self._inputs[entry.args[0]])]
                if is_input
                else self._replay(entry)
            )
        value = self._by_step[ref.entry][ref.output]
        return value.detach() if ref.detached else value

    def _call(self, entry: Entry, tensors: Callable[[Ref], Tensor]) -> Sequence[Any]:
        def convert(argument: Any) -> Any:
            if type(argument) is Ref:
                return tensors(argument)
            return (
                argument.tensor()
                if type(argument) is Literal
                else self._recording.slots[argument.place]
            )

        args, kwargs = bound(entry, convert)
        # The strides that made a view possible in the step need not be those of the replay.
        reshapes = name_of(entry.op) in ("view", "_unsafe_view") and isinstance(args[1], list)
        result = Tensor.reshape(*args) if reshapes else entry.op(*args, **kwargs)
        return result if isinstance(result, (list, tuple)) else (result,)

    def _replay(self, entry: Entry) -> Sequence[Tensor]:
        """Each step is a call of its own, so that a mean over the rows stays one."""
        values = {ref: self._value(ref) for ref in refs_in((entry.args, entry.kwargs))}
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

    def _draw(self, recordings: Sequence[Recorder], reverse: bool) -> None:
        """On the CPU the draws are made in the loop's order, so that a seed gives the loop's."""
        draws = [index for index, entry in enumerate(self._entries) if entry.is_draw]
        if not draws:
            return
        by_step = [
            [r.tensors[i] for i, entry in enumerate(r.entries) if entry.is_draw] for r in recordings
        ]
        left = self._steps - len(by_step)
        if self._device.type == "cpu":
            by_step += [
                [self._call(self._entries[i], self._value) for i in draws] for _ in range(left)
            ]
        for k, index in enumerate(draws):
            stacks = [
                torch.stack(outputs) for outputs in zip(*(step[k] for step in by_step), strict=True)
            ]
            if len(by_step) < self._steps:
                rest = self._draw_at_once(self._entries[index], left)
                stacks = [torch.cat(parts) for parts in zip(stacks, rest, strict=True)]
            self._by_step[index] = [stack.flip(0) if reverse else stack for stack in stacks]

    def _draw_at_once(self, entry: Entry, steps: int) -> Sequence[Tensor]:
        first = entry.args[0]
        if type(first) is Literal:
            template = first._replace(shape=(steps, *first.shape))
            return self._call(entry._replace(args=(template, *entry.args[1:])), self._value)
        draw = torch.vmap(lambda _: self._call(entry, self._value), randomness="different")
        return draw(torch.empty(steps))  # type: ignore[no-any-return]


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
