"""What the recorder must know of an ATen operator before it runs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tag, Tensor

from lstm_ext.scanning import torch_private
from lstm_ext.scanning.tracing.elementwise import RULES
from lstm_ext.scanning.tracing.trace import INDEXING, name_of

aten = torch.ops.aten
# Their numbers choose a formula.
_WITH_LITERAL_NUMBERS = {"linalg_vector_norm", "norm", "var", "std", "var_mean", "std_mean"}


class Operator:
    def __init__(self, op: Any) -> None:
        name, schema = name_of(op), torch_private.schema_of(op)
        self.name, self.call, self.decomposition = (
            name,
            torch_private.direct_call(op),
            _decomposition(op),
        )
        changed = [
            (place, argument.name)
            for place, argument in enumerate(schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        self._written = [] if Tag.inplace_view in op.tags else changed
        self.writes = bool(self._written)
        self.is_random = Tag.nondeterministic_seeded in op.tags
        # What a trace holds in its place: the same without writing, or None if there is none.
        self.functional = op
        if changed:
            in_place = name.endswith("_") and [place for place, _ in changed] == [0]
            packet = getattr(aten, name[:-1], None) if in_place and name != "resize_" else None
            pure = getattr(packet, schema.overload_name or "default", None)
            self.functional = op if in_place and self.is_random else pure

        returns_alias = any(result.alias_info is not None for result in schema.returns)
        # Whether its results are views of its first argument.
        self.aliases = (returns_alias and name != "lift_fresh") or "unsafe_" in name
        is_factory = name.endswith("_like") or name.startswith("new_")
        self.takes_only_shape = is_factory or (self.is_random and self.writes)  # of that argument
        self.is_uninitialized = name in ("empty", "empty_like", "new_empty")
        self.takes_lists = any("Tensor]" in str(argument.type) for argument in schema.arguments)
        self.takes_indices = name in INDEXING
        # Into Python, or into the shape of a result.
        self.reads_values = bool({Tag.data_dependent_output, Tag.dynamic_output_shape} & {*op.tags})
        # The arguments that get a Slot.
        self.number_types: tuple[type, ...] = float, torch.Generator
        if name in _WITH_LITERAL_NUMBERS:
            self.number_types = ()
        elif name.removesuffix("_") in RULES:
            self.number_types = float, int
        is_special = changed or self.is_random or is_factory or self.takes_indices
        self.is_ordinary = not (
            is_special or self.reads_values or "batch_norm" in name or name == "pow"
        )

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
        for place, name in self._written:
            given = args[place] if place < len(args) else kwargs.get(name)
            yield from (t for t in (given if type(given) is list else [given]) if t is not None)


describe = cache(Operator)


def _decomposition(op: Any) -> Callable[..., Any] | None:
    if op is aten.native_dropout.default:
        return _dropout
    if op is aten.zero_.default:
        return lambda tensor: tensor.fill_(0)
    # These come whole only under inference_mode.
    is_composite = torch_private.has_kernel(op, "CompositeImplicitAutograd")
    return torch_private.composite_kernel(op) if is_composite else None


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """A GPU's dropout, as a draw and a product."""
    kept = 1.0 if train is False else 1.0 - p
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(kept)
    return x * mask * (1 / kept if kept else 0.0), mask
