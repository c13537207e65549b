"""One column of a node as scalar C++ statements, in which slices and gathers are only indices."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from lstm_ext.scanning.backends.cuda.layout import pieces_of
from lstm_ext.scanning.program.ir import GEMMS, LEAVES, Node

REDUCTIONS = frozenset({"sum", "amax"})
COLUMN = 0  # the term that is the thread's column


class Index(NamedTuple):
    """The column `offset` past the term `base`, which is below `extent`. No base counts as 0."""

    base: int | None
    offset: int
    extent: int


class Term(NamedTuple):
    """A formula of earlier terms, or else a column of a node that is read and not computed."""

    formula: str
    args: tuple[int, ...] = ()
    node: int = -1
    offset: int = 0


class Terms:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes, self.terms = nodes, [Term("column")]
        self.tables: dict[tuple[int, ...], str] = {}  # the gathers', with their names
        self._numbers: dict[Term, int] = {}
        self._found: dict[tuple[int, Index], int] = {}

    def __getitem__(self, term: int) -> Term:
        return self.terms[term]

    def of(self, node: int, offset: int, extent: int) -> int:
        """The node's column `offset` past the thread's, which is below `extent`."""
        root = node, self._within(node, Index(COLUMN, offset, extent))
        wanted = [root]  # a stack, since a long cell would exceed Python's depth of recursion
        while wanted:
            args = self._arguments(*wanted[-1])
            if missing := [arg for arg in args if arg not in self._found]:
                wanted += missing
            else:
                key = wanted.pop()
                self._found[key] = self._term(*key, [self._found[arg] for arg in args])
        return self._found[root]

    def reachable(self, roots: Iterable[int], stop: Collection[int] = ()) -> list[int]:
        found = set(roots)
        for term in range(max(found, default=-1), -1, -1):
            if term in found and term not in stop:
                found.update(self.terms[term].args)
        return sorted(found)

    def statements(
        self, roots: Iterable[int], read: Callable[[Term], str], given: Mapping[int, str] = {}
    ) -> list[str]:
        """Defines `vN` for each root N. `read` gives the source of a term that has a node."""
        lines = []
        for number in self.reachable(roots, given):
            term = self.terms[number]
            text = given.get(number) or (
                read(term) if term.node >= 0 else term.formula.format(*map(name, term.args))
            )
            lines.append(f"const auto {name(number)} = {text};")
        return lines

    def table_definitions(self) -> list[str]:
        return [
            f"const int {table_name}[] = {{{', '.join(map(str, table))}}};"
            for table, table_name in self.tables.items()
        ]

    def _add(self, formula: str, args: Iterable[int] = (), node: int = -1, offset: int = 0) -> int:
        term = Term(formula, tuple(args), node, offset)
        number = self._numbers.setdefault(term, len(self.terms))
        if number == len(self.terms):
            self.terms.append(term)
        return number

    def _within(self, node: int, index: Index) -> Index:
        if self.nodes[node].width == 1:
            return Index(None, 0, 1)
        return Index(None, index.offset, 1) if index.extent == 1 else index

    def _clamped(self, base: int, offset: int, node: int) -> tuple[int, Index]:
        """For a column that is read even where it is not chosen."""
        width = self.nodes[node].width
        clamped = self._add(f"int(max(0, min({{0}} + {offset}, {width - 1})))", [base])
        return node, self._within(node, Index(clamped, 0, width))

    def _lookup(self, table: tuple[int, ...], index: Index) -> int:
        assert index.base is not None
        table_name = self.tables.setdefault(table, f"kTable{len(self.tables)}")
        return self._add(f"{table_name}[{{0}} + {index.offset}]", [index.base])

    def _pieces(self, node: int, index: Index) -> list[tuple[int, int]]:
        """Those pieces of a concat that the index can fall in."""
        return [
            (start, piece)
            for start, piece in pieces_of(self.nodes, node)
            if start - index.extent < index.offset < start + self.nodes[piece].width
        ]

    def _arguments(self, node: int, index: Index) -> list[tuple[int, Index]]:
        op, _, args, detail = self.nodes[node]

        def shifted(arg: int, columns: int) -> tuple[int, Index]:
            return arg, self._within(arg, index._replace(offset=index.offset + columns))

        if op in LEAVES | GEMMS | REDUCTIONS:
            return []
        if op == "gather" and index.base is None:
            column = detail[index.offset]
            return [shifted(args[0], column - index.offset)] if column >= 0 else []
        if op == "gather":
            return [self._clamped(self._lookup(detail, index), 0, args[0])]
        if op == "concat":
            pieces = self._pieces(node, index)
            if len(pieces) == 1 or index.base is None:
                return [shifted(piece, -start) for start, piece in pieces]
            return [self._clamped(index.base, index.offset - s, piece) for s, piece in pieces]
        return [shifted(arg, detail if op == "slice" else 0) for arg in args]

    def _term(self, node: int, index: Index, args: list[int]) -> int:
        op, _, _, detail = self.nodes[node]
        if op == "constant" or (op == "gather" and not args):
            return self._add(literal(detail if op == "constant" else 0))
        if not args:
            return self._add("", [] if index.base is None else [index.base], node, index.offset)
        if op == "gather" and index.base is not None:
            return self._add("{0} < 0 ? Real(0) : {1}", [self._lookup(detail, index), *args])
        if op in ("slice", "broadcast", "gather", "concat"):
            chosen = args[0]
            starts = [start for start, _ in self._pieces(node, index)] if op == "concat" else []
            for start, arg in zip(starts[1:], args[1:], strict=True):
                formula = f"{{0}} + {index.offset} < {start} ? {{1}} : {{2}}"
                chosen = self._add(formula, [index.base or COLUMN, chosen, arg])
            return chosen
        return self._add(f"Op::{op}({', '.join(f'{{{i}}}' for i in range(len(args)))})", args)


def name(term: int) -> str:
    return f"v{term}"


def column_of(term: Term) -> str:
    return f"{name(term.args[0])} + {term.offset}" if term.args else str(term.offset)


def literal(number: float) -> str:
    if math.isfinite(number):
        return f"Real({float(number)!r})"
    bits = 0x7FC00000 if math.isnan(number) else 0x7F800000 | (number < 0) << 31
    return f"Real(float_of({bits:#x}u))"


def block(opening: str, lines: Iterable[str], closing: str = "}") -> list[str]:
    return [opening + " {", *("  " + line for line in lines), closing]


def translation_unit(header: str, lines: Iterable[str]) -> str:
    body = "\n".join(lines)
    return f'#include "cuda/kernels/scan/{header}"\nnamespace lstm::cuda {{\n{body}\n}}\n'
