"""What the recorder must know of an ATen operator before it runs."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor

from lstm_ext.scanning import torch_private
from lstm_ext.scanning.tracing.elementwise import RULES
from lstm_ext.scanning.tracing.trace import name_of

aten = torch.ops.aten
# Their numbers choose a formula.
_WITH_LITERAL_NUMBERS = {"linalg_vector_norm", "norm", "var", "std", "var_mean", "std_mean"}


class Operator(NamedTuple):
    name: str
    functional: Any  # the same without writing in place, or None if there is none
    decomposition: Callable[..., Any] | None
    writes: bool
    aliases: bool  # its results are views of its first argument
    is_random: bool
    takes_only_shape: bool  # of its first argument
    reads_values: bool  # into Python, or into the shape of a result
    number_types: tuple[type, ...]  # the arguments that get a Slot


@cache
def describe(op: Any) -> Operator:
    name, schema = name_of(op), torch_private.schema_of(op)
    written = [a.alias_info is not None and a.alias_info.is_write for a in schema.arguments]
    is_random = Tag.nondeterministic_seeded in op.tags
    functional = op
    if any(written):
        packet = getattr(aten, name[:-1], None) if name.endswith("_") else None
        functional = (
            None if any(written[1:]) else getattr(packet, schema.overload_name or "default", None)
        )
    number_types: tuple[type, ...] = (float, torch.Generator)
    if name in _WITH_LITERAL_NUMBERS:
        number_types = ()
    elif name.removesuffix("_") in RULES:
        number_types = float, int
    reshapes = Tag.inplace_view in op.tags
    returns_alias = any(result.alias_info is not None for result in schema.returns)
    return Operator(
        name,
        functional,
        _decomposition(op),
        writes=any(written) and not reshapes,
        aliases=(returns_alias and name != "lift_fresh") or "unsafe_" in name,
        is_random=is_random,
        takes_only_shape=name.endswith("_like")
        or name.startswith("new_")
        or (is_random and written[0]),
        reads_values=Tag.data_dependent_output in op.tags or Tag.dynamic_output_shape in op.tags,
        number_types=number_types,
    )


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
