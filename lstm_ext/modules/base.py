"""The body of every fused layer and cell. A kind of cell adds only its signatures."""

import math
from collections.abc import Callable
from contextlib import suppress
from operator import itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.core import checks, torch_private
from lstm_ext.core.bounded import remember
from lstm_ext.core.call import as_hx
from lstm_ext.core.config import Config, weight_fields, weight_shapes
from lstm_ext.engines import inspection, prepared, routing, stock
from lstm_ext.modules import flat_weights, hooks, settings, symbolic

COMMON_OPTIONS = {"recurrent_dropout": 0.0, "save_memory": False}
LSTM_OPTIONS = {"peephole": False, "forget_gate": True, "layer_norm": False, **COMMON_OPTIONS}
# These draw no random numbers, so a seed gives the other weights the values that torch would.
_STARTING_VALUES = {"weight_ph": 0.0, "weight_ln_": 1.0, "bias_ln_": 0.0}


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
    _stock_settings: ClassVar[list[str]] = ["training", *settings.SIZES]
    _read_settings: ClassVar[Any]  # from an instance's dict, all that fused_config depends on
    _by_settings: ClassVar[dict[Any, tuple[Config, Any]]]  # with a getter of the weights
    __jit_unused_properties__: ClassVar[list[str]] = ["all_weights", "stock", "_flat_weights"]

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        cls._read_settings = itemgetter(*cls._stock_settings, *getattr(cls, "extra_options", ()))
        cls._by_settings = {}

    def fused_config(self) -> Config:
        """The sizes and options as they stand now."""
        return settings.config_of(self, self.training, self.extra_options)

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

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: state[name] for name in state if name not in flat_weights.FOR_SCRIPT}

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
        vars(self)["_scripted_config"] = (*settings.config_of(self, True, self.extra_options),)
        return self

    def _config_when_scripted(self, lengths: Tensor | None, resets: Tensor | None) -> Config:
        config = Config(*self._scripted_config)  # type: ignore[misc]
        if lengths is not None or resets is not None:
            raise RuntimeError("a layer that uses lengths or resets cannot be scripted")
        if self.training and config.recurrent_dropout > 0:
            raise RuntimeError("a scripted layer that uses recurrent_dropout cannot be trained")
        return config

    def _run_fused(self, input: Any, hx: Any, lengths: Any = None, resets: Any = None) -> Any:
        if type(input) is not Tensor and isinstance(input, Proxy):
            self.refuse_extensions("traced with torch.fx", lengths, resets)
            return symbolic.record_call(self, input, hx)
        if is_dynamo_compiling():
            config, weights = self.fused_config(), None
        else:
            if torch_private.is_tracing():
                self._flatten_for_cudnn()
            cls, attributes = type(self), self.__dict__
            try:  # what fused_config and current_weights give, in a fraction of their time
                config, get_weights = cls._by_settings[cls._read_settings(attributes)]
                weights = get_weights(attributes[flat_weights.PARAMETERS])
            except KeyError:
                config, weights = self._remember_config(), None
        weights = weights or self.current_weights(config)
        return prepared.run(config, weights, input, hx, lengths, resets, self._frozen_weights)

    def _remember_config(self) -> Config:
        config = self.fused_config()
        with suppress(KeyError):  # a subclass may have made a property of a setting
            key = self._read_settings(self.__dict__)
            remember(self._by_settings, key, (config, self._weights_getter(config)))
        return config

    def _weights_getter(self, config: Config) -> Callable[[dict[str, Any]], Any]:
        """It raises KeyError unless the module's own parameters are the weights of this Config."""
        return itemgetter(*weight_shapes(config))

    def _flatten_for_cudnn(self) -> None:
        """Lay the weights out as torch's operator wants them, before an artefact takes them."""


class FusedLayers(Fused, flat_weights.FreshFlatWeights):
    _stock_settings: ClassVar[list[str]] = [*Fused._stock_settings, *settings.OF_LAYERS, "mode"]

    def _set_options(self, device: Any, dtype: Any, **options: Any) -> None:
        super()._set_options(device, dtype, **options)
        flat_weights.set_names(self, list(weight_shapes(self.fused_config())))

    def current_weights(self, config: Config) -> list[Tensor]:
        return flat_weights.of_layers(self)

    def states(self, input: Any, hx: Any = None, lengths: Any = None, resets: Any = None) -> Any:
        """h, or an LSTM's (h, c), after every step, of shape (layers * directions, T, B, size)."""
        return as_hx(self._inspect(inspection.record_states, input, hx, lengths, resets))

    def _inspect(self, record: Any, input: Any, hx: Any, lengths: Any, resets: Any) -> Any:
        """The pre-hooks run as for a call, since pruning and weight_norm compute weights there."""
        args = (input,) if hx is None else (input, hx)
        rows = {"lengths": lengths, "resets": resets}
        args, kwargs = hooks.run_pre_hooks(
            self, args, {name: value for name, value in rows.items() if value is not None}
        )
        config = self.fused_config()
        return record(config, self.current_weights(config), *args, **kwargs)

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

    def _scripted_dense(
        self, input: Tensor, states: list[Tensor], lengths: Tensor | None, resets: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        config, weights = self._config_when_scripted(lengths, resets), self.scripted_weights()
        return stock.dense(self.mode, config, weights, input, states, self.training)

    def _scripted_packed(
        self,
        input: PackedSequence,
        states: list[Tensor],
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> tuple[PackedSequence, list[Tensor]]:
        config, weights = self._config_when_scripted(lengths, resets), self.scripted_weights()
        return stock.packed(self.mode, config, weights, input, states, self.training)


class FusedCell(Fused, nn.RNNCellBase):
    def current_weights(self, config: Config) -> list[Tensor]:
        weights: list[Any] = flat_weights.by_name(self, weight_fields(config))
        if config.bias:  # torch's cells may hold just one
            bias_ih, bias_hh = weights[2:4]
            weights[2] = torch.zeros_like(bias_hh) if bias_ih is None else bias_ih
            weights[3] = torch.zeros_like(bias_ih) if bias_hh is None else bias_hh
        return weights

    def _weights_getter(self, config: Config) -> Callable[[dict[str, Any]], Any]:
        get_weights, has_no_bias = super()._weights_getter(config), not config.bias

        def get(parameters: dict[str, Any]) -> Any:
            if (parameters["bias_ih"] is None) is (parameters["bias_hh"] is None) is has_no_bias:
                return get_weights(parameters)
            raise KeyError

        return get

    def _scripted(self, mode: str, input: Tensor, states: list[Tensor]) -> list[Tensor]:
        self._config_when_scripted(None, None)
        return stock.cell(
            mode, input, states, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        )
