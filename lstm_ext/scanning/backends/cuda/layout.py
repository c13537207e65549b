"""Divides a pass between the host and a generated kernel, and numbers the tensors that they share.

csrc/scan/cuda/schedule.h has the same records.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from lstm_ext.scanning.program.ir import Node, Program, Store
from lstm_ext.scanning.program.passes import SAVED

MOST_SLOTS, MOST_SCALARS = 76, 48  # in a kernel's arguments, for all directions
_MOST_BLOCKS = 8


class Kind(IntEnum):
    STATE, LAST_STATE, ROW, VECTOR, INPUT, OUTPUT = range(6)
    TOKENS, BATCH = 6, 7  # scratch, with a row for each token or for each batch row


class Slot(NamedTuple):
    kind: Kind
    operand: int
    width: int
    wide: bool  # of the arithmetic's dtype, and otherwise of the weights'
    required: bool = False  # an output that a GEMM reads

    @property
    def element(self) -> str:
        return "Real" if self.wide else "Scalar"

    def elements(self, number: int) -> str:
        """The source that gives this slot's columns for a `row`, at the time `row.t`."""
        if self.kind in (Kind.INPUT, Kind.OUTPUT, Kind.TOKENS):
            return f"row.of_token<{self.element}>({number}, row.t)"
        return f"row.of_{'row' if self.kind == Kind.BATCH else 'origin'}<{self.element}>({number})"


class Columns(NamedTuple):
    slot: int
    start: int
    width: int


class Gemm(NamedTuple):
    result: Columns
    operand: Columns
    weight: int
    transposed: bool


class Sum(NamedTuple):
    """A vector's gradient, from a share for each batch row."""

    vector: int
    terms: Columns
    is_scalar: bool  # then the columns are added up too


class Piece(NamedTuple):
    """`width` columns of a slot from `start` on, which take a node's from `offset` on."""

    slot: int
    start: int
    width: int
    node: int
    offset: int


class Layout:
    """What both kinds of kernel have in common. Each adds the slots that it needs besides.

    In `stores` and `addends`, a Store's tensor is a slot.
    """

    def __init__(self, program: Program, backward: bool, saves_wide: bool) -> None:
        loop = program.backward if backward else program.forward
        assert loop is not None
        self.loop, self.nodes, self.backward = loop, loop.nodes, backward
        self.sizes = program.step.sizes
        self._wide = program.dtype != program.weight_dtype
        self._saved = (Kind.INPUT, len(self.sizes.inputs) + 1) if backward else (Kind.OUTPUT, SAVED)
        self._saves_wide = self._wide or (saves_wide and program.dtype.itemsize == 2)

        self.units, self.persistent_weight = self.sizes.states[0], -1
        self.weights = self.sizes.weights
        self.slots: list[Slot] = []
        self.copies: list[tuple[Columns, Columns]] = []
        self.before: list[Gemm] = []
        self.after: list[Gemm] = []
        self.stages: list[list[Gemm]] = []
        self.sums: list[Sum] = []
        self.stores: list[Store] = []  # what the kernel writes for each token
        self.addends: list[Store] = []  # what it adds up over each row's tokens
        self.results: dict[int, int] = {}  # the slots in which it finds the GEMMs' results
        self.held: dict[int, Columns] = {}  # the nodes that GEMMs can read for all tokens

        for node in loop.before:
            self.results[node] = self.scratch(Kind.TOKENS, self.nodes[node].width, wide=True)
            self.before.append(self.gemm(node, self.results[node], self._operand_of(node)))
        self._place_outputs()
        self._place_sums()
        self.weight_gradients = [
            (weight, self._all_tokens(left), self._all_tokens(right))
            for weight, left, right in loop.weight_gradients
        ]

    def operand(self, kind: Kind, index: int, width: int) -> int:
        """The slot of one of the call's tensors."""
        for number, slot in enumerate(self.slots):
            if (slot.kind, slot.operand) == (kind, index):
                return number
        wide = self._saves_wide if (kind, index) == self._saved else self._wide
        self.slots.append(Slot(kind, index, width, wide))
        return len(self.slots) - 1

    def leaf(self, node: int) -> int:
        """The slot of an input, a row, a vector or a GEMM's result."""
        if node in self.results:
            return self.results[node]
        op, width, _, index = self.nodes[node]
        return self.operand(Kind[op.upper()], index, width)

    def read(self, node: int, column: str) -> str:
        """The source that reads a GEMM's result, or any leaf but a state or a constant."""
        op, width, _, detail = self.nodes[node]
        if op in ("scalar", "keep"):
            return f"row.scalar({detail})" if op == "scalar" else f"row.keep({column}, {width})"
        slot = self.leaf(node)
        return f"{self.slots[slot].elements(slot)}[{column}]"

    def blocks(self, width: int) -> list[tuple[int, int]]:
        """Starts and widths. Gates are cut apart, so that one thread has all of a unit's."""
        if width % self.units or width > _MOST_BLOCKS * self.units:
            return [(0, width)]
        return [(start, self.units) for start in range(0, width, self.units)]

    def split(self, stores: Iterable[Store]) -> Iterator[Piece]:
        for slot, start, node in stores:
            for offset, width in self.blocks(self.nodes[node].width):
                yield Piece(slot, start + offset, width, node, offset)

    def scratch(self, kind: Kind, width: int, wide: bool = False) -> int:
        self.slots.append(Slot(kind, 0, width, wide))
        return len(self.slots) - 1

    def gemm(self, node: int, slot: int, operand: Columns) -> Gemm:
        op, width, _, weight = self.nodes[node]
        return Gemm(Columns(slot, 0, width), operand, weight, op == "gemm")

    def obstacle(self, directions: int) -> str | None:
        scalars = max((node.detail + 1 for node in self.nodes if node.op == "scalar"), default=0)
        if len(self.slots) * directions > MOST_SLOTS or scalars > MOST_SCALARS:
            return "the cell has more tensors or numbers than a CUDA kernel takes as arguments"
        return None

    def _place_outputs(self) -> None:
        gemms = []
        for tensor, stores in _by_tensor(self.loop.outputs).items():
            width, first = self._width(stores), stores[0].node
            slot = self.operand(Kind.OUTPUT, tensor, width)
            if first in self.loop.after:
                gemms.append((first, slot))
            elif tensor > SAVED and not self.backward:  # a layer's copy of its input
                self.copies.append((Columns(slot, 0, width), self._all_tokens(first)))
            else:
                self.stores += [store._replace(tensor=slot) for store in stores]
        self.after += [self.gemm(node, slot, self._operand_of(node)) for node, slot in gemms]

    def _place_sums(self) -> None:
        vectors = _by_tensor(self.loop.sums)
        if not vectors:
            return
        # Two biases of one sum have the same terms, and share their columns.
        terms = {vector: self._terms_of(stores) for vector, stores in vectors.items()}
        widths = {nodes: sum(self.nodes[n].width for n in nodes) for nodes in terms.values()}
        slot, start = self.scratch(Kind.BATCH, sum(widths.values()), wide=True), 0
        columns = {}
        for nodes, width in widths.items():
            columns[nodes] = Columns(slot, start, width)
            for node in nodes:
                self.addends.append(Store(slot, start, node))
                start += self.nodes[node].width
        self.sums = [
            Sum(v, columns[nodes], self.sizes.vectors[v] == 1) for v, nodes in terms.items()
        ]

    def _terms_of(self, stores: Sequence[Store]) -> tuple[int, ...]:
        """The nodes to add up. For a learned scalar, sums along the row are left to the host."""
        if self._width(stores) > 1:
            return tuple(store.node for store in stores)
        terms, wanted = list[int](), [stores[0].node]
        while wanted:
            op, _, args, _ = self.nodes[node := wanted.pop()]
            if op == "add" and len(terms) + len(wanted) < _MOST_BLOCKS:
                wanted += args
            else:
                terms.append(args[0] if op == "sum" else node)
        return tuple(terms)

    def _width(self, stores: Sequence[Store]) -> int:
        return max(store.start + self.nodes[store.node].width for store in stores)

    def _operand_of(self, gemm: int) -> Columns:
        return self._all_tokens(self.nodes[gemm].args[0])

    def _all_tokens(self, index: int) -> Columns:
        """Where a GEMM outside the loop finds a node."""
        node = self.nodes[index]
        whole, start = (node.args[0], node.detail) if node.op == "slice" else (index, 0)
        if self.nodes[whole].op == "input":
            return Columns(self.leaf(whole), start, node.width)
        if index not in self.held:
            self.held[index] = self._in_outputs(index) or self._in_scratch(index)
        return self.held[index]

    def _in_outputs(self, index: int) -> Columns | None:
        """The gradient of a GEMM's result is often an input's too, and so is stored anyway."""
        pieces = pieces_of(self.nodes, index)
        for slot, start, node in self.stores:
            if node != pieces[0][1] or self.slots[slot].wide:
                continue
            if all(Store(slot, start + offset, piece) in self.stores for offset, piece in pieces):
                self.slots[slot] = self.slots[slot]._replace(required=True)
                return Columns(slot, start, self.nodes[index].width)
        return None

    def _in_scratch(self, index: int) -> Columns:
        width = self.nodes[index].width
        slot = self.scratch(Kind.TOKENS, width)
        if index in self.loop.after:
            self.after.append(self.gemm(index, slot, self._operand_of(index)))
        else:
            self.stores += [Store(slot, *piece) for piece in pieces_of(self.nodes, index)]
        return Columns(slot, 0, width)


def pieces_of(nodes: Sequence[Node], index: int) -> list[tuple[int, int]]:
    """The nodes that lie side by side in this one, each after its first column."""
    pieces, start = [], 0
    for piece in nodes[index].args if nodes[index].op == "concat" else [index]:
        pieces.append((start, piece))
        start += nodes[piece].width
    return pieces


def _by_tensor(stores: Sequence[Store]) -> dict[int, list[Store]]:
    found: dict[int, list[Store]] = {}
    for store in stores:
        found.setdefault(store.tensor, []).append(store)
    return found
