"""What the fused layers and cells share."""

import math
from operator import attrgetter, itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from lstm_ext.core import checks, torch_private
from lstm_ext.core.config import Config, weight_fields, weight_shapes
from lstm_ext.engines import routing, stack
from lstm_ext.modules import symbolic

GRU_OPTIONS = {"recurrent_dropout": 0.0, "save_memory": False}
LSTM_OPTIONS = {"peephole": False, "forget_gate": True, "layer_norm": False, **GRU_OPTIONS}
# These draw nothing, so a seed gives the other weights that torch would.
_STARTING_VALUES = {"weight_ph": 0.0, "weight_ln_": 1.0, "bias_ln_": 0.0}
_by_settings: dict[tuple[Any, ...], tuple[Config, Any]] = {}
_MOST_SETTINGS = 1024


def _starting_value(name: str) -> float | None:
    return next((value for part, value in _STARTING_VALUES.items() if part in name), None)


class Fused(nn.Module):
    extra_options: ClassVar[dict[str, Any]]  # those that the stock class lacks, with their defaults
    stock_class: ClassVar[type[nn.Module]]
    hidden_size: int
    reverse: bool
    peephole: bool
    forget_gate: bool
    layer_norm: bool
    recurrent_dropout: float
    save_memory: bool
    _frozen_weights = None
    _stock_settings: ClassVar[list[str]] = ["training", "input_size", "hidden_size", "bias"]
    _read_fused_settings: ClassVar[Any] = None  # reads every attribute that fused_config does
    __jit_unused_properties__: ClassVar[list[str]] = ["all_weights", "stock", "_flat_weights"]

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        options = getattr(cls, "extra_options", None)  # none beneath other people's subclasses
        cls._read_fused_settings = options and attrgetter(
            "stock_class", *cls._stock_settings, *options
        )

    def fused_config(self) -> Config:
        """The sizes and options as they stand now."""
        raise NotImplementedError

    def current_weights(self, config: Config) -> list[Tensor]:
        """The flat weights, looked up anew: weight drop and parametrizations replace them."""
        raise NotImplementedError

    def _set_options(self, device: Any, dtype: Any, **options: Any) -> None:
        """Finish construction, with the parameters that the options add."""
        checks.options(
            getattr(self, "bidirectional", False),
            options.get("reverse", False),
            recurrent_dropout=options["recurrent_dropout"],
        )
        for name, default in self.extra_options.items():
            setattr(self, name, type(default)(options[name]))
        for name, shape in weight_shapes(self.fused_config()).items():
            if (value := _starting_value(name)) is not None:
                start = torch.full(shape, value, device=device, dtype=dtype)
                self.register_parameter(name, nn.Parameter(start))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A stored module lacks the options that came after it."""
        super().__setstate__(self.extra_options | state)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size) if self.hidden_size else 0
        for name, weight in self.named_parameters():
            if (value := _starting_value(name)) is None:
                nn.init.uniform_(weight, -bound, bound)
            else:
                nn.init.constant_(weight, value)

    def extra_repr(self) -> str:
        changed = (
            name for name, default in self.extra_options.items() if getattr(self, name) != default
        )
        return ", ".join([super().extra_repr(), *(f"{n}={getattr(self, n)}" for n in changed)])

    stock = property(symbolic.stock_twin)

    def refuse_extensions(self, fate: str, lengths: Any = None, resets: Any = None) -> None:
        """Raise if torch's class could not stand in for this layer in its present mode."""
        routing.refuse_extensions(fate, self.fused_config(), lengths, resets)

    def __prepare_scriptable__(self) -> "Fused":
        self.refuse_extensions("scripted")
        return self

    def _refuse_when_scripted(self, lengths: Tensor | None, resets: Tensor | None) -> None:
        if lengths is not None or resets is not None:
            raise RuntimeError("a layer that uses lengths or resets cannot be scripted")
        if self.fused_config().recurrent_dropout > 0:
            raise RuntimeError("a scripted layer that uses recurrent_dropout cannot be trained")

    def _run_fused(self, input: Any, hx: Any, lengths: Any = None, resets: Any = None) -> Any:
        if isinstance(input, Proxy):
            self.refuse_extensions("traced with torch.fx", lengths, resets)
            return symbolic.record_call(self, input, hx)
        frozen, is_plain = self._frozen_weights, routing.is_plain_eager()
        if is_plain and self._read_fused_settings:
            config, weights = self._look_up_quickly(self._read_fused_settings(self))
        else:
            if torch.jit.is_tracing():
                self._flatten_for_cudnn()
            config = self.fused_config()
            weights = self.current_weights(config)
        return stack.run(
            config, weights, input, hx, lengths, resets, frozen, self.training, is_plain=is_plain
        )

    def _look_up_quickly(self, settings: tuple[Any, ...]) -> tuple[Config, Any]:
        """fused_config and current_weights, in a third of their time."""
        if not (known := _by_settings.get(settings)):
            if len(_by_settings) >= _MOST_SETTINGS:  # as when a dropout rate follows a schedule
                _by_settings.clear()
            config = self.fused_config()
            known = _by_settings[settings] = config, itemgetter(*weight_shapes(config))
        config, pick_weights = known
        try:
            return config, pick_weights(torch_private.own_parameters(self))
        except KeyError:
            return config, self.current_weights(config)

    def _flatten_for_cudnn(self) -> None:
        """Lay the weights out as torch's operator wants them, before an artefact takes them."""


class FusedLayers(Fused, torch_private.FreshFlatWeights):
    _stock_settings: ClassVar[list[str]] = [
        *Fused._stock_settings, "proj_size", "num_layers", "bidirectional", "batch_first", "dropout"
    ]  # fmt: skip

    def _set_options(self, device: Any, dtype: Any, **options: Any) -> None:
        super()._set_options(device, dtype, **options)
        torch_private.set_weight_names(self, list(weight_shapes(self.fused_config())))

    def current_weights(self, config: Config) -> list[Tensor]:
        return torch_private.flat_weights(self)

    def flatten_parameters(self) -> None:
        """Do nothing: the kernels read each parameter where it lies."""

    def _flatten_for_cudnn(self) -> None:
        if not routing.in_use(self.fused_config()):
            with torch_private.tracing_paused():
                nn.RNNBase.flatten_parameters(self)

    def __prepare_scriptable__(self) -> Fused:
        super().__prepare_scriptable__()
        self._flatten_for_cudnn()
        self.store_weights_for_script()
        return self


class FusedCell(Fused):
    def current_weights(self, config: Config) -> list[Tensor]:
        return torch_private.current_weights(self, weight_fields(config))
