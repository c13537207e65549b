"""Fused versions of other people's subclasses of torch's layers and cells.

Each derives from their class and has its name. Where their code ends in `super().forward`, a fused
class goes between it and torch's. Otherwise the operator that it calls is intercepted.
"""

from functools import cache, wraps
from types import FunctionType
from typing import Any, ClassVar

from torch import Tensor, nn

from lstm_ext.convert import dispatch
from lstm_ext.core import torch_private
from lstm_ext.core.config import Config
from lstm_ext.modules import FUSED_CLASSES, flat_weights
from lstm_ext.subclasses import reading
from lstm_ext.subclasses.deriving import Derived, derive, let_safe_loading_build


class FusedSubclass(Derived):
    _frozen_weights = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle finds classes by name, and this one's name leads to theirs."""
        return rebuild, *self._recipe(protocol)


def rebuild(function: Any, *arguments: Any) -> nn.Module:
    """Stored modules name this function."""
    module: Any = function(*arguments)
    module.__class__ = fused_subclass(module.__class__)
    let_safe_loading_build(type(module))
    return module


def _intercepting(theirs: type) -> type:
    """A mixin that runs their methods under an Interception."""
    interception = dispatch.Interception

    def wrap(method: Any) -> Any:
        @torch_private.hidden_from_dynamo
        def intercepted(self: Any, *arguments: Any, **options: Any) -> Any:
            with interception(self._frozen_weights):
                return method(self, *arguments, **options)

        # TorchScript compiles the source of the wrapped method, with the wrapper's globals.
        names = getattr(method, "__globals__", {})
        return wraps(method)(
            FunctionType(intercepted.__code__, names, closure=intercepted.__closure__)
        )

    methods = reading.methods_that_may_call_an_operator(theirs)
    return type("Intercepting", (Derived,), {name: wrap(getattr(theirs, name)) for name in methods})


class _Beneath:
    """Makes a fused class behave as torch's in all but speed: it has no options to read."""

    extra_options: ClassVar[dict[str, Any]] = {}
    stock_class: ClassVar[type[Any]]
    gates = states = stock = flat_weights.Absent()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.stock_class.__init__(self, *arguments, **options)

    def reset_parameters(self) -> None:
        self.stock_class.reset_parameters(self)


class _BeneathLayers(_Beneath, flat_weights.StoredFlatWeights):
    def current_weights(self, config: Config) -> list[Tensor]:
        return self.stored_flat_weights()

    def _weights_getter(self, config: Config) -> Any:
        return lambda parameters: None  # they are in torch's list


_BENEATH: dict[type, type] = {
    stock: type(
        fused.__name__, (_BeneathLayers if issubclass(stock, nn.RNNBase) else _Beneath, fused), {}
    )
    for stock, fused in FUSED_CLASSES.items()
}


@cache
def fused_subclass(theirs: type, *mixins: type) -> Any:
    """`mixins` are further subclasses of Derived."""
    if reading.ends_in_torchs_forward(theirs):
        return derive(theirs, (*mixins, FusedSubclass), (_BENEATH[reading.stock_base(theirs)],))
    return derive(theirs, (*mixins, _intercepting(theirs), FusedSubclass))
