"""Remembers what a call of one of torch's functions added to a recording.

When a later recording makes the same call at the same place, the function runs without the dispatch
mode and its entries are copied, in half the time. Any other call is recorded as usual.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lstm_ext.core.bounded import remember
from lstm_ext.scanning.torch_private import without_dispatch_modes
from lstm_ext.scanning.tracing.operators import Operator
from lstm_ext.scanning.tracing.trace import Ref
from lstm_ext.scanning.tracing.writes import has_storage, shares_storage

if TYPE_CHECKING:
    from lstm_ext.scanning.tracing.recorder import Recorder

_CONSTANTS = frozenset({int, float, bool, str, type(None), type(...), torch.dtype})
_VIEWS = frozenset({"t", "transpose", "permute", "unsqueeze", "squeeze", "expand", "clone"})
# Whose functions have no state. Methods of tensors have no module.
_PURE_MODULES = {
    None,
    *(f"torch{name}" for name in ("", "._C._nn", "._tensor", ".functional", ".nn.functional")),
}
# An invariant, as the index of one of the call's tensors and the views to take of it.
Recipe = tuple[int, tuple[tuple[Callable[..., Tensor], Sequence[Any]], ...]]


class Shortcut(NamedTuple):
    entries: list[tuple[Any, ...]]
    slots: list[Any]
    invariants: list[tuple[int, Recipe]]  # by entry
    outputs: list[Ref]


_known: dict[Any, Shortcut | None] = {}


class Lesson:
    """Hears of the operators of one call, to tell whether its arguments alone decide them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.is_repeatable, self.tensors = True, tensors
        self.recipes: dict[int, Recipe] = {id(t): (index, ()) for index, t in enumerate(tensors)}
        self._alive: list[Tensor] = []
        self._differentiates = torch.is_grad_enabled()

    def hear_invariant(self, operator: Operator, args: Sequence[Any], result: Any) -> None:
        view = Tensor.reshape if operator.name in ("view", "_unsafe_view") else operator.call
        if (operator.name in _VIEWS or view is Tensor.reshape) and id(args[0]) in self.recipes:
            source, views = self.recipes[id(args[0])]
            self.recipes[id(result)] = source, (*views, (view, args[1:]))
            self._alive.append(result)
        else:
            self.is_repeatable = False

    def hear_entered(self, operator: Operator, args: Sequence[Any]) -> None:
        writes_own = operator.writes and not shares_storage(args[0], self.tensors)
        is_plain = operator.is_ordinary or writes_own or operator.name == "pow"
        self.is_repeatable &= (
            is_plain and not operator.is_random and torch.is_grad_enabled() == self._differentiates
        )


def call(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors: list[Tensor] = []
    key = _key(recorder, (args, tuple(kwargs.items())) if kwargs else args, tensors)
    if key is None or recorder.refusal:
        return function(*args, **kwargs)
    setting = torch.is_grad_enabled(), torch.get_default_dtype(), tensors[0].device
    key = function, setting, len(recorder.entries), len(recorder.slots), key
    shortcut = _known.get(key)
    if shortcut and recorder.lines is None:
        with without_dispatch_modes():
            result = function(*args, **kwargs)
            for entry, (source, views) in shortcut.invariants:
                tensor = tensors[source]
                for view, arguments in views:
                    tensor = view(tensor, *arguments)
                recorder.bind_invariant(tensor, entry)
        recorder.entries += shortcut.entries
        recorder.slots += shortcut.slots
        for index, output in enumerate((result,) if type(result) is Tensor else result):
            recorder.bind(output, shortcut.outputs[index])
        return result
    if key in _known:
        return function(*args, **kwargs)
    recorder.lesson = lesson = Lesson(tensors)
    try:
        result = function(*args, **kwargs)
    finally:
        recorder.lesson = None
    remember(_known, key, _shortcut(recorder, lesson, key, result))
    return result


def _key(recorder: "Recorder", arguments: Any, tensors: list[Tensor]) -> Any:
    """None if an argument is of another kind. Integer tensors may be read, as indices are."""
    key: list[Any] = []
    for given in arguments:
        if isinstance(given, Tensor):
            if ref := recorder.known(given):
                key += ref, recorder.entries[ref[0]][3:]
            elif has_storage(given):  # a new invariant, unless it is given twice
                key += given.shape, given.dtype, *(other is given for other in tensors)
            else:
                return None
            if not (recorder.depends(given) or given.is_floating_point()):
                return None
            tensors.append(given)
        elif type(given) in _CONSTANTS:
            key += type(given), given
        elif type(given) in (tuple, list, torch.Size, slice):
            parts = (given.start, given.stop, given.step) if type(given) is slice else given
            if (inner := _key(recorder, parts, tensors)) is None:
                return None
            key += type(given), inner
        else:
            return None
    return tuple(key)


def _shortcut(recorder: "Recorder", lesson: Lesson, key: Any, result: Any) -> Shortcut | None:
    function, _, first_entry, first_slot, _ = key
    outputs = result if type(result) in (tuple, list) else (result,)
    is_new = all(
        type(t) is Tensor and recorder.depends(t) and id(t) not in lesson.recipes for t in outputs
    )
    is_torchs = getattr(function, "__module__", None) in _PURE_MODULES
    if not (is_new and is_torchs and lesson.is_repeatable) or recorder.refusal:
        return None
    refs = [recorder.read(output) for output in outputs]
    invariants = [
        (e, lesson.recipes.get(id(t))) for e, t in recorder.invariants.items() if e >= first_entry
    ]
    if any(recipe is None for _, recipe in invariants):
        return None
    return Shortcut(recorder.entries[first_entry:], recorder.slots[first_slot:], invariants, refs)  # type: ignore[arg-type]
