"""Writes a pass as the instructions of csrc/scan/cpu/code.h."""

from collections import Counter, defaultdict
from enum import IntEnum
from typing import NamedTuple

from lstm_ext import _native
from lstm_ext.scanning.program.ir import GEMMS, VIEWS, Pass, Sizes, Store

OPCODES = {name: opcode for opcode, name in enumerate(_native.scan_opcodes())}
TILE, SUMS, SHARED, FIRST_STATE = range(4)
Scope = IntEnum("Scope", "TILE SUMS SHARED SLOT TOKEN", start=0)
_BINDINGS = "vector", "scalar", "constant", "row", "keep", "vector_gradient"
_ALIGNMENT = 16  # columns: a whole number of vectors in every instruction set


class Place(NamedTuple):
    area: int = TILE  # negative for a register, until it has columns of the tile
    column: int = 0
    broadcast: bool = False


class Instruction(NamedTuple):
    opcode: int
    width: int
    operand: int = 0
    start: int = 0
    to: Place = Place()
    a: Place = Place()
    b: Place = Place()
    c: Place = Place()


class Code:
    """Its public attributes are those of the native struct."""

    def __init__(self, loop: Pass, sizes: Sizes, backward: bool) -> None:
        self.backward, self.states, self.weights = backward, len(loop.carried), sizes.weights
        self.areas = [[Scope.TILE, 0], [Scope.SUMS, 0], [Scope.SHARED, 0]]
        self.areas += [[Scope.SLOT, loop.nodes[index].width] for index in loop.carried]
        self.bindings: list[tuple[int, int, int, int, Place, float]] = []
        self.tables: list[tuple[int, ...]] = []
        self.loads: list[Instruction] = []

        self._loop, self._nodes = loop, loop.nodes
        self._stage_of = {i: k for k, s in enumerate(loop.stages) for i in (*s.gemms, *s.nodes)}
        self._last = len(loop.stages) - 1
        self._places: dict[int, Place] = {}  # of nodes that have columns of their own
        self._matrices: dict[int, int] = {}  # the areas that GEMMs read and write
        self._copies: list[int] = []  # nodes that must be copied to their matrix
        self._place_gemms()
        self._place_the_rest()

        self.before = [self._gemm(index) for index in loop.before]
        self.stages = [
            ([self._gemm(index) for index in stage.gemms], self._stage(k))
            for k, stage in enumerate(loop.stages)
        ]
        self.after = [self._gemm(index) for index in loop.after]
        written = {store.node: store.tensor for store in loop.outputs}
        self.stores = [
            Instruction(
                OPCODES["store"], loop.nodes[index].width, written[index], a=self._places[index]
            )
            for index in loop.after
        ]
        self.weight_gradients = [
            (weight, self._matrices[left], self._matrices[right])
            for weight, left, right in loop.weight_gradients
        ]

    def _area(self, scope: Scope, width: int) -> int:
        self.areas.append([scope, width])
        return len(self.areas) - 1

    def _columns(self, area: int, width: int) -> Place:
        column = self.areas[area][1]
        self.areas[area][1] += _padded(width)
        return Place(area, column)

    def _source(self, index: int) -> int:
        node = self._nodes[index]
        return self._source(node.args[0]) if node.op in VIEWS else index

    def _stage_with(self, index: int) -> int:
        """Where a node is first at hand. Leaves and the results of `before` always are."""
        return self._stage_of.get(self._source(index), self._last)

    def _place_gemms(self) -> None:
        loop, nodes = self._loop, self._nodes
        by_chunk = [nodes[index].args[0] for index in (*loop.before, *loop.after)]
        by_chunk += [index for product in loop.weight_gradients for index in product[1:]]
        by_step = [nodes[index].args[0] for stage in loop.stages for index in stage.gemms]
        for index, node in enumerate(nodes):
            if node.op == "state":
                self._places[index] = Place(FIRST_STATE + node.detail)
            elif node.op in GEMMS:
                scope = Scope.SLOT if index in self._stage_of else Scope.TOKEN
                self._places[index] = Place(self._area(scope, node.width))
        for index in dict.fromkeys(by_chunk + by_step):
            node, is_input = nodes[index], self._is_input(index)
            scope = Scope.TOKEN if index in by_chunk or is_input else Scope.SLOT
            if index in self._places and self.areas[self._places[index].area][0] >= scope:
                self._matrices[index] = self._places[index].area
                continue
            self._matrices[index] = self._area(scope, node.width)
            if is_input:
                self.loads.append(self._load(index, Place(self._matrices[index])))
            if is_input or self._is_unplaced(index):
                self._places[index] = Place(self._matrices[index])
            else:
                self._copies.append(index)
        # The stage that must have made each copy.
        self._deadlines = {
            nodes[index].args[0]: k - 1
            for k, stage in reversed(list(enumerate(loop.stages)))
            for index in stage.gemms
        }

    def _place_the_rest(self) -> None:
        loop, nodes = self._loop, self._nodes
        readers: dict[int, set[int]] = defaultdict(set)  # the stages that read each node
        self._uses = Counter(arg for node in nodes for arg in node.args)
        self._uses.update([*loop.carried, *self._matrices])
        self._uses.update(store.node for store in (*loop.outputs, *loop.sums))
        for k, stage in enumerate(loop.stages):
            for index in stage.nodes:
                for arg in nodes[index].args:
                    readers[self._source(arg)].add(k)
        for index in loop.carried:
            readers[self._source(index)].add(self._last)

        slots = self._area(Scope.SLOT, 0)
        for index, (op, width, _, detail) in enumerate(nodes):
            if op in _BINDINGS:
                place = self._columns(slots if op in ("row", "keep") else SHARED, width)
                operand, constant = (0, detail) if op == "constant" else (detail or 0, 0.0)
                self.bindings.append((_BINDINGS.index(op), operand, 0, width, place, constant))
                self._places[index] = place
            elif readers[index] - {self._stage_of.get(index)} and self._is_unplaced(index):
                self._places[index] = self._columns(slots, width)
        # The parts of a concatenation are computed in place, if they write nothing past their end.
        for index, node in enumerate(nodes):
            if node.op == "concat" and index in self._places:
                area, column, _ = self._places[index]
                for arg in node.args:
                    if self._is_unplaced(arg) and nodes[arg].width % _ALIGNMENT == 0:
                        self._places[arg] = Place(area, column)
                    column += nodes[arg].width

    def _is_unplaced(self, index: int) -> bool:
        return index in self._stage_of and index not in self._places

    def _is_input(self, index: int) -> bool:
        node = self._nodes[index]
        return (self._nodes[node.args[0]] if node.op == "slice" else node).op == "input"

    def _load(self, index: int, to: Place) -> Instruction:
        node = self._nodes[index]
        start = node.detail if node.op == "slice" else 0
        operand = self._nodes[self._source(index)].detail
        return Instruction(OPCODES["load"], node.width, operand, start, to)

    def _gemm(self, index: int) -> tuple[int, int, int]:
        node = self._nodes[index]
        return node.detail, self._matrices[node.args[0]], self._places[index].area

    def _stage(self, k: int) -> list[Instruction]:
        self._instructions: list[Instruction] = []
        self._registers: list[int] = []  # their widths
        self._local = dict(self._places)
        loop = self._loop
        outputs = [s for s in loop.outputs if s.node not in loop.after]
        stores = [(s, False) for s in outputs] + [(s, True) for s in loop.sums]
        waiting: dict[int, list[tuple[Store, bool]]] = defaultdict(list)
        for store, is_sum in stores:
            if self._stage_with(store.node) == k:
                waiting[self._source(store.node)].append((store, is_sum))

        absorbed = self._absorbed(loop.stages[k].nodes)
        for index in loop.stages[k].nodes:
            if index not in absorbed.values():
                self._compute(index, absorbed.get(index))
            for store, is_sum in waiting.pop(index, ()):
                self._store(store, is_sum)
        for store, is_sum in (item for items in waiting.values() for item in items):
            self._store(store, is_sum)
        for index in self._copies:
            if min(self._stage_with(index), self._deadlines.get(index, self._last)) == k:
                self._emit("copy", self._nodes[index].width, Place(self._matrices[index]), index)
        if k == self._last:
            self._carry()
        return self._with_columns()

    def _absorbed(self, stage: tuple[int, ...]) -> dict[int, int]:
        """Maps additions to a product or sum that only they read, and that they can compute."""
        found: dict[int, int] = {}
        for index in stage:
            node = self._nodes[index]
            for arg in node.args if node.op == "add" else ():
                inner = self._nodes[arg]
                fits = inner.op in ("mul", "add") and inner.width == node.width
                if fits and self._uses[arg] == 1 and arg in stage and arg not in found:
                    found[index] = arg
        return found

    def _register(self, width: int) -> Place:
        self._registers.append(width)
        return Place(-len(self._registers))

    def _place(self, index: int) -> Place:
        node = self._nodes[index]
        if index in self._local:
            return self._local[index]
        if node.op == "broadcast":
            return self._place(node.args[0])._replace(broadcast=True)
        if node.op == "slice" and (node.args[0] in self._local or not self._is_input(index)):
            whole = self._place(node.args[0])
            return whole._replace(column=whole.column + node.detail)
        self._local[index] = self._register(node.width)
        self._instructions.append(self._load(index, self._local[index]))
        return self._local[index]

    def _dense(self, index: int) -> Place:
        """For instructions that cannot broadcast."""
        if self._nodes[index].op != "broadcast":
            return self._place(index)
        place = self._register(self._nodes[index].width)
        self._emit("copy", self._nodes[index].width, place, index)
        return place

    def _emit(self, op: str, width: int, to: Place, *args: int) -> None:
        places = [self._place(arg) for arg in args]
        places = [
            place._replace(broadcast=True) if self._nodes[arg].width < width else place
            for arg, place in zip(args, places, strict=True)
        ]
        self._instructions.append(Instruction(OPCODES[op], width, 0, 0, to, *places))

    def _compute(self, index: int, inner: int | None) -> None:
        op, width, args, detail = self._nodes[index]
        to = self._local.get(index) or self._register(width)
        if inner is not None:
            op = "fma" if self._nodes[inner].op == "mul" else "add3"
            args = *self._nodes[inner].args, args[args[0] == inner]
        if op == "concat":
            part = to
            for arg in args:
                if self._local.get(arg) != part:
                    self._emit("copy", self._nodes[arg].width, part, arg)
                part = part._replace(column=part.column + self._nodes[arg].width)
        elif op in ("sum", "amax", "gather"):
            width = width if op == "gather" else self._nodes[args[0]].width
            source = self._dense(args[0])
            self._instructions.append(
                Instruction(OPCODES[op], width, len(self.tables), 0, to, source)
            )
            self.tables += [detail] * (op == "gather")
        else:
            self._emit(op, width, to, *args)
        self._local[index] = to

    def _store(self, store: Store, is_sum: bool) -> None:
        width, source = self._nodes[store.node].width, self._dense(store.node)
        to = self._columns(SUMS, width) if is_sum else Place()
        if is_sum:
            kind = _BINDINGS.index("vector_gradient")
            self.bindings.append((kind, store.tensor, store.start, width, to, 0.0))
        opcode = OPCODES["accumulate" if is_sum else "store"]
        self._instructions.append(Instruction(opcode, width, store.tensor, store.start, to, source))

    def _carry(self) -> None:
        for index in self._loop.carried:  # a state that becomes another is read before any changes
            if self._nodes[self._source(index)].op == "state":
                register = self._register(self._nodes[index].width)
                self._emit("copy", self._nodes[index].width, register, index)
                self._local[index] = register
        for state, index in enumerate(self._loop.carried):
            self._emit("copy", self._nodes[index].width, Place(FIRST_STATE + state), index)

    def _with_columns(self) -> list[Instruction]:
        """Gives each register columns of the tile, which it takes over from dead ones."""
        last_use = {p.area: at for at, i in enumerate(self._instructions) for p in i[4:]}
        columns: dict[int, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        end, placed = 0, []
        for at, instruction in enumerate(self._instructions):
            widths = {
                p.area: _padded(self._registers[~p.area]) for p in instruction[4:] if p.area < 0
            }
            for area, width in widths.items():
                if area not in columns:
                    columns[area] = free[width].pop() if free[width] else end
                    end = max(end, columns[area] + width)
            places = [
                p if p.area >= 0 else Place(TILE, columns[p.area] + p.column, p.broadcast)
                for p in instruction[4:]
            ]
            placed.append(Instruction(*instruction[:4], *places))
            for area, width in widths.items():
                if last_use[area] == at:
                    free[width].append(columns[area])
        self.areas[TILE][1] = max(self.areas[TILE][1], end)
        return placed


def _padded(width: int) -> int:
    return -(-width // _ALIGNMENT) * _ALIGNMENT
