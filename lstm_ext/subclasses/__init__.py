"""Fused versions of other people's subclasses of torch's layers and cells.

Each derives from their class and has its name. Where their code ends in `super().forward`, a fused
class goes between it and torch's. Otherwise the operator that it calls is intercepted.
"""

import inspect
import types
from functools import cache
from typing import Any, ClassVar

from torch import Tensor, nn

from lstm_ext.convert import dispatch
from lstm_ext.core import torch_private
from lstm_ext.core.config import Config
from lstm_ext.modules import FusedGRU, FusedGRUCell, FusedLSTM, FusedLSTMCell

# torch's forward calls these, and the fused one does not.
_STEPS_OF_FORWARD = {
    "check_forward_args",
    "check_hidden_size",
    "check_input",
    "get_expected_cell_size",
    "get_expected_hidden_size",
    "permute_hidden",
}


class FusedSubclass:
    unfused_class: ClassVar[type[nn.Module]]
    _frozen_weights: Any = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle finds classes by name, and this one's name leads to theirs."""
        recipe: Any = super().__reduce_ex__(max(protocol, 2))
        function, arguments, *rest = recipe
        call = [self.unfused_class if x is type(self) else x for x in (function, *arguments)]
        return rebuild, tuple(call), *rest


def rebuild(function: Any, *arguments: Any) -> nn.Module:
    """Stored modules name this function."""
    module: Any = function(*arguments)
    module.__class__ = fused_subclass(module.__class__)
    return module


class _Beneath:
    """Makes a fused class behave as torch's in all but speed: it has no options to read."""

    extra_options: ClassVar[dict[str, Any]] = {}
    stock_class: ClassVar[type[Any]]
    gates = states = stock = torch_private.Absent()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.stock_class.__init__(self, *arguments, **options)

    def reset_parameters(self) -> None:
        self.stock_class.reset_parameters(self)


class _BeneathLayers(_Beneath, torch_private.StoredFlatWeights):
    def fused_config(self: Any) -> Config:
        return Config(
            input_size=self.input_size,
            hidden_size=self.hidden_size,
            proj_size=self.proj_size,
            num_layers=self.num_layers,
            bidirectional=bool(self.bidirectional),
            bias=self.bias,
            batch_first=self.batch_first,
            kind=int(self.mode == "GRU"),
            dropout=self.dropout if self.training else 0.0,
        )

    def current_weights(self, config: Config) -> list[Tensor]:
        return self.stored_flat_weights()


class _BeneathCell(_Beneath):
    def fused_config(self: Any) -> Config:
        return Config(
            input_size=self.input_size,
            hidden_size=self.hidden_size,
            bias=bool(self.bias),
            is_cell=True,
            kind=int(self._is_gru_cell()),
        )

    def _is_gru_cell(self) -> bool:  # a method, since TorchScript reads no class attributes
        return False


class _BeneathGRUCell(_BeneathCell):
    def _is_gru_cell(self) -> bool:
        return True


@torch_private.hidden_from_dynamo
def _intercepted_call(self: FusedSubclass, *arguments: Any, **options: Any) -> Any:
    theirs: Any = self.unfused_class
    with dispatch.Interception(self._frozen_weights):
        return theirs.__call__(self, *arguments, **options)


_BENEATH: dict[type, type] = {
    vars(fused)["stock_class"]: type(fused.__name__, (mixin, fused), {})
    for fused, mixin in [
        (FusedLSTM, _BeneathLayers),
        (FusedGRU, _BeneathLayers),
        (FusedLSTMCell, _BeneathCell),
        (FusedGRUCell, _BeneathGRUCell),
    ]
}


@cache
def fused_subclass(theirs: type) -> type:
    stock = next(base for base in theirs.__mro__ if base in _BENEATH)
    names = {name: getattr(theirs, name) for name in ("__module__", "__qualname__", "__doc__")}
    names["unfused_class"] = theirs
    # Theirs comes first, or an instance's layout could differ and its class could not be changed.
    bases: tuple[type, ...] = theirs, FusedSubclass
    if _ends_in_torchs_forward(theirs, stock):
        bases = theirs, _BENEATH[stock], FusedSubclass
    else:
        names["__call__"] = _intercepted_call
    return types.new_class(theirs.__name__, bases, exec_body=lambda body: body.update(names))


def _ends_in_torchs_forward(theirs: type, stock: type) -> bool:
    own = [vars(base) for base in theirs.__mro__ if base not in stock.__mro__]
    if any(_STEPS_OF_FORWARD & names.keys() for names in own):
        return False
    forwards = [inspect.unwrap(names["forward"]) for names in own if "forward" in names]
    return all(
        inspect.isfunction(forward) and {"super", "forward"} <= set(forward.__code__.co_names)
        for forward in forwards
    )
