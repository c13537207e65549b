"""A step program as the cell of the persistent kernels, if each unit reads only its own columns.

The source defines `Unit` for csrc/cuda/kernels/scan/units.cuh. Its functions take arrays of values,
each with a number for every cell `v` of a thread:

    parameters   vectors, rows and scalars, which are the same at every step
    loaded       a step's inputs, from the runs in Loads
    staged       all that follows from those two, which `prepare` computes off the critical path
    stored       what goes to the runs in Stores
    kept         what backward carries from before its GEMM to after it
    Direct       runs that the consumers access themselves: forward, the inputs of the GEMM's
                 operand; backward, the outputs that follow from the GEMM's result
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntFlag
from itertools import accumulate
from math import gcd
from typing import NamedTuple

from lstm_ext.backends.cuda.families import persistent
from lstm_ext.backends.cuda.plan import Generated, Gpu, Plan, Problem
from lstm_ext.scanning.backends.cuda.layout import Kind, Layout, pieces_of
from lstm_ext.scanning.backends.cuda.terms import (
    COLUMN,
    REDUCTIONS,
    Terms,
    block,
    name,
    translation_unit,
)
from lstm_ext.scanning.program.bounds import bounds
from lstm_ext.scanning.program.ir import Step, Store

_MOST_BLOCKS = 4


class NotPersistentError(Exception):
    """Its message says why the persistent kernels cannot take a cell."""


class _Needs(IntFlag):
    """What a term waits for."""

    LOADS, STATES, GEMM = 1, 2, 4


class _Place(NamedTuple):
    """A block of a token, with a column for each unit or one for the whole row."""

    slot: int
    start: int
    per_unit: bool


def plans(layout: Layout, step: Step, problem: Problem, gpu: Gpu) -> list[Plan]:
    """Adds the kernel's slots to `layout`. There is at least one plan, or else an error."""
    if reason := persistent.obstacle(problem, gpu):
        raise NotPersistentError(reason)
    writer = _Writer(layout)
    cell = writer.cell()
    if not layout.backward:
        sizes = bounds(step)  # of the step's nodes, which are numbered apart from the pass's
        weight = layout.persistent_weight
        (gemm,) = [node for node in step.nodes if (node.op, node.detail) == ("gemm", weight)]
        cell = cell._replace(is_bounded=sizes[gemm.args[0]] <= 1)
    units = layout.units
    found = [
        plan
        for plan in persistent.candidates(
            problem._replace(hidden=units, output=units, generated=cell), gpu
        )
        if writer.alignment % gcd(units, max(plan.width, plan.producer_width)) == 0
    ]
    if not found:
        raise NotPersistentError("the weight does not fit on this GPU's chip")
    return [*found]


class _Writer:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.nodes, self.terms = layout, layout.nodes, Terms(layout.nodes)
        gemms = [gemm for stage in layout.loop.stages for gemm in stage.gemms]
        if len(gemms) != 1:
            raise NotPersistentError(f"a step has {len(gemms)} GEMMs on the state")
        self._gemm, (_, _, (operand,), weight) = gemms[0], self.nodes[gemms[0]]
        outputs, units = layout.weights[weight]
        layout.units, layout.persistent_weight = units, weight
        self._blocks = outputs // units
        if outputs % units or self._blocks > _MOST_BLOCKS:
            raise NotPersistentError("the weight is not up to four square blocks")
        self.alignment = 4  # in elements, of every block that is loaded or stored

        self._operand = self._units_of(operand)
        self._next = [term for node in layout.loop.carried for term in self._units_of(node)]
        if len(self._next) != sum(len(layout.blocks(width)) for width in layout.sizes.states):
            raise NotPersistentError("a state has too many blocks")
        self._stored = self._by_place(layout.stores)
        self._addends = self._by_place(layout.addends)
        if not all(place.per_unit for place in self._addends):
            raise NotPersistentError("a gradient is summed along a row")

        self._first_block = [0, *accumulate(width // units for width in layout.sizes.states)]
        self._needs: dict[int, _Needs] = {}
        self._given: dict[int, str] = {}  # parameters, states and the GEMM's result
        self._parameters: list[str] = []
        self._loads: dict[int, _Place] = {}
        roots = [*self._operand, *self._next, *self._stored.values(), *self._addends.values()]
        for number in self.terms.reachable(roots):
            self._needs[number] = self._classify(number)

    def _units_of(self, node: int) -> list[int]:
        """A term for each block."""
        stores = [Store(0, *piece) for piece in pieces_of(self.nodes, node)]
        found = self._by_place(stores)
        if not all(place.per_unit for place in found):
            raise NotPersistentError("its states are not blocks of one width")
        return [*found.values()]

    def _by_place(self, stores: Iterable[Store]) -> dict[_Place, int]:
        found = {}
        for slot, start, width, node, offset in sorted(self.layout.split(stores)):
            if width not in (1, self.layout.units):
                raise NotPersistentError("its values are not blocks of one width")
            found[_Place(slot, start, width > 1)] = self.terms.of(node, offset, width)
        return found

    def _classify(self, number: int) -> _Needs:
        term, units = self.terms[number], self.layout.units
        if term.node < 0:
            if COLUMN in term.args:
                raise NotPersistentError("a unit reads the values of others")
            return _Needs(
                sum({flag for arg in term.args for flag in _Needs if flag & self._needs[arg]})
            )
        op, _, _, detail = self.nodes[term.node]
        if op in REDUCTIONS:
            raise NotPersistentError("it reduces along a row")
        if op == "state" or term.node == self._gemm:
            if not term.args or term.offset % units:
                raise NotPersistentError("a unit reads the values of others")
            is_state = op == "state"
            index = term.offset // units + (self._first_block[detail] if is_state else 0)
            self._given[number] = f"{'states' if is_state else 'gemm'}[{index}][v]"
            return _Needs.STATES if is_state else _Needs.GEMM
        if op in ("input", "gemm", "gemm_backward"):
            self._loads[number] = _Place(self.layout.leaf(term.node), term.offset, bool(term.args))
            return _Needs.LOADS
        self._given[number] = f"parameters[{len(self._parameters)}][v]"
        column = f"{term.offset}{' + column' * bool(term.args)}"
        self._parameters.append(self.layout.read(term.node, column))
        return _Needs(0)

    def _frontier(self, roots: Sequence[int], late: _Needs) -> list[int]:
        """The changing values that these terms take from a function that runs without `late`."""
        early = {number for number, needs in self._needs.items() if not needs & late}
        return [n for n in self.terms.reachable(roots, early) if n in early and self._needs[n]]

    def _loads_of(self, roots: Sequence[int]) -> list[int]:
        return sorted(
            (n for n in self.terms.reachable(roots) if n in self._loads),
            key=self._loads.__getitem__,
        )

    def cell(self) -> Generated:
        layout, stored, addends = self.layout, self._stored, [*self._addends.values()]
        members: list[str] = []
        if layout.backward:
            direct = {p: term for p, term in stored.items() if self._needs[term] & _Needs.GEMM}
            stored = {place: term for place, term in stored.items() if place not in direct}
            late = {k: term for k, term in enumerate(addends) if self._needs[term] & _Needs.GEMM}
            early = {k: term for k, term in enumerate(addends) if k not in late}
            after = {"next": self._next, "stored": [*direct.values()]}
            kept = self._frontier([*self._next, *direct.values(), *late.values()], _Needs.GEMM)
            members += self._function("carry", {"kept": kept, "gemm": []}, after, late)
            results = {"dz": self._operand, "stored": [*stored.values()], "kept": kept}
            taken, direct_places = ["states"], [*direct]
        else:
            ahead, kept, early = self._loads_of(self._operand), [], None
            members += self._function(
                "operand", {"loaded": ahead, "states": []}, {"operand": self._operand}
            )
            results = {"next": self._next, "stored": [*stored.values()]}
            taken, direct_places = ["states", "gemm"], [self._loads[term] for term in ahead]
        roots = [term for terms in results.values() for term in terms] + [*(early or {}).values()]
        staged = self._frontier(roots, _Needs.STATES | _Needs.GEMM)
        loaded = self._loads_of(staged)
        members += self._function("prepare", {"loaded": loaded}, {"staged": staged})
        given = {"staged": staged} | {array: list[int]() for array in taken}
        members += self._function("update", given, results, early)

        places = {"Loads": [self._loads[term] for term in loaded], "Stores": [*stored]}
        runs = {
            title: [*self._runs(p)] for title, p in (places | {"Direct": direct_places}).items()
        }
        counts = {
            "Parameters": len(self._parameters),
            "States": len(self._next),
            "Loaded": len(loaded),
            "Staged": len(staged),
            "Stored": len(stored),
            "Direct": len(direct_places),
            "Kept": len(kept),
            "Sums": len(addends),
        }
        members = [
            *(f"static constexpr int k{title} = {count};" for title, count in counts.items()),
            *(f"using {title} = Runs<{', '.join(each)}>;" for title, each in runs.items()),
            *self._accessors(),
            *members,
        ]
        return Generated(
            translation_unit("streams.cuh", block("struct Unit", members, "};")),
            self._blocks,
            staged=len(staged),
            stored=len(stored),
            consumer_values=sum(counts.values()) - len(loaded) - len(stored),
            io_values=2 * len(loaded) + len(self._parameters),
            streams=sum(map(len, runs.values())),
        )

    def _function(
        self,
        title: str,
        taken: Mapping[str, Sequence[int]],
        results: Mapping[str, Sequence[int]],
        addends: Mapping[int, int] | None = None,
    ) -> list[str]:
        """`taken` and `results` have the terms in each array. _given has the states' and GEMM's."""
        given = self._given | {
            term: f"{array}[{k}][v]"
            for array, terms in taken.items()
            for k, term in enumerate(terms)
        }
        assigned = [
            (f"{array}[{k}][v] =", term)
            for array, terms in results.items()
            for k, term in enumerate(terms)
        ]
        assigned += [(f"sums[{k}][v] +=", term) for k, term in (addends or {}).items()]
        body = self.terms.statements([term for _, term in assigned], repr, given)
        body += [f"{target} {name(term)};" for target, term in assigned]
        arguments = [f"const V* {array}" for array in ["parameters", *taken]]
        arguments += [f"V* {array}" for array in [*results, *["sums"] * (addends is not None)]]
        return _template(title, arguments, body)

    def _accessors(self) -> list[str]:
        layout, of_row = self.layout, ["const RowOperands& row", "int column"]

        def states(kind: Kind) -> Iterator[tuple[str, int]]:
            for k, width in enumerate(layout.sizes.states):
                slot = layout.operand(kind, k, width)
                yield from ((layout.slots[slot].elements(slot), s) for s, _ in layout.blocks(width))

        def stores(array: str, places: Iterable[tuple[str, int]]) -> list[str]:
            return [
                f"{to}.store({at} + column, {array}[{k}][v]);" for k, (to, at) in enumerate(places)
            ]

        first = [f"{source}[{at} + column]" for source, at in states(Kind.STATE)]
        sums = [(layout.slots[slot].elements(slot), start) for slot, start, _ in self._addends]
        lines = []
        for array, values in {"parameters": self._parameters, "states": first}.items():
            body = [f"{array}[{k}][v] = {value};" for k, value in enumerate(values)]
            lines += _template(f"read_{array}", [*of_row, f"V* {array}"], body)
        for array, places in {"states": [*states(Kind.LAST_STATE)], "sums": sums}.items():
            lines += _template(
                f"write_{array}", [*of_row, f"const V* {array}"], stores(array, places)
            )
        return lines

    def _runs(self, places: Sequence[_Place]) -> Iterator[str]:
        """Neighbouring blocks share a pointer."""
        runs: list[list[_Place]] = []
        for place in places:
            size = self.layout.units if place.per_unit else 1
            if not runs or runs[-1][-1] != place._replace(start=place.start - size):
                runs.append([])
            runs[-1].append(place)
        for (number, start, per_unit), *rest in runs:
            slot = self.layout.slots[number]
            if per_unit:
                self.alignment = gcd(self.alignment, start, slot.width)
            fields = slot.element, number, start, 1 + len(rest), str(per_unit).lower()
            yield f"Run<{', '.join(map(str, fields))}>"


def _template(title: str, arguments: Iterable[str], body: Iterable[str]) -> list[str]:
    opening = f"template <class V> static INLINE void {title}(int v, {', '.join(arguments)})"
    return block(opening, body)
