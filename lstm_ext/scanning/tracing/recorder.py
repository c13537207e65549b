"""Records one call of a cell, which really runs: it is a step of the loop.

Only operations that depend on the input, the state or a random draw are entered. The others give
real tensors with their own autograd history, and these are the trace's invariants. Every call of
`scan` pays for this file, so entries are plain tuples until they are lowered.
"""

import gc
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lstm_ext.core.torch_private import any_autocast_enabled, hidden_from_dynamo
from lstm_ext.scanning import torch_private
from lstm_ext.scanning.tracing.elementwise import SPECIAL_EXPONENTS
from lstm_ext.scanning.tracing.functions import FunctionWatcher
from lstm_ext.scanning.tracing.objections import objection
from lstm_ext.scanning.tracing.operators import Operator, describe
from lstm_ext.scanning.tracing.shortcuts import Lesson
from lstm_ext.scanning.tracing.trace import (
    INPUT,
    INVARIANT,
    STATE,
    Literal,
    Ref,
    Slot,
    overlay,
    with_gradient_of,
)
from lstm_ext.scanning.tracing.writes import Writes, geometry_of, has_storage

_LIBRARIES = tuple(
    f"{Path(path).parent}{os.sep}" for path in (torch.__file__, Path(__file__).parents[1])
)
_MOST_INDICES = 1 << 14
_UNSHARED = torch_private.references([Tensor()])[0]
_new = tuple.__new__  # a third of the time of a NamedTuple's constructor


class Recorder(torch_private.DispatchMode):
    def __init__(self, notes_lines: bool) -> None:
        self.entries: list[tuple[Any, ...]] = []  # with the fields of Entry
        self.results: tuple[Ref, ...] = ()
        self.invariants: dict[int, Tensor] = {}  # by entry
        self.draws: list[list[Tensor]] = []
        self.slots: list[Any] = []
        self.lines: dict[int, str] | None = {} if notes_lines else None
        self.refusal: str | None = None
        self.lesson: Lesson | None = None
        self.differentiates = torch.is_grad_enabled()
        self.arguments: list[Any] = []
        self.made: list[Any] = []  # invariants in new storage
        self.without_history: set[int] = set()  # entries that made new storage under no_grad

        self._alive: list[Tensor] = []  # those that depend on the step, so that their ids stay
        self._refs: dict[int, Ref] = {}  # by their ids
        self._invariant_refs: dict[int, Ref] = {}
        self._writes: Writes | None = None

    def record(
        self,
        cell: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        states: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        """Calls cell(inputs, states). No tensor may be in these twice."""
        self.arguments = [*states, *inputs]
        for kind, tensors in (STATE, states), (INPUT, inputs):
            for index in range(len(tensors)):
                self._enter(kind, (index,), (), (tensors[index],))
        before = torch_private.references(self._alive)
        with FunctionWatcher(self), self:
            results = cell(inputs, states)
        self.results = tuple(map(self.read, results))
        self.made = []
        if self._escaped(before, results):
            gc.collect(1)
            if self._escaped(before, results):
                self.refusal = self.refusal or "it keeps a tensor from one step, or hands it out"
        self._alive, self.arguments = [], []
        return results

    def depends(self, tensor: Any) -> bool:
        return id(tensor) in self._refs or (
            self._writes is not None and self._writes.reached(tensor)
        )

    def _any_depends(self, arguments: Sequence[Any]) -> bool:
        return any(self._any_depends(a) if type(a) is list else self.depends(a) for a in arguments)

    def may_take_shortcut(self, args: Sequence[Any]) -> bool:
        tensors = args[0] if args and type(args[0]) in (list, tuple) else args
        if self.refusal or self._refs.keys().isdisjoint(map(id, tensors)):
            return False
        is_alone = torch_private.dispatch_modes() == 1 and not any_autocast_enabled()
        return is_alone and torch.is_grad_enabled() is self.differentiates

    def refuse(self, name: str, why: str) -> None:
        self.refusal = self.refusal or f"{name} at {_line()} {why}"

    @hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = describe(op), kwargs or {}
        if self.refusal:
            return operator.call(*args, **kwargs)
        if operator.decomposition:
            with self:
                return operator.decomposition(*args, **kwargs)
        in_no_grad = self.differentiates and not torch.is_grad_enabled()
        # Unlike no_grad, a Function turns forward AD off too.
        if in_no_grad and not torch_private.forward_ad_enabled() and self._any_depends(args):
            self.refuse(operator.name, "is part of a custom autograd.Function")
        if operator.name == "detach" and self.depends(args[0]):  # also whenever autograd saves
            (entry, output, _), result = self.read(args[0]), operator.call(*args)
            self.bind(result, _new(Ref, (entry, output, not self.entries[entry][-1])))
            return result

        read = (*args[operator.takes_only_shape :], *kwargs.values())
        if operator.takes_lists or self._writes:
            depends = self._any_depends(read)
        else:
            depends = not self._refs.keys().isdisjoint(map(id, read))
        why = not operator.is_ordinary and objection(self, operator, args, kwargs, depends)
        if why:
            self.refuse(operator.name, why)
            return operator.call(*args, **kwargs)
        if depends or operator.is_random:
            if self.lesson:
                self.lesson.hear_entered(operator, args)
            return self._run(operator, args, kwargs, not depends, in_no_grad)
        result = operator.call(*args, **kwargs)
        if self.lesson:
            self.lesson.hear_invariant(operator, args, result)
        if not operator.aliases:
            self.made += result if isinstance(result, (list, tuple)) else (result,)
        # Two steps' invariants are compared, and would differ in what was never written.
        return result.zero_() if operator.is_uninitialized else result

    def _run(
        self, operator: Operator, args: Any, kwargs: Any, is_draw: bool, in_no_grad: bool
    ) -> Any:
        if operator.writes:
            self._writes = writes = self._writes or Writes()
            if not self.depends(args[0]):
                writes.keep_contents(args[0])
        encode = self._encode if operator.is_ordinary else self._encode_special
        encoded, named = encode(operator, args), self._encode(operator, kwargs.items())
        result = operator.call(*args, **kwargs)

        outputs = result if isinstance(result, (list, tuple)) else (result,)
        first = encoded[0] if operator.aliases else None
        detached = (in_no_grad and not is_draw) or (type(first) is Ref and first.detached)
        index = self._enter(operator.functional, encoded, named, outputs, detached, is_draw)
        if is_draw:
            self.draws.append([output.clone() for output in outputs])
        if detached and (
            not operator.aliases or (type(first) is Ref and first.entry in self.without_history)
        ):
            self.without_history.add(index)
        if operator.writes:
            if detached and type(first) is Ref and not first.detached:  # under no_grad
                self._enter(with_gradient_of, (self._refs[id(result)], first), (), outputs)
            writes.add(result, self._refs[id(result)])
            writes.mark_seen(result)
        return result

    def _encode(self, operator: Operator, arguments: Any) -> tuple[Any, ...]:
        encoded = []
        for given in arguments:
            if isinstance(given, Tensor):
                given = (not self._writes and self._refs.get(id(given))) or self.read(given)
            elif type(given) in operator.number_types:
                self.slots.append(given)
                given = _new(Slot, (len(self.slots) - 1,))
            elif isinstance(given, (list, tuple)):
                given = self._encode(operator, given)
            encoded.append(given)
        return tuple(encoded)

    def _encode_special(self, operator: Operator, args: Any) -> tuple[Any, ...]:
        if operator.takes_only_shape:
            like = args[0]
            strides = None if like.is_contiguous() else torch.empty_like(like).stride()
            template = Literal(tuple(like.shape), like.dtype, like.device, None, strides)
            return template, *self._encode(operator, args[1:])
        if operator.name in ("pow", "pow_") and args[1] in SPECIAL_EXPONENTS:
            return *self._encode(operator, args[:1]), args[1]
        if operator.takes_indices and self.depends(args[0]):
            return self.read(args[0]), *(self._indices(given) for given in args[1:])
        return self._encode(operator, args)

    def _indices(self, given: Any) -> Any:
        """Indices that pick columns are part of the program, and so are their values."""
        if not isinstance(given, Tensor):
            return tuple(map(self._indices, given)) if type(given) is list else given
        if self.depends(given) or not given.is_cpu or given.numel() > _MOST_INDICES:
            return self.read(given)
        return Literal(
            tuple(given.shape), given.dtype, given.device, tuple(given.flatten().tolist())
        )

    def _enter(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        outputs: Sequence[Any],
        detached: bool = False,
        is_draw: bool = False,
    ) -> int:
        index, metas = len(self.entries), []
        for output, tensor in enumerate(outputs):
            if type(tensor) is Tensor:
                self.bind(tensor, _new(Ref, (index, output, detached)))
                tensor = tensor.shape, tensor.dtype
            elif tensor is not None:
                self.refuse(str(op), "gives something other than ordinary tensors")
            metas.append(tensor)
        self.entries.append((op, args, kwargs, tuple(metas), is_draw))
        if self.lines is not None:
            self.lines[index] = _line()
        return index

    def bind(self, tensor: Tensor, ref: Ref) -> None:
        key = id(tensor)
        if key not in self._refs:
            self._alive.append(tensor)
        self._refs[key] = ref
        if self._writes and has_storage(tensor):
            self._writes.mark_seen(tensor)

    def read(self, tensor: Tensor) -> Ref:
        ref, writes = self._refs.get(id(tensor)), self._writes
        if not (writes and self.depends(tensor) and has_storage(tensor)):
            return ref or self._invariant(tensor)
        ref = ref or self._invariant(writes.first_contents(tensor))
        for written, geometry in writes.unseen(tensor):
            arguments = ref, written, geometry_of(tensor), geometry
            self._enter(overlay, arguments, (), (tensor,), ref.detached)
            ref = self._refs[id(tensor)]
        return ref

    def _invariant(self, tensor: Tensor) -> Ref:
        if ref := self._invariant_refs.get(id(tensor)):
            return ref
        if not has_storage(tensor):
            self.refuse("an operation", "takes a sparse tensor or a tensor subclass")
        index = len(self.entries)
        self.entries.append((INVARIANT, (), (), ((tensor.shape, tensor.dtype),), False))
        return self.bind_invariant(tensor, index)

    def bind_invariant(self, tensor: Tensor, entry: int) -> Ref:
        self.invariants[entry] = tensor
        ref = self._invariant_refs[id(tensor)] = _new(Ref, (entry, 0, False))
        return ref

    def known(self, tensor: Tensor) -> Ref | None:
        """Like `read`, but it enters no invariant."""
        if self._writes and self.depends(tensor):
            return self.read(tensor)
        return self._refs.get(id(tensor)) or self._invariant_refs.get(id(tensor))

    def _escaped(self, before: list[int], results: Sequence[Tensor]) -> bool:
        """Whether anything but the recorder and the results still holds a tensor of the step."""
        made = len(self._alive) - len(before)
        returned = sum(id(result) in self._refs for result in results)
        return (
            sum(torch_private.references(self._alive)) > sum(before) + made * _UNSHARED + returned
        )


def _line() -> str:
    """The innermost line that is neither torch's nor ours."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
