"""The cell of nn.RNN as a step program, for the native loop over layers.

csrc/scan/layer_call.h passes a layer's tensors in the order of this program's operands.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from lstm_ext.core.call import Call
from lstm_ext.core.cells import KINDS
from lstm_ext.core.config import Config, layer_input_size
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
    programs = _programs(call.config, call.dtype)
    return backend.run_layers(programs, backward, call, native, *arguments)


def describe(call: Call) -> list[str]:
    backend = backend_for(call.device)
    assert backend is not None
    return backend.describe_layers(_programs(call.config, call.dtype), call)


@cache
def _programs(config: Config, dtype: torch.dtype) -> tuple[Program, Program]:
    """Of the first layer, and of the others."""
    activation = KINDS[config.kind].operator.removeprefix("rnn_")
    drops = config.recurrent_dropout > 0
    first, later = (
        program(activation, layer_input_size(config, layer), config.hidden_size, drops, dtype)
        for layer in (0, min(1, config.num_layers - 1))
    )
    return first, later


@cache
def program(activation: str, inputs: int, hidden: int, drops: bool, dtype: torch.dtype) -> Program:
    """It serves every call, since kernels skip the gradients that have no tensor."""
    builder = Builder()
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
