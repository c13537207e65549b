"""Derives a class from someone's, under the same name, without their code noticing."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from lstm_ext.subclasses.reading import names_the_instances_class


class Derived:
    """Goes before their class, so that its methods wrap theirs."""

    unfused_class: ClassVar[type[nn.Module]]

    def __init_subclass__(cls, **arguments: Any) -> None:
        """Theirs may need arguments, or list the class in a registry, so ours are kept from it."""
        if "unfused_class" not in vars(cls):
            super().__init_subclass__(**arguments)

    def _recipe(self, protocol: Any) -> tuple[Any, ...]:
        """A function and its arguments that make an instance of their class, and then its state."""
        recipe: Any = super().__reduce_ex__(max(protocol, 2))
        function, arguments, *rest = recipe
        call = [self.unfused_class if x is type(self) else x for x in (function, *arguments)]
        return tuple(call), *rest


def derive(theirs: type, before: tuple[type, ...], after: tuple[type, ...] = ()) -> Any:
    """`before` holds subclasses of Derived. `after` goes between their class and torch's."""
    names = {name: getattr(theirs, name) for name in ("__module__", "__qualname__", "__doc__")}
    names["unfused_class"] = theirs

    # An instance can change its class only to one whose first base has the same layout.
    class Metaclass(type(theirs)):  # type: ignore[misc]
        def mro(cls) -> list[type]:
            order = super().mro()
            ours = [
                base for base in order if issubclass(base, Derived) and theirs not in base.__mro__
            ]
            rest = [base for base in order if base not in ours]
            return [*rest[: rest.index(theirs)], *ours, *rest[rest.index(theirs) :]]

    derived = Metaclass(theirs.__name__, (theirs, *after, *before), names)
    if not names_the_instances_class(theirs):
        return derived
    # Their `super(type(self), self)` lands on the second class, which passes over theirs.
    methods = [name for name, value in vars(theirs).items() if inspect.isfunction(value)]
    second = Metaclass(theirs.__name__, (derived,), names | _going_on(theirs, theirs, methods))
    return Metaclass(theirs.__name__, (second,), names | _going_on(second, theirs, methods))


def _going_on(after: type, theirs: type, methods: list[str]) -> dict[str, Callable[..., Any]]:
    """Methods that go on with the lookup after a class."""

    def going_on(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(theirs, name))
        def method(self: Any, *arguments: Any, **options: Any) -> Any:
            return getattr(super(after, self), name)(*arguments, **options)

        return method

    return {name: going_on(name) for name in methods}


def let_safe_loading_build(cls: type) -> None:
    """`torch.load(weights_only=True)` sets the state only of classes that it was allowed.

    Its caller has allowed their class and our function that derives this one. No pickle can spell a
    name with a line break, so nothing else becomes reachable.
    """
    torch.serialization.add_safe_globals([(cls, f"lstm_ext\n{id(cls)}")])
