"""Follows in-place operations through a recording, to every tensor that shares their storage."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lstm_ext.scanning.torch_private import storage_of
from lstm_ext.scanning.tracing.trace import Geometry, Ref


class Writes:
    def __init__(self) -> None:
        self._by_storage: dict[int, list[tuple[Ref, Geometry]]] = {}
        self._seen: dict[int, int] = {}  # by the id of a tensor: how many its Ref includes
        self._invariants: dict[int, Tensor] = {}  # by storage: its contents before any write

    def keep_contents(self, invariant: Tensor) -> None:
        """Before a step's value overwrites part of it."""
        whole = invariant.new_empty(0).set_(invariant.untyped_storage())
        self._invariants[storage_of(whole)] = whole.clone()

    def reached(self, tensor: Tensor) -> bool:
        """Whether it would be an invariant, had nothing been written to its storage."""
        return (
            bool(self._invariants)
            and has_storage(tensor)
            and storage_of(tensor) in self._invariants
        )

    def first_contents(self, tensor: Tensor) -> Tensor:
        return self._invariants[storage_of(tensor)].as_strided(*geometry_of(tensor))

    def add(self, tensor: Tensor, ref: Ref) -> None:
        self._by_storage.setdefault(storage_of(tensor), []).append((ref, geometry_of(tensor)))

    def unseen(self, tensor: Tensor) -> list[tuple[Ref, Geometry]]:
        writes = self._by_storage.get(storage_of(tensor), [])[self._seen.get(id(tensor), 0) :]
        own = writes and geometry_of(tensor)
        return [write for write in writes if not _are_apart(own, write[1])]  # type: ignore[arg-type]

    def mark_seen(self, tensor: Tensor) -> None:
        self._seen[id(tensor)] = len(self._by_storage.get(storage_of(tensor), ()))


def _are_apart(a: Geometry, b: Geometry) -> bool:
    """True for different columns of one matrix, such as a cell's gates. False if in doubt."""
    if a.strides != b.strides or len(a.shape) != 2 or a.strides[1] != 1 or a.strides[0] == 0:
        return False
    distance = (b.offset - a.offset) % a.strides[0]
    return a.shape[1] <= distance <= a.strides[0] - b.shape[1]


def geometry_of(tensor: Tensor) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def has_storage(tensor: object) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided  # type: ignore[attr-defined]


def shares_storage(tensor: Tensor, others: Iterable[object]) -> bool:
    storage = storage_of(tensor)
    return any(has_storage(other) and storage_of(other) == storage for other in others)  # type: ignore[arg-type]
