"""The operations of FusedLSTM and FusedLSTMCell on explicit weights."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.core import checks
from lstm_ext.core.config import Config, State, Weights, weight_fields
from lstm_ext.engines import stack

__all__ = ["Weights", "lstm", "lstm_cell"]

_Input = TypeVar("_Input", Tensor, PackedSequence)


def lstm(
    input: _Input,
    weights: Sequence[Weights],
    hx: State | None = None,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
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
    biases, projections and peepholes follow from it.
    """
    checks.options(bidirectional, reverse, dropout=dropout, recurrent_dropout=recurrent_dropout)
    if not isinstance(weights, (list, tuple)) or not all(isinstance(w, Weights) for w in weights):
        raise TypeError("weights must be a list of lstm_ext.functional.Weights")
    sides = 2 if bidirectional else 1
    if not weights or len(weights) % sides:
        raise ValueError(f"weights must have {sides} for each layer, got {len(weights)} in all")
    config = _config_of(
        weights[0], forget_gate, recurrent_dropout * training, save_memory
    )._replace(
        num_layers=len(weights) // sides,
        bidirectional=bidirectional,
        batch_first=batch_first,
        reverse=reverse,
        is_cell=False,
        dropout=float(dropout * training),
    )
    return stack.run(config, _flatten(config, weights), input, hx, lengths, resets)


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
    checks.options(False, False, recurrent_dropout=recurrent_dropout)
    if not isinstance(weights, Weights):
        raise TypeError("weights must be an lstm_ext.functional.Weights")
    if weights.weight_hr is not None:
        raise ValueError("a cell has no weight_hr: use lstm with one step")
    config = _config_of(weights, forget_gate, recurrent_dropout * training, save_memory)
    return stack.run(config, _flatten(config, [weights]), input, hx)[1]


def _config_of(
    w: Weights, forget_gate: bool, recurrent_dropout: float, save_memory: bool
) -> Config:
    """The cell that has these weights."""
    for name, matrix in ("weight_ih", w.weight_ih), ("weight_hh", w.weight_hh):
        if not isinstance(matrix, Tensor) or matrix.dim() != 2:
            raise RuntimeError(f"{name} must be a 2D tensor")
    hidden_size, input_size = w.weight_ih.shape[0] // 4, w.weight_ih.shape[1]
    proj_size = 0 if w.weight_hr is None else w.weight_hh.shape[1]
    if w.weight_hr is not None and not 0 < proj_size < hidden_size:
        raise ValueError("weight_hr must project to a size from 1 to hidden_size - 1")
    return Config(
        input_size=input_size,
        hidden_size=hidden_size,
        proj_size=proj_size,
        num_layers=1,
        bidirectional=False,
        bias=w.bias_ih is not None,
        batch_first=False,
        reverse=False,
        peephole=w.weight_ph is not None,
        forget_gate=forget_gate,
        save_memory=save_memory,
        is_cell=True,
        recurrent_dropout=float(recurrent_dropout),
        dropout=0.0,
    )


def _flatten(config: Config, weights: Sequence[Weights]) -> list[Tensor]:
    expected = weight_fields(config)
    for index, w in enumerate(weights):
        given = [name for name, t in zip(Weights._fields, w, strict=True) if t is not None]
        if given != expected:
            raise ValueError(f"weights[{index}] must have {expected}, got {given}")
    return [tensor for w in weights for tensor in w if tensor is not None]
