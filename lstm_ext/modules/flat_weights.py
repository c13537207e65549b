"""Where torch's modules keep their weights, which is private to torch."""

from typing import Any

from torch import Tensor, nn

# What a module stores for TorchScript, which can read nothing that is computed or found by name.
FOR_SCRIPT = "_scripted_config", "_scripted_weights"
PARAMETERS = "_parameters"  # the key of a module's own in its dict


def by_name(module: nn.Module, names: list[str]) -> list[Tensor]:
    """getattr for each name, without the slow path that finding a parameter takes."""
    parameters: dict[str, Any] = module._parameters
    return [parameters[name] if name in parameters else getattr(module, name) for name in names]


def holds_any(module: nn.Module, names: list[str]) -> bool:
    """It reads every parameter in turn, since a tracer lists them in the order of first use."""
    is_held = {name: value is not None for name, value in module._parameters.items()}
    return any(is_held[n] if n in is_held else getattr(module, n) is not None for n in names)


def set_names(layers: nn.RNNBase, names: list[str]) -> None:
    """Let torch's bookkeeping cover more parameters. Each direction has equally many."""
    count = len(names) // len(layers._all_weights)
    layers._all_weights = [names[first : first + count] for first in range(0, len(names), count)]
    layers._flat_weights_names = names
    layers._init_flat_weights()


class FreshFlatWeights(nn.RNNBase):
    """torch stores a list of the weights that only its forward refreshes. This stores none."""

    @property
    def _flat_weights(self) -> list[Any]:
        return [getattr(self, name, None) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, _: Any) -> None:
        pass

    def _update_flat_weights(self) -> None:
        pass

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        drop(self)

    def store_weights_for_script(self) -> None:
        vars(self)["_scripted_weights"] = self._flat_weights

    def scripted_weights(self) -> list[Tensor]:
        return self._scripted_weights  # type: ignore[return-value]


class Absent:
    """Hides an inherited attribute, which leaves the name to the instance and its submodules."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        raise AttributeError


class StoredFlatWeights:
    """Undoes FreshFlatWeights, for subclasses that may write to torch's list."""

    _flat_weights: Any = Absent()
    _update_flat_weights = nn.RNNBase._update_flat_weights
    __setstate__ = nn.RNNBase.__setstate__

    def stored_flat_weights(self: Any) -> list[Tensor]:
        self._update_flat_weights()
        return self._flat_weights


def drop(module: nn.Module) -> None:
    for name in "_flat_weights", *FOR_SCRIPT:
        vars(module).pop(name, None)


def store(module: nn.Module) -> None:
    """For one of torch's layers. On a GPU it also moves the weights into cuDNN's one buffer."""
    drop(module)
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


def of_layers(layers: nn.RNNBase) -> list[Tensor]:
    return by_name(layers, layers._flat_weights_names)
