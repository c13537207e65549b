"""The kernel that serves every step program: its row-wise nodes, between GEMMs that the host runs.

Only the GEMMs' results and the states pass from one stage to the next. Each stage computes what it
stores from those and the leaves. csrc/cuda/kernels/scan/stepwise.cu calls this source.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from lstm_ext.backends.cuda.families import stepwise as built_in
from lstm_ext.backends.cuda.geometry import Geometry
from lstm_ext.backends.cuda.kernel import Kernel
from lstm_ext.backends.cuda.plan import Cost, Generated, Gpu, Plan, Problem, ceil_div
from lstm_ext.scanning.backends.cuda.layout import Columns, Gemm, Kind, Layout, Piece, pieces_of
from lstm_ext.scanning.backends.cuda.terms import (
    COLUMN,
    REDUCTIONS,
    Term,
    Terms,
    block,
    column_of,
    literal,
    name,
    translation_unit,
)
from lstm_ext.scanning.program.ir import GEMMS, Store, reachable

_MOST_THREADS, _MOST_THREADS_OF_A_SHARED_ROW = 512, 128


@dataclass(frozen=True)
class StepwisePlan(Plan):
    persistent = False

    threads: int
    row_blocks: int
    launches: int  # for each step

    @property
    def shared_bytes(self) -> int:
        return 2 * self.threads // 32 * 8

    def kernel(self) -> Kernel:
        problem = self.problem  # the kernel reads the row options at run time
        bare = Problem(problem.backward, problem.dtype, 0, 1, 1, exact=problem.exact)
        macros = bare.macros(False) | self.choices("threads", "row_blocks", "shared_bytes")
        # A value that is computed twice must round alike: amax's gradient looks for equality.
        return self.kernel_in("scan", macros, file="stepwise")._replace(flags=("--fmad=false",))

    def geometry(self, gpu: Gpu) -> Geometry:
        return Geometry(self.threads, self.shared_bytes, self.row_blocks, 1, 1)

    def cost(self, gpu: Gpu) -> Cost:
        """That of an LSTM's launch and GEMM, to set the persistent plans against."""
        plans = built_in.candidates(self.problem._replace(generated=None), gpu)
        return next(plan for plan in plans if plan.family == "cell+cublas").cost(gpu)

    def describe(self) -> str:
        launches = f"{self.launches} launch(es) a step" if self.launches else "one launch a pass"
        return f"{launches}, {self.row_blocks} block(s) of {self.threads} threads for each row"


def plan(layout: Layout, problem: Problem) -> StepwisePlan:
    """Adds the kernel's own slots and the GEMMs of a step to `layout`."""
    writer = _Writer(layout)
    source = writer.source()
    widest = max(writer.widths)
    most = _MOST_THREADS_OF_A_SHARED_ROW if writer.is_unit_wise else _MOST_THREADS
    threads = min(most, 32 * ceil_div(widest, 32))
    row_blocks = ceil_div(widest, threads) if writer.is_unit_wise else 1
    problem = problem._replace(generated=Generated(source))
    return StepwisePlan(problem, "stepwise", threads, row_blocks, len(layout.stages))


class _Assignment(NamedTuple):
    width: int
    statement: str  # with {} for the value
    value: int | None = None  # a term


class _Writer:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.nodes, self.terms = layout, layout.nodes, Terms(layout.nodes)
        self.widths: set[int] = set()  # of the loops over columns
        # Whether each thread reads only the columns of the states that it wrote.
        self.is_unit_wise = True
        *self._starts, self._total = 0, *accumulate(layout.sizes.states)
        self._states = layout.scratch(Kind.BATCH, 2 * self._total, wide=True)
        self._operands: list[Store] = []  # of the GEMMs, where no other store leaves them
        self._stage: list[int] = []  # the first in which each node is known
        waits = {gemm: k for k, stage in enumerate(layout.loop.stages) for gemm in stage.gemms}
        for index, node in enumerate(self.nodes):
            follows = max((self._stage[arg] for arg in node.args), default=0)
            self._stage.append(waits.get(index, follows))
        layout.stages = [[*map(self._gemm, stage.gemms)] for stage in layout.loop.stages[1:]]

    def _gemm(self, index: int) -> Gemm:
        layout, operand = self.layout, self.nodes[index].args[0]
        columns = layout.held.get(operand)
        if columns is None:
            width = self.nodes[operand].width
            columns = Columns(layout.scratch(Kind.BATCH, width), 0, width)
            self._operands += [Store(columns.slot, *p) for p in pieces_of(self.nodes, operand)]
        layout.results[index] = layout.scratch(Kind.BATCH, self.nodes[index].width, wide=True)
        return layout.gemm(index, layout.results[index], columns)

    def source(self) -> str:
        layout, stages = self.layout, len(self.layout.loop.stages)
        run = [
            line for k in range(stages) for line in block(f"if (stage == {k})", self._run_stage(k))
        ]
        # The operands are zeroed for the rows whose steps begin later.
        first = [*self._zeros([*layout.addends, *self._operands]), *self._copy_states(True)]
        members = [
            f"static constexpr int kStages = {stages};",
            *block("static INLINE void read_states(Row& row)", self._loops(first)),
            *block("static INLINE void run(Row& row, int stage)", run),
            *block(
                "static INLINE void zero_token(Row& row)", self._loops(self._zeros(layout.stores))
            ),
            *block(
                "static INLINE void write_states(Row& row)", self._loops(self._copy_states(False))
            ),
        ]
        self.is_unit_wise &= self.widths <= {1, layout.units}
        program = block("struct Program", members, "};")
        return translation_unit("row.cuh", [*self.terms.table_definitions(), *program])

    def _run_stage(self, stage: int) -> list[str]:
        layout = self.layout
        carried = [
            Store(self._states, first + start, piece)
            for first, node in zip(self._starts, layout.loop.carried, strict=True)
            for start, piece in pieces_of(self.nodes, node)
        ]

        def assignments(stores: Sequence[Store], form: str) -> Iterable[_Assignment]:
            for piece in layout.split(s for s in stores if self._stage[s.node] == stage):
                value = self.terms.of(piece.node, piece.offset, piece.width)
                yield _Assignment(piece.width, form.format(*self._place(piece)), value)

        self.is_unit_wise &= all(p.width == layout.units for p in layout.split(carried))
        other_half = f"(~row.t & 1) * {self._total}"
        every = [*layout.stores, *self._operands, *layout.addends, *carried]
        roots = [store.node for store in every if self._stage[store.node] == stage]
        gemms = [index for index, node in enumerate(self.nodes) if node.op in GEMMS]
        reductions = [
            i for i in reachable(self.nodes, roots, gemms) if self.nodes[i].op in REDUCTIONS
        ]
        return [line for node in reductions for line in self._reduction(node)] + self._loops(
            [
                *assignments([*layout.stores, *self._operands], "{0}.store({1}, {{}});"),
                *assignments(layout.addends, "{0}.store({1}, {0}[{1}] + {{}});"),
                *assignments(
                    carried, f"{{0}}.store({other_half} + {{1}}, row.carries_zeros ? 0 : {{{{}}}});"
                ),
            ]
        )

    def _reduction(self, index: int) -> list[str]:
        op, _, (arg,), _ = self.nodes[index]
        width = self.nodes[arg].width
        self.widths.add(width)
        self.is_unit_wise = False
        identity, combine = (0, "add") if op == "sum" else (float("-inf"), "maximum")
        value = self.terms.of(arg, 0, width)
        return block(
            f"const Real r{index} = row.reduce({width}, {literal(identity)}, "
            f"[](Real a, Real b) {{ return Op::{combine}(a, b); }}, [&](int column)",
            [*self.terms.statements([value], self._read), f"return {name(value)};"],
            "});",
        )

    def _zeros(self, stores: Iterable[Store]) -> list[_Assignment]:
        return [
            _Assignment(piece.width, "{}.store({}, 0);".format(*self._place(piece)))
            for piece in self.layout.split(stores)
        ]

    def _copy_states(self, inward: bool) -> Iterable[_Assignment]:
        layout, own = self.layout, self._elements(self._states)
        half = f"row.{'first' if inward else 'last'}_half() * {self._total}"
        for k, (first, width) in enumerate(zip(self._starts, layout.sizes.states, strict=True)):
            given = self._elements(
                layout.operand(Kind.STATE if inward else Kind.LAST_STATE, k, width)
            )
            for start, size in layout.blocks(width):
                ends = (own, f"{half} + {first + start} + column"), (given, f"{start} + column")
                (to, at), (source, source_at) = ends if inward else reversed(ends)
                yield _Assignment(size, f"{to}.store({at}, {source}[{source_at}]);")

    def _loops(self, assignments: Iterable[_Assignment]) -> list[str]:
        """One for each width, with all its loads before its stores."""
        by_width: dict[int, list[_Assignment]] = {}
        for assignment in assignments:
            by_width.setdefault(assignment.width, []).append(assignment)
        self.widths |= by_width.keys()
        lines = []
        for width, group in by_width.items():
            body = self.terms.statements(
                [a.value for a in group if a.value is not None], self._read
            )
            body += [a.statement.format(name(a.value or 0)) for a in group]
            lines += block(f"row.for_columns({width}, [&](int column)", body, "});")
        return lines

    def _place(self, piece: Piece) -> tuple[str, str]:
        return self._elements(piece.slot), f"{piece.start} + column"

    def _elements(self, number: int) -> str:
        return self.layout.slots[number].elements(number)

    def _read(self, term: Term) -> str:
        op, _, _, detail = self.nodes[term.node]
        if op in REDUCTIONS:
            return f"r{term.node}"
        if op != "state":
            return self.layout.read(term.node, column_of(term))
        self.is_unit_wise &= term.args == (COLUMN,) and term.offset % self.layout.units == 0
        at = f"(row.t & 1) * {self._total} + {self._starts[detail]} + {column_of(term)}"
        return f"row.reads_zeros ? Real(0) : {self._elements(self._states)}[{at}]"
