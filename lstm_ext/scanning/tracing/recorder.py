"""Records one call of a cell, which really runs: it is a step of the loop.

Only operations that depend on the input, the state or a random draw are entered. The others give
real tensors with their own autograd history, and these are the trace's invariants.
"""

import gc
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lstm_ext.core.torch_private import hidden_from_dynamo
from lstm_ext.scanning import torch_private
from lstm_ext.scanning.torch_private import storage_of
from lstm_ext.scanning.tracing.elementwise import SPECIAL_EXPONENTS
from lstm_ext.scanning.tracing.functions import FunctionWatcher
from lstm_ext.scanning.tracing.operators import Operator, describe
from lstm_ext.scanning.tracing.trace import (
    INPUT,
    INVARIANT,
    STATE,
    Entry,
    Geometry,
    Literal,
    Meta,
    Ref,
    Slot,
    Trace,
    overlay,
    with_gradient_of,
)

_LIBRARIES = tuple(
    f"{Path(p).parent}{Path('/')}" for p in (torch.__file__, Path(__file__).parent.parent)
)
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_INDEXING = frozenset({"index", "index_select", "gather"})
_UNINITIALIZED = frozenset({"empty", "empty_like", "new_empty"})
_MOST_INDICES = 1 << 16


class Recorder(torch_private.DispatchMode):
    def __init__(self, notes_lines: bool) -> None:
        self.entries: list[Entry] = []
        self.results: tuple[Ref, ...] = ()
        self.tensors: dict[int, Any] = {}  # by entry: an invariant, or what a draw gave
        self.slots: list[Any] = []
        self.lines: dict[int, str] | None = {} if notes_lines else None
        self.refusal: str | None = None

        self._differentiates = torch.is_grad_enabled()
        self._refs: dict[int, Ref] = {}  # by the id of a tensor that is in `_alive`
        self._alive: list[Tensor] = []
        self._invariants: dict[int, Ref] = {}
        self._from_state: set[int] = set()
        # By storage: those that the cell made, and those that hold an invariant of the trace.
        self._created: set[int] = set()
        self._captured: set[int] = set()
        self._without_history: set[int] = set()  # made under no_grad
        self._writes: dict[int, list[tuple[Ref, Geometry]]] = {}
        self._before_writes: dict[int, Tensor] = {}
        self._writes_seen: dict[int, int] = {}  # by the id of a tensor

    def record(
        self,
        cell: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        states: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        """Calls cell(inputs, states). No tensor may be in these twice."""
        for kind, tensors in (STATE, states), (INPUT, inputs):
            for index in range(len(tensors)):
                self._enter(Entry(kind, (index,), (), ()), [tensors[index]], kind == STATE)
        before = torch_private.references(self._alive)
        with FunctionWatcher(self), self:
            results = cell(inputs, states)
        self.results = tuple(map(self._read, results))
        if self._escaped(before, results):
            gc.collect(1)
            if self._escaped(before, results):
                self.refusal = self.refusal or "it keeps a tensor from one step, or hands it out"
        self._alive.clear()
        return results

    def trace(self, batch: int, autocast: bool) -> Trace:
        return Trace(tuple(self.entries), self.results, batch, autocast)

    def depends(self, tensor: Any) -> bool:
        return id(tensor) in self._refs or (
            bool(self._before_writes)
            and type(tensor) is Tensor
            and tensor.layout is torch.strided
            and storage_of(tensor) in self._before_writes
        )

    def refuse(self, name: str, why: str) -> None:
        self.refusal = self.refusal or f"{name} at {_line()} {why}"

    @hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.refusal:
            return op(*args, **kwargs)
        operator = describe(op)
        if operator.decomposition:
            with self:
                return operator.decomposition(*args, **kwargs)
        read = [
            item
            for argument in (*args[operator.takes_only_shape :], *kwargs.values())
            for item in (argument if type(argument) is list else (argument,))
            if isinstance(item, Tensor)
        ]
        depends = any(map(self.depends, read))
        if why := self._objection(operator, args, read, depends):
            self.refuse(operator.name, why)
        if why or not (depends or operator.is_random):
            result = op(*args, **kwargs)
            self._note_storages(operator, result)
            # Two steps' invariants are compared, and would differ in what was never written.
            return result.zero_() if operator.name in _UNINITIALIZED else result
        if operator.name == "detach":
            ref, result = self._read(args[0]), op(*args)
            self._bind(
                result, ref if self.entries[ref.entry].is_draw else ref._replace(detached=True)
            )
            return result
        return self._run(op, operator, args, kwargs, depends)

    def _objection(self, operator: Operator, args: Any, read: list[Tensor], depends: bool) -> str:
        if operator.writes:
            if operator.functional is None and not operator.is_random:
                return (
                    "writes to an argument" if depends else self._write_objection(read[-1], False)
                )
            if why := self._write_objection(args[0], depends or operator.is_random):
                return why
        if "batch_norm" in operator.name and args[3] is not None and args[5] is True:
            return "updates its running statistics at every step"
        if not depends:
            has_gradient = operator.is_random and any(tensor.requires_grad for tensor in read)
            return "is random and has a gradient" if has_gradient else ""
        if operator.reads_values and not (
            operator.name == "index" and all(tensor.dtype != torch.bool for tensor in read[1:])
        ):
            return "reads a value that changes from step to step"
        if operator.functional is None and not operator.is_random:
            return "changes a tensor's layout in place"
        # Unlike no_grad, a Function turns forward AD off too.
        in_function = not (torch.is_grad_enabled() or torch_private.forward_ad_enabled())
        if in_function and self._differentiates and operator.name != "detach":
            return "is part of a custom autograd.Function"
        return ""

    def _write_objection(self, tensor: Any, depends: bool) -> str:
        if not isinstance(tensor, Tensor) or storage_of(tensor) not in self._created:
            return "changes a tensor that the step did not make"
        if storage_of(tensor) in self._captured:
            return "changes a tensor that the step has already used"
        ref = self._refs.get(id(tensor))
        if ref is None:
            is_hidden = depends and tensor.requires_grad and not self.depends(tensor)
        else:
            has_none = storage_of(tensor) in self._without_history and not torch.is_grad_enabled()
            is_hidden = self._differentiates and ref.detached and not has_none
        return "writes in place where its gradient cannot be followed" if is_hidden else ""

    def _note_storages(self, operator: Operator, result: Any) -> None:
        if not operator.aliases:
            for tensor in result if isinstance(result, (list, tuple)) else (result,):
                if type(tensor) is Tensor and tensor.layout is torch.strided:
                    self._created.add(storage_of(tensor))

    def _run(self, op: Any, operator: Operator, args: Any, kwargs: Any, depends: bool) -> Any:
        if operator.writes and not self.depends(args[0]):
            whole = args[0].new_empty(0).set_(args[0].untyped_storage())
            self._before_writes[storage_of(whole)] = whole.clone()
        self._reads_state = False
        encoded = self._arguments(operator, args)
        named = tuple((name, self._encode(operator, given)) for name, given in kwargs.items())
        result = op(*args, **kwargs)
        self._note_storages(operator, result)

        outputs = result if isinstance(result, (list, tuple)) else (result,)
        if not all(output is None or type(output) is Tensor for output in outputs):
            self.refuse(operator.name, "gives something other than ordinary tensors")
            return result
        is_draw = operator.is_random and not depends
        is_view_of_detached = operator.aliases and type(encoded[0]) is Ref and encoded[0].detached
        detached = self._differentiates and (not torch.is_grad_enabled() or is_view_of_detached)
        entry = Entry(
            op if operator.is_random else operator.functional, encoded, named, (), is_draw
        )
        index = self._enter(entry, outputs, self._reads_state, detached and not is_draw)
        if is_draw:
            self.tensors[index] = [output.clone() for output in outputs]
        if operator.writes:
            self._note_write(result, encoded[0])
        elif detached and not operator.aliases:
            self._without_history.update(storage_of(t) for t in outputs if t is not None)
        return result

    def _note_write(self, tensor: Tensor, old: Any) -> None:
        new = self._refs[id(tensor)]
        if new.detached and type(old) is Ref and not old.detached:  # under no_grad
            entry = Entry(with_gradient_of, (new, old), (), ())
            new = Ref(self._enter(entry, [tensor], new.entry in self._from_state))
        self._writes.setdefault(storage_of(tensor), []).append((new, _geometry(tensor)))
        self._bind(tensor, new)

    def _arguments(self, operator: Operator, args: Any) -> tuple[Any, ...]:
        if operator.takes_only_shape:
            first: Any = Literal(tuple(args[0].shape), args[0].dtype, args[0].device, None)
        else:
            first = self._encode(operator, args[0])
        if operator.name in _INDEXING and self._reads_state:
            return first, *(self._indices(operator, given) for given in args[1:])
        is_power = operator.name in ("pow", "pow_") and not isinstance(args[1], Tensor)
        if is_power and args[1] in SPECIAL_EXPONENTS:
            return first, args[1]
        return first, *(self._encode(operator, given) for given in args[1:])

    def _encode(self, operator: Operator, given: Any) -> Any:
        if isinstance(given, Tensor):
            ref = self._read(given)
            self._reads_state |= ref.entry in self._from_state
            return ref
        if type(given) in operator.number_types:
            self.slots.append(given)
            return Slot(len(self.slots) - 1)
        if type(given) in (list, tuple, torch.Size):
            return tuple(self._encode(operator, item) for item in given)
        return given

    def _indices(self, operator: Operator, given: Any) -> Any:
        """Indices that pick columns of the state are part of the program, so their values are."""
        if type(given) is list:
            return tuple(self._indices(operator, item) for item in given)
        is_fixed = isinstance(given, Tensor) and not self.depends(given)
        if is_fixed and given.is_cpu and given.numel() <= _MOST_INDICES:
            values = tuple(given.flatten().tolist())
            return Literal(tuple(given.shape), given.dtype, given.device, values)
        return self._encode(operator, given)

    def _enter(
        self, entry: Entry, outputs: Sequence[Any], from_state: bool, detached: bool = False
    ) -> int:
        index = len(self.entries)
        metas = tuple(t if t is None else Meta(tuple(t.shape), t.dtype) for t in outputs)
        self.entries.append(Entry(entry.op, entry.args, entry.kwargs, metas, entry.is_draw))
        for output, tensor in enumerate(outputs):
            if tensor is not None:
                self._bind(tensor, Ref(index, output, detached))
        if from_state:
            self._from_state.add(index)
        if self.lines is not None:
            self.lines[index] = _line()
        return index

    def _bind(self, tensor: Tensor, ref: Ref) -> None:
        if id(tensor) not in self._refs:
            self._alive.append(tensor)
        self._refs[id(tensor)] = ref
        if self._writes:
            self._writes_seen[id(tensor)] = len(self._writes.get(storage_of(tensor), ()))

    def _read(self, tensor: Tensor) -> Ref:
        if not self.depends(tensor):
            return self._invariant(tensor)
        ref = self._refs.get(id(tensor))
        writes = self._writes.get(storage_of(tensor), ()) if self._writes else ()
        if ref is None:
            ref = self._invariant(
                self._before_writes[storage_of(tensor)].as_strided(*_geometry(tensor))
            )
        for written, geometry in writes[self._writes_seen.get(id(tensor), 0) :]:
            entry = Entry(overlay, (ref, written, _geometry(tensor), geometry), (), ())
            from_state = not self._from_state.isdisjoint((ref.entry, written.entry))
            ref = Ref(self._enter(entry, [tensor], from_state, ref.detached), 0, ref.detached)
        return ref

    def _invariant(self, tensor: Tensor) -> Ref:
        if ref := self._invariants.get(id(tensor)):
            return ref
        if type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided:
            self._captured.add(storage_of(tensor))
        else:
            self.refuse("an operation", "takes a sparse tensor or a tensor subclass")
        index = len(self.entries)
        self.entries.append(Entry(INVARIANT, (), (), (Meta(tuple(tensor.shape), tensor.dtype),)))
        self.tensors[index] = tensor
        self._invariants[id(tensor)] = Ref(index)
        return Ref(index)

    def _escaped(self, before: list[int], results: Sequence[Tensor]) -> bool:
        """Whether anything but the recorder and the results still holds a tensor of the step."""
        expected = before + torch_private.references([Tensor()]) * (len(self._alive) - len(before))
        returned = [id(result) for result in results]
        counts = zip(
            torch_private.references(self._alive), expected, map(id, self._alive), strict=True
        )
        return any(count > own + returned.count(key) for count, own, key in counts)


def _geometry(tensor: Tensor) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _line() -> str:
    """The innermost line that is neither torch's nor ours."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
