"""Reads a Config from the attributes of one of torch's recurrent modules, or of a subclass."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from lstm_ext.core.cells import BY_MODE
from lstm_ext.core.config import BIAS_FIELDS, Config
from lstm_ext.modules import flat_weights

SIZES = ["input_size", "hidden_size"]
OF_LAYERS = ["proj_size", "num_layers", "bias", "batch_first", "bidirectional", "dropout"]


def config_of(module: Any, training: bool, options: Iterable[str] = ()) -> Config:
    """`options` names the attributes that stand for the options which torch lacks."""
    is_cell = isinstance(module, nn.RNNCellBase)
    names = [*SIZES, *options] + ([] if is_cell else OF_LAYERS)
    fields = {name: getattr(module, name) for name in names}
    if is_cell:  # torch's cells go by the biases that they hold, and not by `bias`
        fields["bias"] = flat_weights.holds_any(module, BIAS_FIELDS)
    for rate in "dropout", "recurrent_dropout":
        fields[rate] = float(fields.get(rate, 0.0)) if training else 0.0
    fields["bidirectional"] = bool(fields.get("bidirectional", False))
    return Config(kind=_kind_of(module), is_cell=is_cell, training=training, **fields)


def _kind_of(module: Any) -> int:
    if isinstance(module, nn.RNNBase):
        mode = module.mode
    elif isinstance(module, nn.RNNCell):
        mode = f"RNN_{module.nonlinearity}".upper()
    else:
        mode = "LSTM" if isinstance(module, nn.LSTMCell) else "GRU"
    if mode not in BY_MODE:
        raise RuntimeError(f"Unknown nonlinearity: {getattr(module, 'nonlinearity', mode)}")
    return BY_MODE[mode]
