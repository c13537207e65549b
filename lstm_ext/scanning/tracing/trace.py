"""What a recording holds. It has no tensor or number of its call, so it can key a cache."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Entries that have no arguments. An invariant is a tensor that depends on neither the input nor
# the state, such as a parameter or anything computed from parameters.
STATE, INPUT, INVARIANT = "state", "input", "invariant"
INDEXING = frozenset({"index", "index_select", "gather"})


class Ref(NamedTuple):
    """A tensor argument."""

    entry: int
    output: int = 0
    detached: bool = False


class Slot(NamedTuple):
    """An argument that may change from call to call: a number, or a random generator."""

    place: int


class Meta(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Literal(NamedTuple):
    """A tensor argument that is known by its shape alone, or by its values if it has indices."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    values: tuple[int, ...] | None
    strides: tuple[int, ...] | None = None  # they decide the order in which a draw fills it

    def tensor(self) -> Tensor:
        if self.strides is not None:
            return torch.empty_strided(
                self.shape, self.strides, dtype=self.dtype, device=self.device
            )
        if self.values is None:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return torch.tensor(self.values, dtype=self.dtype, device=self.device).view(self.shape)


class Entry(NamedTuple):
    op: Any  # an ATen operator that changes no argument, a function below, or a name above
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    outputs: tuple[Meta | None, ...]
    is_draw: bool = False  # random, and of nothing but invariants


class Trace(NamedTuple):
    entries: tuple[Entry, ...]
    results: tuple[Ref, ...]
    batch: int
    autocast: bool

    @classmethod
    def of(cls, entries: Iterable[tuple[Any, ...]], *rest: Any) -> "Trace":
        """From the recorder's plain tuples."""
        named = (
            Entry(op, args, kwargs, tuple(m and Meta(tuple(m[0]), m[1]) for m in outputs), is_draw)
            for op, args, kwargs, outputs, is_draw in entries
        )
        return cls(tuple(named), *rest)

    def meta(self, ref: Ref) -> Meta:
        meta = self.entries[ref.entry].outputs[ref.output]
        assert meta is not None
        return meta


class Unfusable(Exception):
    """Its text says why, as the end of a sentence that starts with the operation's name."""

    entry: int | None = None


def refs_of(entry: Entry) -> list[Ref]:
    return list(_refs_in((entry.args, entry.kwargs)))


def _refs_in(arguments: Any) -> Iterator[Ref]:
    if type(arguments) is Ref:
        yield arguments
    elif type(arguments) is tuple:
        for argument in arguments:
            yield from _refs_in(argument)


def bound(entry: Entry, convert: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
    """The entry's arguments, with each Ref, Slot and Literal converted."""

    def argument(given: Any) -> Any:
        if type(given) is tuple:
            return [argument(item) for item in given]
        return convert(given) if type(given) in (Ref, Slot, Literal) else given

    return argument(entry.args), {name: argument(given) for name, given in entry.kwargs}


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * s for n, s in zip(*self[:2], strict=True) if n)


def overlay(old: Tensor, written: Tensor, own: Geometry, other: Geometry) -> Tensor:
    """What a tensor holds after a write to another that shares its storage."""
    places = torch.full((max(own.end(), other.end()),), -1, device=old.device)
    places.as_strided(*other).copy_(torch.arange(written.numel()).view(other.shape))
    places = places.as_strided(*own)
    return torch.where(places >= 0, written.reshape(-1)[places.clamp(min=0)], old)


def with_gradient_of(new: Any, old: Any) -> Any:
    """What a tensor is after a write that autograd does not see."""
    return new + (old - old.detach())


def name_of(op: Any) -> str:
    """Without the namespace of ATen or the overload."""
    if hasattr(op, "overloadpacket"):
        return str(op.overloadpacket).removeprefix("aten.")
    return str(getattr(op, "__name__", op))
