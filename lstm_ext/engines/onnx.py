"""Layers with options, for torch.onnx.export: one standard LSTM or GRU node for each layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext import reference
from lstm_ext.core import checks, torch_private
from lstm_ext.core.config import Config, Weights, directions, extensions, group_weights

# Where ONNX's gates lie in torch's order: i, o, f, g from i, f, g, o, and z, r, n from r, z, n.
_LSTM_ORDER, _GRU_ORDER, _PEEPHOLE_ORDER = (0, 3, 1, 2), (1, 0, 2), (0, 2, 1)
_OPEN_GATE = 50.0  # a bias whose sigmoid is 1 in every dtype


def run(
    config: Config, weights: Sequence[Tensor], input: Any, hx: Any, lengths: Any, resets: Any
) -> Any:
    """Return what torch's layer or cell would."""
    _refuse_the_rest(config, isinstance(input, PackedSequence), resets)
    unbatched, sides = input.dim() + config.is_cell == 2, directions(config)
    transposed = config.batch_first and not unbatched
    x = input.transpose(0, 1) if transposed else input
    if hx is None:
        leading = [config.num_layers * sides] * (not config.is_cell)
        rows = [] if unbatched else [x.size(-2)]
        zeros = x.new_zeros([*leading, *rows, config.hidden_size])
        hx = zeros if config.is_gru else (zeros, zeros)
    states = [hx] if config.is_gru else [hx[0], hx[1]]
    for axis in [0] * config.is_cell + [1] * unbatched:
        x, *states = (tensor.unsqueeze(axis) for tensor in (x, *states))
    if lengths is not None:
        lengths = checks.as_tensor("lengths", lengths)
        if lengths.is_floating_point():  # the TorchScript exporter skips the usual checks
            raise ValueError(f"lengths must have an integer dtype, got {lengths.dtype}")
        lengths = lengths.reshape(-1).to(x.device, torch.int32)

    grouped, last = group_weights(config, weights), []
    for first in range(0, len(grouped), sides):
        x = F.dropout(x, config.dropout) if first and config.dropout else x
        entering = [state[first : first + sides] for state in states] if grouped[sides:] else states
        x, *leaving = _layer(config, grouped[first : first + sides], x, entering, lengths)
        last.append(leaving)
    states = [torch.cat(parts) for parts in zip(*last, strict=True)]

    for axis in [1] * unbatched + [0] * config.is_cell:
        x, *states = (tensor.select(axis, 0) for tensor in (x, *states))
    state = states[0] if config.is_gru else tuple(states)
    return state if config.is_cell else (x.transpose(0, 1) if transposed else x, state)


def _refuse_the_rest(config: Config, packed: bool, resets: Any) -> None:
    names = [name for name in extensions(config) if name in ("layer_norm", "recurrent_dropout")]
    names += ["resets"] * (resets is not None) + ["proj_size"] * (config.proj_size > 0)
    if names:
        raise NotImplementedError(
            f"a layer that uses {', '.join(names)} cannot be exported: ONNX has no such option"
        )
    if packed:
        raise NotImplementedError(
            f"a layer that uses {', '.join(extensions(config))} cannot be exported with a "
            "PackedSequence: give it the padded input and lengths"
        )


def _layer(
    config: Config, sides: list[Weights], x: Tensor, states: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    columns = zip(*(_as_onnx_has_them(config, weights) for weights in sides), strict=True)
    w, r, bias, *peepholes = (torch.stack(column) for column in columns)
    direction = "bidirectional" if sides[1:] else "reverse" if config.reverse else "forward"
    attributes: dict[str, Any] = {"hidden_size": config.hidden_size, "direction": direction}
    attributes |= {"linear_before_reset": 1} if config.is_gru else {}
    kind, inputs = "GRU" if config.is_gru else "LSTM", [x, w, r, bias, lengths, *states, *peepholes]
    if torch.jit.is_tracing():
        values = partial(_values, config, sides, x, states, lengths)
        y, *last = _TracedNode.apply(kind, attributes, values, *inputs)
    else:
        shapes = [(x.shape[0], *states[0].shape), *(state.shape for state in states)]
        y, *last = torch.onnx.ops.symbolic_multi_out(
            kind,
            inputs,
            attributes,
            dtypes=[x.dtype] * len(shapes),
            shapes=shapes,
        )
    if lengths is not None:  # ONNX does not say that an empty row keeps its state
        empty = (lengths == 0).unsqueeze(1)
        last = [torch.where(empty, *pair) for pair in zip(states, last, strict=True)]
    return [y.transpose(1, 2).flatten(2) if sides[1:] else y.squeeze(1), *last]


def _as_onnx_has_them(config: Config, w: Weights) -> list[Tensor]:
    """W, R, B and, with peepholes, P."""
    hidden, order = config.hidden_size, _GRU_ORDER if config.is_gru else _LSTM_ORDER

    def reorder(tensor: Tensor, order: Sequence[int] = order, forget: float = 0.0) -> Tensor:
        gates = [tensor[gate * hidden : (gate + 1) * hidden] for gate in order]
        if not config.forget_gate:
            gates[2] = torch.full_like(gates[2], forget)
        return torch.cat(gates)

    zeros = w.weight_ih.new_zeros(len(order) * hidden)
    bias_ih, bias_hh = (zeros if bias is None else bias for bias in (w.bias_ih, w.bias_hh))
    bias = torch.cat([reorder(bias_ih, forget=_OPEN_GATE), reorder(bias_hh)])
    peepholes = [] if w.weight_ph is None else [reorder(w.weight_ph, _PEEPHOLE_ORDER)]
    return [reorder(w.weight_ih), reorder(w.weight_hh), bias, *peepholes]


def _values(
    config: Config, sides: list[Weights], x: Tensor, states: list[Tensor], lengths: Tensor | None
) -> tuple[Tensor, ...]:
    """What the node computes, for the model's own code that a trace runs after it."""
    options: Any = {"bidirectional": config.bidirectional, "reverse": config.reverse}
    if config.is_gru:
        y, *last = reference.gru(x, sides, states[0], lengths, **options)
    else:
        options["forget_gate"] = config.forget_gate
        y, (*last,) = reference.lstm(x, sides, (states[0], states[1]), lengths, **options)
    return y.unflatten(2, (len(sides), -1)).transpose(1, 2), *last


class _TracedNode(torch.autograd.Function):
    """The way to place a node under the TorchScript exporter."""

    @staticmethod
    def forward(ctx: Any, kind: str, attributes: Any, values: Callable[[], Any], *_: Any) -> Any:
        with torch_private.tracing_paused():
            results = values()
        return tuple(result.clone() for result in results)  # the trace must see them made

    @staticmethod
    def symbolic(graph: Any, kind: str, attributes: dict[str, Any], _: Any, *inputs: Any) -> Any:
        typed = {
            f"{name}_{'s' if isinstance(v, str) else 'i'}": v for name, v in attributes.items()
        }
        given = [torch_private.absent_input(graph) if value is None else value for value in inputs]
        return graph.op(kind, *given, outputs=2 if kind == "GRU" else 3, **typed)
