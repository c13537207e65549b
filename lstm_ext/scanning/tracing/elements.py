"""Follows every element of a traced tensor to a column of the program.

A tensor is an array of its shape that names its elements. Views, concatenations and the like are
then the same operation on the names, whatever they do to the axes. A name is a source and a place
in it: a batch row and a column of a program's value, or an element of a tensor that stays outside.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lstm_ext.scanning.program.builder import Builder, Value
from lstm_ext.scanning.tracing.trace import INVARIANT, Ref, Trace, Unfusable

Names = NDArray[np.int64]
_COLUMN_BITS, _PLACE_BITS = 21, 44
_PLACE = (1 << _PLACE_BITS) - 1
_MIXES_ROWS = "mixes the rows of the state"
_FEW_PIECES = 8


class Operand(NamedTuple):
    """How a tensor from outside becomes an operand of `width` columns."""

    ref: Ref | None  # None for the numbers from `width` down to 1
    width: int
    table: tuple[int, ...] | None = None  # the elements to take, unless it is only reshaped
    by_row: bool = False  # the table is of the columns to take from each batch row
    feeds_gemm: bool = False
    is_copied: bool = False  # so is the loop's, whose gradient then ignores later changes


class Elements:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.batch, self.builder = trace, trace.batch, Builder()
        self.operands: dict[str, dict[Operand, int]] = {"input": {}, "row": {}, "vector": {}}
        self._sources: list[Value | Ref] = []
        self._has_rows: list[bool] = []
        self._row_names = np.arange(self.batch)[:, None] << _COLUMN_BITS

    def _source(self, source: Value | Ref, has_rows: bool) -> int:
        self._sources.append(source)
        self._has_rows.append(has_rows)
        return len(self._sources) - 1 << _PLACE_BITS

    def of_value(self, value: Value) -> Names:
        """Of shape (batch, width)."""
        if value.width >> _COLUMN_BITS:
            raise Unfusable("is too wide")
        return self._source(value, True) + self._row_names + np.arange(value.width)

    def of_number(self, value: Value) -> int:
        return self._source(value, False)

    def of_outside(self, ref: Ref) -> Names:
        shape = self.trace.meta(ref).shape
        return np.asarray(self._source(ref, False) + np.arange(prod(shape))).reshape(shape)

    def rows(self, names: Names) -> Names:
        """Each element's batch row, or -1 if it is from outside."""
        has_rows = np.array(self._has_rows)[names >> _PLACE_BITS]
        return np.where(has_rows, (names & _PLACE) >> _COLUMN_BITS, -1)

    def layout(self, rows: Names) -> Names:
        """For each batch row, the flat indices of its elements. Unknown rows follow an axis."""
        if self.batch == 1:
            return np.arange(rows.size)[None]
        indices = np.arange(rows.size).reshape(rows.shape)
        for axis in (axis for axis, size in enumerate(rows.shape) if size == self.batch):
            by_row = np.moveaxis(rows, axis, 0).reshape(self.batch, -1)
            if ((by_row == np.arange(self.batch)[:, None]) | (by_row < 0)).all():
                return np.moveaxis(indices, axis, 0).reshape(self.batch, -1)
        if rows.min() < 0 or rows.size % self.batch:
            raise Unfusable(_MIXES_ROWS)
        return np.argsort(rows, axis=None, kind="stable").reshape(self.batch, -1)

    def value(self, names: Names) -> Value:
        """The value whose elements these are, given by batch row and column."""
        sources = self._column_sources(names)
        columns, values = np.empty_like(sources), {}
        for source in np.unique(sources).tolist():
            values[source], columns[sources == source] = self._part(
                source, names[:, sources == source]
            )
        cuts = [0, *(np.flatnonzero(np.diff(sources)) + 1).tolist(), len(sources)]
        return self.builder.join(
            self._columns(values[sources[begin]], columns[begin:end].tolist())
            for begin, end in pairwise(cuts)
        )

    def gemm_operands(self, names: Names, whole: Ref) -> Iterator[tuple[Value, Names]]:
        """Splits a GEMM's operand into inputs and the rest, each with the columns it covers."""
        sources, rest = self._column_sources(names), np.ones(names.shape[1], bool)
        for source in np.unique(sources).tolist():
            ref = self._sources[source]
            if isinstance(ref, Ref) and self.trace.entries[ref.entry].op != INVARIANT:
                places, rest = names[:, sources == source] & _PLACE, rest & (sources != source)
                width, columns = self._by_row(ref, places), tuple(places[0].tolist())
                is_all = width is not None and columns == tuple(range(width))
                table = None if is_all else columns if width else tuple(places.ravel().tolist())
                is_copied = ref != whole
                operand = Operand(ref, len(columns), table, bool(width), True, is_copied)
                yield self.operand("input", operand), np.flatnonzero(sources == source)
        if rest.any():
            yield self.value(names[:, rest]), np.flatnonzero(rest)

    def operand(self, kind: str, operand: Operand) -> Value:
        known = self.operands[kind]
        return self.builder.leaf(kind, operand.width, known.setdefault(operand, len(known)))

    def _column_sources(self, names: Names) -> Names:
        sources = names >> _PLACE_BITS
        if (sources != sources[0]).any():
            raise Unfusable("treats the rows of the state differently")
        return sources[0]  # type: ignore[no-any-return]

    def _part(self, index: int, names: Names) -> tuple[Value, Names]:
        """A value that has these elements of one source, and the columns at which it has them."""
        source, places = self._sources[index], names & _PLACE
        first = places[0]
        if isinstance(source, Value):
            if self._has_rows[index] and (
                (places - self._row_names != first).any() or first.max() >> _COLUMN_BITS
            ):
                raise Unfusable(_MIXES_ROWS)
            return source, first
        size = prod(self.trace.meta(source).shape)
        is_invariant = self.trace.entries[source.entry].op == INVARIANT
        if is_invariant and (places == first).all():
            return self.operand("vector", Operand(source, size)), first
        kind = "row" if is_invariant else "input"
        if width := self._by_row(source, places):
            return self.operand(kind, Operand(source, width)), first
        places, columns = np.unique(places, axis=1, return_inverse=True)
        operand = Operand(source, places.shape[1], tuple(places.ravel().tolist()))
        return self.operand(kind, operand), columns.ravel()

    def _by_row(self, source: Ref, places: Names) -> int | None:
        """The tensor's width as a matrix of batch rows, if these are the same columns of each."""
        width, rest = divmod(prod(self.trace.meta(source).shape), self.batch)
        fits = not rest and (places == np.arange(self.batch)[:, None] * width + places[0]).all()
        return width if fits else None

    def _columns(self, value: Value, columns: Sequence[int]) -> Value:
        runs = list(_runs(columns))
        if len(runs) > max(_FEW_PIECES, len(columns) // 4):
            return value.whole("gather", len(columns), tuple(columns))
        return self.builder.join(
            value.columns(start, count) if step else value.columns(start, 1).expand(count)
            for start, count, step in runs
        )


def _runs(columns: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Consecutive or repeated columns: the first, their number, and a step of 1 or 0."""
    begin = 0
    while begin < len(columns):
        end = begin + 1
        step = int(end == len(columns) or columns[end] != columns[begin])
        while end < len(columns) and columns[end] == columns[end - 1] + step:
            end += 1
        yield columns[begin], end - begin, step
        begin = end
