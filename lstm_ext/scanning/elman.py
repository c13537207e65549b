"""The cell of nn.RNN as a step program, for the native loop over layers.

csrc/scan/layer_call.h passes a layer's tensors in the order of this program's operands.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from lstm_ext.core.call import Call
from lstm_ext.core.cells import KINDS
from lstm_ext.core.config import layer_input_size
from lstm_ext.scanning.backends import backend_for
from lstm_ext.scanning.program.builder import Builder
from lstm_ext.scanning.program.ir import Program, Sizes, Step, Store
from lstm_ext.scanning.program.passes import program_of

_INPUT_COPY = 2  # forward's third output


def supports(call: Call) -> bool:
    has_weights = call.config.input_size > 0 and call.config.hidden_size > 0
    return has_weights and backend_for(call.device) is not None


def run(call: Call, backward: bool, native: Callable[..., Any], *arguments: Any) -> Any:
    backend: Any = backend_for(call.device)
    programs = _programs(call)
    return backend.run_layers(programs, backward, call, native, *arguments)


def describe(call: Call) -> list[str]:
    backend = backend_for(call.device)
    assert backend is not None
    return backend.describe_layers(_programs(call), call)


def _programs(call: Call) -> tuple[Program, Program]:
    """Of the first layer, and of the others."""
    config = call.config
    cell = config.kind, config.hidden_size, config.recurrent_dropout > 0, call.dtype
    later = layer_input_size(config, min(1, config.num_layers - 1))
    return program(config.input_size, *cell), program(later, *cell)


@lru_cache(256)
def program(inputs: int, kind: int, hidden: int, drops: bool, dtype: torch.dtype) -> Program:
    """It serves every call, since kernels skip the gradients that have no tensor."""
    builder, activation = Builder(), KINDS[kind].operator.removeprefix("rnn_")
    x, h = builder.leaf("input", inputs, 0), builder.leaf("state", hidden, 0)
    if drops:
        h *= builder.leaf("keep", hidden)
    bias = builder.leaf("vector", hidden, 0) + builder.leaf("vector", hidden, 1)
    h = (x.whole("gemm", hidden, 0) + bias + h.whole("gemm", hidden, 1)).apply(activation)
    sizes = Sizes((hidden,), (inputs,), (), (hidden, hidden), ((hidden, inputs), (hidden, hidden)))
    step = Step(tuple(builder.nodes), (h.node(),), sizes)
    found = program_of(step, dtype, dtype, (True,) * 6)
    x_node = [node.op for node in found.forward.nodes].index("input")
    outputs = *found.forward.outputs, Store(_INPUT_COPY, 0, x_node)
    return replace(found, forward=found.forward._replace(outputs=outputs))
