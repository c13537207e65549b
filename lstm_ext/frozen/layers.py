"""The classes of frozen layers and cells, and their stored form."""

import copy
from functools import cache
from typing import Any

from torch import Tensor, nn

from lstm_ext.core.config import Config, weight_shapes
from lstm_ext.frozen import int8
from lstm_ext.frozen.weights import FrozenWeights
from lstm_ext.modules.base import Fused
from lstm_ext.modules.settings import config_of
from lstm_ext.subclasses import fused_subclass
from lstm_ext.subclasses.deriving import Derived, derive, let_safe_loading_build

FORMAT = 2


class Frozen(Derived):
    """Its parameters stay, as the portable form of the weights."""

    def extra_repr(self: Any) -> str:
        form: Any = self._frozen_weights.int8
        if form and (found := parameters_of(self)):
            form = int8.describe(*found)
        return f"{super().extra_repr()}, frozen={form or True}"  # type: ignore[misc]

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        call, *rest = self._recipe(protocol)
        if self._frozen_weights.int8 and rest and isinstance(rest[0], dict):
            rest[0] = _with_codes(self, rest[0])
        return rebuild, (FORMAT, self._frozen_weights.int8, *call), *rest

    def __copy__(self: Any) -> Any:
        """A copy has its own FrozenWeights, which hold one set of weights at a time."""
        if hasattr(self.unfused_class, "__copy__"):
            twin = super().__copy__()  # type: ignore[misc]
        else:
            (function, *arguments), *rest = self._recipe(2)
            twin = copy.copy(_Recipe(function, tuple(arguments), *rest))
        return make_frozen(twin, self._frozen_weights.int8)


class _Recipe:
    def __init__(self, *recipe: Any) -> None:
        self.recipe = recipe

    def __reduce__(self) -> Any:
        return self.recipe


class _WithOwnDeepCopy(Derived):
    """Theirs may construct the copy anew, and know nothing of what freezing added."""

    def __deepcopy__(self: Any, memo: Any) -> Any:
        twin = super().__deepcopy__(memo)  # type: ignore[misc]
        return make_frozen(twin.train(self.training), self._frozen_weights.int8)


@cache
def frozen_class(original: Any) -> Any:
    """Of a fused class, or of someone's subclass of torch's. It has the same name."""
    mixins: Any = (Frozen, _WithOwnDeepCopy) if hasattr(original, "__deepcopy__") else (Frozen,)
    if issubclass(original, Fused):
        return derive(original, mixins)
    return fused_subclass(original, *mixins)


def make_frozen(layer: Any, as_int8: bool) -> Any:
    original: Any = layer.unfused_class if isinstance(layer, Derived) else type(layer)
    layer.__class__ = frozen_class(original)
    vars(layer)["_frozen_weights"] = FrozenWeights(as_int8)
    # One that is being unpickled has no parameters yet.
    return layer.requires_grad_(False) if "training" in vars(layer) else layer


def parameters_of(layer: Any) -> tuple[Config, list[Tensor]] | None:
    """None unless every weight is a Parameter. Only then are they packed, or rounded."""
    config = config_of(layer, False, layer.extra_options if isinstance(layer, Fused) else ())
    weights: list[Any] = [getattr(layer, name, None) for name in weight_shapes(config)]
    return (config, weights) if all(isinstance(w, nn.Parameter) for w in weights) else None


def _with_codes(layer: Any, state: dict[str, Any]) -> dict[str, Any]:
    rounded = filter(int8.is_rounded, layer.parameters(recurse=False))
    stored = {id(weight): int8.Stored.of(weight) for weight in rounded}
    return {name: _replaced(value, stored) for name, value in state.items()}


def _replaced(value: Any, by_id: dict[int, Any]) -> Any:
    """torch keeps weights in a dict and in a list."""
    if type(value) is dict and any(id(item) in by_id for item in value.values()):
        return {name: by_id.get(id(item), item) for name, item in value.items()}
    if type(value) is list and any(id(item) in by_id for item in value):
        return [by_id.get(id(item), item) for item in value]
    return value


def rebuild(format: int, as_int8: bool, function: Any, *arguments: Any) -> nn.Module:
    """Stored layers name this function."""
    if format > FORMAT:
        raise RuntimeError("this layer was frozen by a later release: upgrade lstm_ext to open it")
    layer: Any = make_frozen(function(*arguments), as_int8)
    let_safe_loading_build(type(layer))
    return layer.eval() if "training" in vars(layer) else layer


def blank_layer(format: int, original: Any) -> nn.Module:
    """Layers stored in format 1 name this function. Their state says whether they are int8."""
    return rebuild(format, False, object.__new__, original)
