"""torch.onnx.export of a fused layer: one standard LSTM, GRU or RNN node for each layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext import reference
from lstm_ext.core import torch_patches, torch_private
from lstm_ext.core.call import as_hx, as_states
from lstm_ext.core.config import Config, Weights, cell_kind, directions, extensions, group_weights

_PEEPHOLE_BLOCKS = 0, 2, 1  # ONNX's i, o, f from our i, f, o
_FORGET_BLOCK = 2  # in ONNX's order
_OPEN_GATE = 50.0  # a bias whose sigmoid is 1 in every dtype
_OURS = "lstm_ext"  # marks our nodes, whose weights are folded into initializers


def run(
    config: Config, weights: Sequence[Tensor], input: Any, hx: Any, lengths: Any, resets: Any
) -> Any:
    """Return what torch's layer or cell would."""
    _refuse_the_rest(config, isinstance(input, PackedSequence), resets)
    unbatched, count = input.dim() + config.is_cell == 2, directions(config)
    transposed = config.batch_first and not unbatched
    x, states = input.transpose(0, 1) if transposed else input, as_states(config, hx)
    for axis in [0] * config.is_cell + [1] * unbatched:
        x, *states = (tensor.unsqueeze(axis) for tensor in (x, *states))
    if lengths is not None:
        if lengths.is_floating_point():  # the TorchScript exporter skips the usual checks
            raise ValueError(f"lengths must have an integer dtype, got {lengths.dtype}")
        lengths = lengths.reshape(-1).to(x.device, torch.int32)

    grouped, last = group_weights(config, weights), []
    layer = _projected_layer if config.proj_size else _layer
    for first in range(0, len(grouped), count):
        x = F.dropout(x, config.dropout) if first and config.dropout else x
        entering = [state[first : first + count] for state in states] if grouped[count:] else states
        y, *leaving = layer(config, grouped[first : first + count], x, entering, lengths)
        if lengths is not None:  # ONNX does not say that an empty row keeps its state
            empty, kept = (lengths == 0).unsqueeze(1), entering or map(torch.zeros_like, leaving)
            leaving = [torch.where(empty, *pair) for pair in zip(kept, leaving, strict=True)]
        x = y.transpose(1, 2).flatten(2) if config.bidirectional else y.squeeze(1)
        last.append(leaving)
    states = [torch.cat(parts) for parts in zip(*last, strict=True)]

    for axis in [1] * unbatched + [0] * config.is_cell:
        x, *states = (tensor.select(axis, 0) for tensor in (x, *states))
    state = as_hx(states)
    return state if config.is_cell else (x.transpose(0, 1) if transposed else x, state)


def _refuse_the_rest(config: Config, packed: bool, resets: Any) -> None:
    names = [name for name in extensions(config) if name in ("layer_norm", "recurrent_dropout")]
    if names := names + ["resets"] * (resets is not None):
        raise NotImplementedError(
            f"a layer that uses {', '.join(names)} cannot be exported: ONNX has no such option"
        )
    if packed:
        raise NotImplementedError(
            f"a layer that uses {', '.join(extensions(config))} cannot be exported with a "
            "PackedSequence: give it the padded input and lengths"
        )


def _projected_layer(
    config: Config, weights: list[Any], x: Tensor, states: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    """ONNX has no projection, so the node carries h as it is before one, with W_hh W_hr for W_hh.

    No such h need project to h_0. That enters as more features, which are zero but in a first step.
    """
    folded = [w._replace(weight_hh=w.weight_hh @ w.weight_hr, weight_hr=None) for w in weights]
    if states:
        (h0, c0), features = states, [x]
        steps = torch.arange(x.size(0), device=x.device).unsqueeze(1)
        last_step = x.size(0) - 1 if lengths is None else lengths - 1
        for index, w in enumerate(weights):
            is_first = steps == (last_step if config.reverse or index else 0)
            features.append(torch.where(is_first.unsqueeze(2), h0[index], 0.0))
            blocks = [w.weight_hh * float(other is w) for other in weights]
            folded[index] = folded[index]._replace(weight_ih=torch.cat([w.weight_ih, *blocks], 1))
        x, states = torch.cat(features, 2), [torch.zeros_like(c0), c0]
    y, h, c = _layer(config, folded, x, states, lengths)
    projections = torch.stack([w.weight_hr for w in weights]).transpose(1, 2)
    return [y @ projections, h @ projections, c]


def _layer(
    config: Config, weights: list[Weights], x: Tensor, states: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    """The node's results: y of shape (T, directions, B, H), and the last states."""
    kind, count = cell_kind(config), len(weights)
    columns = zip(*(_as_onnx_has_them(config, w) for w in weights), strict=True)
    w, r, bias, *peepholes = (torch.stack(column) for column in columns)
    direction = "bidirectional" if count > 1 else "reverse" if config.reverse else "forward"
    attributes: dict[str, Any] = {"hidden_size": config.hidden_size, "direction": direction}
    for name, value in kind.onnx_attributes:  # names are listed for each direction
        attributes[name] = [value] * count if isinstance(value, str) else value
    state_count = 1 + kind.has_cell_state
    inputs = [x, w, r, bias, lengths, *states, *[None] * (state_count - len(states)), *peepholes]
    if torch.jit.is_tracing():
        values = partial(_values, config, weights, x, states, lengths)
        return list(
            _TracedNode.apply(kind.stock_name, attributes, 1 + state_count, values, *inputs)
        )
    state_shape = count, x.shape[1], config.hidden_size
    shapes = [(x.shape[0], *state_shape), *[state_shape] * state_count]
    return list(
        torch.onnx.ops.symbolic_multi_out(
            kind.stock_name,
            inputs,
            attributes,
            dtypes=[x.dtype] * len(shapes),
            shapes=shapes,
            metadata_props={_OURS: "layer"},
        )
    )


def _as_onnx_has_them(config: Config, w: Weights) -> list[Tensor]:
    """W, R, B and, with peepholes, P."""
    hidden, order = config.hidden_size, cell_kind(config).onnx_blocks

    def reorder(tensor: Tensor, order: Sequence[int] = order, forget: float = 0.0) -> Tensor:
        gates = [tensor[gate * hidden : (gate + 1) * hidden] for gate in order]
        if not config.forget_gate:
            gates[_FORGET_BLOCK] = torch.full_like(gates[_FORGET_BLOCK], forget)
        return torch.cat(gates)

    zeros = w.weight_ih.new_zeros(len(order) * hidden)
    bias_ih, bias_hh = (zeros if bias is None else bias for bias in (w.bias_ih, w.bias_hh))
    bias = torch.cat([reorder(bias_ih, forget=_OPEN_GATE), reorder(bias_hh)])
    peepholes = [] if w.weight_ph is None else [reorder(w.weight_ph, _PEEPHOLE_BLOCKS)]
    return [reorder(w.weight_ih), reorder(w.weight_hh), bias, *peepholes]


def _values(
    config: Config, weights: list[Weights], x: Tensor, states: list[Tensor], lengths: Tensor | None
) -> tuple[Tensor, ...]:
    """What the node computes, for the model's own code that a trace runs after it."""
    options: Any = {
        name: getattr(config, name) for name in ("bidirectional", "reverse", "forget_gate")
    }
    y, last = reference.stack(config.kind, x, weights, states, lengths, **options)
    return y.unflatten(2, (len(weights), -1)).transpose(1, 2), *last


class _TracedNode(torch.autograd.Function):
    """The way to place a node under the TorchScript exporter."""

    @staticmethod
    def forward(
        ctx: Any, kind: str, _: Any, outputs: int, values: Callable[[], Any], *__: Any
    ) -> Any:
        with torch_private.tracing_paused():
            results = values()
        return tuple(result.clone() for result in results)  # the trace must see them made

    @staticmethod
    def symbolic(graph: Any, kind: str, attributes: Any, outputs: int, _: Any, *inputs: Any) -> Any:
        typed = {
            f"{name}_{'i' if isinstance(v, int) else 's'}": v for name, v in attributes.items()
        }
        given = [torch_private.absent_input(graph) if value is None else value for value in inputs]
        return graph.op(kind, *given, outputs=outputs, **typed)


def _fold_weights(model: Any) -> None:
    """The exporter folds only small constants, and runtimes pack and quantize only initializers."""
    ours = [node for node in model.graph if _OURS in node.metadata_props]
    if not ours:
        return
    from onnxscript import optimizer

    unread, feeding = (
        [value for node in ours for value in (*node.inputs[1:4], *node.inputs[7:])],
        set(),
    )
    while unread:
        if (
            (value := unread.pop()) is not None
            and (node := value.producer())
            and node not in feeding
        ):
            feeding.add(node)
            unread += node.inputs
    optimizer.fold_constants(
        model, output_size_limit=1 << 62, should_fold=lambda node: node in feeding or None
    )
    optimizer.remove_unused_nodes(model)


torch_patches.after_onnx_optimization(_fold_weights)
