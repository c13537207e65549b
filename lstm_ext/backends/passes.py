"""The two passes of a call on native kernels: what they return and keep, and who runs them."""

from collections.abc import Sequence
from math import prod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lstm_ext import _native
from lstm_ext.backends import cpu
from lstm_ext.backends.cuda import backend as cuda
from lstm_ext.core import torch_private
from lstm_ext.core.call import Call, Outputs, Rows, Shape, Tensors, state_shapes, token_shape
from lstm_ext.core.config import cell_kind, directions, output_size, weight_fields, weight_shapes
from lstm_ext.scanning import elman

DTYPES = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})
NO_ROWS = Rows()
# Not `order`, which torch's layers also leave to autograd to watch.
_CALLERS_ROWS = "batch_sizes", "lengths", "resets"
_PART_ALIGNMENT = 128  # elements


def backend_for(call: Call) -> ModuleType | None:
    if call.dtype not in DTYPES:
        return None
    if not cell_kind(call.config).is_built_in:
        return elman if elman.supports(call) else None
    return device_backend(call.device)


def device_backend(device: torch.device) -> ModuleType | None:
    if device.type == "cpu":
        return cpu
    return cuda if device.type == "cuda" and cuda.supports(device.index) else None


def saved_shapes(call: Call) -> dict[str, Shape]:
    """The parts of the one tensor that forward keeps for backward. All are time-major.

    Backward reads nothing that the caller could change unnoticed, so the states are copied, and so
    may the input be: it comes last, to be left out.
    """
    config, tokens = call.config, token_shape(call)
    count, hidden = config.num_layers * directions(config), config.hidden_size
    is_built_in = cell_kind(config).is_built_in
    shapes: dict[str, Shape] = {"cells": (count, *tokens, hidden)} if is_built_in else {}
    recomputes = config.save_memory and is_built_in
    if not recomputes:
        width = (2 if not is_built_in else 8 if config.layer_norm else 4) * hidden
        shapes["gates"] = config.num_layers, *tokens, directions(config), width
    # The inner layers' outputs are the others' inputs. Recomputing the gates takes the last too.
    if outputs := config.num_layers - (not recomputes):
        shapes["outputs"] = outputs, *tokens, directions(config) * output_size(config)
    if call.has_state:  # a cell's c_0 is its `cells`
        names = ["h0"] + ["c0"] * (cell_kind(config).has_cell_state and not config.is_cell)
        shapes.update(zip(names, state_shapes(call), strict=False))
    return {**shapes, "x": (*tokens, config.input_size)}


class Layout:
    """The shapes of a call's results, which may be symbolic."""

    def __init__(self, call: Call) -> None:
        config, tokens = call.config, token_shape(call)
        self.call, count = call, directions(config)
        h_shape, c_shape = (*state_shapes(call), None)[:2]
        self.result_shapes = (
            (*tokens, count * output_size(config)),
            None if config.is_cell else h_shape,
            c_shape,
            (*tokens, count * config.hidden_size) if call.every_step else None,
        )
        x_shape = (*tokens, config.input_size)
        self.input_shapes = x_shape, h_shape, c_shape, *weight_shapes(config).values()
        self.saved_shapes = saved_shapes(call)
        self.saved_offsets, self.saved_size = {}, 0
        for name, shape in self.saved_shapes.items():
            self.saved_offsets[name] = self.saved_size
            parts = (prod(shape) + _PART_ALIGNMENT - 1) // _PART_ALIGNMENT
            self.saved_size += parts * _PART_ALIGNMENT

    def allocate_results(self, x: Tensor) -> Outputs:
        y_shape, h_shape, c_shape, steps_shape = self.result_shapes
        y = x.new_empty(*y_shape)
        return (
            y.transpose_(0, 1) if self.call.batch_first else y,  # in place, so it is no view
            x.new_empty(*h_shape) if h_shape else None,
            x.new_empty(*c_shape) if c_shape else None,
            x.new_empty(*steps_shape) if steps_shape else None,
        )

    def allocate_saved(self, x: Tensor, copy_input: bool) -> Tensor:
        return x.new_empty(self.saved_size if copy_input else self.saved_offsets["x"])

    def allocate_gradients(self, like: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
        """For x, h_0, c_0 and the flat weights."""
        gradients = [
            like.new_empty(*shape) if wanted and shape else None
            for shape, wanted in zip(self.input_shapes, needed, strict=True)
        ]
        if self.call.batch_first and gradients[0] is not None:
            gradients[0].transpose_(0, 1)
        return gradients

    def saved_part(self, saved: Tensor, name: str) -> Tensor:
        """A view, with the input in the caller's layout."""
        if name == "c0" and self.call.config.is_cell:
            return self.saved_part(saved, "cells")[0]
        shape = self.saved_shapes[name]
        part = saved.narrow(0, self.saved_offsets[name], prod(shape)).view(shape)
        return part.transpose(0, 1) if name == "x" and self.call.batch_first else part


def own_rows(rows: Rows, copies: Sequence[Tensor] = ()) -> Rows:
    """With copies of what may be the caller's, which are made here unless they are given."""
    if rows is NO_ROWS:
        return rows
    names = [name for name in _CALLERS_ROWS if getattr(rows, name) is not None]
    copies = copies or [getattr(rows, name).clone() for name in names]
    return rows._replace(**dict(zip(names, copies, strict=True)))


def _dense_strides(shape: Shape) -> Shape:
    return tuple(prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))


class Passes(Layout):
    """All that repeated calls share."""

    def __init__(
        self, call: Call, packed: Sequence[Tensor] = (), store: _native.WeightStore | None = None
    ) -> None:
        """With a frozen layer's `packed` weights and their `store`, the inputs need no weights."""
        super().__init__(call)
        self.on_cpu = call.device.type == "cpu"
        self.is_elman = not cell_kind(call.config).is_built_in
        self.is_empty = not (call.batch and call.config.hidden_size)
        native = _native.Passes(
            call,
            weight_fields(call.config),
            [prod(shape or ()) for shape in self.input_shapes],
            {name: (self.saved_offsets[name], prod(s)) for name, s in self.saved_shapes.items()},
        )
        self.native = native = (
            native if store is None else native.with_weights(tuple(packed), store)
        )
        self._forward, self._backward = native.forward, native.backward
        self._results: Any = [s and (s, _dense_strides(s), call.dtype) for s in self.result_shapes]

    def allocate_results(self, x: Tensor) -> Outputs:
        if not self.on_cpu:
            return super().allocate_results(x)
        (y, h_n, c_n, c_steps), empty = self._results, torch_private.empty_on_cpu
        y = empty(*y).transpose_(0, 1) if self.call.batch_first else empty(*y)
        return y, h_n and empty(*h_n), c_n and empty(*c_n), c_steps and empty(*c_steps)

    def forward(self, rows: Rows, inputs: Tensors, saved: Tensor | None = None) -> Outputs:
        """`inputs` is x, h_0, c_0 and the flat weights."""
        outputs = self.allocate_results(inputs[0])  # type: ignore[arg-type]
        if not self.is_empty:
            backend = elman if self.is_elman else cpu if self.on_cpu else cuda
            given = None if rows is NO_ROWS else rows
            backend.run(self.call, False, self._forward, given, inputs, outputs, saved)
        return outputs

    def forward_and_save(
        self, rows: Rows, inputs: Tensors, copy_input: bool
    ) -> tuple[Outputs, Tensor, Rows]:
        saved = self.allocate_saved(inputs[0], copy_input)  # type: ignore[arg-type]
        return self.forward(rows, inputs, saved), saved, own_rows(rows)

    def backward(
        self,
        rows: Rows,
        inputs: Tensors,
        saved: Tensor,
        incoming: Tensors,
        needed: Sequence[bool],
        last_use: bool = False,
    ) -> list[Tensor | None]:
        """The gradients of the inputs, of which those that `saved` holds are None.

        On its `last_use`, `saved` may be overwritten.
        """
        gradients = self.allocate_gradients(saved, needed)
        if self.is_empty:
            return [None if gradient is None else gradient.zero_() for gradient in gradients]
        backend = elman if self.is_elman else cpu if self.on_cpu else cuda
        arguments = None if rows is NO_ROWS else rows, inputs, saved, incoming, gradients, last_use
        backend.run(self.call, True, self._backward, *arguments)
        return gradients
