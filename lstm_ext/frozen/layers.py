"""The classes of frozen layers and cells, and their stored form."""

from functools import cache
from typing import Any

from torch import Tensor, nn

from lstm_ext.core import torch_private
from lstm_ext.core.config import Config, Weights
from lstm_ext.frozen import int8
from lstm_ext.modules.base import Fused
from lstm_ext.subclasses import fused_subclass

FORMAT = 1
_SETTINGS = frozenset({*Config._fields, "training"})


class Frozen(torch_private.WatchedWeights):
    """Its parameters stay, as the portable form of the weights."""

    _frozen_weights: Any

    def weights_changed(self) -> None:
        self._frozen_weights.forget()


@cache
def frozen_class(original: Any) -> type:
    """Of a fused class, or of someone's subclass of torch's. It has the same name."""
    fused: Any = original if issubclass(original, Fused) else fused_subclass(original)

    # An instance can change to this class only if its first base is the present one.
    class Layer(fused, Frozen):
        def _run_fused(self, input: Any, hx: Any, lengths: Any = None, resets: Any = None) -> Any:
            if lengths is None and resets is None:
                results = self._frozen_weights.run_plain(self, input, hx)
                if results is not None:
                    return results
            return super()._run_fused(input, hx, lengths, resets)

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name in _SETTINGS:
                self._frozen_weights.plain_calls.clear()

        def extra_repr(self) -> str:
            return f"{super().extra_repr()}, frozen={'int8' if self._frozen_weights.int8 else True}"

        def __reduce_ex__(self, protocol: Any) -> Any:
            return blank_layer, (FORMAT, original), _stored_state(self)

    for name in "__module__", "__name__", "__qualname__", "__doc__":
        setattr(Layer, name, getattr(original, name))
    return Layer


def _stored_state(layer: Frozen) -> Any:
    state = layer.__getstate__()
    if not (layer._frozen_weights.int8 and isinstance(state, dict)):
        return state
    stored = {id(weight): int8.Stored(weight) for weight in matrices(layer).values()}
    return {name: _replaced(value, stored) for name, value in state.items()}


def _replaced(value: Any, by_id: dict[int, Any]) -> Any:
    """torch keeps weights in a dict and in a list."""
    if type(value) is dict and any(id(item) in by_id for item in value.values()):
        return {name: by_id.get(id(item), item) for name, item in value.items()}
    if type(value) is list and any(id(item) in by_id for item in value):
        return [by_id.get(id(item), item) for item in value]
    return value


def blank_layer(format: int, original: Any) -> nn.Module:
    """Stored layers name this function."""
    if format > FORMAT:
        raise RuntimeError("this layer was frozen by a later release: upgrade lstm_ext to open it")
    return object.__new__(frozen_class(original))


def weights_of(layer: nn.Module) -> dict[str, Tensor]:
    names = torch_private.weight_names(layer) if isinstance(layer, nn.RNNBase) else Weights._fields
    found = {name: getattr(layer, name, None) for name in names}
    return {name: weight for name, weight in found.items() if weight is not None}


def matrices(layer: nn.Module) -> dict[str, Tensor]:
    """The weights that int8 applies to. Biases, peepholes and gains stay as they are."""
    return {name: w for name, w in weights_of(layer).items() if w.dim() == 2 and not w.is_meta}
