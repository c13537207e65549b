"""The operations of the fused layers and cells on explicit weights."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.core import cells, checks
from lstm_ext.core.config import Config, State, Weights, weight_fields
from lstm_ext.engines import prepared

__all__ = ["Weights", "gru", "gru_cell", "lstm", "lstm_cell", "rnn", "rnn_cell"]

_Input = TypeVar("_Input", Tensor, PackedSequence)


def lstm(
    input: _Input,
    weights: Sequence[Weights],
    hx: State | None = None,
    lengths: Any = None,
    resets: Any = None,
    *,
    bidirectional: bool = False,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    reverse: bool = False,
    forget_gate: bool = True,
    recurrent_dropout: float = 0.0,
    save_memory: bool = False,
) -> tuple[_Input, State]:
    """Run a stack of layers, as FusedLSTM.forward does.

    `weights` has one entry for each layer and direction, in the order of nn.LSTM's states. Sizes,
    biases, projections, peepholes and layer normalisation follow from it.
    """
    config = _config_of(
        cells.LSTM, weights, training, dropout, recurrent_dropout, bidirectional=bidirectional,
        batch_first=batch_first, reverse=reverse, forget_gate=forget_gate, save_memory=save_memory,
    )  # fmt: skip
    return prepared.run(config, _flatten(config, weights), input, hx, lengths, resets)


def gru(
    input: _Input,
    weights: Sequence[Weights],
    hx: Tensor | None = None,
    lengths: Any = None,
    resets: Any = None,
    *,
    bidirectional: bool = False,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    reverse: bool = False,
    recurrent_dropout: float = 0.0,
    save_memory: bool = False,
) -> tuple[_Input, Tensor]:
    """Run a stack of layers, as FusedGRU.forward does. `weights` is laid out as for `lstm`."""
    config = _config_of(
        cells.GRU, weights, training, dropout, recurrent_dropout, bidirectional=bidirectional,
        batch_first=batch_first, reverse=reverse, save_memory=save_memory,
    )  # fmt: skip
    return prepared.run(config, _flatten(config, weights), input, hx, lengths, resets)


def rnn(
    input: _Input,
    weights: Sequence[Weights],
    hx: Tensor | None = None,
    lengths: Any = None,
    resets: Any = None,
    *,
    nonlinearity: str = "tanh",
    bidirectional: bool = False,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    reverse: bool = False,
    recurrent_dropout: float = 0.0,
    save_memory: bool = False,
) -> tuple[_Input, Tensor]:
    """Run a stack of layers, as FusedRNN.forward does. `weights` is laid out as for `lstm`."""
    config = _config_of(
        cells.elman(nonlinearity), weights, training, dropout, recurrent_dropout,
        bidirectional=bidirectional, batch_first=batch_first, reverse=reverse,
        save_memory=save_memory,
    )  # fmt: skip
    return prepared.run(config, _flatten(config, weights), input, hx, lengths, resets)


def lstm_cell(
    input: Tensor,
    weights: Weights,
    hx: State | None = None,
    *,
    training: bool = True,
    forget_gate: bool = True,
    recurrent_dropout: float = 0.0,
    save_memory: bool = False,
) -> State:
    """Run one step, as FusedLSTMCell.forward does."""
    config = _config_of(
        cells.LSTM, [weights], training, 0.0, recurrent_dropout, is_cell=True,
        forget_gate=forget_gate, save_memory=save_memory,
    )  # fmt: skip
    return prepared.run(config, _flatten(config, [weights]), input, hx)


def gru_cell(
    input: Tensor,
    weights: Weights,
    hx: Tensor | None = None,
    *,
    training: bool = True,
    recurrent_dropout: float = 0.0,
    save_memory: bool = False,
) -> Tensor:
    """Run one step, as FusedGRUCell.forward does."""
    config = _config_of(
        cells.GRU, [weights], training, 0.0, recurrent_dropout, is_cell=True,
        save_memory=save_memory,
    )  # fmt: skip
    return prepared.run(config, _flatten(config, [weights]), input, hx)


def rnn_cell(
    input: Tensor,
    weights: Weights,
    hx: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    training: bool = True,
    recurrent_dropout: float = 0.0,
    save_memory: bool = False,
) -> Tensor:
    """Run one step, as FusedRNNCell.forward does."""
    config = _config_of(
        cells.elman(nonlinearity), [weights], training, 0.0, recurrent_dropout, is_cell=True,
        save_memory=save_memory,
    )  # fmt: skip
    return prepared.run(config, _flatten(config, [weights]), input, hx)


def _config_of(
    kind: int,
    weights: Sequence[Weights],
    training: bool,
    dropout: float,
    recurrent_dropout: float,
    **flags: Any,
) -> Config:
    """The stack that has these weights."""
    is_cell, both = flags.get("is_cell"), flags.get("bidirectional")
    checks.options(
        bool(both), bool(flags.get("reverse")), dropout=dropout, recurrent_dropout=recurrent_dropout
    )
    if not isinstance(weights, (list, tuple)) or not all(isinstance(w, Weights) for w in weights):
        raise TypeError(
            f"weights must be {'an' if is_cell else 'a list of'} lstm_ext.functional.Weights"
        )
    directions = 2 if both else 1
    if not weights or len(weights) % directions:
        raise ValueError(
            f"weights must have {directions} for each layer, got {len(weights)} in all"
        )
    w = weights[0]
    for name, matrix in ("weight_ih", w.weight_ih), ("weight_hh", w.weight_hh):
        if not isinstance(matrix, Tensor) or matrix.dim() != 2:
            raise RuntimeError(f"{name} must be a 2D tensor")
    cell, extras = cells.KINDS[kind], (w.weight_hr, w.weight_ph, w.weight_ln_ih)
    if not cell.has_cell_state and any(extra is not None for extra in extras):
        raise ValueError(f"{cell.stock_name} weights are weight_ih, weight_hh, bias_ih and bias_hh")
    if is_cell and w.weight_hr is not None:
        raise ValueError("a cell has no weight_hr: use lstm with one step")
    hidden_size = w.weight_ih.shape[0] // cell.weight_blocks
    proj_size = 0 if w.weight_hr is None else w.weight_hh.shape[1]
    if w.weight_hr is not None and not 0 < proj_size < hidden_size:
        raise ValueError("weight_hr must project to a size from 1 to hidden_size - 1")
    return Config(
        input_size=w.weight_ih.shape[1],
        hidden_size=hidden_size,
        proj_size=proj_size,
        num_layers=len(weights) // directions,
        bias=w.bias_ih is not None,
        kind=kind,
        training=bool(training),
        peephole=w.weight_ph is not None,
        layer_norm=w.weight_ln_ih is not None,
        recurrent_dropout=float(recurrent_dropout * training),
        dropout=float(dropout * training),
        **{name: bool(flag) for name, flag in flags.items()},
    )


def _flatten(config: Config, weights: Sequence[Weights]) -> list[Tensor]:
    expected = weight_fields(config)
    for index, w in enumerate(weights):
        given = [name for name, t in zip(Weights._fields, w, strict=True) if t is not None]
        if given != expected:
            raise ValueError(f"weights[{index}] must have {expected}, got {given}")
    return [tensor for w in weights for tensor in w if tensor is not None]
