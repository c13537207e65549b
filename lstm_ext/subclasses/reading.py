"""What the code of someone's subclass does, judged by the names that its functions use."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from lstm_ext.convert.dispatch import OPERATORS
from lstm_ext.modules import FUSED_CLASSES

# torch's forward calls these, and the fused one does not.
_STEPS_OF_FORWARD = {
    "check_forward_args",
    "check_hidden_size",
    "check_input",
    "get_expected_cell_size",
    "get_expected_hidden_size",
    "permute_hidden",
}
_WAYS_TO_AN_OPERATOR = {"forward", "_VF", "_rnn_impls", *(op.__name__ for op in OPERATORS)}


def stock_base(theirs: type) -> type:
    return next(base for base in theirs.__mro__ if base in FUSED_CLASSES)


def _own_members(theirs: type) -> list[Any]:
    inherited = stock_base(theirs).__mro__
    return [vars(base) for base in theirs.__mro__ if base not in inherited]


def ends_in_torchs_forward(theirs: type) -> bool:
    own = _own_members(theirs)
    if any(_STEPS_OF_FORWARD & members.keys() for members in own):
        return False
    forwards = [inspect.unwrap(members["forward"]) for members in own if "forward" in members]
    return all(
        inspect.isfunction(forward) and {"super", "forward"} <= set(forward.__code__.co_names)
        for forward in forwards
    )


def may_call_an_operator(theirs: type) -> bool:
    """False for a subclass that has arithmetic of its own in place of torch's operator."""
    return bool(methods_that_may_call_an_operator(theirs))


def methods_that_may_call_an_operator(theirs: type) -> list[str]:
    names = dict.fromkeys(name for members in _own_members(theirs) for name in members)
    methods = {name: inspect.getattr_static(theirs, name) for name in ("forward", *names)}
    found = [n for n, method in methods.items() if inspect.isfunction(method) and _reaches(method)]
    is_readable = inspect.isfunction(methods["forward"])
    return found if is_readable else ["forward", *found]


def _reaches(method: FunctionType) -> bool:
    unread: list[Any] = [method]
    seen = set()
    while unread:
        if inspect.isbuiltin(function := unread.pop()) and function in OPERATORS:
            return True
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            if (names := set(_names(function.__code__))) & _WAYS_TO_AN_OPERATOR:
                return True
            unread += _callees(function, names)
    return False


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _callees(function: FunctionType, names: set[str]) -> list[Any]:
    """What it finds in its closure, its globals and the modules among those, torch's apart."""
    found = [*inspect.getclosurevars(function).nonlocals.values()]
    found += [function.__globals__.get(name) for name in names]
    modules = [value for value in found if isinstance(value, ModuleType)]
    found += [vars(module).get(name) for module in modules for name in names]
    return [
        value
        for value in found
        if not (isinstance(value, FunctionType) and str(value.__module__).startswith("torch."))
    ]


def names_the_instances_class(theirs: type) -> bool:
    """As in `super(self.__class__, self)`, which in a derived class would call itself for ever."""
    methods = (inspect.unwrap(v) for v in vars(theirs).values() if inspect.isfunction(v))
    names = (set(method.__code__.co_names) for method in methods if inspect.isfunction(method))
    return any("super" in used and used & {"__class__", "type"} for used in names)
