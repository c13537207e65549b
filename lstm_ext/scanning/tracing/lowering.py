"""Turns a trace into a step program, and says where its operands come from.

Everything that depends on the state is lowered. What depends only on the input is lowered too if
it is simple, which saves a pass over memory, and is otherwise left to torch (hoisting.py).
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from lstm_ext.scanning.program import simplify
from lstm_ext.scanning.program.ir import Sizes, Step
from lstm_ext.scanning.tracing import elementwise, rowwise
from lstm_ext.scanning.tracing.elements import Elements, Names, Operand
from lstm_ext.scanning.tracing.site import Site, Weight
from lstm_ext.scanning.tracing.trace import (
    INDEXING,
    INVARIANT,
    STATE,
    Entry,
    Literal,
    Ref,
    Slot,
    Trace,
    Unfusable,
    bound,
    name_of,
    refs_of,
)

RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias", "clone", "alias", "_to_copy"})
_MOVES = RESHAPES | {
    *("t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "diagonal", "unfold"),
    *("slice", "select", "unbind", "split", "split_with_sizes"),
    *("unsafe_split", "unsafe_split_with_sizes", "index", "index_select", "gather"),
    *("cat", "stack", "flip", "roll", "repeat", "constant_pad_nd"),
    *("slice_scatter", "select_scatter", "copy", "overlay"),
}
_GEMMS = frozenset({"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"})
_MOST_NODES = 20_000


class Lowered(NamedTuple):
    step: Step
    inputs: tuple[Operand, ...]
    rows: tuple[Operand, ...]
    vectors: tuple[Operand, ...]
    weights: tuple[tuple[Weight, ...], ...]  # each is its parts, one above the other
    dtype: torch.dtype
    weight_dtype: torch.dtype


def lower(trace: Trace) -> Lowered:
    """Raises Unfusable."""
    try:
        return _Lowering(trace, True).finish()
    except Unfusable:  # a tensor of the input may have had its rows elsewhere than on axis 0
        return _Lowering(trace, False).finish()


class _Lowering:
    def __init__(self, trace: Trace, lowers_inputs: bool) -> None:
        self.trace, self.lowers_inputs = trace, lowers_inputs
        self.elements, self.weights = Elements(trace), list[Weight]()
        self.states = [entry.outputs[0] for entry in trace.entries if entry.op == STATE]
        self.dtypes = {meta.dtype for meta in self.states if meta}
        self.from_state: set[int] = set()
        for index, entry in enumerate(trace.entries):
            if entry.op == STATE or any(ref.entry in self.from_state for ref in refs_of(entry)):
                self.from_state.add(index)
        self._names: dict[tuple[Ref, bool], Names] = {}

    def finish(self) -> Lowered:
        trace, elements = self.trace, self.elements
        live = set(trace.results)
        needed = {ref.entry for ref in live}
        for index in reversed(range(len(trace.entries))):
            if index in needed:
                live.update(arguments := refs_of(trace.entries[index]))
                needed.update(ref.entry for ref in arguments)
        for ref in sorted(live):  # in order, so that the recursion stays shallow
            if ref.entry in self.from_state and name_of(trace.entries[ref.entry].op) not in _MOVES:
                self.names(ref)
        results = []
        for ref in trace.results:
            with _blamed_on(ref):
                results.append(elements.value(self.names(ref).reshape(trace.batch, -1)).node())

        graph, merged = simplify.merge_gemms((tuple(elements.builder.nodes), tuple(results)))
        nodes, next_states = simplify.split_at_slices(graph)
        weights = tuple(tuple(self.weights[k] for k in parts) for parts in merged)
        inputs, rows, vectors = (
            tuple(elements.operands[kind]) for kind in ("input", "row", "vector")
        )
        widths: Any = (tuple(each.width for each in kind) for kind in (inputs, rows, vectors))
        shapes = tuple((sum(w.shape[0] for w in parts), parts[0].shape[1]) for parts in weights)
        sizes = Sizes(tuple(nodes[index].width for index in next_states), *widths)
        sizes = sizes._replace(weights=shapes)
        dtype = reduce(torch.promote_types, self.dtypes)
        of_vectors = [trace.meta(vector.ref).dtype for vector in vectors if vector.ref]
        if dtype.itemsize == 2 and {torch.float32, torch.float64} & {*of_vectors}:
            dtype = torch.float32
        of_weights = [trace.meta(w.ref).dtype if w.ref else dtype for w in self.weights]
        weight_dtype = reduce(torch.promote_types, of_weights or [dtype])
        if dtype == torch.float64:
            weight_dtype = dtype
        return Lowered(
            Step(nodes, next_states, sizes), inputs, rows, vectors, weights, dtype, weight_dtype
        )

    def names(self, ref: Ref, feeds_gemm: bool = False) -> Names:
        """A GEMM's operand stays outside if it can, so that the GEMM need not wait for the loop."""
        entry = self.trace.entries[ref.entry]
        is_move = name_of(entry.op) in _MOVES
        key = ref, feeds_gemm and (is_move or ref.entry not in self.from_state)
        if key not in self._names:
            if ref.entry in self.from_state:
                with _blamed_on(ref):
                    found = self._lower(ref, entry, key[1])
            else:
                found = self._of_input(ref, entry, is_move, feeds_gemm)
            self._names[key] = found.reshape(self.trace.meta(ref).shape)
        return self._names[key]

    def _of_input(self, ref: Ref, entry: Entry, is_move: bool, feeds_gemm: bool) -> Names:
        metas = [self.trace.meta(other) for other in (ref, *refs_of(entry))]
        is_simple = is_move or (
            self.lowers_inputs
            and not feeds_gemm
            and metas[0].shape[:1] == (self.trace.batch,)
            and (name_of(entry.op) in elementwise.RULES or name_of(entry.op) in ("mm", "addmm"))
        )
        if is_simple and not ref.detached and all(meta.dtype.is_floating_point for meta in metas):
            with suppress(Unfusable), _blamed_on(ref):
                return self._lower(ref, entry, feeds_gemm)
        return self.elements.of_outside(ref)

    def _lower(self, ref: Ref, entry: Entry, feeds_gemm: bool) -> Names:
        name, meta = name_of(entry.op), self.trace.meta(ref)
        site = Site(self.elements, self.weights, ref.output, meta.dtype)
        if len(self.elements.builder.nodes) > _MOST_NODES:
            raise Unfusable("comes after too many operations")
        if 0 in meta.shape and name not in _MOVES:
            raise Unfusable("gives an empty tensor")
        is_boolean = (
            name in _MOVES or name in elementwise.BOOLEAN_RULES or name in rowwise.BOOLEAN_RULES
        )
        if not (meta.dtype.is_floating_point or (meta.dtype == torch.bool and is_boolean)):
            raise Unfusable(f"gives {meta.dtype}, in which the kernels do not compute")
        if meta.dtype.is_floating_point and meta.dtype.itemsize > 1:
            self.dtypes.add(meta.dtype)

        if ref.detached:
            return site.map(lambda x: x.apply("detach"), self.names(ref._replace(detached=False)))
        if entry.op == STATE:
            width = int(np.prod(meta.shape)) // self.trace.batch
            return self.elements.of_value(self.elements.builder.leaf("state", width, entry.args[0]))
        if name in _MOVES:
            return self._move(site, ref, entry, feeds_gemm)
        if name in _GEMMS:
            return self._gemm(site, entry, meta.shape)
        if ref.output > (name in rowwise.WITH_TWO_RESULTS):
            raise Unfusable("is fused only for its first result")
        if name in elementwise.RULES:
            tensors = list(dict.fromkeys(refs_of(entry)))

            def rule(*values: Any) -> Any:
                args, kwargs = bound(entry, lambda a: self._number(a) or values[tensors.index(a)])
                args = [torch.finfo(meta.dtype).max, *args] if name == "nan_to_num" else args
                return elementwise.RULES[name](*map(self._constant, args), **kwargs)

            return site.map(rule, *map(self.names, tensors))
        if name in rowwise.RULES:
            args, kwargs = bound(entry, lambda a: self._number(a) or self.names(a))
            return rowwise.RULES[name](site, *args, **kwargs)
        raise Unfusable("is not among the operations that are fused")

    def _number(self, argument: Any) -> Any:
        builder = self.elements.builder
        return builder.leaf("scalar", 1, argument.place) if type(argument) is Slot else None

    def _constant(self, argument: Any) -> Any:
        return self.elements.builder.constant(argument) if type(argument) is bool else argument

    def _move(self, site: Site, ref: Ref, entry: Entry, feeds_gemm: bool) -> Names:
        name, meta = name_of(entry.op), self.trace.meta(ref)
        if name in RESHAPES or name == "copy":
            source = entry.args[name == "copy"]
            if type(source) is not Ref:
                raise Unfusable("copies a number")
            names = self.names(source, feeds_gemm)
            names = np.broadcast_to(names, meta.shape) if name == "copy" else names
            return self._cast(site, names, self.trace.meta(source).dtype, entry)
        if name in INDEXING and len(refs_of(entry)) > 1:
            raise Unfusable("takes indices that change, or that are not on the CPU")

        def convert(argument: Any) -> Any:
            if type(argument) is Ref:
                return torch.from_numpy(np.array(self.names(argument, feeds_gemm)))
            return argument.tensor() if type(argument) is Literal else self._number(argument)

        args, kwargs = bound(entry, convert)
        if name == "constant_pad_nd":
            number = self.elements.builder.apply("add", args[2] if len(args) > 2 else 0, 0)
            padded = entry.op(args[0] + 1, args[1]).numpy() - 1
            return np.where(padded < 0, self.elements.of_number(number), padded)
        result = entry.op(*args, **kwargs)
        return (result[ref.output] if isinstance(result, Sequence) else result).numpy()  # type: ignore[no-any-return]

    def _cast(self, site: Site, names: Names, source: torch.dtype, entry: Entry) -> Names:
        """The kernels keep every value at least as wide as the states, and round none."""
        if site.dtype == source and name_of(entry.op) != "_to_copy":
            return names
        if name_of(entry.op) == "view":
            raise Unfusable("reads a tensor's bits")
        if site.dtype == torch.bool:
            return site.map(lambda x: x.where(1, 0), names)
        narrowest = min(meta.dtype.itemsize for meta in self.states if meta)
        if site.dtype.itemsize < min(narrowest, source.itemsize) and not self.trace.autocast:
            raise Unfusable(f"rounds to {site.dtype}")
        return names

    def _gemm(self, site: Site, entry: Entry, shape: tuple[int, ...]) -> Names:
        *added, left, right = entry.args
        shapes = [self.trace.meta(ref).shape for ref in (left, right)]
        if 0 in shapes[0]:
            raise Unfusable("multiplies empty tensors")
        groups, k = shapes[0][0] if len(shapes[0]) == 3 else 1, shapes[0][-1]
        m, n = (int(np.prod(shape)) // groups // k for shape in shapes)
        if self.trace.entries[right.entry].op == INVARIANT:
            operand = self.names(left, True).reshape(groups, m, k)
            result = site.multiply(operand, left, Weight(right, (n, k), True))
        elif self.trace.entries[left.entry].op == INVARIANT:
            operand = self.names(right, True).reshape(groups, k, n).swapaxes(1, 2)
            result = site.multiply(operand, right, Weight(left, (m, k))).swapaxes(1, 2)
        else:
            raise Unfusable("multiplies two matrices that both change from step to step")
        result = result.reshape(shape)
        if not added:
            return result
        factors = {name: self._number(given) or given for name, given in entry.kwargs}
        if factors:
            alpha, beta = factors.get("alpha", 1), factors.get("beta", 1)
            return site.map(
                lambda a, b: a * alpha + b.builder.apply("where", beta, b * beta, 0),
                result,
                self.names(added[0]),
            )
        return site.map(lambda a, b: a + b, result, self.names(added[0]))


@contextmanager
def _blamed_on(ref: Ref) -> Iterator[None]:
    try:
        yield
    except Unfusable as error:
        error.entry = ref.entry if error.entry is None else error.entry
        raise
    except (TypeError, ValueError, IndexError, RecursionError) as error:  # no rule has such a case
        failure = Unfusable(f"is not fused with these arguments ({error})")
        failure.entry = ref.entry
        raise failure from None
