"""Records the gates of each layer as a call runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstm_ext import reference
from lstm_ext.backends import passes
from lstm_ext.core.config import Config, Outputs, Rows, group_weights
from lstm_ext.engines import fallback, routing, stack
from lstm_ext.reference import Gates


@torch.no_grad()
def record_gates(
    config: Config, weights: list[Tensor], input: Any, hx: Any, lengths: Any, resets: Any
) -> list[Gates]:
    layers: list[Gates] = []

    def run_layer(
        layer: Config,
        rows: Rows,
        x: Tensor,
        h0: Tensor | None,
        c0: Tensor | None,
        weights: Sequence[Tensor],
    ) -> Outputs:
        fused = routing.choose(layer, x, (h0, c0, *weights)) is routing.KERNELS
        run = _from_kernels if fused else _from_reference
        outputs, sides = run(layer._replace(save_memory=False), rows, x, h0, c0, weights)
        ifgoc = [torch.cat(parts, -1).to(x.dtype) for parts in zip(*sides, strict=True)]
        transposed = layer.batch_first != config.batch_first
        layers.append(Gates(*(_like(input, t, transposed) for t in (*ifgoc, outputs[0]))))
        return outputs

    stack.run(config, weights, input, hx, lengths, resets, each_layer=run_layer)
    return layers


def _from_kernels(
    config: Config, rows: Rows, x: Tensor, h0: Any, c0: Any, weights: Sequence[Tensor]
) -> tuple[Outputs, list[Sequence[Tensor]]]:
    outputs, (z, cells, _) = passes.forward(config, rows, x, (h0, c0, *weights), True)
    assert z is not None and cells is not None
    wide = torch.promote_types(x.dtype, torch.float32)
    sides: list[Sequence[Tensor]] = []
    for side, w in enumerate(group_weights(config, weights)):
        w = w._replace(weight_hr=None)
        sides.append(
            reference.update(z[side].to(wide), cells[side].to(wide), w, config.forget_gate)[:5]
        )
    if rows.lengths is not None:
        steps = torch.arange(x.shape[int(config.batch_first)], device=x.device)
        active = fallback.from_padded(config, rows, (steps[:, None] < rows.lengths)[..., None])
        sides = [[torch.where(active, values, 0) for values in side] for side in sides]
    return outputs, sides


def _from_reference(
    config: Config, rows: Rows, x: Tensor, h0: Any, c0: Any, weights: Sequence[Tensor]
) -> tuple[Outputs, list[Sequence[Tensor]]]:
    sides: list[Sequence[Tensor]] = []

    def observe(steps: list[Gates]) -> None:
        ifgoc = list(zip(*steps, strict=True))[:5]
        sides.append([fallback.from_padded(config, rows, torch.stack(part)) for part in ifgoc])

    return fallback.run(config, rows, x, h0, c0, weights, observe), sides


def _like(input: Any, values: Tensor, transposed: bool) -> Any:
    if isinstance(input, PackedSequence):
        return PackedSequence(values, *input[1:])
    return values.squeeze(1) if input.dim() == 2 else values.transpose(0, int(transposed))
